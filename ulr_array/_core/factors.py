"""Factorisations of H = XᵀX + diagonal, and how much each amplifies rounding."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ulr_array._backends import Array, Backend
from ulr_array._core.dtypes import limits
from ulr_array._core.probes import probe_matrix

PROBES = 4


class Factor(NamedTuple):
    solve: Callable[[Array], Array]  # applies H⁻¹
    energy: Array  # squared column norms of X, (n, 1)
    diagonal: Array  # of H, (n, 1); 1 beside a column that is known to be zero and is left out
    succeeded: Array  # (1, 1)
    squares_condition: bool  # whether H was formed, and rounded, on the way


class Gains(NamedTuple):
    """Estimates, each (1, 1), for noise of column sizes D and Ĥ, H scaled to a unit diagonal."""

    noise: Array  # ‖H⁻¹D‖², from noise in the equations to the solution
    data: Array  # ‖H⁻¹Xᵀ‖², from noise in the data to the solution
    condition: Array  # tr Ĥ⁻¹
    trusted: Array  # whether the factor is close enough to H for refinement to measure errors


def by_cholesky(backend: Backend, gram: Array, energy: Array, diagonal: Array | float) -> Factor:
    lower, succeeded = backend.cholesky(backend.add_to_diagonal(gram, diagonal))
    return Factor(
        partial(backend.cholesky_solve, lower), energy, energy + diagonal, succeeded, True
    )


def by_qr(backend: Backend, x: Array, energy: Array, diagonal: Array | float) -> Factor:
    """The R of [X; √diagonal] has RᵀR = H, with the conditioning of X and not its square."""
    xp = backend.xp
    identity = xp.eye(x.shape[-1], dtype=x.dtype, device=backend.device)
    diagonal = diagonal + xp.zeros_like(energy)
    # The inner `where` keeps the derivative of the root finite at zero.
    roots = xp.where(
        diagonal == 0, diagonal, xp.sqrt(xp.where(diagonal == 0, energy + 1, diagonal))
    )
    upper = xp.linalg.qr(xp.concat([x, roots * identity], axis=-2))[1]
    lower, succeeded = backend.invertible(upper.mT)
    return Factor(
        partial(backend.cholesky_solve, lower), energy, energy + diagonal, succeeded, False
    )


def solve_with_probes(
    backend: Backend, factor: Factor, rhs: Array, energy: Array, penalty: Array | float
) -> tuple[Array, Gains]:
    """H⁻¹·rhs, and the gains for noise whose squared size in each equation is `energy`.

    The gains come from a few more right-hand sides, D·P, where the rows of P look random and
    have a mean squared norm of 1.
    """
    xp, k = backend.xp, rhs.shape[-1]
    probes = xp.sqrt(energy) * backend.constant(probe_matrix, rhs.shape[-2], PROBES, rhs.dtype)
    solved = factor.solve(xp.concat([rhs, probes], axis=-1))
    probed = backend.detach(solved[..., k:])
    return solved[..., :k], _measure_gains(backend, factor, probed, energy + penalty)


def _measure_gains(backend: Backend, factor: Factor, probed: Array, diagonal: Array) -> Gains:
    """Read the gains from `probed` = H⁻¹DP and the diagonal of H.

    The norm g_j of row j of `probed` estimates that of H⁻¹D. With h_j² the diagonal of H,
    h_j·g_j estimates the norm of row j of Ĥ⁻¹, which bounds its diagonal entry. Summing gives
    tr Ĥ⁻¹, and summing g_j/h_j gives tr H⁻¹ ≥ ‖H⁻¹Xᵀ‖² without the columns that are zero.

    A rounded Ĥ is wrong by about ε√n in norm, so a Cholesky factor contracts errors while
    ε√n‖Ĥ⁻¹‖ < 1. A QR factor needs only the square root of ‖Ĥ⁻¹‖ in its place.
    """
    xp, n = backend.xp, probed.shape[-2]
    precision = limits(backend, probed.dtype)
    squares = backend.column_dots(probed.mT, probed.mT).mT
    scaled = squares * diagonal
    row_norms = xp.sqrt(scaled)
    slack = 0.1 / (precision.eps * n**0.5)
    trusted = backend.total(scaled) < min(slack ** (2 if factor.squares_condition else 4), 1e300)
    return Gains(
        noise=backend.total(squares),
        data=backend.total(row_norms / (diagonal + precision.tiny)),
        condition=backend.total(row_norms),
        trusted=trusted & factor.succeeded,
    )
