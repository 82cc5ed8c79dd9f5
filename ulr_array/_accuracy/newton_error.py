"""Whether a Newton step meets the contract's bound. All sizes here are squared norms.

The step's error is δ = Λ⁻¹r, where r is the slope of the quadratic model at the new head,
recomputed from the data, plus the rounding in that. Two bounds on Λ⁻¹ are used.

Since Λ ⪰ diag(t), δᵀΛδ ≤ Σ r²/t and ‖δ‖² ≤ δᵀΛδ / min t. That costs nothing, and is enough
unless the pull is weak. Then Λ is solved against probes. If those solves converge, no direction
is hiding from the iteration. So one more solve measures Λ⁻¹r, and the probes' responses say how
much Λ⁻¹ amplifies the rounding.

The gradient is e Wᵀ/m, with e the model's slope in the predictions. δ moves e by H·Uδ, whose
mean square is at most h·δᵀΛδ, where h bounds the rows' Hessians.
"""

from collections.abc import Callable
from typing import NamedTuple

from ulr_array._accuracy.bound import STEP_MARGIN, Bound, underflow_error, vanishes
from ulr_array._backends import Array
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.losses import Expansion
from ulr_array._core.newton.design import Design
from ulr_array._core.newton.system import System
from ulr_array._core.probes import probe_matrix

_PROBES = 2
_PROBE_MARGIN = 5.0**2


class Step(NamedTuple):
    """A solved quadratic model."""

    system: System
    design: Design
    expansion: Expansion
    previous: Array  # V₀
    loss_slope: Array  # the two parts of the model's slope in the head, at V₀
    penalty_slope: Array
    direction: Array  # Δ
    moved: Array  # UΔ
    slopes: Array  # e, at V₀ + Δ


def _probe(
    system: System, solve: Callable[[Array], Array], sizes: Array, k: int
) -> tuple[Array, Array, Array]:
    """Estimates of ‖Λ⁻¹D‖² and tr DΛ⁻¹D for D² = `sizes`, and whether they can be trusted."""
    backend, n = system.backend, sizes.shape[-2]
    pattern = backend.constant(probe_matrix, _PROBES * n, k, sizes.dtype) * k**0.5
    # Each direction holds about 1 of a probe's squared norm, so a residual far below 1 left
    # none of them out.
    allowed = 0.02**2
    gain, trace, trusted = 0.0, 0.0, system.factored
    for index in range(_PROBES):
        probe = system.project(backend.xp.sqrt(sizes) * pattern[index * n : (index + 1) * n, :])
        response = solve(probe)
        missed = system.project(system.product(response) - probe)
        trusted = trusted & (backend.total(missed * missed / sizes) <= allowed)
        gain = gain + backend.squared_norm(response) * (_PROBE_MARGIN / _PROBES)
        trace = trace + abs(backend.total(response * probe)) * (_PROBE_MARGIN / _PROBES)
    return gain, trace, trusted


def is_reliable(
    spec: BatchSpec,
    step: Step,
    head: Array,
    slopes: Array,
    curvature: Array,
    grad: Array,
    probe_solve: Callable[[Array], Array] | None,
) -> Array:
    """The verdict, (1, 1).

    Args:
        head: The head that is returned, which a safeguard may have stopped short of the step's end.
        slopes: The slopes in the predictions from which `grad` was made.
        curvature: Each row's largest, wherever the loss was expanded.
        probe_solve: Solves the system; None to use only the free bound.
    """
    system, design, expansion, previous, _, penalty_slope, direction, _, model_slopes = step
    backend, t = system.backend, system.diagonal
    xp, total, size = backend.xp, backend.total, backend.squared_norm
    m, d, k = spec.rows, spec.width, spec.outputs
    precision, bound = limits(backend, head.dtype), Bound.of(backend, spec, head.dtype)

    def mean_square(x: Array) -> Array:
        return design.mean(backend, x * x)

    if design.weights is not None:
        curvature = xp.where(design.weights != 0, curvature, xp.zeros_like(curvature))
    steepest = backend.column_max(curvature)
    # Predictions are rounded relative to the terms that they sum, and H carries that to e.
    reach = previous * previous + direction * direction
    terms = total(system.energy * reach) + k * design.mean(backend, expansion.curvature)
    level = (precision.eps * (1 + d**0.5 / 6)) ** 2
    model_size = mean_square(model_slopes)
    slope_noise = level * (mean_square(expansion.gradient) + model_size + 4 * steepest * terms)
    input_energy = design.energy(backend)
    summed = (precision.eps / 2) ** 2 * model_size + min(1.0, 9 / m) * slope_noise
    leftover = design.correlate(backend, model_slopes) + penalty_slope + t * direction
    leftover = system.project(leftover)
    noise = level * backend.row_sums(penalty_slope * penalty_slope) + input_energy * summed
    # Where there is a pull, it alone may be what holds a direction.
    holding = xp.where(t > 0, t, input_energy)
    in_use = backend.cast(holding > 0, head.dtype)
    noise = noise + (k * precision.tiny) * in_use  # the squares of small slopes underflow

    energy = total((backend.row_sums(leftover * leftover) + noise) / t)
    head_error = energy / xp.min(t, axis=-2, keepdims=True)
    if probe_solve is not None:
        sizes = system.energy + t + precision.tiny
        gain, trace, trusted = _probe(system, probe_solve, sizes, k)
        correction, spread = (
            probe_solve(leftover),
            xp.max(noise / sizes, axis=-2, keepdims=True) / k,
        )
        measured = STEP_MARGIN * size(correction) + gain * spread
        measured_energy = STEP_MARGIN * abs(backend.inner(correction, leftover)) + trace * spread
        # Negated, so that the NaN of a free bound with t = 0 gives way too.
        head_error = xp.where(trusted & ~(head_error <= measured), measured, head_error)
        energy = xp.where(trusted & ~(energy <= measured_energy), measured_energy, energy)
    head_error = head_error + precision.eps**2 * total(reach)
    head_error = head_error + underflow_error(backend, holding + (1 - in_use), size(head))

    weight_size = size(head[..., :d, :])
    row_scale = 1 / m
    if design.weights is not None:
        row_scale = row_scale * backend.column_max(design.weights)
    slope_error = k * steepest * energy + slope_noise
    grad_size = backend.all_reduce_sum(size(grad))
    grad_error = row_scale * (slope_error * weight_size + mean_square(slopes) * head_error)
    weight_ok, grad_ok = bound.met(weight_size, head_error), bound.met(grad_size, grad_error)

    converged = size(leftover) <= bound.tolerance * (model_size + mean_square(expansion.gradient))
    feature_size = total(input_energy[..., :d, :])
    no_head = vanishes(backend, head[..., :d, :]) & (feature_size == 0) & converged
    weight_ok, grad_ok = weight_ok | no_head, grad_ok | no_head
    # Saturation makes small gradients ordinary, so float32 never gets to call one zero.
    if head.dtype != xp.float32:
        # The scale is that of a head which would move the predictions by 1.
        weight_scale = weight_size + d / (feature_size + total(t[..., :d, :]) + precision.tiny)
        weight_ok = weight_ok | bound.about_zero(weight_size, head_error, weight_scale)
        grad_scale = weight_size * (mean_square(design.targets) + 1) + weight_scale * model_size
        grad_ok = grad_ok | bound.about_zero(grad_size, grad_error, row_scale * grad_scale)
    return weight_ok & grad_ok & (size(head) + grad_size < bound.ceiling) & system.factored
