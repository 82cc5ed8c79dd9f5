"""One Newton step on the head: lines 3 and 5 of the paper's Algorithm 1.

Freeze the loss's gradient g and Hessian H at the predictions ŷ. With δ = Vᵀu − ŷ, minimise

    E[loss(ŷ) + gᵀδ + δᵀHδ/2] + λ‖W‖²/2 + κ‖V − V₀‖²/2.

At V₀, δ is o = V₀ᵀu − ŷ, which is zero unless the features have moved since ŷ was made. So

    (E[u uᵀ ⊗ H] + λ on W + κ) Δ = −E[u (g + Ho)ᵀ] − λW₀,        V = V₀ + Δ,

and by the envelope theorem ∂value/∂z_i = W (g_i + H_i δ_i)/m.

The safeguard.  A fixed κ stops damping when the features grow, and where probabilities saturate
H vanishes and the model is worthless. So the safeguarded step adds ρ·s² to κ on W and ρ to κ on
b, where s² is the mean square of the features: rescaling them then changes nothing. It then halves
Δ until the true objective falls. Its value is that objective, and its gradient is the true loss's
at the new head, which for the logistic losses is bounded.
"""

from typing import NamedTuple

from ulr_array._accuracy.fallback import SolveResult
from ulr_array._accuracy.newton_error import Step, is_reliable
from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.losses import Expansion, RowLoss
from ulr_array._core.newton.design import Design, Setting, build_design, is_feature, split_head
from ulr_array._core.newton.hessian import BatchHessian
from ulr_array._core.newton.line_search import backtrack
from ulr_array._core.newton.system import build_system, newton_direction

_HALVINGS = 12
_PROBE_TOLERANCE = 1e-10


class SolverConfig(NamedTuple):
    spec: BatchSpec
    dtype: DType  # of the arithmetic
    loss: RowLoss
    damping: float | None  # ρ; None for the step as printed
    dense: bool
    tolerance: float
    limit: int
    probes: bool
    may_read: bool


def _solve_model(
    backend: Backend,
    config: SolverConfig,
    setting: Setting,
    offset: Array | None,
    expansion: Expansion,
) -> Step:
    spec, design, previous = config.spec, setting.design, setting.previous
    slopes = expansion.gradient
    if offset is not None:
        slopes = slopes + expansion.precise_product(offset)
    diagonal = setting.ridge + setting.prox
    if config.damping is not None:
        diagonal = diagonal + config.damping * _own_scale(backend, spec, design)
    hessian, zero_sum = BatchHessian(backend, design, expansion), config.loss.ignores_shifts
    system = build_system(backend, hessian, diagonal, spec.outputs, zero_sum, config.dense)
    loss_slope, penalty_slope = design.correlate(backend, slopes), setting.ridge * previous
    direction = newton_direction(
        system, loss_slope, penalty_slope, config.tolerance, config.limit, config.may_read
    )
    moved = design.predict(direction)
    slopes = slopes + expansion.precise_product(moved)
    return Step(
        system, design, expansion, previous, loss_slope, penalty_slope, direction, moved, slopes
    )


def _safe_length(
    backend: Backend, config: SolverConfig, setting: Setting, step: Step, start: Array
) -> Array:
    def objective(length: Array | float) -> Array:
        losses = config.loss.value(backend, start + length * step.moved, step.design.targets)
        head = step.previous + length * step.direction
        return step.design.mean(backend, losses) + _penalties(backend, setting, head)

    slope = backend.inner(step.loss_slope + step.penalty_slope, step.direction)
    return backtrack(backend, objective, objective(0.0), slope, _HALVINGS, config.may_read)


def attempt(backend: Backend, config: SolverConfig, batch: Batch) -> SolveResult:
    spec, loss, xp = config.spec, config.loss, backend.xp
    setting = build_design(backend, spec, batch, loss, config.dtype)
    design, printed = setting.design, config.damping is None
    start = design.predict(setting.previous)
    around = expansion_point(backend, design, batch, start)
    expansion = loss.expand(backend, around, design.targets)
    offset = None if batch.expansion is None else start - around
    step = _solve_model(backend, config, setting, offset, expansion)

    length = 1.0 if printed else _safe_length(backend, config, setting, step, start)
    head, predictions = step.previous + length * step.direction, start + length * step.moved
    data_loss = design.mean(backend, loss.value(backend, predictions, design.targets))
    if printed:
        value = _model(backend, design, loss, around, expansion, predictions)
        slopes, curvature = step.slopes, expansion.curvature
    else:
        value, there = data_loss, loss.expand(backend, predictions, design.targets)
        slopes, curvature = there.gradient, xp.maximum(expansion.curvature, there.curvature)
    value = value + _penalties(backend, setting, head)
    weight, bias = split_head(backend, spec, head)
    grad = design.weighted(backend, slopes) @ (weight / spec.rows).mT

    def probe_solve(rhs: Array) -> Array:
        tolerance = max(config.tolerance, _PROBE_TOLERANCE)
        return step.system.solve(rhs, tolerance, config.limit, config.may_read)

    accurate = is_reliable(
        spec, step, head, slopes, curvature, grad, probe_solve if config.probes else None
    )
    return SolveResult(
        value, data_loss, grad, weight, bias, accurate & xp.isfinite(value) & setting.valid
    )


def value_at(
    backend: Backend, config: SolverConfig, batch: Batch, weight: Array, bias: Array
) -> Array:
    """`attempt`'s value at a fixed head. Its first derivatives in the batch are the value's."""
    setting = build_design(backend, config.spec, batch, config.loss, config.dtype)
    design = setting.design
    head = backend.xp.concat([weight, bias], axis=-2) if config.spec.intercept else weight
    head = backend.cast(head, config.dtype)
    predictions = design.predict(head)
    if config.damping is None:
        around = expansion_point(backend, design, batch, design.predict(setting.previous))
        around = backend.detach(around)
        expansion = config.loss.expand(backend, around, design.targets)
        modelled = _model(backend, design, config.loss, around, expansion, predictions)
    else:
        modelled = design.mean(backend, config.loss.value(backend, predictions, design.targets))
    return modelled + _penalties(backend, setting, head)


def expansion_point(backend: Backend, design: Design, batch: Batch, default: Array) -> Array:
    if batch.expansion is None:
        return default
    given = backend.cast(batch.expansion, default.dtype)
    return (
        given if design.weights is None else backend.xp.where(design.weights != 0, given, default)
    )


def _model(
    backend: Backend, design: Design, loss: RowLoss, around: Array, expansion: Expansion, at: Array
) -> Array:
    moved = at - around
    change = design.mean(
        backend, moved * (expansion.gradient + expansion.precise_product(moved) / 2)
    )
    return design.mean(backend, loss.value(backend, around, design.targets)) + change


def _penalties(backend: Backend, setting: Setting, head: Array) -> Array:
    moved = head - setting.previous
    return backend.total(setting.ridge * head * head + setting.prox * moved * moved) / 2


def _own_scale(backend: Backend, spec: BatchSpec, design: Design) -> Array:
    """(n, 1): the features' mean square beside each feature, and 1 beside the intercept."""
    xp, features = backend.xp, design.inputs[..., : spec.width]
    squares = backend.column_dots(features.mT, features.mT).mT
    scale = design.mean(backend, squares) / spec.width
    beside_feature = is_feature(backend, spec, scale.dtype) > 0
    return xp.where(beside_feature & (scale > 0), scale, xp.ones_like(scale))
