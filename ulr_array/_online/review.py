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
memory that is wrong, and the head starts again from the latest. Moments that dwarf a review's batch
would hold the head still for long, so they lose most of their weight.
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
_HISTORY, _ROWS_PER_FEATURE, _LONGEST = 4.0, 120.0, 300.0
_CHANCE = 8.0  # what the estimate of the design effect may add by chance
_REVIEW_SHARE = 0.3  # of the latest in what is averaged over reviews
_RIDGE_CEILING, _DAMPING, _LEAST_FEATURES_PER_ROW = 2e-3, 4.0, 0.5
_RIDGE_PER_CURVATURE, _LOGISTIC_RIDGE_CEILING, _DAMPING_PER_CURVATURE = 0.5, 4e-3, 20.0
_LEAST_TARGET_SHARE = 0.04
_FAINT = 1e-4  # the share of the targets' variance that a new head's predictions have
# A batch is a freak at this many times the usual mean square, and more if it has few rows.
_FREAK, _FREAK_ROWS, _PATIENCE = 10.0, 30.0, 8.0
_DWARFED, _DWARFED_SHARE = 1e-2, 0.75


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
    return size / (_FREAK + Tuning.of(state).leeway * batch.concentration)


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


def _share_of_moments(
    backend: Backend, state: HeadState, spread: Spread, is_blank: Array, a: Array
) -> Array:
    xp, share = backend.xp, backend.cast(is_blank, a.dtype)
    if not state.is_solved:  # the batch stands for all those since the last review
        share = xp.maximum(
            share, a if state.settings.is_exact else backend.clip(EVERY * a, high=1.0)
        )
    if state.settings.is_exact:
        return share
    own = backend.add_scaled(spread.variance, spread.mean, spread.mean)
    is_dwarfed = xp.max(own / backend.add_scaled(state.units, state.mean, state.mean)) < _DWARFED
    return xp.maximum(share, _DWARFED_SHARE * backend.cast(is_dwarfed, a.dtype))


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
    is_idle: Array,
) -> HeadState:
    """A head of zeros passes back no gradient, so a new one gets a linear layer's small weights.

    The squared loss needs them only if it `is_idle`, and starts at the targets' mean.
    """
    is_new, (d, k), dtype = Recent.of(state).age == 0, state.weight.shape, spread.dtype
    if backend.is_known_true(~is_new) or state.settings.is_exact:
        return state
    new, level = backend.cast(is_new, dtype), state.bias
    size = new * (d * state.units) ** -0.5
    if state.settings.is_squared:
        size = size * backend.xp.sqrt(_FAINT * spread / k + backend.cast(is_idle, dtype))
        level = (
            backend.add_scaled(level, new, backend.cast(batch.target_mean, dtype))
            if state.settings.intercept
            else level
        )
    weight = size[:, None] * backend.constant(probe_matrix, d, k, dtype)
    return replace(state, weight=state.weight + weight, bias=level - state.mean @ weight)


def _strengths(
    backend: Backend, state: HeadState, per_row: Array, a: Array, noise: Array
) -> tuple[Array, Array]:
    """The ridge, and the damping against one batch, in the columns' units."""
    loss, crowding = state.settings.loss, backend.clip(per_row, low=_LEAST_FEATURES_PER_ROW)
    if state.settings.is_squared:
        return backend.clip(noise * per_row * a, high=_RIDGE_CEILING), _DAMPING * noise * crowding
    if not isinstance(loss, str):  # a user's loss has units of its own
        return _RIDGE_CEILING * noise, noise * crowding
    ridge = backend.clip(_RIDGE_PER_CURVATURE * noise, high=_LOGISTIC_RIDGE_CEILING)
    # With the least damping, one confidently wrong row moves its own logits by about 3.
    return ridge, backend.clip(_DAMPING_PER_CURVATURE * noise, 0.3, 2.0) * crowding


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


def _restarted_means(
    backend: Backend, state: HeadState, batch: Summary, size: Array, is_first: Array
) -> HeadState:
    """The running means start from the first batch that a head reviews."""
    xp, recent, dtype = backend.xp, Recent.of(state), size.dtype
    curvature = xp.full_like(size, 1 / state.weight.shape[1])
    if not isinstance(state.settings.loss, str):
        V = system.about_mean(
            backend, state.weight, state.bias, state.mean, state.settings.intercept
        )
        mean, V = (backend.cast(x, batch.target_mean.dtype) for x in (state.mean, V))
        curvature = backend.cast(batch.about(mean, False).slopes_at(V).curvature, dtype)
    first = xp.stack([*recent._replace(loss=size / 2, size=size, curvature=curvature)])
    targets = xp.stack([backend.cast(batch.target_mean, dtype), 0 * state.targets[1, :]])
    return replace(
        state,
        recent=backend.select(is_first, first, state.recent),
        targets=backend.select(is_first, targets, state.targets),
    )


def _inverse(
    backend: Backend, spec: BatchSpec, state: HeadState, curvature: Array | None, pull: Array
) -> tuple[Array, Array]:
    """For `preconditioned_step`. `pull` is aκ for the bias, and `curvature` is None if it is 1."""
    diagonal, covariance = state.strengths[: spec.width, 2:3], state.covariance
    level = backend.xp.ones_like(pull) if curvature is None else curvature + pull
    if state.is_sketched:  # each column's unit stands for the directions that the sketch misses
        diagonal = backend.add_scaled(
            diagonal, 1.0 if curvature is None else curvature, state.units[:, None]
        )
    covariance = covariance if curvature is None else curvature * covariance
    checked = spec if state.settings.fixes_diagonal else None
    return system.inverse_of(
        backend, covariance, diagonal, level if spec.intercept else None, checked
    )


def review(
    backend: Backend,
    spec: BatchSpec,
    state: HeadState,
    batch: Summary,
    with_batch_head: bool,
    is_at_rest: bool,
) -> tuple[HeadState, Array]:
    """The state with its moments and choices renewed, and whether that succeeded.

    Unless the state is blank, nothing that enters this batch's value may move with the batch, or
    the gradient would not be the value's.
    """
    xp, settings, spread = backend.xp, state.settings, batch.spread()
    state, is_blank, counts = _start(backend, state, batch, spread)
    last, dtype = Tuning.of(state), state.bias.dtype
    tiny, is_first = limits(backend, dtype).tiny ** 0.25, last.rows == 0
    pace = backend.clip(backend.cast(is_first, dtype), low=_REVIEW_SHARE)
    rows = backend.lerp(last.rows, xp.ones_like(pace) / batch.concentration, pace)
    past, effect = _memory(backend, state, rows, tiny)
    per_row, a = effect * spec.width / rows, xp.reciprocal(1 + past)

    share = _share_of_moments(backend, state, spread, is_blank, counts * a)
    mean, variance, covariance = _merged(backend, state, spread, share)
    units, typical, is_constant = system.column_units(backend, mean, variance, spec.dtype)
    state = replace(state, columns=xp.stack([mean, variance, units]), covariance=covariance)
    size = backend.cast(batch.target_size(batch.target_mean), dtype)
    state = _first_head(backend, state, batch, size, is_constant)
    state = _restarted_means(backend, state, batch, size, is_first)

    recent, curvature, lag = Recent.of(state), None, last.lag
    if settings.is_squared:
        noise = backend.clip((2 * recent.loss + tiny) / (recent.size + tiny), high=1.0)
    else:
        noise = curvature = backend.clip(recent.curvature, low=tiny)
    if with_batch_head:
        lag = batch_head.lag(backend, last)
        noise = noise * (1 - lag)
        a = xp.maximum(a, lag) if state.is_solved else a
    ridge, damping = _strengths(backend, state, per_row, a, noise)
    reach = units if settings.memory is None else xp.maximum(units, spread.variance)
    least = system.least_diagonal(backend, spec, dtype) * (
        reach if curvature is None else curvature * reach
    )
    columns = [
        xp.reciprocal(spec.width * units),
        *_penalty(backend, settings, units, ridge, damping, a, least),
    ]
    batch_ridge, outlook = (
        last.batch_ridge,
        batch_head.Outlook(last.stale_error, last.own_error, last.accuracy),
    )
    if with_batch_head:
        batch_ridge = batch_head.next_ridge(backend, last, per_row)
        columns += _penalty(backend, settings, units, batch_ridge, None, 1.0, least)
    strengths = xp.stack((columns + columns[1:])[:5], axis=1)
    state = replace(
        state, strengths=bordered(backend, strengths, 0) if spec.intercept else strengths
    )
    if with_batch_head:
        pace = counts * backend.clip(backend.cast(last.own_error == 0, dtype), low=_REVIEW_SHARE)
        outlook = batch_head.try_out(backend, spec, state, batch, effect, pace, is_at_rest)
        # Constant features would get no weight from it, and so no gradient.
        outlook = outlook._replace(
            accuracy=backend.unless_true(~is_constant, outlook.accuracy, 0.0)
        )
    else:  # the strengths for it are not renewed
        lag, outlook = 0 * lag, outlook._replace(accuracy=0 * lag)

    if state.is_solved:
        working = (
            system.with_level(backend, covariance, xp.ones_like(a))
            if spec.intercept
            else covariance
        )
        reliable = rows > 0
    else:
        pull = a * (damping if settings.prox is None else settings.prox)
        working, reliable = _inverse(backend, spec, state, curvature, pull)
    span = xp.reciprocal(a)
    tuning = Tuning(
        rows=rows,
        past_rows=(span - 1) * rows,
        span=span,
        ridge=ridge * typical if settings.ridge is None else xp.full_like(a, settings.ridge),
        noise=noise,
        target_gauge=backend.unless_true(recent.size > 0, xp.reciprocal(recent.size), 0.0),
        target_share=backend.clip(xp.reciprocal(recent.age + 2), low=_LEAST_TARGET_SHARE),
        leeway=(_FREAK * _FREAK_ROWS) * effect,
        lag=lag,
        batch_ridge=batch_ridge,
        **outlook._asdict(),
    )
    return replace(state, working=working, tuning=xp.stack([*tuning])), reliable
