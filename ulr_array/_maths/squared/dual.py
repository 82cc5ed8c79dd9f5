"""The m × m system (AAᵀ + αI) U = B − AW₀, where W₀ = P/α.

Then W = W₀ + AᵀU and R = −αU. The residual is never formed as AW − B, which for a small ridge
is the difference of two nearly equal matrices.

Centring gives AAᵀ the null vector s, and each row of zero weight gives it another. U has no
component along any of them, so their eigenvalues can be raised from α to a typical one without
changing U. Otherwise they would amplify rounding by 1/α.

For any U the defect is ρ = B − AW − αU, and δ = K⁻¹ρ is one step of refinement. It moves the
head by ‖Aᵀδ‖² ≤ δᵀρ.
"""

from ulr_array._backends import Array
from ulr_array._maths.dtypes import limits
from ulr_array._maths.squared.factors import Factor, by_cholesky, by_qr, measure_gains, probes
from ulr_array._maths.squared.problem import Problem
from ulr_array._maths.squared.solution import STEP_MARGIN, UNEVENNESS, Solution, residual_rounding
from ulr_array._maths.squared.split_product import transposed_product


def _factor(problem: Problem, orthogonal: bool) -> tuple[Factor, Array]:
    """The factor, and the size of the rounding in each row, squared."""
    backend, a, m = problem.backend, problem.a, problem.layout.rows
    xp = backend.xp
    gram = None if orthogonal else backend.gram(a.mT)
    energy = backend.column_dots(a.mT, a.mT).mT if gram is None else backend.diagonal(gram)
    energy = backend.detach(energy)
    typical = backend.total(energy) / m
    typical = xp.where(typical > 0, typical, xp.ones_like(typical))
    root = xp.ones_like(energy) if problem.root is None else problem.root
    diagonal = problem.penalty
    if problem.root is not None:
        diagonal = diagonal + typical * backend.cast(root == 0, a.dtype)
    null = xp.sqrt(typical / m) * root
    sizes = energy + typical * backend.detach(root * root)
    if gram is None:
        stacked = xp.concat([a, null], axis=-1) if problem.layout.intercept else a
        return by_qr(backend, stacked.mT, energy, diagonal), sizes
    if problem.layout.intercept:
        gram = gram + (typical / m if problem.root is None else null * null.mT)
    return by_cholesky(backend, gram, energy, diagonal), sizes


def solve_dual(problem: Problem, orthogonal: bool, refinements: int) -> Solution:
    backend, a, b, penalty = problem.backend, problem.a, problem.b, problem.penalty
    xp, m, k = backend.xp, problem.layout.rows, problem.layout.outputs
    factor, sizes = _factor(problem, orthogonal)

    transposed, product_rounding = transposed_product(problem, split=orthogonal)
    start, rhs = None, b
    if problem.pull is not None:
        start = problem.pull / (penalty + limits(backend, a.dtype).tiny)  # P is 0 if α is
        rhs = b - backend.matmul(a, start)
    solved = factor.solve(xp.concat([rhs, probes(backend, xp.sqrt(sizes))], axis=-1))
    dual = problem.recentre(solved[..., :k] + 0)[0]
    weight = transposed(dual) if start is None else transposed(dual) + start
    for remaining in range(refinements, -1, -1):
        defect, mean = problem.recentre(b - backend.matmul(a, weight) - penalty * dual)
        step = problem.recentre(factor.solve(defect))[0]
        if remaining:
            dual, weight = dual + step, weight + transposed(step)

    gains = measure_gains(backend, factor, solved[..., k:], sizes + penalty)
    feature_energy = backend.column_dots(a, a).mT
    target_energy = backend.column_dots(b, b)
    data_noise = residual_rounding(problem, feature_energy, target_energy, weight)
    eps = limits(backend, a.dtype).eps
    product_noise = (eps * product_rounding / 2) ** 2 * backend.column_dots(dual, dual)
    weight_error = (
        STEP_MARGIN * xp.abs(backend.column_dots(step, defect))
        + backend.total(feature_energy) * product_noise
        + (gains.data * min(1.0, UNEVENNESS / m)) * data_noise
    )
    if start is not None:
        weight_error = weight_error + (4 * eps) ** 2 * backend.column_dots(start, start)
    dual_error = (
        STEP_MARGIN * backend.column_dots(step, step)
        + gains.condition * product_noise
        + (min(m, UNEVENNESS) * gains.noise / backend.total(sizes)) * data_noise
    )
    return Solution(
        weight,
        -penalty * dual,
        None if mean is None else -mean,
        weight_error,
        penalty * (penalty * dual_error),
        target_energy,
        feature_energy,
        gains.data * xp.max(feature_energy, axis=-2, keepdims=True),
        gains.trusted,
    )
