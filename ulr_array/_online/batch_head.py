"""When to take the gradient at the head of the batch alone, for the squared loss.

That head's residual is orthogonal to the features, so its gradient ignores every error that the
head could absorb. This is variable projection, and it is where the large gains come from. A head
with memory gives that up, because it lags behind the features. But the batch head is fitted to few
rows. With γ effective parameters, m rows and a misfit r, generalised cross-validation puts its
estimation error at

    r · (γ/m) / (1 − γ/m)².

It is used while that is a small share of the targets' variance. The share allowed starts at 1 and
falls as 1/steps, because a run that starts with memory may never reach the errors that would
release it.
"""

from dataclasses import replace

from ulr_array._backends import Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.probes import probe_signs
from ulr_array._online import system, tuning
from ulr_array._online.recursive_least_squares import Move, Proposal
from ulr_array._online.state import HeadState
from ulr_array._online.summary import Summary

_ERROR_ALLOWED = 1e-3
_MOST_PARAMETERS_PER_ROW = 2 / 3
_RIDGE_SHARE = 1e-3  # of the ridge that would predict best
_FIRST_RIDGE, _LEAST_RIDGE = 1e-7, 1e-9
_FAR_BETTER = 100.0
_PROBES = 8
# While it is further than this factor from being used, it is solved only now and then.
_NEAR, _LOOK_EVERY = 3.0, 8


def prefer_batch_head(
    backend: Backend, spec: BatchSpec, move: Move, batch: Summary, other: Proposal, state: HeadState
) -> tuple[Proposal, HeadState]:
    """The batch head if it is accurate enough, and otherwise the other."""
    xp, past, settings = backend.xp, move.past, state.settings
    d, k, tiny = spec.width, spec.outputs, limits(backend, state.mass.dtype).tiny
    allowed = _ERROR_ALLOWED + 1 / (backend.cast(past.steps, state.mass.dtype) + 1)
    due = (xp.exp(past.batch_error) < _NEAR * allowed) | (past.steps % _LOOK_EVERY == 0)
    if backend.is_known_true(~due):
        return other, state
    variance, damping = backend.diagonal(batch.covariance), settings.prox or 0.0
    relative = xp.where(past.steps == 0, xp.full_like(move.scale, _FIRST_RIDGE), past.batch_ridge)
    least = system.least_diagonal(backend, spec, variance)
    ridge = xp.maximum(relative * move.scale, least)
    ridge = ridge if settings.ridge is None else xp.full_like(ridge, settings.ridge)
    probes, slope = (
        backend.constant(probe_signs, d, _PROBES, ridge.dtype),
        batch.slope + ridge * past.weight,
    )
    solved, accurate = system.solve(
        backend,
        spec,
        batch.covariance,
        variance,
        ridge + damping,
        least,
        xp.concat([-slope, probes], axis=1),
    )
    step = solved[:, :k]
    weight, at_mean = past.weight + step, batch.mean @ past.weight + past.bias - batch.level_slope
    penalty = (ridge * xp.sum(weight * weight) + damping * xp.sum(step * step)) / 2

    # γ = d − λ·tr (Σ + λ)⁻¹, and the probes estimate the trace.
    unused = (ridge + damping) * xp.sum(probes * solved[:, k:]) / _PROBES
    per_row = backend.clip((d + int(spec.intercept) - unused) / batch.rows, low=1e-9, high=0.999)
    fall = xp.sum(step * (ridge * weight + damping * step - batch.slope))
    misfit = batch.misfit - xp.sum(batch.level_slope**2) - fall
    noise = backend.clip(
        misfit / (1 - per_row) ** 2 / (batch.target_size + tiny), low=1e-16, high=1e3
    )
    noise = xp.where(accurate, noise, xp.ones_like(noise))
    per_row = xp.where(accurate, per_row, xp.ones_like(per_row))
    error = tuning.smoothed(backend, past, past.batch_error, xp.log(noise * per_row))
    chosen = due & (xp.exp(error) < allowed) & (per_row < _MOST_PARAMETERS_PER_ROW)

    own = Proposal(batch.mean, weight, at_mean, penalty, other.reliable)
    picked = Proposal(*[xp.where(chosen, x, y) for x, y in zip(own, other, strict=True)])
    relative = xp.sqrt(relative * _RIDGE_SHARE * noise * d / batch.rows)
    relative = backend.clip(relative, low=_LEAST_RIDGE)
    relative, error = (
        xp.where(due, relative, past.batch_ridge),
        xp.where(due, error, past.batch_error),
    )
    # The remembered head takes its own error for noise and is damped for it, which can keep that
    # error large. A batch head that does far better shows the true noise.
    noise = xp.where(chosen & (_FAR_BETTER * noise < state.noise), noise, state.noise)
    return picked, replace(state, batch_ridge=relative, batch_error=error, noise=noise)
