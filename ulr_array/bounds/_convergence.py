"""Smoothness, and gradient descent on mini-batches.

Smoothness.  h is a minimum over W of ‖AW − B‖²/2 + λ‖W‖²/2, and also a maximum over R of
⟨R, B⟩ − ‖R‖²/2 − ‖AᵀR‖²/2λ. Freezing each optimiser gives a quadratic in A that touches h from
above and one from below. So h's curvature lies between −‖R‖₂²/λ and ‖W‖₂², and both are within
1/2λ. The chain rule adds ‖∂h/∂A‖ ≤ γT/√λ times the curvature of the features.

Descent.  For τ ≤ 1/L, a step along ĝ changes f by at most −τ⟨g, ĝ⟩ + τ‖ĝ‖²/2, which is
τ(‖ĝ − g‖² − ‖g‖²)/2. Summing over the steps gives the rest.
"""

from collections.abc import Iterable

from ulr_array._checks import check_amount, check_count, check_positive
from ulr_array.bounds._assumptions import (
    Assumptions,
    check_step,
    curvature_of,
    spread_or_most,
    squares_of,
)
from ulr_array.bounds._norms import GAMMA
from ulr_array.bounds._sampling import mean_squared_error


def smoothness(given: Assumptions, spread: float | None = None) -> float:
    """L, a Lipschitz constant of ∇f. It depends on neither n nor r."""
    bending = GAMMA * spread_or_most(given, spread) * curvature_of(given) / given.ridge**0.5
    return float(given.mu + given.lipschitz**2 / (2 * given.ridge) + bending)


def safe_step(smoothness: float) -> float:
    """1/L."""
    return 1 / check_positive("smoothness", smoothness)


def descent(*, step: float, smoothness: float, gradient_norm: float, error: float) -> float:
    """Bounds the change in f from one step whose gradient is wrong by `error`."""
    squares = check_amount("error", error) ** 2 - check_amount("gradient_norm", gradient_norm) ** 2
    return check_step(step, safe_step(smoothness)) * squares / 2


def convergence_for_batches(
    errors: Iterable[float], *, gap: float, step: float, smoothness: float
) -> float:
    """Bounds the least ‖∇f‖² along any run, from its gradients' errors and f(θ₀) − f*."""
    squares, step = squares_of(errors), check_step(step, safe_step(smoothness))
    return (2 * check_amount("gap", gap) / step + sum(squares)) / len(squares)


def convergence(
    given: Assumptions, batch_size: int, *, gap: float, step: float, steps: int
) -> float:
    """Bounds the least E‖∇f‖² over `steps` independent batches. f(θ₀) is a valid `gap`."""
    length = check_step(step, safe_step(smoothness(given))) * check_count("steps", steps, 1)
    return 2 * check_amount("gap", gap) / length + mean_squared_error(given, batch_size)
