"""One attempt at the squared-loss objective, by a route fixed beforehand.

The head minimises the objective, so its own movement has no first-order effect on the value
(the envelope theorem), and ∂value/∂Z = s ∘ R Wᵀ / m.
"""

from typing import NamedTuple

from ulr_array._accuracy.fallback import SolveResult
from ulr_array._accuracy.ridge_error import is_reliable
from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.dual import solve_dual
from ulr_array._core.minimum_norm import solve_minimum_norm
from ulr_array._core.primal import factor_primal, solve_primal
from ulr_array._core.ridge import Problem, centre
from ulr_array._core.rows import prepare
from ulr_array._core.solution import Solution
from ulr_array._core.spectral import solve_spectral


class SolverConfig(NamedTuple):
    spec: BatchSpec
    dtype: DType  # of the arithmetic
    system: str  # "primal", "dual", "minimum_norm" or "spectral"
    tracked: bool  # a framework may differentiate the results
    orthogonal: bool = False  # QR and split products instead of Cholesky
    refinements: int = 0
    hurried: bool = False  # take the short cuts that a later route can make up for
    allow_zero: bool = True  # accept answers that are about zero


def attempt(backend: Backend, config: SolverConfig, batch: Batch) -> SolveResult:
    spec, dtype, m = config.spec, config.dtype, config.spec.rows
    rows = prepare(backend, spec, batch, dtype)
    problem = centre(backend, spec, batch, rows, dtype, config.hurried)
    may_skip = config.hurried and not backend.compiles
    if config.system == "primal":
        factor = factor_primal(problem, config.orthogonal)
        solution = solve_primal(problem, factor, config.refinements, may_skip)
    elif config.system == "dual":
        solution = solve_dual(problem, config.orthogonal, config.refinements, may_skip)
    elif config.system == "spectral":
        solution = solve_spectral(problem, config.refinements)
    else:
        solution = solve_minimum_norm(problem, config.refinements)

    weight = solution.weight
    residual = problem.weighted(solution.residual)
    factors = (residual / m, weight.mT) if m < spec.width else (residual, (weight / m).mT)
    # Centring made A a copy. Writing over it halves the memory, unless it is still to be read.
    reuse = spec.intercept and config.hurried and not config.tracked
    grad = backend.matmul_over(problem.a, *factors) if reuse else factors[0] @ factors[1]
    reliable = is_reliable(problem, solution, grad, config.allow_zero, may_skip)

    previous = batch.previous_weight
    previous = None if previous is None else backend.cast(previous, dtype)
    data_loss = backend.total(solution.residual_energy) / (2 * m)
    if config.tracked:
        value = _envelope_value(problem, solution, previous)
    else:
        value = data_loss + _penalties(
            problem, weight, backend.total(solution.weight_energy), previous
        )
    return SolveResult(value, data_loss, grad, weight, _bias(problem, solution), reliable)


def _penalties(problem: Problem, weight: Array, size: Array, previous: Array | None) -> Array:
    ridge = (problem.rows.ridge / 2) * size
    if previous is None:
        return ridge
    return ridge + (problem.rows.prox / 2) * problem.backend.squared_norm(weight - previous)


def _envelope_value(problem: Problem, solution: Solution, previous: Array | None) -> Array:
    """The value, written so that a framework's first derivative is the explicit gradient.

    The objective is quadratic in the head. So for a frozen head W₀ and Δ = W − W₀, its minimum is
    exactly its value at W₀ less ‖AΔ‖²/2m + α‖Δ‖²/2m. Here Δ is zero but has W's derivatives: the
    solve, whose rounding is the larger, enters only from the second derivative on.
    """
    backend, m = problem.backend, problem.spec.rows
    detach, size = backend.detach, backend.squared_norm
    a, b, frozen = problem.a, problem.b, detach(solution.weight)
    residual = detach(solution.residual) + (a - detach(a)) @ frozen - (b - detach(b))
    moved = solution.weight - frozen
    misfit = backend.all_reduce_sum(size(residual) - size(a @ moved)) - problem.penalty * size(
        moved
    )
    return misfit / (2 * m) + _penalties(problem, frozen, size(frozen), previous)


def _bias(problem: Problem, solution: Solution) -> Array:
    """mean(Y) − mean(Z)·W, with each mean in its two parts."""
    backend, weight = problem.backend, solution.weight
    z, y = problem.features, problem.targets
    if not problem.spec.intercept:
        return backend.xp.zeros_like(weight[..., :1, :])
    bias = y.offset - z.offset @ weight
    if solution.residual_mean is not None:
        bias = bias - solution.residual_mean
    at_pivot = backend.cast(y.pivot, weight.dtype)
    if z.pivot is not None:
        at_pivot = at_pivot - backend.cast(z.pivot, weight.dtype) @ weight
    return at_pivot + bias
