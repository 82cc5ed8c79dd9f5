"""The exact head for all the data, under a stateful head's settings."""

import math
import statistics
from typing import Any, NamedTuple

from ulr_array._api.distributed import raise_on_all_workers, require_agreement
from ulr_array._api.fit_head import fit_by_output, fit_stream
from ulr_array._api.moments import gather_stream
from ulr_array._api.select_ridge import score_moments
from ulr_array._api.stream import Part, Stream
from ulr_array._backends import Array, Backend, DType
from ulr_array._checks import check_amount
from ulr_array._core.dtypes import varies
from ulr_array._core.head import Head
from ulr_array._core.moments import Moments, about_origin, error_bars
from ulr_array._online.error_bars import remembering
from ulr_array._online.start import with_head
from ulr_array._online.state import HeadState
from ulr_array._online.update import read_targets, require_shapes

_NEWTON_RIDGE = 4e-3  # of the typical variance, at most


class _HeadStream(Stream):
    """Reads targets as `update_head` does."""

    def __init__(self, batches: Any, state: HeadState) -> None:
        settings = state.settings
        super().__init__(batches, ridge=0.0, intercept=settings.intercept, **settings.factors)
        self._state = state

    def admit(self, features: Array, targets: Array, sample_weight: Array | None = None) -> Part:
        targets, self._options["classes"] = read_targets(self._state, features, targets)
        part = super().admit(features, targets, sample_weight)
        require_shapes(self._state, part.spec)
        return part


class Refit(NamedTuple):
    head: Head
    ridge: float
    stats: Moments | None = None  # for the squared loss, with each output's errors on new rows
    errors: Array | None = None

    @staticmethod
    def of(
        backend: Backend, head: Head, ridge: float, stats: Moments | None, intercept: bool
    ) -> "Refit":
        """`stats` are the moments of a squared loss's rows, or else None."""
        if stats is None:
            return Refit(head, ridge)
        with backend.full_precision():
            return Refit(head, ridge, stats, error_bars(backend, stats, ridge, intercept).errors)

    def adopted_by(self, backend: Backend, state: HeadState) -> HeadState:
        state = with_head(backend, state, self.head, self.ridge)
        return state if self.stats is None else remembering(backend, state, self.stats, self.errors)


def refit_head(
    backend: Backend, state: HeadState, batches: Any, ridge: float | None, in_memory: bool = False
) -> Refit:
    """The head for every worker's batches. Its ridge is chosen if none is set."""
    xp, settings = backend.xp, state.settings
    with raise_on_all_workers(backend):
        ridge = settings.ridge if ridge is None else check_amount("ridge", ridge)
        stream = _HeadStream(batches, state)
        is_empty = next(iter(stream), None) is None
    is_wide = backend.anywhere(backend.asarray(not is_empty and stream.spec.dtype != xp.float32))
    if is_empty:
        dtype, shapes = xp.float64 if is_wide else xp.float32, state.weight.shape
        stream.admit(*(xp.zeros((0, n), dtype=dtype, device=backend.device) for n in shapes))
    require_agreement(backend, ridge, stream.spec.dtype)
    stats = gather_stream(backend, stream) if ridge is None or settings.is_squared else None
    if settings.is_squared and backend.anywhere(backend.asarray(stream.weighs_outputs)):
        return _refit_by_output(backend, state, stream, stats, ridge)
    ridge = _shared_ridge(backend, state, stats) if ridge is None else ridge
    options: dict[str, Any] = {"precision": settings.precision, "in_memory": in_memory}
    head = fit_stream(backend, stream, ridge, settings.row_loss, stats=stats, **options)
    return Refit.of(
        backend, head, ridge, stats if settings.is_squared else None, settings.intercept
    )


def _refit_by_output(
    backend: Backend, state: HeadState, stream: Stream, stats: Any, ridge: float | None
) -> Refit:
    """Unless a ridge is given, each output chooses its own, and the median is reported."""
    ridges, errors = [], [math.inf] * stream.spec.outputs

    def ridge_of(output: int, own: Moments, share: float) -> float:
        ridges.append(_shared_ridge(backend, state, own) if ridge is None else ridge / share)
        with backend.full_precision():
            bars = error_bars(backend, own, ridges[-1], state.settings.intercept)
            errors[output] = float(bars.errors[0])
        return ridges[-1]

    head = fit_by_output(backend, stream, ridge_of)
    typical = statistics.median(ridges) if ridge is None else ridge
    return Refit(head, typical, stats, backend.asarray(errors, state.errors.dtype))


def _shared_ridge(backend: Backend, state: HeadState, stats: Any) -> float:
    """The same on every worker, although they may round differently."""
    chosen = backend.asarray([[_choose_ridge(backend, state, stats)]], stats.covariance.dtype)
    return float(backend.column_max(chosen)[0, 0])


def _choose_ridge(backend: Backend, state: HeadState, stats: Moments) -> float:
    """By generalised cross-validation if that applies, or else from the rows per feature."""
    intercept = state.settings.intercept
    if state.settings.is_squared and stats.concentration < 1:
        choice = score_moments(stats, None, None, intercept)
        choice.warn_if_cut_short(backend)
        return choice.ridge
    stats, dtype = (
        stats if intercept else about_origin(stats),
        getattr(backend.xp, stats.feature_dtype),
    )
    variance, rows = backend.diagonal(stats.covariance)[:, 0], 1 / float(stats.concentration)
    unit = float(state.noise) or 1.0
    return unit * newton_ridge(backend, stats.feature_mean, variance, dtype, rows)


def newton_ridge(
    backend: Backend, mean: Array, variance: Array, dtype: DType, rows: float
) -> float:
    """A share of the columns' mean variance, in which none counts for over ten upper quartiles."""
    xp, share = backend.xp, min(_NEWTON_RIDGE, variance.shape[0] / rows)
    ranked = xp.sort(variance[varies(backend, mean, variance, dtype)])
    if ranked.shape[0] == 0:
        return float(share)
    quartile = float(ranked[3 * (ranked.shape[0] - 1) // 4])
    return float(share * xp.mean(backend.clip(variance, high=10 * quartile)))
