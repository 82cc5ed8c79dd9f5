"""NumPy, with the short cuts that make its small calls cheap."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np

from ulr_array._backends import numpy_lapack
from ulr_array._backends.blas_threads import EVERY_POOL, SCIPY_POOL
from ulr_array._backends.standard import Array, Backend, Result

_FEW_ENTRIES = 1 << 16  # strided dot products are quick while they stay in the cache
_LONG_ROW = 8192  # the length of NumPy's buffers
# Up to this many multiplications OpenBLAS reads a product's factors in place, without packing
# them. That is twice as fast for a thin one, and for a few such pieces it beats waking threads.
_UNPACKED, _MOST_PIECES = 10**6, 10


def _threads(work: float) -> AbstractContextManager[None]:
    """A small product gains less from a second core than it costs to move its data there."""
    return EVERY_POOL if _UNPACKED < work < _MOST_PIECES * _UNPACKED else nullcontext()


def _tiled(x: Array, row: Array) -> tuple[Array, Array] | None:
    """Views with rows so long that NumPy broadcasts at full speed, which is 2 to 4 times more."""
    if x.size < _LONG_ROW or x.ndim != 2 or len(row) != 1 or not x.flags.c_contiguous:
        return None
    copies = math.gcd(len(x), 1 << (_LONG_ROW // x.shape[1]).bit_length())
    return x.reshape(len(x) // copies, -1), row.repeat(copies, axis=0).reshape(-1)


@functools.lru_cache(maxsize=32)
def _remembered(make: Callable[..., Array], *key: Any) -> Array:
    return make(NUMPY, *key)


def _ones(backend: Backend, n: int, dtype: Any) -> Array:
    return np.ones((n, 1), dtype)


class NumPyBackend(Backend):
    def to_numpy(self, x: Array) -> np.ndarray[Any, Any]:
        return np.asarray(x)

    @property
    def has_float64(self) -> bool:
        return True

    def iterate(
        self,
        step: Callable[[Result], Result],
        state: Result,
        unfinished: Callable[[Result], Array],
        limit: int,
        may_read: bool,
    ) -> Result:
        small = cast(Any, state)[0].size <= _FEW_ENTRIES
        with SCIPY_POOL if small else nullcontext():  # once, instead of in every step
            return super().iterate(step, state, unfinished, limit, may_read)

    def constant(self, make: Callable[..., Array], *key: Any) -> Array:
        return _remembered(make, *key)

    def subtract(self, x: Array, row: Array) -> Array:
        tiled = _tiled(x, row)
        return x - row if tiled is None else (tiled[0] - tiled[1]).reshape(x.shape)

    def subtract_from(self, owned: Array, x: Array) -> Array:
        view, x = _tiled(owned, x) or (owned, x)
        view -= x
        return owned

    def matmul(self, tall: Array, thin: Array) -> Array:
        pieces = tall.size * thin.shape[-1] // _UNPACKED + 1
        if not (1 < pieces <= _MOST_PIECES and tall.ndim == thin.ndim == 2):
            return tall @ thin
        by_rows, thin = tall.flags.c_contiguous, np.ascontiguousarray(thin)
        length = len(tall if by_rows else thin)
        step = -(-length // pieces)
        parts = [slice(start, start + step) for start in range(0, length, step)]
        if by_rows:
            return np.concatenate([tall[part] @ thin for part in parts])
        return functools.reduce(np.add, (tall[:, part] @ thin[part] for part in parts))

    def gram(self, x: Array) -> Array:
        with _threads(x.size * x.shape[-1] / 4):
            return (x.mT @ x).mT  # it is symmetric, and LAPACK factors this order a third faster

    def matmul_over(self, owned: Array, x: Array, y: Array) -> Array:
        with _threads(x.size * y.shape[-1]):
            return np.matmul(x, y, out=owned if owned.flags.c_contiguous else None)

    def cosines(self, x: Array, y: Array, size: float) -> Array:
        # NumPy's cosine has one thread, so share out blocks of rows that stay in the cache.
        out, rows = np.empty((len(x), y.shape[1]), x.dtype), max(16, _FEW_ENTRIES // y.shape[1])
        starts = range(0, len(x), rows)
        count = max(1, min(EVERY_POOL.threads(), len(starts) // 4))

        def fill(share: int) -> None:
            with np.errstate(all="ignore"):
                for start in starts[share::count]:
                    block = np.matmul(x[start : start + rows], y, out=out[start : start + rows])
                    np.multiply(np.cos(block, out=block), size, out=block)

        with EVERY_POOL, ThreadPoolExecutor(count) as pool:
            others = pool.map(fill, range(1, count))
            fill(0)
            list(others)
        return out

    def quiet_threads(self) -> AbstractContextManager[Any]:
        return EVERY_POOL

    def take_rows(self, x: Array, indices: Array) -> Array:
        return np.asarray(x)[indices]  # `take` would first copy a whole array that is not C-ordered

    def column_dots(self, x: Array, y: Array) -> Array:
        if x.size <= _FEW_ENTRIES:
            return np.vecdot(x.mT, y.mT)[..., None, :]
        return np.einsum("...ij,...ij->...j", x, y)[..., None, :]

    def anywhere(self, condition: Array) -> bool:
        return bool(np.count_nonzero(condition))

    def is_known_true(self, condition: Array) -> bool:
        return bool(condition)

    def row_sums(self, x: Array) -> Array:
        return x @ _remembered(_ones, x.shape[-1], x.dtype)  # several times faster than a sum

    def inner(self, x: Array, y: Array) -> Array:
        return np.vdot(x, y).reshape(1, 1) if x.ndim == y.ndim == 2 else self.total(x * y)

    def total(self, x: Array) -> Array:
        return np.add.reduce(x, axis=(-2, -1), keepdims=True)

    def squared_norm(self, x: Array) -> Array:
        flat = (x.T if x.ndim == 2 and x.flags.f_contiguous else x).reshape(*x.shape[:-2], 1, -1)
        return flat @ flat.mT

    def diagonal(self, x: Array) -> Array:
        return x.diagonal(0, -2, -1)[..., None].copy()

    def add_to_diagonal(self, owned: Array, amount: Array | float) -> Array:
        if owned.ndim == 2 and owned.flags.forc:
            owned.reshape(-1, 1, order="A")[:: len(owned) + 1] += amount
        else:
            np.einsum("...ii->...i", owned)[..., None] += amount
        return owned

    def cholesky(self, owned: Array) -> tuple[Array, Array]:
        return numpy_lapack.cholesky(owned)

    def cholesky_solve(self, lower: Array, rhs: Array) -> Array:
        return numpy_lapack.cholesky_solve(lower, rhs)


# NumPy follows the standard by itself, and array-api-compat's wrappers cost time on small arrays.
NUMPY = NumPyBackend("numpy", np, "cpu")


def for_device(device: str | None) -> Backend:
    if device not in (None, "cpu"):
        raise ValueError(f"NumPy has no device {device!r}; use 'numpy'")
    return NUMPY


def devices() -> list[str]:
    return ["cpu"]
