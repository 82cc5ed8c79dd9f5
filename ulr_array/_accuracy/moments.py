"""The ridge head of a set of moments: (Σ + λI) W = C.

The rows are gone, so the error cannot be measured by refinement. It is bounded beforehand, as in
`squared.solution`: forming and factoring Σ moves each entry by a few roundings of its row's and
column's sizes, and the factor's gain carries that to the head.
"""

from typing import NamedTuple

from ulr_array._accuracy.bound import Bound, underflow_error
from ulr_array._backends import Array, Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.factors import by_cholesky, solve_with_probes
from ulr_array._core.minimum_norm import AMBIGUITY, rank_cutoff
from ulr_array._core.moments import Moments, about_origin
from ulr_array._core.solution import FACTOR_ROUNDINGS
from ulr_array._core.spectral import by_spectrum


class Solved(NamedTuple):
    weight: Array  # (d, k)
    bias: Array  # (1, k)
    reliable: Array  # (1, 1)


def solve_moments(
    backend: Backend, plan: tuple[BatchSpec, bool], stats: Moments, ridge: Array | float
) -> Solved:
    """The plan is the layout, and whether to decide the rank, which needs `ridge` to be 0."""
    xp, (spec, decide_rank) = backend.xp, plan
    stats = stats if spec.intercept else about_origin(stats)
    dtype, total = stats.covariance.dtype, backend.total
    precision, bound = limits(backend, dtype), Bound.of(backend, spec, dtype)
    energy, tilt = backend.detach(backend.diagonal(stats.covariance)), 0.0
    if not isinstance(ridge, float):
        ridge = xp.reshape(backend.cast(ridge, dtype), (1, 1))
    if decide_rank:
        factor, tilt = by_spectrum(backend, spec, stats.covariance)
    else:
        # A constant feature is left out of the rank, and its weight is zero whatever is added.
        diagonal = ridge + backend.cast(energy + ridge == 0, dtype)
        factor = by_cholesky(backend, stats.covariance + 0, energy, diagonal)
    weight, gains = solve_with_probes(backend, factor, stats.cross_covariance, energy, ridge)
    z, y = stats.feature_mean[None, :], stats.target_mean[None, :]

    # Merging rounds the means, and so the spread between them.
    terms = total((energy.mT + z * z) @ (weight * weight) + stats.target_variance + y * y)
    size = backend.squared_norm(weight)
    error = gains.noise * (FACTOR_ROUNDINGS * precision.eps) ** 2 * terms + tilt * size
    error = error + underflow_error(backend, factor.diagonal, size)
    stiffness = total(energy) / spec.width + ridge + precision.tiny
    target_size = xp.sum(stats.target_variance)
    scale = (target_size / stiffness) * (total(energy) / stiffness) + size
    nothing_to_fit = (size == 0) & ((total(energy) == 0) | (target_size == 0))
    accurate = bound.met(size, error) | bound.about_zero(size, error, scale) | nothing_to_fit
    reliable = accurate & gains.trusted & (size + terms < bound.ceiling) & (stats.total_weight > 0)
    if not decide_rank:
        plainly_full = gains.condition * (4 * AMBIGUITY * rank_cutoff(backend, spec)) ** 2 < 1
        reliable = reliable & ((plainly_full & (ridge == 0)) | (ridge > 0))
    return Solved(weight, y - z @ weight, reliable)


def solve_checked(
    backend: Backend, spec: BatchSpec, stats: Moments, ridge: Array | float
) -> Solved:
    """`solve_moments`, deciding the rank if need be. Reads on the host."""
    solved = backend.run(solve_moments, (spec, False), stats, ridge)
    if backend.anywhere(~solved.reliable) and ridge == 0:
        return backend.run(solve_moments, (spec, True), stats, ridge)
    return solved
