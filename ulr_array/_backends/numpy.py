"""NumPy, with SciPy's LAPACK for the factorisations that NumPy lacks or widens to float64."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat.numpy
import numpy as np
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController

from ulr_array._backends.standard import Array, Backend

_POTRF = {"f": lapack.spotrf, "d": lapack.dpotrf}
_POTRS = {"f": lapack.spotrs, "d": lapack.dpotrs}

# Above this many operations a factorisation gains more from threads than their spinning costs.
_WORTH_THREADS = 4e9
_thread_limit = threading.Lock()


@functools.cache
def _scipy_pools() -> list[Any]:
    pools = ThreadpoolController().select(internal_api="openblas").lib_controllers
    # A lone pool is shared with NumPy, so nothing competes with it.
    return [pool for pool in pools if len(pools) > 1 and "numpy" not in pool.filepath]


@contextmanager
def _lapack_threads(operations: float) -> Iterator[None]:
    """Keep SciPy's OpenBLAS on one thread for small work.

    The NumPy and SciPy wheels each bring an OpenBLAS whose idle threads spin. Once both pools
    are awake they fight for the cores, and every call is ten times slower.
    """
    # If another thread holds the lock, the limit is already in force.
    if operations > _WORTH_THREADS or not _thread_limit.acquire(blocking=False):
        yield
        return
    counts = []
    try:
        for pool in _scipy_pools():
            counts.append((pool, pool.get_num_threads()))
            pool.set_num_threads(1)
        yield
    finally:
        for pool, count in counts:
            pool.set_num_threads(count)
        _thread_limit.release()


class NumPyBackend(Backend):
    def to_numpy(self, x: Array) -> np.ndarray[Any, Any]:
        return np.asarray(x)

    @property
    def has_float64(self) -> bool:
        return True

    def column_dots(self, x: Array, y: Array) -> Array:
        return np.einsum("...ij,...ij->...j", x, y)[..., None, :]

    def total(self, x: Array) -> Array:
        return np.add.reduce(x, axis=(-2, -1), keepdims=True)

    def squared_norm(self, x: Array) -> Array:
        flat = x.reshape(*x.shape[:-2], 1, -1)
        return flat @ flat.mT

    def diagonal(self, x: Array) -> Array:
        return x.diagonal(0, -2, -1)[..., None].copy()

    def add_to_diagonal(self, owned: Array, amount: Array | float) -> Array:
        np.einsum("...ii->...i", owned)[..., None] += amount
        return owned

    def cholesky(self, owned: Array) -> tuple[Array, Array]:
        # The transpose of a C-ordered lower triangle is LAPACK's upper one: no copy is made.
        lower = np.ascontiguousarray(owned)
        succeeded = np.empty((*lower.shape[:-2], 1, 1), dtype=bool)
        potrf = _POTRF[lower.dtype.char]
        with _lapack_threads(lower.shape[-1] ** 3 / 3):
            for task in np.ndindex(lower.shape[:-2]):
                succeeded[task] = potrf(lower[task].T, clean=False, overwrite_a=True)[1] == 0
        return lower, succeeded

    def cholesky_solve(self, lower: Array, rhs: Array) -> Array:
        solution = np.empty(rhs.shape, rhs.dtype)
        potrs = _POTRS[lower.dtype.char]
        with _lapack_threads(2 * lower.shape[-1] ** 2 * rhs.shape[-1]):
            for task in np.ndindex(lower.shape[:-2]):
                solution[task] = potrs(lower[task].T, rhs[task])[0]
        return solution


_BACKEND = NumPyBackend("numpy", array_api_compat.numpy, "cpu")


def for_array(x: Array) -> Backend:
    return _BACKEND


def for_device(device: str | None) -> Backend:
    if device not in (None, "cpu"):
        raise ValueError(f"NumPy has no device {device!r}; use 'numpy'")
    return _BACKEND


def devices() -> list[str]:
    return ["cpu"]
