"""The size of a batch's head and gradient. Each of these bounds is attained.

Let A and B be the batch's centred features and labels over √m, so that ‖B‖² = T. Then
W = (λ + AᵀA)⁻¹AᵀB, and the matrix before B has singular values σ/(σ² + λ). Those are at most
1/(2√λ), and at most r/λ because σ ≤ r. A unit vector's entries span at most √2, so its product
with a one-hot label has variance at most ½, which bounds ‖B‖₂².

In an eigenbasis of AAᵀ, the residual R = B − AW keeps the share w = λ/(σ² + λ) of each row of B.
Averaging over those rows by their squared norms, ‖R‖² = T·E[w²] and λ‖W‖² = T·E[w − w²]. With
x² = E[w²] ≥ E[w]², their product is at most T²x³(1 − x), which peaks at 27T²/256.
"""

from ulr_array.bounds._assumptions import Assumptions, spread_or_most

GAMMA = (27 / 256) ** 0.5


def head_norm(given: Assumptions, spread: float | None = None) -> float:
    """Bounds ‖W_S‖ for a batch whose `label_spread` is this; by default, for any batch."""
    gain = min(1 / (2 * given.ridge**0.5), given.radius / given.ridge)
    return float(gain * spread_or_most(given, spread) ** 0.5)


def head_spectral_norm(given: Assumptions) -> float:
    """Bounds ‖W_S‖₂."""
    return float((8 * given.ridge) ** -0.5)


def gradient_norm(given: Assumptions, spread: float | None = None) -> float:
    """Bounds ‖∇f_S − μθ‖ ≤ ℓ‖R‖‖W‖."""
    return float(GAMMA * given.lipschitz * spread_or_most(given, spread) / given.ridge**0.5)
