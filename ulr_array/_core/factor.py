"""A factorised matrix H = Σ + λI, and the way to get one without forming Σ."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import array_api_extra as xpx

from ulr_array._backends import Array, Backend
from ulr_array._core.sample import safe_sqrt


class Factor(NamedTuple):
    solve: Callable[[Array], Array]  # applies H⁻¹
    variance: Array  # the diagonal of Σ, (n, 1)
    ridge: Array | float  # what was added to it; 1 beside a constant column that is left out
    succeeded: Array  # (1, 1)
    squares_condition: bool = True  # whether Σ was formed, and rounded, on the way
    # If it decided the rank: the squared relative error that rounding the kept span may cause.
    tilt: Array | None = None


def column_variances(backend: Backend, x: Array, m: int) -> Array:
    """The diagonal of XᵀX/m, (columns, 1), detached."""
    x = backend.detach(x)
    return backend.column_dots(x, x).mT / m


def factorise_by_qr(backend: Backend, x: Array, m: int, ridge: Array | float) -> Factor:
    """For Σ = XᵀX/m. The R of [X/√m; √λ] has RᵀR = H, and the conditioning of X, not its square."""
    xp, variance = backend.xp, column_variances(backend, x, m)
    roots = safe_sqrt(backend, m * ridge + xp.zeros_like(variance))
    stacked = xp.concat([x, xpx.create_diagonal(roots[..., 0], xp=xp)], axis=-2)
    return factor_of_triangle(backend, backend.qr_triangle(stacked) / m**0.5, variance, ridge)


def factor_of_triangle(backend: Backend, R: Array, variance: Array, ridge: Array | float) -> Factor:
    """For H = RᵀR."""
    lower, succeeded = backend.invertible(R.mT)
    return Factor(partial(backend.cholesky_solve, lower), variance, ridge, succeeded, False)
