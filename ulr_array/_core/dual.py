"""The m × m system (AAᵀ + αI) U = B − AW₀, where W₀ = P/α.

Then W = W₀ + AᵀU and R = −αU. The residual is never formed as AW − B, which for a small ridge
is the difference of two nearly equal matrices.

Centring gives AAᵀ the null vector s, and each row of zero weight gives it another. U has no
component along any of them, so their eigenvalues can be raised from α to a typical one without
changing U. Otherwise they would amplify rounding by 1/α.

For any U the defect is ρ = B − AW − αU, and δ = K⁻¹ρ is one step of refinement. It moves the
head by ‖Aᵀδ‖² ≤ δᵀρ.
"""

from ulr_array._accuracy.bound import STEP_MARGIN
from ulr_array._backends import Array
from ulr_array._core.dtypes import limits
from ulr_array._core.factors import Factor, by_cholesky, by_qr, solve_with_probes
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


def _factor(problem: Problem, orthogonal: bool) -> tuple[Factor, Array]:
    """The factor, and the size of the rounding in each row, squared."""
    backend, a, m = problem.backend, problem.a, problem.spec.rows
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
        stacked = xp.concat([a, null], axis=-1) if problem.spec.intercept else a
        return by_qr(backend, stacked.mT, energy, diagonal), sizes
    if problem.spec.intercept:
        gram = gram + (typical / m if problem.root is None else null * null.mT)
    return by_cholesky(backend, gram, energy, diagonal), sizes


def solve_dual(problem: Problem, orthogonal: bool, refinements: int, may_skip: bool) -> Solution:
    backend, a, b, penalty = problem.backend, problem.a, problem.b, problem.penalty
    dots, m, precision = backend.column_dots, problem.spec.rows, limits(backend, a.dtype)
    factor, sizes = _factor(problem, orthogonal)
    transposed, product_rounding = transposed_product(problem, split=orthogonal)

    def step_at(dual: Array, weight: Array) -> tuple[Array, Array]:
        defect = problem.recentre(b - backend.matmul(a, weight) - penalty * dual)[0]
        return problem.recentre(factor.solve(defect))[0], defect

    start, rhs = None, b
    if problem.pull is not None:
        start = problem.pull / (penalty + precision.tiny)  # P is 0 if α is
        rhs = b - backend.matmul(a, start)
    dual, gains = solve_with_probes(backend, factor, rhs, sizes, penalty)
    dual = problem.recentre(dual)[0]
    weight = transposed(dual) if start is None else transposed(dual) + start
    for _ in range(refinements):
        step = step_at(dual, weight)[0]
        dual, weight = dual + step, weight + transposed(step)

    weight_energy, dual_energy, target_energy = (dots(x, x) for x in (weight, dual, b))
    feature_energy = dots(a, a).mT
    terms = term_energy(problem, feature_energy, target_energy, weight)
    product_noise = (precision.eps * product_rounding / 2) ** 2 * dual_energy
    product_noise = product_noise + m * precision.tiny  # under a huge penalty, U² underflows
    data_noise = residual_level(problem) * terms
    weight_floor = backend.total(feature_energy) * product_noise
    if start is not None:
        weight_floor = weight_floor + (4 * precision.eps) ** 2 * dots(start, start)
    weight_floor = weight_floor + (gains.data * min(1.0, UNEVENNESS / m)) * data_noise
    spread = min(m, UNEVENNESS) / backend.total(sizes)
    dual_floor = gains.condition * product_noise + (spread * gains.noise) * data_noise

    # The bound without a measurement leaves out the rounding of AW₀.
    may_skip = may_skip and start is None
    if may_skip:
        noise = (FACTOR_ROUNDINGS * precision.eps) ** 2 * (sizes.mT @ (dual * dual))
        weight_error = weight_floor + gains.condition * noise
        dual_error = dual_floor + gains.noise * noise
    if not may_skip or not plainly_accurate(
        problem, (weight_error, weight_energy), (dual_error, dual_energy)
    ):
        step, defect = step_at(dual, weight)
        weight_error = weight_floor + STEP_MARGIN * abs(dots(step, defect))
        dual_error = dual_floor + STEP_MARGIN * dots(step, step)
    return Solution(
        weight=weight,
        residual=-penalty * dual,
        residual_mean=None,
        weight_error=weight_error,
        residual_error=penalty * (penalty * dual_error),
        weight_energy=weight_energy,
        residual_energy=penalty * (penalty * dual_energy),
        target_energy=target_energy,
        feature_energy=feature_energy,
        diagonal=factor.diagonal,
        inverse_gap=gains.data * backend.xp.max(feature_energy, axis=-2, keepdims=True),
        trusted=gains.trusted,
    )
