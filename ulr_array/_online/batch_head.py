"""When to trust the head of the batch alone, for the squared loss.

That head's residual is orthogonal to the features, so its gradient ignores every error that the
head could absorb. This is variable projection, and it is where the large gains come from. A head
with memory gives that up, because it lags behind the features. But the batch head is fitted to few
rows. With γ effective parameters, m rows and a misfit r, generalised cross-validation puts its
error on fresh rows at r/(1 − γ/m)², and the share γ/m of that comes from the fit itself.

The gradient is taken there while that part is a small share of the targets' variance. The share
allowed starts at 5% and falls as 1/steps, because a run that starts with memory may never reach the
errors that would release it.
"""

from typing import NamedTuple

from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.probes import probe_matrix
from ulr_array._online import system
from ulr_array._online.exact_step import exact_step
from ulr_array._online.state import HeadState, Recent, Settings, Tuning
from ulr_array._online.summary import Summary

_ERROR_ALLOWED, _MOST_PARAMETERS_PER_ROW = 1e-3, 2 / 3
_EARLY = 20  # the steps that a new head is taken to have had
_NOISE_MARGIN = 1.5  # by which two errors may differ by chance
_RIDGE_SHARE = 1e-3  # of the ridge that would predict best, which would starve weak features
# Under a smaller ridge the features come to need huge weights, which the next step outdates.
_STALENESS_SHARE = 1e-6
_FIRST_RIDGE, _LEAST_RIDGE = 1e-9, 1e-10
_PROBES = 8


class Outlook(NamedTuple):
    """As in `Tuning`."""

    stale_error: Array
    own_error: Array
    accuracy: Array


def is_possible(backend: Backend, settings: Settings, dtype: DType) -> bool:
    # The ridge that float32 needs would bias the batch head by more than it gains.
    return bool(settings.is_squared and settings.memory is None and dtype != backend.xp.float32)


def least_rows(state: HeadState) -> float:
    """With fewer, its d³ operations would outweigh the rest of the step."""
    return float(state.weight.shape[0] / (1 if state.is_sketched else 2))


def lag(backend: Backend, last: Tuning) -> Array:
    """The share of the stored head's error that the batch heads' noise does not explain."""
    tiny = limits(backend, last.lag.dtype).tiny
    excess = backend.add_scaled(last.stale_error, -_NOISE_MARGIN, last.own_error)
    return backend.clip(excess, low=0.0) / (last.stale_error + tiny)


def next_ridge(backend: Backend, last: Tuning, features_per_row: Array) -> Array:
    """In the columns' units. It moves halfway, in logarithms, to what is wanted."""
    for_noise = _RIDGE_SHARE * last.own_error * features_per_row
    wanted = backend.add_scaled(for_noise, _STALENESS_SHARE, last.stale_error)
    ridge = backend.clip(backend.xp.sqrt(last.batch_ridge * wanted), low=_LEAST_RIDGE)
    return backend.unless_true(last.batch_ridge > 0, ridge, _FIRST_RIDGE)


def try_out(
    backend: Backend,
    spec: BatchSpec,
    state: HeadState,
    batch: Summary,
    design_effect: Array,
    share: Array,
    is_at_rest: bool,
) -> Outlook:
    """Solve a review's batch, whose errors get this `share` in the running ones."""
    xp, last, strengths = backend.xp, Tuning.of(state), state.strengths[:, 3:]
    V = system.about_mean(backend, state.weight, state.bias, state.mean, spec.intercept)
    n, rows = V.shape[0], batch.about(state.mean, True)
    probes = xp.sqrt(strengths[:, 1:]) * backend.constant(probe_matrix, n, _PROBES, V.dtype)
    slopes, checked = rows.slopes_at(V), spec if state.settings.fixes_diagonal else None
    solved = exact_step(backend, V, slopes, rows.gram, strengths, None, checked, probes)
    # γ = n − tr λ(M + λ)⁻¹, and the probes, whose mean square is ½, estimate the trace.
    unused = backend.scaled_inner(probes, solved.probed, 2 / _PROBES)[0, 0]
    parameters = backend.clip(n - unused, low=1.0)
    penalty = backend.inner(strengths[:, :1] * solved.head, solved.head)[0, 0]
    misfit = backend.add_scaled(solved.value, -0.5, penalty)
    own = misfit / (1 - parameters * batch.concentration) ** 2
    parameters = parameters * design_effect
    is_valid = solved.reliable & (parameters * batch.concentration < _MOST_PARAMETERS_PER_ROW)
    latest = xp.stack([slopes.loss, backend.select(is_valid, own, slopes.loss)])
    variance = backend.clip(Recent.of(state).size / 2, low=limits(backend, V.dtype).tiny)
    latest = backend.clip(latest / variance, low=1e-16, high=1.0)
    errors = backend.lerp(xp.stack([last.stale_error, last.own_error]), latest, share)

    allowed: Array = _ERROR_ALLOWED
    # A line search would overfit the noise within the first steps, and a wide head would keep it.
    if not is_at_rest and not state.is_sketched:
        allowed = allowed + xp.reciprocal(backend.cast(state.steps + _EARLY, V.dtype))
    per_row = backend.clip(allowed / errors[1], high=_MOST_PARAMETERS_PER_ROW)
    accuracy = backend.clip(per_row / parameters, high=1 / least_rows(state))
    return Outlook(errors[0], errors[1], backend.unless_true(solved.reliable, accuracy, 0.0))
