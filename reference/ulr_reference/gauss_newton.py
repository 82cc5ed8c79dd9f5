"""The damped Gauss–Newton step on the reduced objective, by the explicit projection.

Let r be the residuals at body θ and head w, with B = ∂r/∂θ and A = ∂r/∂w. The ridge adds rows:

    r̄ = [r; √λ w]        B̄ = [B; 0]        Ā = [A; √λ I].

For a given δθ, the best δw removes from r̄ + B̄δθ its part in the span of Ā. With Π the projector
on the complement of that span, the step minimises ‖Π r̄ + Π B̄ δθ‖² + μ‖δθ‖², and ΠB̄ is Kaufman's
Jacobian. The head then follows as δw = −Ā⁺(r̄ + B̄δθ).
"""

from typing import Any

import numpy as np


def gauss_newton_step(
    residuals: Any, body_jacobian: Any, head_jacobian: Any, head: Any, damping: float, ridge: float
) -> tuple[Any, Any]:
    """δθ and δw, from r (N,), B (N, P), A (N, H) and w (H,)."""
    r, B, A, w = (
        np.asarray(x, np.float64) for x in (residuals, body_jacobian, head_jacobian, head)
    )
    r = np.concatenate([r, np.sqrt(ridge) * w])
    B = np.vstack([B, np.zeros((len(w), B.shape[1]))])
    A = np.vstack([A, np.sqrt(ridge) * np.eye(len(w))])
    inverse = np.linalg.pinv(A)
    left, singular, right = np.linalg.svd(B - A @ (inverse @ B), full_matrices=False)
    body = -right.T @ (singular / (singular**2 + damping) * (left.T @ (r - A @ (inverse @ r))))
    return body, -inverse @ (r + B @ body)
