"""The d × d system (AᵀA + αI) W = AᵀB + P.

For any W the slope of the objective is g = Aᵀ(AW − B) + αW − P, and W − H⁻¹g is the solution.
With an inexact factor of H that is one step of refinement, δ. It moves the residual by
‖Aδ‖² ≤ δᵀHδ = δᵀg.
"""

from ulr_array._maths.dtypes import limits
from ulr_array._maths.squared.factors import Factor, by_cholesky, by_qr, measure_gains, probes
from ulr_array._maths.squared.problem import Problem
from ulr_array._maths.squared.solution import STEP_MARGIN, UNEVENNESS, Solution, residual_rounding
from ulr_array._maths.squared.split_product import transposed_product


def factor_primal(problem: Problem, orthogonal: bool) -> Factor:
    backend, a = problem.backend, problem.a
    if orthogonal:
        return by_qr(backend, a, backend.detach(backend.column_dots(a, a).mT), problem.penalty)
    gram = backend.gram(a)
    return by_cholesky(backend, gram, backend.detach(backend.diagonal(gram)), problem.penalty)


def solve_primal(problem: Problem, factor: Factor, refinements: int) -> Solution:
    backend, a, b, pull = problem.backend, problem.a, problem.b, problem.pull
    xp, m, k = backend.xp, problem.layout.rows, problem.layout.outputs

    transposed, product_rounding = transposed_product(problem, split=not factor.squares_condition)
    rhs = transposed(b) if pull is None else transposed(b) + pull
    sizes = xp.sqrt(factor.energy)
    solved = factor.solve(xp.concat([rhs, probes(backend, sizes)], axis=-1))
    weight = solved[..., :k]
    for remaining in range(refinements, -1, -1):
        residual, mean = problem.recentre(backend.subtract_from(backend.matmul(a, weight), b))
        slope = transposed(residual) + problem.penalty * weight
        slope = slope if pull is None else slope - pull
        step = factor.solve(slope)
        if remaining:
            weight = weight - step

    gains = measure_gains(backend, factor, solved[..., k:], factor.energy + problem.penalty)
    target_energy = backend.column_dots(b, b)
    data_noise = residual_rounding(problem, factor.energy, target_energy, weight)
    level = limits(backend, a.dtype).eps * product_rounding / 2
    slope_noise = level**2 * backend.column_dots(residual, residual)
    weight_error = (
        STEP_MARGIN * backend.column_dots(step, step)
        + gains.noise * slope_noise
        + (gains.data * min(1.0, UNEVENNESS / m)) * data_noise
    )
    residual_error = (
        STEP_MARGIN * xp.abs(backend.column_dots(step, slope))
        + gains.condition * slope_noise
        + data_noise
    )
    return Solution(
        weight,
        residual,
        mean,
        weight_error,
        residual_error,
        target_energy,
        factor.energy,
        gains.condition,
        gains.trusted,
    )
