"""The gradient in the feature map's parameters, and finite differences to check any gradient."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ulr_reference.objective import reduced_objective
from ulr_reference.records import Floats


def parameter_gradient(
    features: ArrayLike,
    targets: ArrayLike,
    jacobian: ArrayLike,
    params: ArrayLike,
    *,
    ridge: float,
    mu: float = 0.0,
) -> Floats:
    """The paper's ∂f/∂θ for f(θ) = h(φ(X, θ)) + μ‖θ‖²/2 and the squared loss.

    With g_ji = ∂φ(x_i, θ)/∂θ_j and centred z_i and y_i, the chain rule on ∂h/∂z_i gives

        ∂f/∂θ_j = (1/m) Σ_i (Wᵀz_i − y_i)ᵀ Wᵀ g_ji + μθ_j.

    Args:
        features: φ(X, θ), (m, d).
        targets: (m, k) or (m,).
        jacobian: (m, d, p), the derivative of each feature of each row in each parameter.
        params: θ, (p,).
        ridge: λ.
        mu: μ.
    """
    z, g, theta = (np.asarray(x, np.float64) for x in (features, jacobian, params))
    if z.ndim != 2 or theta.ndim != 1 or g.shape != (*z.shape, *theta.shape):
        raise ValueError(
            f"features, jacobian and params need shapes (m, d), (m, d, p) and (p,); "
            f"got {z.shape}, {g.shape} and {theta.shape}"
        )
    y = np.asarray(targets, np.float64).reshape(len(z), -1)
    weight = reduced_objective(z, y, ridge).head.weight
    errors = (z - z.mean(axis=0)) @ weight - (y - y.mean(axis=0))
    return np.asarray(np.einsum("ik,dk,idj->j", errors, weight, g) / len(z) + mu * theta)


def finite_difference_jacobian(
    function: Callable[[Floats], ArrayLike], x: ArrayLike, step: float = 1e-4
) -> Floats:
    """The derivative of `function` at `x`, shaped as its result followed by `x`.

    Central differences at `step` and twice that are combined to cancel their leading error, so
    truncation is of order step⁴ and rounding of order 1e-16/step.
    """
    point = np.asarray(x, np.float64)
    jacobian = np.zeros(np.shape(function(point)) + point.shape)
    for index in np.ndindex(point.shape):
        move = np.zeros(point.shape)
        move[index] = step
        near, far = (
            np.asarray(function(point + times * move)) - np.asarray(function(point - times * move))
            for times in (1, 2)
        )
        jacobian[(..., *index)] = (8 * near - far) / (12 * step)
    return jacobian


def finite_difference_gradient(
    function: Callable[[Floats], ArrayLike], x: ArrayLike, step: float = 1e-4
) -> Floats:
    """The gradient of a function that returns one number, shaped as `x`."""
    gradient = finite_difference_jacobian(function, x, step)
    if gradient.shape != np.shape(x):
        raise ValueError("function must return one number; use finite_difference_jacobian")
    return gradient
