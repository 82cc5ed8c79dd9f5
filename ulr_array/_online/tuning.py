"""How the head chooses its memory, ridge and damping. Nothing here reads a value on the host.

Memory.  A batch has the share a = 1/(1 + τ) of the weight, and the past has the rest. Raising
log τ shortens every step in proportion, so the head's derivative in log τ follows ψ ← (1 − a)(ψ −
Δ). A fresh batch's slope along ψ says whether a longer memory would have predicted it better.
log τ moves against that slope, measured in units of its own running size.

Ridge and damping.  Suppose that the signal is spread evenly over d features of variance s², and
that the share ν of the targets' variance is noise. The best ridge for n rows is then νd/n·s². The
ridge is that, for the rows in memory, up to a small ceiling: a larger one predicts well but
starves the weak features of gradient. What the ceiling withholds goes into the damping, which
steadies the same directions and biases nothing. Other losses have no ν, and on rows seen in earlier
epochs they would ask for ever more confidence, so their ridge is a fixed multiple of s².

Every choice is relative to s² or is a ratio of losses, so no scale of features or targets matters.
"""

from typing import NamedTuple

from ulr_array._backends import Array, Backend
from ulr_array._core.dtypes import limits
from ulr_array._core.losses import Custom, row_loss
from ulr_array._online.state import HeadState
from ulr_array._online.summary import Summary

_PACE, _SIGNAL_DECAY = 0.15, 0.98  # of log τ
_SHORTEST, _LONGEST = 1e-3, 1e4
# c·I understates a row's steepest curvature, so shorter memories would overshoot.
_SHORTEST_FOR_NEWTON = 4.0
_RIDGE_CEILING, NEWTON_RIDGE = 2e-3, 4e-3
_DAMPING, _LEAST_FEATURES_PER_ROW = 4.0, 0.5
_NOISE_DECAY = 0.9


class Choice(NamedTuple):
    """For one step. Ridge and damping are per unit of the features' variance."""

    past: Array  # τ
    ridge: Array
    damping: Array


def smoothed(backend: Backend, state: HeadState, running: Array, latest: Array) -> Array:
    return backend.xp.where(state.steps == 0, latest, latest + _NOISE_DECAY * (running - latest))


def noise_of(backend: Backend, state: HeadState, batch: Summary) -> Array:
    """ν on this batch. Other losses have no variance to compare with, only their own units."""
    xp = backend.xp
    if batch.target_size is None:
        is_custom = isinstance(row_loss(state.settings.loss), Custom)
        return batch.mass if is_custom else xp.ones_like(batch.mass)
    explains = batch.misfit < batch.target_size
    return xp.where(explains, batch.misfit / batch.target_size, xp.ones_like(batch.misfit))


def choose(backend: Backend, state: HeadState, batch: Summary, noise: Array) -> Choice:
    """After the first step this depends on the batch only through its number of rows."""
    xp, memory = backend.xp, state.settings.memory
    wanted = state.wanted_span if memory is None else xp.full_like(noise, memory / (1 - memory))
    past = xp.minimum(wanted, state.span)
    noise = xp.where(state.steps == 0, noise, state.noise)
    per_row = state.weight.shape[0] / batch.rows
    ridge = NEWTON_RIDGE * noise
    if state.settings.is_squared:
        ridge = backend.clip(noise * per_row / (1 + past), high=_RIDGE_CEILING)
    damping = _DAMPING * noise * backend.clip(per_row, low=_LEAST_FEATURES_PER_ROW) / (1 + past)
    return Choice(past, ridge, damping)


def tune_memory(
    backend: Backend, state: HeadState, batch: Summary, past: Array
) -> tuple[Array, Array]:
    """The next `wanted_span` and `lag_signal`."""
    xp, tiny = backend.xp, limits(backend, past.dtype).tiny
    weight_lag, level_lag = state.lag[:-1, :], state.lag[-1, :]
    level_lag = level_lag + (batch.mean - state.mean) @ weight_lag
    along = xp.sum(batch.slope * weight_lag) + xp.sum(batch.level_slope * level_lag)
    signal = along / (batch.misfit + tiny)
    size = signal * signal + _SIGNAL_DECAY * (state.lag_signal - signal * signal)
    unbiased = size / (1 - _SIGNAL_DECAY ** (backend.cast(state.steps, past.dtype) + 1))
    push = backend.clip(signal / xp.sqrt(unbiased + tiny), low=-3.0, high=3.0)
    # A wish far beyond the batches yet seen would take long to unwind.
    wanted = xp.minimum(state.wanted_span, 2 * past + 1) * xp.exp(-_PACE * push)
    shortest = _SHORTEST if state.settings.is_squared else _SHORTEST_FOR_NEWTON
    return backend.clip(wanted, low=shortest, high=_LONGEST), size
