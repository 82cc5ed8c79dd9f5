"""The head of least norm when only G = AᵀA is known: from moments, or among workers.

With D the column norms of A, let D⁻¹GD⁻¹ = V S² Vᵀ. Rounding hides singular values under about
√(εd), so the cutoff is never below a multiple of that. X = D⁻¹V S⁻² VᵀD⁻¹, over the directions
kept, gives one best fit. The others differ from it by the span of D⁻¹V over those dropped, and
with Π projecting that span away, ΠXΠ gives the least.
"""

from typing import NamedTuple

from ulr_array._backends import Array, Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.factors import Factor
from ulr_array._core.minimum_norm import AMBIGUITY, rank_cutoff
from ulr_array._core.primal import solve_primal
from ulr_array._core.ridge import Problem
from ulr_array._core.solution import Solution


class Spectral(NamedTuple):
    factor: Factor  # it has not succeeded if the rank is ambiguous
    tilt: Array  # the squared relative error in the head from rounding the dropped span


def by_spectrum(backend: Backend, spec: BatchSpec, gram: Array) -> Spectral:
    xp, eps = backend.xp, limits(backend, gram.dtype).eps
    fixed = backend.detach(gram)
    energy = backend.diagonal(fixed)
    varies = (energy > 0) & xp.isfinite(energy)
    norms = xp.sqrt(xp.where(varies, energy, xp.ones_like(energy)))
    scaled = (xp.tril(fixed) + xp.tril(fixed, k=-1).mT) / norms / norms.mT
    # Some libraries' eigh raises on NaN. The right-hand side still holds it.
    squares, vectors = xp.linalg.eigh(xp.where(xp.isfinite(scaled), scaled, xp.zeros_like(norms)))
    squares = squares[..., None, :]
    cutoff = max(rank_cutoff(backend, spec), 8 * (eps * spec.width) ** 0.5)
    kept = squares > cutoff**2
    unclear = (squares > (cutoff / AMBIGUITY) ** 2) & (squares < (cutoff * AMBIGUITY) ** 2)

    keep, vary = backend.cast(kept, gram.dtype), backend.cast(varies, gram.dtype)
    directions = vectors / norms
    # Eigenvalues ascend, so the dropped directions come first and QR keeps their span.
    dropped = xp.linalg.qr(directions)[0] * (1 - keep)
    inverse = vary * directions * (keep / xp.where(kept, squares, xp.ones_like(squares)))
    mixes_columns = backend.cast(backend.total(keep) < backend.total(vary), gram.dtype)

    def project(x: Array) -> Array:
        return vary * (x - mixes_columns * (dropped @ (dropped.mT @ x)))

    def solve(rhs: Array) -> Array:
        solved = project(inverse @ (directions.mT @ project(rhs)))
        return backend.refuse_derivative(solved, gram) if backend.is_tracked(gram) else solved

    tilt = (4 * eps) ** 2 * backend.total(energy) * backend.squared_norm(inverse) * mixes_columns
    return Spectral(Factor(solve, energy, norms * norms, backend.everywhere(~unclear), True), tilt)


def solve_spectral(problem: Problem, refinements: int) -> Solution:
    backend = problem.backend
    factor, tilt = by_spectrum(
        backend, problem.spec, backend.all_reduce_sum(backend.gram(problem.a))
    )
    solution = solve_primal(problem, factor, refinements)
    return solution._replace(
        weight_error=solution.weight_error + tilt * solution.weight_energy,
        inverse_gap=backend.xp.zeros_like(tilt),
    )
