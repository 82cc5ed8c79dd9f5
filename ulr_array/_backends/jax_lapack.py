"""Cholesky for JAX on a CPU, in pieces so small that OpenBLAS does not wake its threads.

JAX factorises and solves through SciPy's OpenBLAS, whose idle threads spin for a tenth of a second
and take cores from XLA's products. A compiled program cannot limit them. So only small blocks go
to LAPACK, and the rest of the work is products, as in LAPACK's own recursive algorithms.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from ulr_array._backends.arrays import Array

LARGEST = 512  # beyond it, the pieces take longer to compile than the threads cost
# OpenBLAS has one thread up to this order, and for a right-hand side with fewer entries than this.
_BLOCK, _ENTRIES = 128, 1024


def cholesky(matrix: Array) -> Array:
    if len(matrix) <= _BLOCK:
        return jnp.linalg.cholesky(matrix, symmetrize_input=False)
    half = len(matrix) // 2
    first = cholesky(matrix[:half, :half])
    below = solve(first, matrix[half:, :half].T).T
    last = cholesky(matrix[half:, half:] - below @ below.T)
    return jnp.block([[first, jnp.zeros_like(below.T)], [below, last]])


def solve(lower: Array, rhs: Array, transposed: bool = False) -> Array:
    """L⁻¹·rhs, or L⁻ᵀ·rhs."""
    n, k = rhs.shape
    if n * k < _ENTRIES:
        return solve_triangular(lower, rhs, trans=int(transposed), lower=True)
    if n <= _BLOCK:
        width = (_ENTRIES - 1) // n
        groups = jnp.pad(rhs, ((0, 0), (0, -k % width))).reshape(n, -1, width).swapaxes(0, 1)
        solved = jax.lax.map(lambda group: solve(lower, group, transposed), groups)
        return solved.swapaxes(0, 1).reshape(n, -1)[:, :k]
    half = n // 2
    first, below, last = lower[:half, :half], lower[half:, :half], lower[half:, half:]
    if transposed:
        bottom = solve(last, rhs[half:], True)
        return jnp.concat([solve(first, rhs[:half] - below.T @ bottom, True), bottom])
    top = solve(first, rhs[:half])
    return jnp.concat([top, solve(last, rhs[half:] - below @ top)])
