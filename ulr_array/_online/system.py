"""The d × d solve of a stateful step, and the least diagonal that keeps it accurate.

Rounding moves entry (i, j) of Σ by a few ε·√(Σ_ii Σ_jj). With t on the diagonal, that moves the
solution by at most a few ε·√(tr Σ · max Σ_ii)/t of itself.
"""

from ulr_array._backends import Array, Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.factors import by_cholesky, solve_with_probes

_ROUNDINGS = 5.0


def _rounding_over_tolerance(backend: Backend, spec: BatchSpec, energy: Array) -> float:
    return _ROUNDINGS * limits(backend, energy.dtype).eps / limits(backend, spec.dtype).tolerance


def least_diagonal(backend: Backend, spec: BatchSpec, energy: Array) -> Array:
    """With which `solve` is accurate, for any matrix that has this diagonal."""
    xp = backend.xp
    reach = xp.sqrt(xp.sum(energy)) * xp.sqrt(xp.max(energy))
    return 2 * _rounding_over_tolerance(backend, spec, energy) * reach


def solve(
    backend: Backend,
    spec: BatchSpec,
    matrix: Array,
    energy: Array,
    diagonal: Array,
    least: Array,
    rhs: Array,
) -> tuple[Array, Array]:
    """(matrix + diagonal·I)⁻¹ rhs, and whether it meets the bound.

    `energy` is the matrix's own diagonal, and `least` is `least_diagonal` of that.
    """
    xp = backend.xp
    # A constant feature has no slope, so it stays put whatever is added.
    added = diagonal + backend.cast(energy + diagonal == 0, energy.dtype)
    factor = by_cholesky(backend, matrix + 0, energy, added)
    assured = factor.succeeded[0, 0] & (diagonal >= least / 2) & (diagonal > 0)
    if backend.is_known_true(assured):
        return factor.solve(rhs), assured
    solution, gains = solve_with_probes(backend, factor, rhs, energy, diagonal)
    error = _rounding_over_tolerance(backend, spec, energy) ** 2 * gains.noise * xp.max(energy)
    return solution, assured | (gains.trusted & (error <= 1))[0, 0]
