"""Cholesky through SciPy's LAPACK, since NumPy widens float32 and has no triangular solve."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from ulr_array._backends.blas_threads import SCIPY_POOL
from ulr_array._backends.standard import Array

_POTRF = {"f": lapack.spotrf, "d": lapack.dpotrf}
_POTRS = {"f": lapack.spotrs, "d": lapack.dpotrs}
_TRSM = {"f": blas.strsm, "d": blas.dtrsm}

# Above this many operations a factorisation gains more from threads than their spinning costs.
_WORTH_THREADS = 4e9
_MANY_COLUMNS = 32  # from which solving the transposed system is the faster


def _threads(operations: float) -> AbstractContextManager[None]:
    return nullcontext() if operations > _WORTH_THREADS else SCIPY_POOL


def _tasks(x: Array) -> Any:
    return itertools.product(*map(range, x.shape[:-2]))


def _by_columns(lower: Array) -> tuple[Array, bool]:
    """A view in LAPACK's order, and whether the triangle is still its lower one."""
    return (lower, True) if lower.flags.f_contiguous else (lower.T, False)


def cholesky(owned: Array) -> tuple[Array, Array]:
    in_place = owned.flags.c_contiguous or owned.mT.flags.c_contiguous
    lower, potrf = owned if in_place else owned.copy(), _POTRF[owned.dtype.char]
    with _threads(lower.shape[-1] ** 3 / 3):
        succeeded = [
            not potrf(*_by_columns(lower[task]), clean=False, overwrite_a=True)[1]
            for task in _tasks(lower)
        ]
    return lower, np.array(succeeded).reshape(*lower.shape[:-2], 1, 1)


def _solve(lower: Array, rhs: Array) -> Array:
    triangle, is_lower = _by_columns(lower)
    if rhs.shape[1] < _MANY_COLUMNS:
        return _POTRS[lower.dtype.char](triangle, rhs, is_lower)[0]
    trsm, options = _TRSM[lower.dtype.char], {"side": 1, "lower": is_lower}
    half = trsm(1, triangle, rhs.T, trans_a=is_lower, **options)
    return trsm(1, triangle, half, trans_a=not is_lower, overwrite_b=True, **options).T


def cholesky_solve(lower: Array, rhs: Array) -> Array:
    with _threads(2 * lower.shape[-1] ** 2 * rhs.shape[-1]):
        if lower.ndim == 2:
            return _solve(lower, rhs)
        solution = np.empty(rhs.shape, rhs.dtype)
        for task in _tasks(lower):
            solution[task] = _solve(lower[task], rhs[task])
    return solution
