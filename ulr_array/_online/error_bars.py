"""The error bars of a stateful head, from its remembered rows and its recent errors."""

from dataclasses import replace
from functools import partial

from ulr_array._backends import Array, Backend
from ulr_array._core.error_bars import ErrorBars
from ulr_array._core.factor import Factor
from ulr_array._core.moments import Moments, about_origin
from ulr_array._online import system
from ulr_array._online.state import HeadState, Tuning, retuned
from ulr_array._online.summary import bordered


def error_bars_of(backend: Backend, state: HeadState) -> ErrorBars:
    xp, settings, tuning = backend.xp, state.settings, Tuning.of(state)
    if not settings.is_squared:
        raise ValueError(f"predictive_std needs loss='squared'; this head has {settings.loss!r}")
    if backend.is_readable(state.errors) and not backend.anywhere(state.errors > 0):
        raise ValueError(
            "this head has not measured its errors yet; train it, or refit it. A head with "
            "memory=0 and a fixed ridge measures them only in a refit"
        )
    rows = tuning.span * backend.clip(tuning.rows, low=1.0)
    if state.is_sketched:  # whose inverse is too rough to say how much of the error is noise
        solve = partial(system.apply_inverse, backend, state.working)
        factor = Factor(solve, state.working[:, :1], 0.0, rows > 0)
        return ErrorBars(state.mean, factor, settings.intercept, rows, 0 * rows, state.errors)
    ridge = tuning.ridge + xp.zeros_like(state.mean)[:, None]
    ridge = bordered(backend, ridge, 0) if settings.intercept else ridge
    return ErrorBars.of_errors(backend, state.mean, state.working, ridge, rows, state.errors)


def remembering(backend: Backend, state: HeadState, stats: Moments, errors: Array) -> HeadState:
    """The state with the rows of a refit as its memory, and their head's errors."""
    xp, intercept, tuning = backend.xp, state.settings.intercept, Tuning.of(state)
    span = 1 / (stats.concentration * backend.clip(tuning.rows, low=1.0))
    state = replace(retuned(backend, state, span=span), errors=errors)
    if state.is_sketched:
        return state
    stats = stats if intercept else about_origin(stats)
    Sigma = stats.covariance
    return replace(
        state,
        columns=xp.stack([stats.feature_mean, xp.linalg.diagonal(Sigma), state.units]),
        covariance=Sigma,
        working=system.with_level(backend, Sigma, xp.ones_like(span)) if intercept else Sigma,
    )
