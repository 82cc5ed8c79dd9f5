"""What a route returns, and the rounding model behind its error estimate.

An error estimate has two parts. One more step of iterative refinement, computed from the data
and not from the factored matrix, measures the error that the factorisation left. That step is
itself computed with rounding and can be small by chance, so a floor is added: the rounding of
the residual and of the equations, times the gains of `factors`. All sizes are squared norms of
columns, shaped (1, k), and independent errors add.
"""

from typing import NamedTuple

from ulr_array._backends import Array
from ulr_array._maths.dtypes import limits
from ulr_array._maths.squared.problem import Problem

STEP_MARGIN = 2.0**2
# Noise spread over n entries meets one direction with 1/√n of its norm, if it is spread evenly.
UNEVENNESS = 3.0**2


class Solution(NamedTuple):
    weight: Array  # W
    residual: Array  # R = AW − B
    residual_mean: Array | None  # what recentring took from R; it belongs to the bias
    weight_error: Array
    residual_error: Array
    target_energy: Array  # of B's columns
    feature_energy: Array  # of A's columns, (d, 1)
    inverse_gap: Array  # at α = 0, about 1/σ² for the least singular value of column-scaled A
    trusted: Array


def residual_rounding(
    problem: Problem, feature_energy: Array, target_energy: Array, weight: Array
) -> Array:
    """The rounding of AW − B: each of its terms is rounded, and then d of them are summed."""
    level = limits(problem.backend, weight.dtype).eps * (1 + problem.layout.width**0.5 / 6)
    terms = problem.rounded_energy(feature_energy.mT, problem.features) @ (weight * weight)
    return level**2 * (terms + problem.rounded_energy(target_energy, problem.targets))
