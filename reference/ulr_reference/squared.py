"""The squared loss, from its definition.

With row shares p_i that sum to 1, the objective is

    F(W, b; Z) = Σ p_i ‖e_i‖²/2 + λ‖W‖²/2 + κ‖W − W₀‖²/2,      e_i = Wᵀz_i + b − y_i.

The bias.  ∂F/∂b = Σ p_i e_i = 0 gives b = ȳ − Wᵀz̄, where bars are p-weighted means. Putting it
back centres the data: e_i = Wᵀ(z_i − z̄) − (y_i − ȳ).

The weight.  Let A and B have rows √p_i (z_i − z̄) and √p_i (y_i − ȳ). Then 2F is the squared
residual of the stacked system

    [ A    ]       [ B     ]
    [ √λ I ] W  ≈  [ 0     ]
    [ √κ I ]       [ √κ W₀ ]

and the SVD of the stack solves it without forming AᵀA.

No penalty.  The rank is that of A with its columns scaled to unit length. Any best fit plus a
null vector is a best fit, so removing the null-space component leaves the one of least norm.

The gradient.  h(Z) = F(W*(Z), b*(Z); Z). F is stationary in W and b there, so the chain rule
keeps only the explicit dependence on Z:

    ∂h/∂z_i = p_i W* e_i.
"""

import numpy as np

from ulr_reference.records import Answer, Floats, Head, Task


def _centre(x: Floats, shares: Floats) -> tuple[Floats, Floats]:
    # Measuring from a row first makes constant columns exactly zero.
    origin = x[np.argmax(shares)]
    mean = np.sum(shares * (x - origin), axis=0)
    return (x - origin) - mean, origin + mean


def _least_squares(matrix: Floats, rhs: Floats, cutoff: float) -> Floats:
    norms = np.linalg.norm(matrix, axis=0)[:, None]
    if not np.all(live := norms[:, 0] > 0):
        padded = np.zeros((len(live), rhs.shape[1]))
        padded[live] = _least_squares(matrix[:, live], rhs, cutoff)
        return padded
    left, singular, right = np.linalg.svd(matrix / norms.T, full_matrices=False)
    rank = int(np.sum(singular > cutoff))
    left, singular, right = left[:, :rank], singular[:rank, None], right[:rank].T
    row_space = np.linalg.qr(norms * right)[0] if rank < matrix.shape[1] else None

    def least(x: Floats) -> Floats:
        return x if row_space is None else row_space @ (row_space.T @ x)

    solution = least(right @ (left.T @ rhs / singular) / norms)
    # The SVD is accurate relative to the whole stack, in which a large ridge can drown A, and the
    # projection relative to the largest column. A Newton step on the true slope restores the rest.
    slope = matrix.T @ (matrix @ solution - rhs)
    return solution - least(right @ (right.T @ (slope / norms) / singular**2) / norms)


def solve_squared(task: Task, ridge: float, prox: float, intercept: bool, cutoff: float) -> Answer:
    z, y, shares, previous, *_ = task
    d, k = previous.weight.shape
    z_mean, y_mean = np.zeros(d), np.zeros(k)
    if intercept:
        (z, z_mean), (y, y_mean) = _centre(z, shares), _centre(y, shares)

    matrix, rhs = np.sqrt(shares) * z, np.sqrt(shares) * y
    if ridge + prox > 0:
        matrix = np.vstack([matrix, np.sqrt(ridge) * np.eye(d), np.sqrt(prox) * np.eye(d)])
        rhs = np.vstack([rhs, np.zeros((d, k)), np.sqrt(prox) * previous.weight])
        cutoff = 0.0
    weight = _least_squares(matrix, rhs, cutoff)

    errors = z @ weight - y
    data_loss = float(np.sum(shares * errors**2)) / 2
    penalties = ridge * np.sum(weight**2) + prox * np.sum((weight - previous.weight) ** 2)
    grad = shares * errors @ weight.T
    return Answer(data_loss + penalties / 2, data_loss, grad, weight, y_mean - z_mean @ weight)


def solve_by_output(
    task: Task, ridge: float, prox: float, intercept: bool, cutoff: float
) -> Answer:
    """With a weight for each output, no two outputs share anything but the features.

    An output whose rows' shares sum to s has s times the objective of those shares over s, under
    the ridge λ/s and the pull κ/s. One with no rows has only its penalties.
    """
    z, y, shares, previous, _, emphasis = task
    assert emphasis is not None
    weight, bias = previous.weight * prox / (ridge + prox or 1.0), np.zeros(y.shape[1])
    value, data_loss, grad = 0.0, 0.0, np.zeros_like(z)
    for c, own in enumerate((shares * emphasis).T):
        live, s = own > 0, own.sum()
        if s == 0:
            value += ridge * float(weight[:, c] @ previous.weight[:, c]) / 2
            continue
        last = Head(previous.weight[:, [c]], previous.bias[[c]])
        single = Task(z[live], y[live][:, [c]], own[live, None] / s, last, None)
        answer = solve_squared(
            single, ridge=ridge / s, prox=prox / s, intercept=intercept, cutoff=cutoff
        )
        value, data_loss = value + s * answer.value, data_loss + s * answer.data_loss
        grad[live] += s * answer.grad
        weight[:, c], bias[c] = answer.weight[:, 0], answer.bias[0]
    return Answer(value, data_loss, grad, weight, bias)
