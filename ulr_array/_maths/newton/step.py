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

from ulr_array._backends import Array, Backend, DType
from ulr_array._maths.attempts import Attempt
from ulr_array._maths.batch import Batch, Layout
from ulr_array._maths.losses import Expansion, RowLoss
from ulr_array._maths.newton.design import Design, Setting, arrange, is_feature, split_head
from ulr_array._maths.newton.hessian import BatchHessian
from ulr_array._maths.newton.line_search import backtrack
from ulr_array._maths.newton.system import build_system, newton_direction
from ulr_array._maths.newton.verdict import is_reliable

_HALVINGS = 12


class Route(NamedTuple):
    layout: Layout
    dtype: DType  # of the arithmetic
    loss: RowLoss
    damping: float | None  # ρ; None for the step as printed
    dense: bool
    tolerance: float
    limit: int
    probes: bool
    may_read: bool


def attempt(backend: Backend, route: Route, batch: Batch) -> Attempt:
    layout, loss, xp = route.layout, route.loss, backend.xp
    setting = arrange(backend, layout, batch, loss, route.dtype)
    design, previous = setting.design, setting.previous
    at_previous = design.predict(previous)
    around = _expansion_point(backend, design, batch, at_previous)
    expansion = loss.expand(backend, around, design.targets)
    slopes = expansion.gradient
    if batch.expansion is not None:
        slopes = slopes + expansion.precise_product(at_previous - around)

    diagonal = setting.ridge + setting.prox
    if route.damping is not None:
        diagonal = diagonal + route.damping * _own_scale(backend, layout, design)
    hessian = BatchHessian(backend, design, expansion)
    system = build_system(
        backend, hessian, diagonal, layout.outputs, loss.ignores_shifts, route.dense
    )
    loss_slope, penalty_slope = design.correlate(backend, slopes), setting.ridge * previous
    effort = route.limit, route.may_read
    direction = newton_direction(system, loss_slope, penalty_slope, route.tolerance, *effort)
    moved = design.predict(direction)
    slopes = model_slopes = slopes + expansion.precise_product(moved)
    curvature = expansion.curvature

    def true_objective(length: Array | float) -> Array:
        losses = loss.value(backend, at_previous + length * moved, design.targets)
        return design.mean(backend, losses) + _penalties(
            backend, setting, previous + length * direction
        )

    if route.damping is None:
        head, predictions = previous + direction, at_previous + moved
    else:
        fall = backend.total((loss_slope + penalty_slope) * direction)
        length = backtrack(
            backend, true_objective, true_objective(0.0), fall, _HALVINGS, route.may_read
        )
        head, predictions = previous + length * direction, at_previous + length * moved
        there = loss.expand(backend, predictions, design.targets)
        slopes, curvature = there.gradient, xp.maximum(curvature, there.curvature)

    data_loss = design.mean(backend, loss.value(backend, predictions, design.targets))
    modelled = data_loss
    if route.damping is None:
        modelled = _model(backend, design, loss, around, expansion, predictions)
    value = modelled + _penalties(backend, setting, head)
    weight, bias = split_head(backend, layout, head)
    grad = design.weighted(backend, slopes) @ (weight / layout.rows).mT
    if design.weights is not None:
        curvature = xp.where(design.weights != 0, curvature, xp.zeros_like(curvature))
    reliable = is_reliable(
        layout,
        system,
        design,
        expansion,
        previous=previous,
        direction=direction,
        penalty_slope=penalty_slope,
        model_slopes=model_slopes,
        head=head,
        slopes=slopes,
        grad=grad,
        steepest=xp.max(curvature, axis=-2, keepdims=True),
        probe_solve=(lambda x, tolerance: system.solve(x, tolerance, *effort))
        if route.probes
        else None,
    )
    reliable = reliable & xp.isfinite(value) & setting.valid
    return Attempt(value, data_loss, grad, weight, bias, reliable)


def value_at(backend: Backend, route: Route, batch: Batch, weight: Array, bias: Array) -> Array:
    """`attempt`'s value at a fixed head. Its first derivatives in the batch are the value's."""
    setting = arrange(backend, route.layout, batch, route.loss, route.dtype)
    design = setting.design
    head = backend.xp.concat([weight, bias], axis=-2) if route.layout.intercept else weight
    head = backend.cast(head, route.dtype)
    predictions = design.predict(head)
    if route.damping is None:
        around = _expansion_point(backend, design, batch, design.predict(setting.previous))
        around = backend.detach(around)
        expansion = route.loss.expand(backend, around, design.targets)
        modelled = _model(backend, design, route.loss, around, expansion, predictions)
    else:
        modelled = design.mean(backend, route.loss.value(backend, predictions, design.targets))
    return modelled + _penalties(backend, setting, head)


def _expansion_point(backend: Backend, design: Design, batch: Batch, default: Array) -> Array:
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


def _own_scale(backend: Backend, layout: Layout, design: Design) -> Array:
    """(n, 1): the features' mean square beside each feature, and 1 beside the intercept."""
    xp, features = backend.xp, design.inputs[..., : layout.width]
    squares = backend.column_dots(features.mT, features.mT).mT
    scale = design.mean(backend, squares) / layout.width
    beside_feature = is_feature(backend, layout, scale.dtype) > 0
    return xp.where(beside_feature & (scale > 0), scale, xp.ones_like(scale))
