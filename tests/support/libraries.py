"""Calling the public functions on any library, with NumPy arrays going in and coming out."""

import dataclasses
import functools
import os

import array_api_strict
import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import ulr_array as ulr
import ulr_reference
from ulr_array._backends import backend_of

# Small CPU tensors go through NumPy unless the library is "torch-native".
NAMES = [
    "numpy",
    "torch",
    "torch-native",
    "strict",
    "jax",
    "jax-jit",
    "cupy",
    "torch:cuda",
    "jax:gpu",
]
EXAMPLES = int(os.environ.get("ULR_TEST_EXAMPLES", "30"))


def open_library(name):
    if name == "strict":  # on a device that refuses to mix with the default one
        placed = array_api_strict.asarray(0, device=array_api_strict.Device("device1"))
        return Library(name, backend_of({"x": placed}))
    try:
        return Library(name, ulr.get_backend(name.partition("-")[0]))
    except (ImportError, ValueError):
        if name not in ("cupy", "torch:cuda", "jax:gpu") or os.environ.get("ULR_TEST_GPU"):
            raise
        pytest.skip(f"{name} needs a GPU and its library")


@functools.lru_cache(typed=True)
def _jitted(**fixed):
    return jax.jit(lambda arrays: ulr.reduced_objective(**arrays, **fixed))


@dataclasses.dataclass
class Library:
    name: str
    backend: ulr.Backend

    @property
    def traced(self):
        return self.name == "jax-jit"

    def put(self, x):
        if isinstance(x, ulr_reference.Head | ulr.Head):
            return ulr.Head(self.put(x.weight), self.put(x.bias))
        return self.backend.asarray(x) if isinstance(x, np.ndarray) else x

    def get(self, x):
        return jax.tree.map(self.backend.to_numpy, x)

    def solve(self, z, y, **options):
        """`reduced_objective`. Under jit every array, and the ridge, is traced."""
        options = {
            name: self.put(x) for name, x in {"features": z, "targets": y, **options}.items()
        }
        if not self.traced:
            return self.get(ulr.reduced_objective(**options))
        traced = {
            name: options.pop(name)
            for name, x in list(options.items())
            if isinstance(x, jax.Array | ulr.Head | list) or (name == "ridge" and x != 0)
        }
        return self.get(_jitted(**options)(traced))

    def fit(self, z, y, **options):
        options = {name: self.put(x) for name, x in options.items()}
        return self.get(ulr.fit_head(self.put(z), self.put(y), **options))

    def for_all(self, **strategies):
        """Run the decorated property now: seeded, and with fewer examples where each compiles."""
        examples = max(3, EXAMPLES // 10) if self.name.startswith("jax") else EXAMPLES
        quick = settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            suppress_health_check=[HealthCheck.too_slow, HealthCheck.nested_given],
        )
        return lambda check: quick(given(**strategies)(check))()


def assert_close(found, expected, tolerance, scale=0.0):
    """In relative Frobenius norm, as the contract measures; `scale` serves answers near zero."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= tolerance * (np.linalg.norm(expected) + scale)


def assert_same(found, expected, tolerance=1e-9, scale=1e-3):
    assert np.all(found.reliable)
    for name in ("value", "data_loss", "grad"):
        assert_close(getattr(found, name), getattr(expected, name), tolerance, scale)
    assert_close(found.head.weight, expected.head.weight, tolerance, scale)
    assert_close(found.head.bias, expected.head.bias, tolerance, scale + 1)
