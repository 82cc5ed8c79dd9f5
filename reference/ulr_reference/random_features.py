"""Random Fourier features, and SGD on them, written as their formulas."""

import numpy as np
from numpy.typing import ArrayLike

from ulr_reference.newton import loss_derivatives
from ulr_reference.records import Floats, Head


def gaussian_kernel(x: ArrayLike, other: ArrayLike, gamma: float) -> Floats:
    """exp(−γ‖x_i − x'_j‖²) for every pair of rows."""
    differences = np.asarray(x, np.float64)[:, None] - np.asarray(other, np.float64)
    return np.asarray(np.exp(-gamma * np.sum(differences**2, axis=2)))


def fourier_features(x: ArrayLike, frequencies: ArrayLike, phases: ArrayLike) -> Floats:
    """√(2/M)·cos(xΩ + b).

    2cos(u + b)cos(v + b) = cos(u − v) + cos(u + v + 2b), and the last term has mean zero for b
    uniform on the circle. For ω ~ N(0, 2γI), the mean of cos(ω·δ) is the normal distribution's
    characteristic function, exp(−γ‖δ‖²). So the features' inner products have the kernel as mean.
    """
    rows, omega, b = (np.asarray(a, np.float64) for a in (x, frequencies, phases))
    return np.asarray(np.sqrt(2 / len(b)) * np.cos(rows @ omega + b))


def sgd(
    features: ArrayLike,
    targets: ArrayLike,
    *,
    step: float,
    batch_size: int,
    passes: int = 1,
    loss: str = "squared",
    decay: float = 0.0,
    average: bool = False,
    ridge: float = 0.0,
    intercept: bool = True,
) -> Head:
    """V_t = V_{t−1} − (γ/t^decay)·((1/b) Σ_i u_i ∇L(V_{t−1}ᵀu_i, y_i)ᵀ + λW), from V₀ = 0.

    The sum is over the next b rows in order, u is a row of features with a 1 for the intercept, and
    targets are (n, k). The average gives V_t the weight t.
    """
    z, y = np.asarray(features, np.float64), np.asarray(targets, np.float64)
    u = np.c_[z, np.full(len(z), float(intercept))]
    ridges = np.r_[np.full(z.shape[1], ridge), 0][:, None]
    heads = [np.zeros((u.shape[1], y.shape[1]))]
    for t, start in enumerate(list(range(0, len(z), batch_size)) * passes, 1):
        rows, wanted = u[start : start + batch_size], y[start : start + batch_size]
        x = rows @ heads[-1]
        slopes = x - wanted if loss == "squared" else loss_derivatives(loss, x, wanted)[1]
        gradient = rows.T @ slopes / batch_size + ridges * heads[-1]
        heads.append(heads[-1] - step / t**decay * gradient)
    head = np.average(heads, axis=0, weights=range(len(heads))) if average else heads[-1]
    return Head(head[:-1], head[-1])
