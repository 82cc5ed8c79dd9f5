"""What a route returns, and the rounding model behind its error estimate.

An error estimate has two parts. One more step of iterative refinement, computed from the data
and not from the factored matrix, measures the error that the factorisation left. That step is
itself computed with rounding and can be small by chance, so a floor is added: the rounding of
the residual and of the equations, times the gains of `factors`. All sizes are squared norms of
columns, shaped (1, k), and independent errors add.

A well-conditioned problem needs no measurement. Forming and factoring H moves each entry by at
most some tens of roundings of its row's and column's norms, and if even that, times the gains, is
well inside the tolerance, the step is skipped.
"""

from typing import NamedTuple

from ulr_array._backends import Array
from ulr_array._core.dtypes import limits
from ulr_array._core.ridge import Problem

# Noise spread over n entries meets one direction with 1/√n of its norm, if it is spread evenly.
UNEVENNESS = 3.0**2
# Sums of equal terms, as with binary features, round the same way each time and come near this.
FACTOR_ROUNDINGS = 20.0


class Solution(NamedTuple):
    weight: Array  # W
    residual: Array  # R = AW − B
    residual_mean: Array | None  # what recentring took from R; it belongs to the bias
    weight_error: Array
    residual_error: Array
    weight_energy: Array  # of W's columns
    residual_energy: Array
    target_energy: Array  # of B's columns
    feature_energy: Array  # of A's columns, (d, 1)
    diagonal: Array  # of the system that was solved
    inverse_gap: Array  # at α = 0, about 1/σ² for the least singular value of column-scaled A
    trusted: Array


def term_energy(
    problem: Problem, feature_energy: Array, target_energy: Array, weight: Array
) -> Array:
    """The size of the terms that AW − B sums, before they cancel."""
    terms = problem.rounded_energy(feature_energy.mT, problem.features) @ (weight * weight)
    return terms + problem.rounded_energy(target_energy, problem.targets)


def residual_level(problem: Problem) -> float:
    """The rounding of AW − B over `term_energy`: each term is rounded, then d are summed."""
    eps = limits(problem.backend, problem.a.dtype).eps
    return float((eps * (1 + problem.spec.width**0.5 / 6)) ** 2)


def plainly_accurate(problem: Problem, *errors_and_sizes: tuple[Array, Array]) -> bool:
    """Whether each column's error is within half the tolerance. Reads on the host."""
    backend = problem.backend
    allowed = (limits(backend, problem.spec.dtype).tolerance / 2) ** 2
    (error, size), (other_error, other_size) = errors_and_sizes
    return not backend.anywhere(
        ~((error <= allowed * size) & (other_error <= allowed * other_size))
    )
