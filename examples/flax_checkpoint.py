"""A Flax network under a solved head, whose state is saved and restored with the rest."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen, serialization
from flax.training import train_state

import ulr_array as ulr


class Body(linen.Module):
    @linen.compact
    def __call__(self, x: Any) -> Any:
        return linen.tanh(linen.Dense(32, bias_init=linen.initializers.normal(1.0))(x))


class State(train_state.TrainState):
    head: ulr.HeadState


def create(x: Any) -> State:
    params, head = Body().init(jax.random.key(0), x), ulr.init_head(32, 1, like=x)
    return State.create(apply_fn=Body().apply, params=params, tx=optax.adam(1e-2), head=head)


@jax.jit
def step(state: State, x: Any, y: Any) -> State:
    def loss(params: Any) -> tuple[Any, ulr.HeadState]:
        out, head = ulr.update_head(state.head, state.apply_fn(params, x), y)
        return out.value, head

    grads, head = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, head=head)


def main(steps: int = 200) -> float:
    jax.config.update("jax_enable_x64", True)  # for the solve; the network stays in float32
    x = jax.random.uniform(jax.random.key(1), (256, 2), jnp.float32, -1, 1)
    y, state = jnp.sin(3 * x[:, :1]) * x[:, 1:], create(x)
    for _ in range(steps):
        state = step(state, x, y)

    saved = serialization.to_bytes(state)  # Orbax takes the same state
    restored = serialization.from_bytes(create(x), saved)
    predictions = restored.head.head.predict(restored.apply_fn(restored.params, x))
    error = float(jnp.mean((predictions - y) ** 2))
    print(f"Mean squared error of the restored model: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
