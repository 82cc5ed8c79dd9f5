"""When to trust the head of the batch alone, for the squared loss.

That head's residual is orthogonal to the features, so its gradient ignores every error that the
head could absorb. This is variable projection, and it is where the large gains come from. A head
with memory gives that up, because it lags behind the features. But the batch head is fitted to few
rows. With γ effective parameters, m rows and a misfit r, generalised cross-validation puts its
error on fresh rows at r/(1 − γ/m)², and the share γ/m of that comes from the fit itself.

The gradient is taken there while that part is a small share of the targets' variance. The share
allowed starts at 1 and falls as 1/steps, because a run that starts with memory may never reach the
errors that would release it.
"""

import math
from typing import NamedTuple

from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import BatchSpec
from ulr_array._core.probes import probe_matrix
from ulr_array._online.exact_step import exact_step
from ulr_array._online.state import HeadState, Settings
from ulr_array._online.summary import Centred

_ERROR_ALLOWED, _ROWS_PER_PARAMETER = 1e-3, 1.5
_RIDGE_SHARE = 1e-3  # of the ridge that would predict best
_FIRST_RIDGE, _LEAST_RIDGE = 1e-9, 1e-10
_PROBES = 8
_STALENESS_SHARE = 1e-6
_EARLY = 1.0


class Trial(NamedTuple):
    """What a review finds by solving its batch."""

    parameters: Array  # γ
    loss: Array  # on fresh rows; infinite if the batch is too small to tell


def is_possible(backend: Backend, settings: Settings, dtype: DType) -> bool:
    # The ridge that float32 needs would bias the batch head by more than it gains.
    return bool(settings.is_squared and settings.memory is None and dtype != backend.xp.float32)


def least_rows(state: HeadState) -> float:
    """With fewer, its d³ operations would outweigh the rest of the step."""
    return float(state.weight.shape[0] / (1 if state.is_sketched else 2))


def next_ridge(backend: Backend, last: Array, errors: Array, features_per_row: Array) -> Array:
    """In the columns' units, from the `errors` of the stored head and of the batches' own.

    It moves halfway, in logarithms, to what is wanted.
    """
    wanted = backend.add_scaled(
        _STALENESS_SHARE * errors[0], _RIDGE_SHARE, errors[1] * features_per_row
    )
    ridge = backend.xp.sqrt(last * wanted)
    return backend.unless_true(last > 0, backend.clip(ridge, low=_LEAST_RIDGE), _FIRST_RIDGE)


def try_out(
    backend: Backend,
    rows: Centred,
    V: Array,
    strengths: Array,
    concentration: Array,
    checked: BatchSpec | None,
) -> Trial:
    n, root = V.shape[0], backend.xp.sqrt(strengths[:, 1:])
    probes = root * backend.constant(probe_matrix, n, _PROBES, V.dtype)
    solved = exact_step(backend, V, rows.slopes_at(V), rows.gram, strengths, None, checked, probes)
    # γ = n − tr λ(M + λ)⁻¹, and the probes, whose mean square is ½, estimate the trace.
    parameters = backend.clip(
        n - backend.scaled_inner(probes, solved.probed, 2 / _PROBES)[0, 0], low=1.0
    )
    penalty = backend.inner(strengths[:, :1] * solved.head, solved.head)[0, 0]
    spare = 1 - parameters * concentration
    loss = backend.add_scaled(solved.value, -0.5, penalty) / spare**2
    is_valid = solved.reliable & (spare > 1 - 1 / _ROWS_PER_PARAMETER)
    return Trial(parameters, backend.unless_true(is_valid, loss, math.inf))


def accuracy(
    backend: Backend, state: HeadState, parameters: Array, noise: Array, rest: bool
) -> Array:
    """The gradient is taken at the head of any batch with more than 1/this rows."""
    allowed: Array = _ERROR_ALLOWED
    # A line search would overfit the noise within those first steps, and a wide head would keep it.
    if not rest and not state.is_sketched:
        allowed = allowed + _EARLY / backend.cast(state.steps + 1, noise.dtype)
    per_row = backend.clip(allowed / noise, high=1 / _ROWS_PER_PARAMETER)
    return backend.clip(per_row / parameters, high=1 / least_rows(state))
