"""The error of the ridge head on new rows, for many ridges from one eigendecomposition.

With Σ = V S Vᵀ and F = (S + λ)⁻¹, the head is W = V F VᵀC. Leaving row i out scales its residual
by 1/(1 − h_i), where h_i = w_i(1 + p_iᵀF p_i), p_i = Vᵀ(z_i − mean z), and w_i is the row's share
of the weight. The 1 is the intercept's. Generalised cross-validation puts the mean of h in place
of each h_i, and so needs only moments.

With no more rows than features, residual and 1 − h both vanish with λ. So there they come from
AAᵀ/m = Q S Qᵀ, through M = Q λF Qᵀ: the residuals are MB, and 1 − h is M's diagonal.

Every score is a mean of ‖error‖²/2, with one entry for each ridge.
"""

from typing import NamedTuple

from ulr_array._api.moments import chunks
from ulr_array._backends import Array, Backend
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.moments import Moments
from ulr_array._core.ridge import centre
from ulr_array._core.rows import prepare


class Primal(NamedTuple):
    stats: Moments  # about the origin, if there is no intercept
    values: Array  # S, (d,), ascending
    vectors: Array  # V


class Dual(NamedTuple):
    targets: Array  # B
    values: Array  # S, ascending, without the direction that centring removes
    vectors: Array  # Q


def _decompose(backend: Backend, matrix: Array) -> tuple[Array, Array]:
    values, vectors = backend.xp.linalg.eigh(matrix)
    return backend.xp.maximum(values, backend.xp.zeros_like(values)), vectors


def primal_spectrum(backend: Backend, stats: Moments) -> Primal:
    return Primal(stats, *_decompose(backend, stats.covariance))


def dual_spectrum(backend: Backend, spec: BatchSpec, batch: Batch, dtype: Array) -> Dual:
    xp = backend.xp
    problem = centre(backend, spec, batch, prepare(backend, spec, batch, dtype), dtype, False)
    kernel = problem.a @ problem.a.mT / spec.rows
    if not spec.intercept:
        return Dual(problem.b, *_decompose(backend, kernel))
    # Lifted above all the others, that direction comes last.
    lift = 2 * backend.total(backend.diagonal(kernel))
    lift = xp.where(lift > 0, lift, lift + 1) * spec.rows
    values, vectors = _decompose(backend, kernel + lift * problem.averager.mT * problem.averager)
    return Dual(problem.b, values[:-1], vectors[:, :-1])


def _rotated_heads(path: Primal, ridges: Array) -> Array:
    """VᵀW for each ridge, (ridges, d, k)."""
    rotated = path.vectors.mT @ path.stats.cross_covariance
    return rotated / (path.values + ridges[:, None])[..., None]


def generalised(backend: Backend, path: Primal, ridges: Array, intercept: bool) -> Array:
    xp, stats, shifted = backend.xp, path.stats, path.values + ridges[:, None]
    sizes = xp.sum(_rotated_heads(path, ridges) ** 2, axis=-1)
    misfit = xp.sum(stats.target_variance) - xp.sum(sizes * (shifted + ridges[:, None]), axis=-1)
    # Under the rounding of that difference a misfit says nothing.
    rounding = 8 * xp.finfo(misfit.dtype).eps * (xp.sum(sizes, axis=-1) * path.values[-1])
    misfit = xp.maximum(misfit, xp.zeros_like(misfit)) + rounding
    free = 1 - (xp.sum(path.values / shifted, axis=-1) + int(intercept)) * stats.concentration
    return xp.where(free > 0, misfit / (2 * free * free), xp.full_like(free, xp.inf))


def held_out(backend: Backend, path: Primal, ridges: Array, held: Moments) -> Array:
    xp, weights = backend.xp, path.vectors @ _rotated_heads(path, ridges)
    drift = (held.feature_mean - path.stats.feature_mean)[None, :]
    missed = drift @ weights - (held.target_mean - path.stats.target_mean)
    spread = backend.total(weights * (held.covariance @ weights - 2 * held.cross_covariance))
    scores = (spread + backend.total(missed * missed))[:, 0, 0] + xp.sum(held.target_variance)
    return xp.maximum(scores, xp.zeros_like(scores)) / 2


def leave_one_out(
    backend: Backend, path: Primal, ridges: Array, spec: BatchSpec, batch: Batch
) -> Array:
    xp, stats, count, k = backend.xp, path.stats, ridges.shape[0], spec.outputs
    dtype = stats.covariance.dtype
    heads = xp.reshape(xp.permute_dims(_rotated_heads(path, ridges), (1, 2, 0)), (-1, k * count))
    filters = 1 / (path.values[:, None] + ridges)
    scores = xp.zeros_like(ridges)
    for i in chunks(backend, spec, spec.width + k * count):
        part = batch._replace(features=batch.features[i, :], targets=batch.targets[i, :])
        part = part._replace(weights=None if batch.weights is None else batch.weights[i, :])
        rows = prepare(backend, spec, part, dtype)
        shares = (1 if part.weights is None else backend.cast(part.weights, dtype)) / (
            stats.total_weight
        )
        rotated = (backend.cast(rows.features, dtype) - stats.feature_mean) @ path.vectors
        targets = backend.cast(rows.targets, dtype) - stats.target_mean
        errors = backend.subtract_from(
            xp.reshape(rotated @ heads, (-1, k, count)), targets[..., None]
        )
        free = 1 - shares * (int(spec.intercept) + (rotated * rotated) @ filters)
        squares = backend.column_dots(errors, errors)[:, 0, :]
        scores = scores + xp.sum(shares * squares / (free * free), axis=0)
    return scores / 2


def dual_leave_one_out(backend: Backend, path: Dual, ridges: Array) -> Array:
    # M without its factor λ, which cancels.
    xp, q, filters = backend.xp, path.vectors, 1 / (path.values + ridges[:, None])[..., None]
    errors = (q @ (filters * (q.mT @ path.targets))) / ((q * q) @ filters)
    return xp.sum(errors * errors, axis=(-2, -1)) / (2 * q.shape[0])
