"""Every few steps the head updates its moments, and chooses its memory, ridge and damping.

Units.  Ridge and damping are multiples of each column's own variance, or of the typical column's
if that is larger. So no column's units matter to the others, and a unit that hardly ever fires
gets no huge weight.

Rows.  If rows come sorted, a batch says less than its size suggests. That shows in the targets,
whose batch means then wander further than chance allows. The ratio is the design effect, and m
below is the usual batch's size divided by it.

Memory.  It holds a quarter of the batches so far, up to 30 rows a feature, at which the head's
own noise adds about 2% to the loss. It is shorter if the features move. The stored head then
predicts a fresh batch worse than that batch's own head would, and as in a Kalman filter the
batch's share is the part of that error which is not noise.

Ridge and damping.  Suppose that the signal is spread evenly over the d features, and that the share
ν of the targets' variance is noise. The best ridge for n rows is then νd/n. The ridge is that, up
to a small ceiling: a larger one predicts well but starves the weak features of gradient. The
damping, a pull toward the last head that grows with d/m, steadies the same directions and biases
nothing. Other losses have no ν, and their ridge follows their mean curvature.

Starting again.  A freak batch teaches the head nothing. But if freaks go on coming, it is the
memory that is wrong, and the head starts again from the latest.
"""

from dataclasses import replace
from typing import NamedTuple

from ulr_array._backends import Array, Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.probes import probe_matrix
from ulr_array._online import batch_head, system
from ulr_array._online.state import HeadState, Recent, Settings, Tuning
from ulr_array._online.summary import Spread, Summary, bordered

EVERY = 12
_HISTORY, _ROWS_PER_FEATURE, _LONGEST = 4.0, 30.0, 300.0
_CHANCE = 8.0  # what the estimate of the design effect may add by chance
_REVIEW_SHARE = 0.3  # of the latest in what is averaged over reviews
_MOMENTS_PACE = 3.0  # they see one batch in several, and must not fall behind the head
_RIDGE_CEILING, _RIDGE_PER_CURVATURE = 2e-3, 0.15
_DAMPING, _LOGISTIC_DAMPING, _LEAST_FEATURES_PER_ROW = 4.0, 0.3, 0.5
_NOISE_MARGIN = 1.5
_NOISE_POWER = 1.0
_FAINT = 1e-4
RUNNING_SHARE = 0.07
# A batch is a freak at this many times the usual mean square, and more if it has few rows.
_FREAK, _FREAK_ROWS, _PATIENCE = 10.0, 30.0, 8.0


def is_due(calls: Array) -> Array:
    """After 0, 1 and 4 calls, and then regularly. It takes a number too."""
    return (calls % EVERY == 0) | (calls == 1) | (calls == 4)


def excess(
    backend: Backend, state: HeadState, batch: Summary, mean_squares: Array, target_size: Array
) -> Array:
    """A batch's size about the remembered means, which for a freak is 1 or more."""
    size = mean_squares @ state.gauge[: mean_squares.shape[0]]
    if state.settings.is_squared:  # the other losses' slopes do not grow with the targets
        size = backend.add_scaled(size, Tuning.of(state).target_gauge, target_size)
    return size / (_FREAK + (_FREAK * _FREAK_ROWS) * batch.concentration)


class _Start(NamedTuple):
    state: HeadState
    is_blank: Array  # whether it has no moments
    weight: Array  # of the batch in them: 0 for a freak, and otherwise 1


def _start(backend: Backend, state: HeadState, batch: Summary, spread: Spread) -> _Start:
    """The state, or a blank one if this batch is one freak too many."""
    xp, is_blank, dtype = backend.xp, state.units[0] == 0, state.bias.dtype
    if state.settings.memory is not None:
        return _Start(state, is_blank, xp.ones((), dtype=dtype, device=backend.device))
    recent, apart = Recent.of(state), spread.mean - state.mean
    sizes = (
        backend.add_scaled(spread.variance, apart, apart),
        batch.target_size(state.targets[0, :]),
    )
    is_freak = excess(backend, state, batch, *sizes) >= 1
    # A young memory has no better claim than the batches that contradict it.
    stays = ~is_freak | (recent.freaks < backend.clip(recent.age / 2, high=_PATIENCE) - 1)
    if not backend.is_known_true(stays):
        kept, names = backend.cast(stays, dtype), ("weight", "bias", "recent", "tuning")
        state = replace(state, **{name: kept * getattr(state, name) for name in names})
    return _Start(state, is_blank | ~stays, backend.cast(is_freak != stays, dtype))


def _merged(backend: Backend, state: HeadState, spread: Spread, a: Array) -> tuple[Array, ...]:
    """The mean, variance and covariance, with the batch's merged in as in `_core.moments`."""
    mean, covariance, d = state.mean, state.covariance, state.mean.shape[0]
    if state.is_solved:  # whose steps have merged their own batches, about the old mean
        is_kept = Tuning.of(state).rows > 0
        covariance = backend.select(is_kept, state.working[:d, :d], covariance)
        if state.settings.intercept:
            moved = backend.unless_true(is_kept, state.working[d, :d], 0.0)
            mean, covariance = (
                mean + moved,
                backend.subtract_scaled(covariance, moved[:, None], moved),
            )
    apart = spread.mean - mean
    offset, mean = (1 - a) * apart, backend.lerp(mean, spread.mean, a)
    if not state.is_sketched:
        about = backend.add_scaled(spread.covariance_times(None), offset[:, None], apart)
        covariance = backend.lerp(covariance, about, a)
        return mean, backend.xp.linalg.diagonal(covariance), covariance
    Omega = system.sketching_matrix(backend, d, apart.dtype)
    about = backend.add_scaled(spread.covariance_times(Omega), offset[:, None], apart @ Omega)
    variance = backend.lerp(state.variance, backend.add_scaled(spread.variance, offset, apart), a)
    return mean, variance, backend.lerp(covariance, about, a)


def _first_head(
    backend: Backend,
    state: HeadState,
    batch: Summary,
    spread: Array,
    mean: Array,
    units: Array,
    is_idle: Array,
) -> HeadState:
    """A head of zeros passes back no gradient, so a new one gets a linear layer's small weights.

    The squared loss needs them only if it `is_idle`, and starts at the targets' mean.
    """
    is_new, (d, k), dtype = Recent.of(state).age == 0, state.weight.shape, mean.dtype
    if backend.is_known_true(~is_new) or state.settings.is_exact:
        return state
    new, level = backend.cast(is_new, dtype), state.bias
    size = new * (d * units) ** -0.5
    if state.settings.is_squared:
        size = size * backend.xp.sqrt(_FAINT * spread / k + backend.cast(is_idle, dtype))
        level = (
            backend.add_scaled(level, new, batch.target_mean) if state.settings.intercept else level
        )
    weight = size[:, None] * backend.constant(probe_matrix, d, k, dtype)
    return replace(state, weight=state.weight + weight, bias=level - mean @ weight)


def _strengths(
    backend: Backend, settings: Settings, per_row: Array, a: Array, noise: Array
) -> tuple[Array, Array]:
    """The ridge, and the damping against one batch, in the columns' units."""
    crowding = backend.clip(per_row, low=_LEAST_FEATURES_PER_ROW)
    if settings.is_squared:
        ridge = backend.clip(noise * per_row * a, high=_RIDGE_CEILING)
        return ridge, _DAMPING * noise**_NOISE_POWER * crowding
    if isinstance(settings.loss, str):
        return _RIDGE_PER_CURVATURE * noise, _LOGISTIC_DAMPING * crowding
    return _RIDGE_CEILING * noise, noise * crowding  # a user's loss has units of its own


def _penalty(
    backend: Backend,
    settings: Settings,
    units: Array,
    ridge: Array,
    pull: Array | None,
    a: Array | float,
    least: Array,
) -> list[Array]:
    """λ and λ + aκ for each column: the user's, or else these multiples of `units`."""
    xp, fixed, prox = backend.xp, settings.ridge, settings.prox
    both = own = ridge * units if fixed is None else xp.full_like(units, fixed)
    if prox is not None:
        both = own + a * prox
    elif pull is not None:
        both = backend.add_scaled(own, a * pull, units)
    return [own, both if settings.fixes_diagonal else xp.maximum(both, least)]


def _memory(backend: Backend, state: HeadState, rows: Array, tiny: float) -> tuple[Array, Array]:
    """How many batches it holds, and the design effect."""
    recent, memory, d = Recent.of(state), state.settings.memory, state.weight.shape[0]
    if memory is not None:
        return backend.clip(recent.age, high=memory / (1 - memory)), backend.xp.ones_like(rows)
    effect = backend.clip(recent.wander / (recent.size + tiny) - _CHANCE, low=1.0)
    age = recent.age if state.settings.is_exact else recent.age + 1  # it stands for several steps
    past = backend.xp.minimum(age / _HISTORY, (_ROWS_PER_FEATURE * d) * effect / rows)
    return backend.clip(past, high=_LONGEST), effect


def review(
    backend: Backend,
    spec: BatchSpec,
    state: HeadState,
    batch: Summary,
    with_batch_head: bool,
    is_at_rest: bool,
) -> tuple[HeadState, Array | bool]:
    """The state with its moments and choices renewed, and whether that succeeded.

    Unless the state is blank, nothing that enters this batch's value may move with the batch, or
    the gradient would not be the value's.
    """
    xp, settings, d, spread = backend.xp, state.settings, spec.width, batch.spread()
    state, is_blank, counts = _start(backend, state, batch, spread)
    recent, last, dtype = Recent.of(state), Tuning.of(state), state.bias.dtype
    tiny, is_first = limits(backend, dtype).tiny ** 0.25, last.rows == 0
    first = backend.cast(is_first, dtype)
    rows = backend.lerp(
        last.rows, 1 / batch.concentration + 0 * first, backend.clip(first, low=_REVIEW_SHARE)
    )
    past, effect = _memory(backend, state, rows, tiny)
    per_row, a = effect * (d / rows), xp.reciprocal(1 + past)

    share = backend.cast(is_blank, dtype)
    if not state.is_solved:
        pace = a if settings.is_exact else backend.clip(_MOMENTS_PACE * a, high=1.0)
        share = xp.maximum(share, counts * pace)
    mean, variance, covariance = _merged(backend, state, spread, share)
    units, typical, is_constant = system.column_units(backend, mean, variance, spec.dtype)
    own_size = batch.target_size(batch.target_mean)
    state = _first_head(backend, state, batch, own_size, mean, units, is_constant)

    # The running means start from the first batch.
    size = backend.select(is_first, backend.cast(own_size, dtype), recent.size)
    targets = xp.stack([backend.cast(batch.target_mean, dtype), 0 * state.targets[1, :]])
    targets = backend.select(is_first, targets, state.targets)
    logs, curvature, V, lag = [last.stale, last.own], None, None, 0 * a
    if with_batch_head or not isinstance(settings.loss, str):
        V = system.about_mean(backend, state.weight, state.bias, mean, spec.intercept)
    if settings.is_squared:
        latest = xp.stack([recent.loss, last.own_loss]) / backend.add_scaled(
            tiny + 0 * size, 0.5, size
        )
        latest = xp.log(backend.clip(latest, low=1e-16, high=1.0))
        pace = backend.clip(
            xp.reciprocal(backend.clip(recent.age, low=1.0)),
            low=_REVIEW_SHARE,
        )
        logs = backend.lerp(
            xp.stack(logs), latest, pace * backend.cast(~is_first & (recent.freaks == 0), dtype)
        )
        errors = xp.exp(logs)
        noise = xp.minimum(errors[0], errors[1])
        if with_batch_head:
            lag = backend.clip(1 - _NOISE_MARGIN * errors[1] / errors[0], low=0.0)
            a = xp.maximum(a, lag) if state.is_solved else a
    else:
        guess = xp.full_like(a, 1 / spec.outputs)
        if V is not None:
            typed = [backend.cast(x, batch.target_mean.dtype) for x in (mean, V)]
            guess = backend.cast(batch.about(typed[0], False).slopes_at(typed[1]).curvature, dtype)
        noise = curvature = backend.clip(
            backend.select(is_first, guess, recent.curvature), low=tiny
        )

    ridge, damping = _strengths(backend, settings, per_row, a, noise)
    reach = units if settings.memory is None else xp.maximum(units, spread.variance)
    least = system.least_diagonal(backend, spec, dtype) * (
        reach if curvature is None else curvature * reach
    )
    columns = [
        xp.reciprocal(d * units),
        *_penalty(backend, settings, units, ridge, damping, a, least),
    ]
    own = [
        xp.full_like(a, limits(backend, dtype).largest ** 0.25),
        last.batch_ridge,
        last.parameters,
        0 * a,
    ]
    if with_batch_head:
        own[1] = batch_head.next_ridge(backend, last.batch_ridge, errors, per_row)
        columns += _penalty(backend, settings, units, own[1], None, 1.0, least)
    strengths = xp.stack((columns * 2)[:5], axis=1)
    strengths = bordered(backend, strengths, 0) if spec.intercept else strengths
    checked = spec if settings.fixes_diagonal else None
    if with_batch_head:
        trial = batch_head.try_out(
            backend, batch.about(mean, True), V, strengths[:, 3:], batch.concentration, checked
        )
        accuracy = batch_head.accuracy(
            backend, state, trial.parameters * effect, errors[1], is_at_rest
        )
        own[0] = xp.minimum(own[0], trial.loss)
        own[2:] = trial.parameters, backend.unless_true(~is_constant, accuracy, 0.0)

    reliable: Array = True
    if state.is_solved:
        working = (
            system.with_level(backend, covariance, xp.ones_like(a))
            if spec.intercept
            else covariance
        )
    else:
        scaled = covariance if curvature is None else curvature * covariance
        diagonal, level = strengths[:d, 2:3], None
        if state.is_sketched:  # each column's unit stands for the directions that the sketch misses
            diagonal = backend.add_scaled(
                diagonal, 1.0 if curvature is None else curvature, units[:, None]
            )
        if spec.intercept:
            pull = damping if settings.prox is None else settings.prox
            level = xp.ones_like(a) if curvature is None else curvature + a * pull
        working, reliable = system.inverse_of(backend, scaled, diagonal, level, checked)
    gauge = backend.cast(size > 0, dtype) / (size + tiny)
    target_share = backend.clip(xp.reciprocal(recent.age + 2), low=RUNNING_SHARE)
    ridge = ridge * typical if settings.ridge is None else xp.full_like(a, settings.ridge)
    span = xp.reciprocal(a)
    tuning = Tuning(
        rows,
        (span - 1) * rows,
        span,
        ridge,
        noise,
        gauge,
        target_share,
        logs[0],
        logs[1],
        lag,
        *own,
    )
    state = replace(
        state,
        targets=targets,
        recent=xp.stack(recent._replace(size=size, curvature=noise)),
        columns=xp.stack([mean, variance, units]),
        covariance=covariance,
        working=working,
        strengths=strengths,
        tuning=xp.stack(tuning),
    )
    return state, reliable
