"""One step of the head that remembers: recursive least squares with forgetting.

The past is a quadratic with its minimum at the current head V₀, with mass M, mean μ and
covariance Σ, and it already holds the last ridge λ₀. With the batch's share a, the step minimises

    a·batch(V) + (1 − a)·past(V) + λ‖W‖²/2 + κ‖W − W₀‖²/2.

Moments merge as in `_core.moments`. About the merged mean, the bias parts from the weight:

    (Σ' + (λ + κ)I) Δ = −a·(the batch's slope about that mean) − (λ − (1 − a)λ₀) W₀.

Only the batch depends on the features, so the minimum's gradient in them is a times the batch's
at the new head. The value reported is that minimum over a.
"""

from dataclasses import replace
from typing import NamedTuple

from ulr_array._backends import Array, Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._online import system, tuning
from ulr_array._online.state import HeadState
from ulr_array._online.summary import Summary


class Proposal(NamedTuple):
    """A head, `(z − origin) @ weight + level`, and what the value adds to its mean loss."""

    origin: Array  # (d,)
    weight: Array
    level: Array  # (k,)
    penalty: Array
    reliable: Array


class Move(NamedTuple):
    past: HeadState  # as the step saw it
    merged: HeadState  # with everything advanced but the head
    share: Array  # a
    scale: Array  # the features' variance, which the batch has not moved
    weight: Array  # Δ
    level: Array  # the change in the predictions at the merged mean
    fall: Array  # −⟨slope, step⟩
    diagonal: Array  # λ + κ
    pull: Array  # λ − (1 − a)λ₀
    reliable: Array


def _seeded(backend: Backend, state: HeadState, batch: Summary) -> HeadState:
    """A head that came with no moments takes the first batch's scale, in every direction."""
    if backend.is_known_true(state.steps > 0):
        return state
    first = backend.cast(state.steps == 0, state.mass.dtype)
    spread = first * backend.xp.mean(backend.diagonal(batch.covariance))
    return replace(
        state,
        mass=state.mass + first * batch.mass,
        mean=state.mean + first * batch.mean,
        covariance=backend.add_to_diagonal(state.covariance + 0, spread),
    )


def plan_move(backend: Backend, spec: BatchSpec, state: HeadState, batch: Summary) -> Move:
    xp, settings = backend.xp, state.settings
    state = _seeded(backend, state, batch)
    noise = tuning.noise_of(backend, state, batch)
    choice = tuning.choose(backend, state, batch, noise)
    a = 1 / (1 + choice.past)
    kept, added = (1 - a) * state.mass, a * batch.mass
    mass, apart = kept + added, batch.mean - state.mean
    between = (kept * added / mass * apart)[:, None] * apart
    covariance = backend.add_scaled(
        backend.add_scaled(between, a, batch.covariance), 1 - a, state.covariance
    )
    variance = backend.diagonal(covariance)
    scale = xp.mean(backend.diagonal(state.covariance)) / state.mass
    scale = xp.where(scale > 0, scale, xp.mean(variance) / mass)

    least = system.least_diagonal(backend, spec, variance)
    ridge = choice.ridge * scale if settings.ridge is None else xp.full_like(a, settings.ridge)
    if settings.prox is None:
        damping = xp.maximum(choice.damping * scale, least - ridge)
    else:
        damping = a * settings.prox
        ridge = xp.maximum(ridge, least - damping) if settings.ridge is None else ridge
    pull = ridge - (1 - a) * state.ridge
    slope = a * (batch.slope + (kept / mass * apart)[:, None] * batch.level_slope)
    slope = slope + pull * state.weight
    step, reliable = system.solve(
        backend, spec, covariance, variance, ridge + damping, least, -slope
    )
    level = -(a / mass) * batch.level_slope
    fall = -xp.sum(slope * step) - a * xp.sum(batch.level_slope * level)

    wanted, signal = tuning.tune_memory(backend, state, batch, choice.past)
    merged = replace(
        state,
        mass=mass,
        mean=state.mean + added / mass * apart,
        covariance=covariance,
        span=1 + choice.past,
        ridge=ridge,
        wanted_span=wanted,
        lag_signal=signal,
        noise=tuning.smoothed(backend, state, state.noise, noise),
    )
    return Move(state, merged, a, scale, step, level, fall, ridge + damping, pull, reliable)


def make_move(backend: Backend, move: Move, length: Array | float) -> tuple[Proposal, HeadState]:
    xp, past, merged, a = backend.xp, move.past, move.merged, move.share
    step, rise = length * move.weight, length * move.level
    weight, level = past.weight + step, merged.mean @ past.weight + past.bias + rise
    at_old_mean = rise + (past.mean - merged.mean) @ step
    forgone = xp.sum(step * (past.covariance @ step)) + past.mass * xp.sum(at_old_mean**2)
    strain = (1 - a) * forgone + xp.sum(step * (move.diagonal * step + 2 * move.pull * past.weight))
    penalty = (merged.ridge * xp.sum(past.weight * past.weight) + strain / a) / 2
    lag = (1 - a) * (past.lag - xp.concat([step, rise[None, :]], axis=0))
    state = replace(merged, weight=weight, bias=level - merged.mean @ weight, lag=lag)
    return Proposal(merged.mean, weight, level, penalty, move.reliable), state
