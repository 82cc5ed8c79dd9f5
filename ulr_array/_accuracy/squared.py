"""Solving a batch for the squared loss: one attempt, and which attempts to make, cheapest first."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ulr_array._accuracy.batch_error import BatchError, estimator_of
from ulr_array._accuracy.error_estimate import BIAS, RESIDUAL, WEIGHT
from ulr_array._accuracy.fallback import SolveResult, first_reliable, remedy
from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.dual import Dual, solve_dual
from ulr_array._core.factor import factorise_by_qr
from ulr_array._core.primal import Primal, solve_primal
from ulr_array._core.problem import (
    Problem,
    Solution,
    centre_batch,
    objective_value,
    with_envelope_derivatives,
)
from ulr_array._core.rank import factorise_by_eigh, factorise_by_svd
from ulr_array._core.ridge import covariance, feature_gradient, solve_bias
from ulr_array._core.sample import Sample

SQUARED_SOLVERS = ("auto", "primal", "dual", "orthogonal")
_LAST_REFINEMENTS = 3
_FAINT_PENALTY = 2.0**-28  # below which float64 Cholesky fails on raw pixels
_WORTH_BRANCHING = 1e5  # multiplications in one product; a compiled branch takes long to build


class SolverConfig(NamedTuple):
    spec: BatchSpec
    dtype: DType  # of the arithmetic
    form: str  # "primal" or "dual"
    tracked: bool  # a framework may differentiate the results
    method: str = "cholesky"  # or "qr"; or "svd" or "eigh", which decide the rank
    refinements: int = 0
    adaptive: bool = False  # stop measuring and refining once the error is plainly small
    allow_zero: bool = True  # accept answers that are about zero


def _solve(problem: Problem, config: SolverConfig) -> tuple[Primal | Dual, Solution, Array | None]:
    """The form, its first solution, and the rank if that was decided from the rows."""
    S, Z_S, factor, rank = problem.S, problem.features.values, None, None
    if config.form == "dual":
        return *solve_dual(problem, config.method == "qr"), None
    if config.method == "qr":
        factor = factorise_by_qr(S.backend, Z_S, S.m, problem.ridge)
    elif config.method == "svd":
        factor, rank = factorise_by_svd(S.backend, config.spec, Z_S, S.m)
    elif config.method == "eigh":
        factor = factorise_by_eigh(S.backend, config.spec, covariance(S, Z_S))
    return *solve_primal(problem, factor), rank


def _is_inexact(S: Sample, rank: Array) -> Array:
    """0 if there are as many directions as free rows, so that the residual is only rounding."""
    free_rows = S.backend.xp.full_like(rank, S.m - S.intercept)
    if S.weights is not None:
        free_rows = free_rows - S.backend.total(S.backend.cast(S.weights == 0, S.dtype))
    return S.backend.cast(rank < free_rows, S.dtype)


def _result(error: BatchError, errors: Array, config: SolverConfig) -> SolveResult:
    problem, solution, backend = error.problem, error.solution, error.backend
    W_S, may_read = solution.weight, config.adaptive and not backend.compiles
    # Centring made Z_S a copy, which nothing reads after the gradient on the fast path.
    is_spent = may_read and problem.S.intercept and not (config.tracked or config.allow_zero)
    grad = feature_gradient(
        problem.S, solution.residual, W_S, problem.features.values if is_spent else None
    )
    reliable = error.meets_bound(errors, grad, config.allow_zero, may_read)
    misfit = error.total(error.residual_size) / 2
    h_S = objective_value(problem, solution, misfit, error.norm)
    if config.tracked:
        h_S = with_envelope_derivatives(problem, solution, h_S)
    b_S = solve_bias(backend, *error.means, W_S)
    if solution.residual_mean is not None:
        b_S = b_S - solution.residual_mean
    return SolveResult(h_S, misfit, grad, W_S, b_S, reliable)


def attempt(backend: Backend, config: SolverConfig, batch: Batch) -> SolveResult:
    """Centre, solve, estimate the error, and return the results with that verdict."""
    is_widened = config.dtype == backend.xp.float64 != config.spec.dtype
    spare_digits = is_widened and config.refinements == 0
    problem = centre_batch(backend, config.spec, batch, config.dtype, spare_digits)
    form, first, rank = _solve(problem, config)
    means = problem.means()
    error_of = partial(BatchError, form, estimator=estimator_of(form, means[0]), means=means)

    def refined() -> SolveResult:
        solution = first
        for _ in range(config.refinements):
            solution = form.refine(solution)
        error = error_of(solution)
        errors = error.measured()
        if rank is not None:
            inexact = _is_inexact(problem.S, rank)
            error = error_of(solution._replace(residual=solution.residual * inexact))
            parts = [errors[WEIGHT], errors[RESIDUAL] * inexact, errors[BIAS]]
            errors = backend.xp.concat(parts, axis=-2)
        return _result(error, errors, config)

    if not config.adaptive:
        return refined()
    error = error_of(first)
    cheaper = error.cheaper_estimates()
    if backend.compiles and cheaper:
        result = _result(error, cheaper[0](), config._replace(allow_zero=False))
        return backend.unless(result.reliable, result, refined)
    for estimate in [] if backend.compiles else [*cheaper, error.measured]:
        if error.is_plainly_accurate(errors := estimate()):
            return _result(error, errors, config)
    return refined()


def _plan(
    backend: Backend,
    spec: BatchSpec,
    dtypes: list[DType],
    solver: str,
    *,
    checked: bool,
    tracked: bool,
    penalty: float | None,
) -> list[SolverConfig]:
    """One attempt if unchecked. `dtypes` are the arithmetics allowed, narrowest first.

    `penalty` is ridge + prox, if it is known on the host.
    """
    if backend.workers is not None:
        # The other forms would need every row in one place.
        if solver not in ("auto", "primal"):
            raise ValueError(f"among workers solver must be 'auto' or 'primal'; got {solver!r}")
        methods = ["cholesky", "eigh"] if penalty == 0 and checked else ["cholesky"]
        return [SolverConfig(spec, dtypes[-1], "primal", tracked, m, 2) for m in methods]
    # Centring takes one dimension from the rows.
    by_shape = "dual" if spec.rows - spec.intercept <= spec.width else "primal"
    form = solver if solver in ("primal", "dual") else by_shape
    last = SolverConfig(spec, dtypes[-1], by_shape, tracked, "qr", _LAST_REFINEMENTS)
    # An eager accelerator's SVD waits for the host, and its QR is slow.
    stalls = backend.on_accelerator and not backend.compiles
    if penalty == 0 and (checked or not stalls):
        last = last._replace(form="primal", method="svd")
    # With no second chance, a faint penalty goes straight to the careful method.
    faint = penalty is not None and penalty < _FAINT_PENALTY and not stalls
    if solver == "orthogonal" or (faint and solver == "auto" and not checked):
        return [last]

    def cholesky(dtype: DType) -> SolverConfig:
        refinements = int(dtype == spec.dtype or dtype != backend.xp.float64)
        branches = backend.compiles and spec.rows * spec.width * spec.outputs > _WORTH_BRANCHING
        adaptive = bool(branches and refinements and penalty != 0)
        return SolverConfig(
            spec, dtype, form, tracked, "cholesky", refinements, adaptive, dtype == dtypes[-1]
        )

    if not checked:
        return [cholesky(dtypes[-1])]
    configs = [*map(cholesky, dtypes), last]
    if backend.compiles or penalty == 0 or not configs[0].refinements:
        return configs
    fast = configs[0]._replace(adaptive=True, allow_zero=False)
    return [fast, cholesky(dtypes[-1]), last]


def solve_squared(
    backend: Backend,
    spec: BatchSpec,
    batch: Batch,
    dtypes: list[DType],
    solver: str,
    diagnose: Callable[[], None] | None,
) -> SolveResult:
    """`diagnose` raises if the values are to blame for a failure. Without it, nothing is read."""
    strengths, penalty, checked = (batch.ridge, batch.prox), None, diagnose is not None
    if checked or all(isinstance(x, float) for x in strengths):
        penalty = sum(x if isinstance(x, float) else float(backend.detach(x)) for x in strengths)
    tracked = backend.is_tracked(*batch.arrays())
    configs = _plan(
        backend, spec, dtypes, solver, checked=checked, tracked=tracked, penalty=penalty
    )
    if diagnose is None:
        return backend.run(attempt, configs[0], batch)
    advice = (
        "use a positive ridge, since the rank may be ambiguous" if penalty == 0 else "raise ridge"
    )
    return first_reliable(
        backend,
        lambda config: backend.run(attempt, config, batch),
        configs,
        diagnose,
        remedy(backend, dtypes, advice),
    )
