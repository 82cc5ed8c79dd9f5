"""One step of the paper's Algorithm 1, with the Hessian written out in full.

Put u_i = (z_i, 1) and V = [W; bᵀ], so that a prediction is Vᵀu_i. At the predictions ŷ_i, freeze
each row's loss ℓ_i, its gradient g_i and its Hessian H_i. With δ_i = Vᵀu_i − ŷ_i the model is

    Q(V; Z) = Σ p_i (ℓ_i + g_iᵀδ_i + δ_iᵀH_iδ_i/2) + λ‖W‖²/2 + κ‖V − V₀‖²/2.

The step.  Q is quadratic, so with V flattened row by row, V* = V₀ − Λ⁻¹G, where

    G = Σ p_i u_i ⊗ (g_i + H_i δ_i(V₀)) + λ vec[W₀; 0]
    Λ = Σ p_i u_i u_iᵀ ⊗ H_i + diag(λ + κ, ..., λ + κ, κ) ⊗ I.

The multinomial loss does not change when one number is added to all biases. So at κ = 0, Λ is
singular along that direction, to which G is orthogonal; the step of least norm is taken.

The gradient.  Q is stationary in V at V*, so only δ_i's own dependence on z_i remains:

    ∂Q(V*; Z)/∂z_i = p_i W* (g_i + H_i δ_i(V*)).
"""

from typing import Any

import numpy as np

from ulr_reference.records import PLAIN, Answer, Floats, Options, Task


def loss_derivatives(
    loss: Any, x: Floats, y: Floats, options: Options = PLAIN, emphasis: Any = 1.0
) -> tuple[Floats, Floats, Floats]:
    """Each row's loss (m,), gradient (m, k) and Hessian (m, k, k) at the predictions x."""
    identity, omega = np.eye(x.shape[1]), np.asarray(options.class_weight, np.float64)
    smoothing = options.label_smoothing
    if loss == "logistic":
        # ℓ = −Σ y_c log p_c with log p = x − log Σ exp x, and ∂p/∂x = diag p − ppᵀ.
        y = emphasis * omega * ((1 - smoothing) * y + smoothing / x.shape[1])
        log_p = x - np.logaddexp.reduce(x, axis=1, keepdims=True)
        p, mass = np.exp(log_p), y.sum(axis=1, keepdims=True)
        # 1 − p_c is summed from the other classes, which loses nothing when p_c is near 1.
        rest, other_mass = p @ (1 - identity), y @ (1 - identity)
        hessian = np.where(identity == 1, (p * rest)[:, None], -p[:, :, None] * p[:, None, :])
        return -np.sum(y * log_p, axis=1), p * other_mass - y * rest, mass[:, :, None] * hessian
    if loss == "binary":
        # ℓ = −a log p − b log q with p = σ(x), q = σ(−x), and ∂p/∂x = pq.
        y = (1 - smoothing) * y + smoothing / 2
        a, b = emphasis * omega * np.asarray(options.pos_weight) * y, emphasis * omega * (1 - y)
        log_p, log_q = -np.logaddexp(0, -x), -np.logaddexp(0, x)
        p, q = np.exp(log_p), np.exp(log_q)
        values = -np.sum(a * log_p + b * log_q, axis=1)
        return values, b * p - a * q, ((a + b) * p * q)[:, None] * identity
    if loss == "huber":
        r, delta = x - y, options.delta
        is_near = abs(r) <= delta
        values = np.sum(
            emphasis * np.where(is_near, r**2 / 2, delta * (abs(r) - delta / 2)), axis=1
        )
        slopes = emphasis * np.where(is_near, r, delta * np.sign(r))
        return values, slopes, (emphasis * is_near)[:, None] * identity
    if not hasattr(loss, "hessian_product"):
        raise ValueError(
            f"loss must be 'squared', 'huber', 'logistic', 'binary' or a Loss; got {loss!r}"
        )
    columns = [loss.hessian_product(x, y, np.zeros_like(x) + unit) for unit in identity]
    return loss.value(x, y), loss.gradient(x, y), np.stack(columns, axis=2)


def solve_newton(
    task: Task, loss: Any, ridge: float, prox: float, intercept: bool, options: Options = PLAIN
) -> Answer:
    z, y, shares, previous, around, given = task
    emphasis: Any = 1.0 if given is None else given
    if loss == "logistic" and options.has_labels:  # the mean is over the labels' own weights
        emphasis = 1 / np.sum(shares * y * np.asarray(options.class_weight))
    d, k = previous.weight.shape
    u = np.hstack([z, np.ones((len(z), 1))]) if intercept else z
    start = np.vstack([previous.weight, previous.bias]) if intercept else previous.weight
    n = len(start)
    around = u @ start if around is None else around
    values, g, h = loss_derivatives(loss, around, y, options, emphasis)

    def slopes(head: Floats) -> Floats:
        return np.asarray(g + np.einsum("icf,if->ic", h, u @ head - around))

    ridges = ridge * (np.arange(n) < d)[:, None]
    slope = u.T @ (shares * slopes(start)) + ridges * start
    hessian = np.einsum("ia,ib,icf->acbf", shares * u, u, h, optimize=True).reshape(n * k, n * k)
    hessian = hessian + np.kron(np.diag(ridges[:, 0] + prox), np.eye(k))
    if loss == "logistic" and intercept:
        # Curvature along a direction with no slope keeps the step out of it.
        hessian[-k:, -k:] += np.trace(hessian[-k:, -k:]) / k**2
    scale = np.sqrt(np.diag(hessian))
    scale[scale == 0] = 1
    step = np.linalg.lstsq(hessian / np.outer(scale, scale), slope.ravel() / scale, rcond=0)[0]
    head = start - (step / scale).reshape(n, k)

    moved, final = u @ head - around, slopes(head)
    model = shares[:, 0] @ (values + np.sum(moved * (g + final) / 2, axis=1))
    penalties = np.sum(ridges * head**2) + prox * np.sum((head - start) ** 2)
    data_loss = float(shares[:, 0] @ loss_derivatives(loss, u @ head, y, options, emphasis)[0])
    weight, bias = head[:d], head[d] if intercept else np.zeros(k)
    return Answer(model + penalties / 2, data_loss, shares * final @ weight.T, weight, bias)
