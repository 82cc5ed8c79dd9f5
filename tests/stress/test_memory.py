"""Training holds no more memory late than early."""

import gc
import mmap
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import ulr_array as ulr
from tests.stress.scale import IS_LONG
from ulr_array.torch import ReducedHead

STEPS = 100_000 if IS_LONG else 400
X = np.random.default_rng(0).normal(size=(16, 16, 2)).astype("float32")
Y = np.sin(X[..., :1]) + 0.1 * np.random.default_rng(1).normal(size=(16, 16, 1)).astype("float32")
STATM = Path("/proc/self/statm")


class Watch:
    """Python's live blocks and the resident bytes, after a fifth of the steps and at the last."""

    def __init__(self, steps):
        self.steps, self.taken, self.readings = steps, 0, []

    def tick(self):
        self.taken += 1
        if self.taken in (self.steps // 5, self.steps):
            gc.collect()
            sys._clear_type_cache()  # which keeps up to 4,096 names alive
            pages = int(STATM.read_text().split()[1]) if STATM.exists() else 0
            self.readings.append((sys.getallocatedblocks(), pages * mmap.PAGESIZE))

    def check(self):
        blocks, resident = np.diff(self.readings, axis=0)[0].tolist()
        assert blocks < 300  # fewer than the steps between, so one object a step would show
        assert resident < 2e6
        return blocks, resident


def with_torch(watch, kept=None):
    body, head = torch.nn.Linear(2, 4), ReducedHead(4, 1, "squared")
    optimizer, x, y = torch.optim.SGD(body.parameters(), 1e-3), torch.tensor(X), torch.tensor(Y)
    for step in range(watch.steps):
        optimizer.zero_grad()
        loss = head(body(x[step % 16]).tanh(), y[step % 16])
        loss.backward()
        optimizer.step()
        if kept is not None:
            kept.append(loss)
        watch.tick()
    assert head.steps == watch.steps


def with_jax(watch):
    @jax.jit
    def step(weight, state, x, y):
        gradient, state = jax.grad(
            lambda w: (lambda out, new: (out.value, new))(
                *ulr.update_head(state, jax.numpy.tanh(x @ w), y)
            ),
            has_aux=True,
        )(weight)
        return weight - 1e-3 * gradient, state

    weight = jax.numpy.asarray(X[0, :4].T)
    state = ulr.init_head(4, 1, like=weight)
    for index in range(watch.steps):
        weight, state = jax.block_until_ready(step(weight, state, X[index % 16], Y[index % 16]))
        watch.tick()
    assert state.steps == watch.steps


def with_numpy(watch):
    class Watched:
        init = staticmethod(ulr.MLP([4]).init)

        def apply(self, params, x):
            watch.tick()
            return ulr.MLP([4]).apply(params, x)

    ulr.train(Watched(), X.reshape(-1, 2), Y.reshape(-1, 1), batch_size=16, steps=watch.steps + 1)


@pytest.mark.parametrize("train", [with_numpy, with_torch, with_jax])
def test_memory_does_not_grow(train, record_property):
    watch = Watch(STEPS)
    train(watch)
    for name, growth in zip(("blocks", "bytes"), watch.check(), strict=True):
        record_property(f"growth {train.__name__}, {name}", growth)


def test_a_leak_would_be_seen():
    watch = Watch(400)
    with_torch(watch, kept=[])
    with pytest.raises(AssertionError):
        watch.check()
