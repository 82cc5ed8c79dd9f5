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


def truth(z, y, tolerance, **options):
    """The reference's answer, or the exact one if the reference is not ten times finer."""
    answer = ulr_reference.reduced_objective(z, y, **options)
    return answer if answer.error <= tolerance / 10 else exact_objective(z, y, **options)
