"""The d × d system (AᵀA + αI) W = AᵀB + P.

For any W the slope of the objective is g = Aᵀ(AW − B) + αW − P, and W − H⁻¹g is the solution.
With an inexact factor of H that is one step of refinement, δ. It moves the residual by
‖Aδ‖² ≤ δᵀHδ = δᵀg.

With many outputs that step costs a third of the solve. It is linear in the outputs, so the step
for a few random mixtures of them estimates the sum of ‖δ‖² over all. The chance that eight
mixtures show under a 64th of the sum is below 10⁻⁶, and they are trusted with that margin.
"""

from ulr_array._accuracy.bound import STEP_MARGIN
from ulr_array._backends import Array
from ulr_array._core.dtypes import limits
from ulr_array._core.factors import Factor, by_cholesky, by_qr, solve_with_probes
from ulr_array._core.probes import probe_matrix
from ulr_array._core.ridge import Problem
from ulr_array._core.solution import (
    FACTOR_ROUNDINGS,
    UNEVENNESS,
    Solution,
    plainly_accurate,
    residual_level,
    term_energy,
)
from ulr_array._core.split_product import transposed_product

_MIXTURES, _MIXTURE_MARGIN = 8, 64


def factor_primal(problem: Problem, orthogonal: bool) -> Factor:
    backend, a = problem.backend, problem.a
    if orthogonal:
        return by_qr(backend, a, backend.detach(backend.column_dots(a, a).mT), problem.penalty)
    gram = backend.all_reduce_sum(backend.gram(a))
    return by_cholesky(backend, gram, backend.detach(backend.diagonal(gram)), problem.penalty)


def solve_primal(
    problem: Problem, factor: Factor, refinements: int, may_skip: bool = False
) -> Solution:
    backend, a, b, pull = problem.backend, problem.a, problem.b, problem.pull
    dots, eps = backend.column_dots, limits(backend, a.dtype).eps
    transposed, product_rounding = transposed_product(problem, split=not factor.squares_condition)

    def residual_at(weight: Array) -> tuple[Array, Array | None]:
        return problem.recentre(backend.subtract_from(backend.matmul(a, weight), b))

    def slope_at(weight: Array, residual: Array, pull: Array | None = pull) -> Array:
        slope = transposed(residual) + problem.penalty * weight
        return slope if pull is None else slope - pull

    rhs = transposed(b) if pull is None else transposed(b) + pull
    weight, gains = solve_with_probes(backend, factor, rhs, factor.energy, problem.penalty)
    residual, mean = residual_at(weight)
    for _ in range(refinements):
        weight = weight - factor.solve(slope_at(weight, residual))
        residual, mean = residual_at(weight)

    weight_energy = dots(weight, weight)
    residual_energy, target_energy = backend.all_reduce_sums(dots(residual, residual), dots(b, b))
    terms = term_energy(problem, factor.energy, target_energy, weight)

    def assumed() -> tuple[Array, Array]:
        # The targets are centred in two passes, so their offset is rounded once and never summed.
        summed = terms - problem.rounded_energy(0.0, problem.targets)
        noise = (FACTOR_ROUNDINGS * eps) ** 2 * summed + residual_level(problem) * terms
        return gains.noise * noise, (gains.condition + 1) * noise

    def with_floors(step_energy: Array, step_work: Array) -> tuple[Array, Array]:
        data_noise = residual_level(problem) * terms
        slope_noise = (eps * product_rounding / 2) ** 2 * residual_energy
        spread = min(1.0, UNEVENNESS / problem.spec.rows)
        return (
            STEP_MARGIN * step_energy
            + gains.noise * slope_noise
            + (gains.data * spread) * data_noise,
            STEP_MARGIN * step_work + gains.condition * slope_noise + data_noise,
        )

    def sampled() -> tuple[Array, Array]:
        mix = backend.constant(probe_matrix, problem.spec.outputs, _MIXTURES, a.dtype)
        slope = slope_at(weight @ mix, residual @ mix, None if pull is None else pull @ mix)
        step = factor.solve(slope)
        # The verdict weighs each output's errors by these sizes. Assume the worst of any output.
        step_share, work_share = (
            _MIXTURE_MARGIN * backend.column_max(size.mT) / backend.total(size)
            for size in (residual_energy, weight_energy)
        )
        work = backend.total(abs(dots(step, slope)))
        return with_floors(step_share * backend.squared_norm(step), work_share * work)

    def measured() -> tuple[Array, Array]:
        slope = slope_at(weight, residual)
        step = factor.solve(slope)
        return with_floors(dots(step, step), abs(dots(step, slope)))

    cheaper = [assumed, sampled] if problem.spec.outputs > 4 * _MIXTURES else [assumed]
    for estimate in cheaper if may_skip else []:
        weight_error, residual_error = estimate()
        errors = (weight_error, weight_energy), (residual_error, residual_energy)
        if plainly_accurate(problem, *errors):
            break
    else:
        weight_error, residual_error = measured()
    return Solution(
        weight=weight,
        residual=residual,
        residual_mean=mean,
        weight_error=weight_error,
        residual_error=residual_error,
        weight_energy=weight_energy,
        residual_energy=residual_energy,
        target_energy=target_energy,
        feature_energy=factor.energy,
        diagonal=factor.diagonal,
        inverse_gap=gains.condition,
        trusted=gains.trusted,
    )
