"""The d × d solve of a stateful step, and the least diagonal that keeps it accurate.

Rounding moves entry (i, j) of Σ by a few ε·√(Σ_ii Σ_jj). With t on the diagonal, that moves the
solution by at most a few ε·√(tr Σ · max Σ_ii)/t of itself.
"""

from ulr_array._accuracy.error_estimate import Estimator
from ulr_array._accuracy.moments import leave_out_constants
from ulr_array._backends import Array, Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.ridge import solve_weight

_ROUNDINGS = 5.0


def _rounding_over_tolerance(backend: Backend, spec: BatchSpec, variance: Array) -> float:
    return _ROUNDINGS * limits(backend, variance.dtype).eps / limits(backend, spec.dtype).tolerance


def least_diagonal(backend: Backend, spec: BatchSpec, variance: Array) -> Array:
    """With which `solve` is accurate, for any matrix that has this diagonal."""
    xp = backend.xp
    reach = xp.sqrt(xp.sum(variance)) * xp.sqrt(xp.max(variance))
    return 2 * _rounding_over_tolerance(backend, spec, variance) * reach


def solve(
    backend: Backend,
    spec: BatchSpec,
    matrix: Array,
    variance: Array,
    diagonal: Array,
    least: Array,
    rhs: Array,
) -> tuple[Array, Array]:
    """(matrix + diagonal·I)⁻¹ rhs, and whether it meets the bound.

    `variance` is the matrix's own diagonal, and `least` is `least_diagonal` of that.
    """
    solution, factor = solve_weight(
        backend, matrix + 0, rhs, leave_out_constants(backend, variance, diagonal)
    )
    assured = factor.succeeded[0, 0] & (diagonal >= least / 2) & (diagonal > 0)
    if backend.is_known_true(assured):
        return solution, assured
    estimator = Estimator.of(backend, factor, lambda step, _, dots: dots(step, step), solution)
    noise = _rounding_over_tolerance(backend, spec, variance) ** 2 * backend.xp.max(variance)
    return solution, assured | (estimator.is_trusted() & (estimator.gains * noise <= 1))[0, 0]
