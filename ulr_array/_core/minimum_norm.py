"""No penalty at all: decide the rank, and take the head of least norm.

Let D hold the column norms of A, and AD⁻¹ = U S Vᵀ. Singular values under the cutoff count as
zero, which no choice of units for a feature can change. The heads that fit best then differ by
the null space of the truncated A, and the least of them lies in its row space, the span of AᵀU
over the kept directions. With Q an orthonormal basis of that span, W = QC, and C solves a
problem of full rank. So Q (QᵀAᵀAQ)⁻¹ Qᵀ takes the place of H⁻¹ in the primal route.
"""

from ulr_array._backends import Array, Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.factors import by_qr
from ulr_array._core.primal import solve_primal
from ulr_array._core.ridge import Problem
from ulr_array._core.solution import Solution

# A singular value within this factor of the cutoff makes the rank ambiguous.
AMBIGUITY = 4.0


def rank_cutoff(backend: Backend, spec: BatchSpec) -> float:
    """Well above ε√d, the most that rounding each entry can move a singular value."""
    return float(16 * limits(backend, spec.dtype).eps * spec.width**0.5)


def solve_minimum_norm(problem: Problem, refinements: int) -> Solution:
    backend, spec, a = problem.backend, problem.spec, problem.a
    xp, eps = backend.xp, limits(backend, a.dtype).eps
    fixed = backend.detach(a)
    energy = backend.column_dots(fixed, fixed).mT
    # Some libraries' SVD raises on NaN. The solve below still sees it.
    varies = (energy > 0) & xp.isfinite(energy)
    norms = xp.sqrt(xp.where(varies, energy, xp.ones_like(energy)))
    scaled = xp.where(varies.mT, fixed / norms.mT, xp.zeros_like(norms.mT))
    left, singular, right = xp.linalg.svd(scaled, full_matrices=False)
    singular, cutoff = singular[..., None, :], rank_cutoff(backend, spec)
    kept = singular > cutoff
    margin = AMBIGUITY * max(1.0, eps / limits(backend, spec.dtype).eps)
    unclear = xp.any((singular > cutoff / AMBIGUITY) & (singular < cutoff * margin), axis=-1)
    underflowed = xp.any(~varies.mT & (fixed != 0), axis=(-2, -1))[..., None]

    keep, vary = backend.cast(kept, a.dtype), backend.cast(varies, a.dtype)
    rank = backend.total(keep)
    # Dropped directions fill the spare columns, so that shapes never depend on values.
    spanning = xp.where(kept, a.mT @ left, norms * right.mT)
    basis = xp.linalg.qr(spanning)[0] * keep * vary
    mixes_columns = xp.ones_like(rank)
    if spec.rows >= spec.width:
        # At full rank the features' own axes are a basis, and one that ignores their scales.
        full = rank == backend.total(vary)
        axes = vary * xp.eye(spec.width, dtype=a.dtype, device=backend.device)
        basis, keep = xp.where(full, axes, basis), xp.where(full, vary.mT, keep)
        mixes_columns = backend.cast(~full, a.dtype)
    inner = by_qr(backend, a @ basis, keep.mT, 1 - keep.mT)
    dropped = right.mT * backend.cast(~kept, a.dtype)

    def solve(slope: Array) -> Array:
        # The slope of the truncated problem has nothing along the dropped directions.
        slope = slope - norms * (dropped @ (dropped.mT @ (backend.detach(slope) / norms)))
        return basis @ inner.solve(basis.mT @ slope)

    factor = inner._replace(solve=solve, energy=energy, diagonal=norms * norms)
    solution = solve_primal(problem, factor, refinements)

    # Refinement cannot see a tilt of the basis. Rounding tilts it by ε‖A‖/σ for the least kept
    # singular value σ of A itself, and 1/σ² is at most the sum of ‖D⁻¹V/S‖² over those kept.
    inverse = xp.where(kept, vary * right.mT / (norms * singular), xp.zeros_like(singular))
    tilt = (4 * eps) ** 2 * backend.total(energy) * backend.squared_norm(inverse) * mixes_columns
    # With as many directions as free rows, the fit is exact.
    free_rows = xp.full_like(rank, spec.rows - spec.intercept)
    if problem.root is not None:
        free_rows = free_rows - backend.total(backend.cast(problem.root == 0, a.dtype))
    inexact = backend.cast(rank < free_rows, a.dtype)
    return solution._replace(
        residual=solution.residual * inexact,
        residual_energy=solution.residual_energy * inexact,
        residual_error=solution.residual_error * inexact,
        weight_error=solution.weight_error + tilt * solution.weight_energy,
        inverse_gap=xp.zeros_like(rank),
        trusted=solution.trusted & ~(unclear | underflowed)[..., None],
    )
