"""The exact head for all the data, under a stateful head's settings."""

from typing import Any

from ulr_array._api.distributed import raise_on_all_workers, require_agreement
from ulr_array._api.fit_head import fit_stream
from ulr_array._api.moments import gather_stream
from ulr_array._api.select_ridge import score_moments
from ulr_array._api.stream import Part, Stream
from ulr_array._backends import Array, Backend
from ulr_array._checks import check_amount
from ulr_array._core.dtypes import varies
from ulr_array._core.head import Head
from ulr_array._core.moments import Moments, about_origin
from ulr_array._online.state import HeadState
from ulr_array._online.update import read_targets, require_shapes

_NEWTON_RIDGE = 4e-3  # of the typical variance, at most


class _HeadStream(Stream):
    """Reads targets as `update_head` does."""

    def __init__(self, batches: Any, state: HeadState) -> None:
        super().__init__(batches, ridge=0.0, intercept=state.settings.intercept)
        self._state = state

    def admit(self, features: Array, targets: Array, sample_weight: Array | None = None) -> Part:
        targets, self._options["classes"] = read_targets(self._state, features, targets)
        part = super().admit(features, targets, sample_weight)
        require_shapes(self._state, part.spec)
        return part


def refit_head(
    backend: Backend, state: HeadState, batches: Any, ridge: float | None, in_memory: bool = False
) -> tuple[Head, float]:
    """The head for every worker's batches, and its ridge, which is chosen if none is set."""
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
    stats = None
    if ridge is None:
        stats = gather_stream(backend, stream)
        chosen = backend.asarray([[_choose_ridge(backend, state, stats)]], stats.covariance.dtype)
        ridge = float(backend.column_max(chosen)[0, 0])  # in case workers round differently
    options: dict[str, Any] = {"precision": settings.precision, "in_memory": in_memory}
    return fit_stream(backend, stream, ridge, settings.loss, stats=stats, **options), ridge


def _choose_ridge(backend: Backend, state: HeadState, stats: Moments) -> float:
    """By generalised cross-validation if that applies, or else from the rows per feature."""
    intercept, d = state.settings.intercept, state.weight.shape[0]
    if state.settings.is_squared and stats.concentration < 1:
        choice = score_moments(stats, None, None, intercept)
        choice.warn_if_cut_short(backend)
        return choice.ridge
    scale = _typical_variance(backend, stats if intercept else about_origin(stats))
    unit = float(state.noise) or 1.0
    return unit * min(_NEWTON_RIDGE, d * float(stats.concentration)) * scale


def _typical_variance(backend: Backend, stats: Moments) -> float:
    """The columns' mean variance, in which none counts for over ten times their upper quartile."""
    xp, variance = backend.xp, backend.diagonal(stats.covariance)[:, 0]
    counted = varies(backend, stats.feature_mean, variance, getattr(xp, stats.feature_dtype))
    ranked = xp.sort(variance[counted])
    if ranked.shape[0] == 0:
        return 1.0
    quartile = float(ranked[3 * (ranked.shape[0] - 1) // 4])
    return float(xp.mean(backend.clip(variance, high=10 * quartile)))
