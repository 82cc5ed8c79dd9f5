"""Whether a solution meets the contract's bound. All sizes here are squared norms.

The gradient is Σ_l s∘r_l w_lᵀ/m over the outputs l, so its error is about
Σ_l (δr_l²·w_l² + r_l²·δw_l²)/m². That treats the outputs as independent. If they repeat each
other, gradient and error grow alike, so the error is compared with the same sum for the gradient
where that is smaller than the gradient itself.
"""

from ulr_array._backends import Array
from ulr_array._maths.accuracy import Bound, underflow_error, vanishes
from ulr_array._maths.dtypes import limits
from ulr_array._maths.squared.minimum_norm import AMBIGUITY, rank_cutoff
from ulr_array._maths.squared.problem import Problem
from ulr_array._maths.squared.solution import Solution


def is_reliable(problem: Problem, solution: Solution, grad: Array, allow_zero: bool) -> Array:
    """The verdict, (1, 1). Any NaN makes it false, since every test is a comparison."""
    backend, layout = problem.backend, problem.layout
    xp, total, m = backend.xp, backend.total, layout.rows
    arithmetic, bound = limits(backend, grad.dtype), Bound.of(backend, layout, grad.dtype)
    weight_energy, residual_energy = solution.weight_energy, solution.residual_energy
    row_scale = 1 / m**2
    if problem.rows.weights is not None:
        row_scale = row_scale * backend.column_max(problem.rows.weights)

    weight_size = total(weight_energy)
    lost = underflow_error(backend, solution.diagonal, weight_size, m)
    head_error = solution.weight_error + lost
    grad_size = xp.minimum(
        backend.across(backend.squared_norm(grad)),
        row_scale * total(residual_energy * weight_energy),
    )
    grad_error = row_scale * total(
        solution.residual_error * (weight_energy + head_error) + residual_energy * head_error
    )
    weight_error = total(head_error)
    weight_ok, grad_ok = bound.met(weight_size, weight_error), bound.met(grad_size, grad_error)

    if allow_zero:
        feature_size = total(solution.feature_energy)
        stiffness = feature_size / min(m, layout.width) + problem.penalty + arithmetic.tiny
        target_size = total(solution.target_energy)
        weight_scale = (target_size / stiffness) * (feature_size / stiffness) + weight_size
        grad_scale = row_scale * target_size * weight_scale

        # Constant features or targets leave no scale to compare with, and nothing to round.
        no_features, no_targets = vanishes(backend, problem.a), vanishes(backend, problem.b)
        no_head = vanishes(backend, solution.weight) & (no_features | no_targets)
        weight_ok = weight_ok | no_head | bound.about_zero(weight_size, weight_error, weight_scale)
        grad_ok = grad_ok | no_head | bound.about_zero(grad_size, grad_error, grad_scale)
        grad_ok = grad_ok | (no_features & no_targets)

    reliable = weight_ok & grad_ok & (weight_size + grad_size < bound.ceiling) & solution.trusted
    if not isinstance(problem.penalty, float) or problem.penalty < arithmetic.tiny:
        # Without a penalty, only a rank that is plainly full may go undecided.
        plainly_full = (
            solution.inverse_gap * (4 * AMBIGUITY * rank_cutoff(backend, layout)) ** 2 < 1
        )
        reliable = reliable & (plainly_full | (problem.penalty >= arithmetic.tiny))
    return reliable & problem.rows.valid
