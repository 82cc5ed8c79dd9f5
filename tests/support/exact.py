"""The squared objective in 100-digit arithmetic, for problems too hard for the reference."""

import mpmath
import numpy as np

import ulr_reference


def _solve(matrix, rhs):
    """Gauss-Jordan elimination on a positive definite matrix of mpmath numbers."""
    n = len(matrix)
    rows = np.hstack([matrix, rhs])
    for i in range(n):
        rows[i] = rows[i] / rows[i, i]
        others = np.arange(n) != i
        rows[others, i:] -= np.outer(rows[others, i], rows[i, i:])
    return rows[:, n:]


def _precise(x):
    return np.frompyfunc(mpmath.mpf, 1, 1)(np.asarray(x, np.float64))


def exact_objective(z, y, ridge, sample_weight=None, intercept=True, previous=None, prox=0.0):
    """For matrices z and y, and a positive penalty."""
    with mpmath.workdps(100):
        m, d = z.shape
        z, y = _precise(z), _precise(y)
        shares = _precise(np.ones(m) if sample_weight is None else sample_weight)[:, None]
        shares = shares / shares.sum()
        z_mean, y_mean = ((shares * x).sum(axis=0) * int(intercept) for x in (z, y))
        z, y = z - z_mean, y - y_mean
        last = _precise(np.zeros((d, y.shape[1])) if previous is None else previous.weight)
        penalty = mpmath.mpf(ridge) + mpmath.mpf(prox)
        start = last * (prox / penalty)
        rest = shares * (y - z @ start)
        if m > d:
            weight = start + _solve(z.T @ (shares * z) + np.eye(d) * penalty, z.T @ rest)
        else:
            weight = start + z.T @ _solve(shares * (z @ z.T) + np.eye(m) * penalty, rest)
        errors = z @ weight - y
        loss = (shares * errors**2).sum() / 2
        value = loss + (ridge * (weight**2).sum() + prox * ((weight - last) ** 2).sum()) / 2
        head = ulr_reference.Head(weight.astype(float), (y_mean - z_mean @ weight).astype(float))
        grad = ((shares * errors) @ weight.T).astype(float)
        return ulr_reference.Reduced(float(value), float(loss), grad, head, 0.0)


def exact_newton_step(z, y, ridge, loss, previous, prox, sample_weight=None):
    """For the losses "logistic" and "binary", with an intercept and rows of probabilities."""
    with mpmath.workdps(100):
        (m, d), k = z.shape, y.shape[1]
        u, y = _precise(np.c_[z, np.ones(m)]), _precise(y)
        shares = _precise(np.ones(m) if sample_weight is None else sample_weight)[:, None]
        shares, start = shares / shares.sum(), _precise(np.vstack([previous.weight, previous.bias]))
        odds, log = np.frompyfunc(mpmath.exp, 1, 1)(u @ start), np.frompyfunc(mpmath.log, 1, 1)
        if loss == "logistic":
            p = odds / odds.sum(axis=1, keepdims=True)
            losses, hessians = -y * log(p), [np.diag(row) - np.outer(row, row) for row in p]
        else:
            p = odds / (1 + odds)
            losses, hessians = log(1 + odds) - y * log(odds), [np.diag(r * (1 - r)) for r in p]
        ridges = _precise(np.r_[np.full(d, ridge), 0])[:, None]
        slope = u.T @ (shares * (p - y)) + ridges * start
        rows = zip(shares[:, 0], u, hessians, strict=True)
        matrix = sum(np.kron(np.outer(row, row) * share, h) for share, row, h in rows)
        matrix = matrix + np.diag(np.repeat(ridges[:, 0] + prox, k))
        step = -_solve(matrix, slope.reshape(-1, 1)).reshape(d + 1, k)
        value = (shares * losses).sum() + (ridges * start**2 + slope * step).sum() / 2
        slopes = p - y + np.array([h @ moved for h, moved in zip(hessians, u @ step, strict=True)])
        grad, head = shares * slopes @ (start + step)[:d].T, (start + step).astype(float)
        head = ulr_reference.Head(head[:d], head[d])
        return ulr_reference.Reduced(float(value), None, grad.astype(float), head, 0.0)


def truth(z, y, tolerance, **options):
    """The reference's answer, or the exact one if the reference is not ten times finer."""
    answer = ulr_reference.reduced_objective(z, y, **options)
    return answer if answer.error <= tolerance / 10 else exact_objective(z, y, **options)
