"""Fit a smooth function with Optax. The head's state is carried beside the optimiser's."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

import ulr_array as ulr
from ulr_array.jax import init_head, update_head

WIDTH = 32


def features(params: Any, x: jax.Array) -> jax.Array:
    for weight, bias in params:
        x = jnp.tanh(x @ weight + bias)
    return x


def sample(key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    x = jax.random.uniform(key, (rows, 2), jnp.float32, -1, 1)
    return x, jnp.sin(4 * x[:, :1]) * jnp.cos(3 * x[:, 1:])


def main(steps: int) -> float:
    jax.config.update("jax_enable_x64", True)  # for the head alone; the network stays in float32
    keys = iter(jax.random.split(jax.random.key(0), 7))
    params = [
        tuple(jax.random.normal(next(keys), s, jnp.float32) / n**0.5 for s in ((n, WIDTH), WIDTH))
        for n in (2, WIDTH)
    ]
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def loss(params: Any, head: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        out, head = update_head(head, features(params, x), y)
        return out.value, head

    def step(carried: Any, key: jax.Array) -> tuple[Any, None]:
        params, head, state = carried
        grads, head = jax.grad(loss, has_aux=True)(params, head, *sample(key, 256))
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), head, state), None

    first = params, init_head(WIDTH, 1, loss="squared", like=params[0][0]), optimizer.init(params)
    (params, _, _), _ = jax.lax.scan(step, first, jax.random.split(next(keys), steps))
    x, y = sample(next(keys), 4096)
    # With no noise, the last digits need a refit.
    final = ulr.select_ridge(ulr.moments(features(params, x), y)).head
    x, y = sample(next(keys), 4096)
    return float(jnp.mean((final.predict(features(params, x)) - y) ** 2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    print(f"Test mean squared error: {main(parser.parse_args().steps):.1e}")
