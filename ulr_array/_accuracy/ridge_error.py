"""Whether a solution meets the contract's bound. All sizes here are squared norms.

The gradient is Σ_l s∘r_l w_lᵀ/m over the outputs l. Its error has two terms, δR·Wᵀ and R·δWᵀ.
Outputs that resemble each other have errors that do too, and those add up. With Ŵ and R̂ the
columns scaled to unit length,

    ‖δR·Wᵀ‖² ≤ ‖Ŵ‖₂² Σ_l δr_l²·w_l²  and  ‖R·δWᵀ‖² ≤ ‖R̂‖₂² Σ_l r_l²·δw_l².

Each of these overlaps, ‖Ŵ‖₂² and ‖R̂‖₂², lies between 1 for orthogonal columns and k for parallel
ones. They are estimated only if the bound is not met with k.
"""

from ulr_array._accuracy.bound import Bound, underflow_error, vanishes
from ulr_array._backends import Array, Backend
from ulr_array._core.dtypes import limits
from ulr_array._core.factors import PROBES
from ulr_array._core.minimum_norm import AMBIGUITY, rank_cutoff
from ulr_array._core.probes import probe_matrix
from ulr_array._core.ridge import Problem
from ulr_array._core.solution import Solution


def _overlap(backend: Backend, x: Array, energy: Array) -> Array:
    """About ‖X̂‖₂², by power iteration, for the matrix X whose columns have this `energy`."""
    xp, x, tiny = backend.xp, backend.detach(x), limits(backend, x.dtype).tiny
    lengths = xp.sqrt(backend.detach(energy).mT + tiny)
    start = backend.constant(probe_matrix, x.shape[-1], PROBES, x.dtype)
    leading = (x.mT @ (x @ (start / lengths))) / lengths
    return backend.squared_norm(x @ (leading / lengths)) / (backend.squared_norm(leading) + tiny)


def is_reliable(
    problem: Problem, solution: Solution, grad: Array, allow_zero: bool, may_skip: bool
) -> Array:
    """The verdict, (1, 1). Any NaN makes it false, since every test is a comparison."""
    backend, spec = problem.backend, problem.spec
    xp, total, m = backend.xp, backend.total, spec.rows
    arithmetic, bound = limits(backend, grad.dtype), Bound.of(backend, spec, grad.dtype)
    weight_energy, residual_energy = solution.weight_energy, solution.residual_energy
    row_scale = 1 / m**2
    if problem.rows.weights is not None:
        row_scale = row_scale * backend.column_max(problem.rows.weights)

    weight_size = total(weight_energy)
    lost = underflow_error(backend, solution.diagonal, weight_size, m)
    head_error = solution.weight_error + lost
    weight_error, grad_size = total(head_error), backend.all_reduce_sum(backend.squared_norm(grad))
    from_residual = row_scale * (solution.residual_error * (weight_energy + head_error))
    from_head = row_scale * (residual_energy * head_error)
    grad_error = spec.outputs * total(from_residual + from_head)
    weight_ok, grad_ok = bound.met(weight_size, weight_error), bound.met(grad_size, grad_error)
    if spec.outputs > 1 and (not may_skip or backend.anywhere(~grad_ok)):
        of_head = _overlap(backend, solution.weight, weight_energy)
        # The overlap of all the rows is at most the sum of each worker's.
        of_residual = backend.all_reduce_sum(_overlap(backend, solution.residual, residual_energy))
        of_head, of_residual = (xp.where(x < 1, xp.ones_like(x), x) for x in (of_head, of_residual))
        grad_error = total(of_head * from_residual + of_residual * from_head)
        grad_ok = bound.met(grad_size, grad_error)

    if allow_zero:
        feature_size = total(solution.feature_energy)
        stiffness = feature_size / min(m, spec.width) + problem.penalty + arithmetic.tiny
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
        plainly_full = solution.inverse_gap * (4 * AMBIGUITY * rank_cutoff(backend, spec)) ** 2 < 1
        reliable = reliable & (plainly_full | (problem.penalty >= arithmetic.tiny))
    return reliable & problem.rows.valid
