"""Which routes to try for a Newton step, and the derivatives of its result."""

from functools import partial
from typing import Any, NamedTuple

from ulr_array._backends import Backend, DType
from ulr_array._maths import attempts
from ulr_array._maths.attempts import Attempt
from ulr_array._maths.batch import Batch, Layout, check_amount, check_count, check_flag
from ulr_array._maths.dtypes import is_float
from ulr_array._maths.losses import RowLoss
from ulr_array._maths.newton.design import raise_for_batch
from ulr_array._maths.newton.hessian import LARGEST_DENSE
from ulr_array._maths.newton.step import Route, attempt, value_at
from ulr_array._maths.together import raise_together

SOLVERS = ("auto", "dense", "cg")
_DAMPING_PER_FEATURE = 16.0
_WEAK_PULL = 1e-4
# Iterations: of the dense solver; of a loop that can stop early; of one that cannot.
_DENSE_LIMIT, _OPEN_LIMIT, _FIXED_LIMIT = 4, 1000, 50


class Options(NamedTuple):
    loss: RowLoss
    safeguard: bool
    damping: float | None
    max_iterations: int | None

    @staticmethod
    def of(loss: RowLoss, safeguard: Any, damping: Any, max_iterations: Any) -> "Options":
        check_flag("safeguard", safeguard)
        if damping is not None:
            damping = check_amount("damping", damping)
            if not safeguard:
                raise ValueError("damping is the safeguard's strength; pass safeguard=True with it")
        if max_iterations is not None:
            max_iterations = check_count("max_iterations", max_iterations, 1)
        return Options(loss, safeguard, damping, max_iterations)


def prefers_dense(backend: Backend, layout: Layout, stops_early: bool = True) -> bool:
    """Whether forming the Hessian costs less than the iterations that it saves."""
    unknowns = layout.unknowns
    if backend.on_accelerator:  # where iterations are bound by launches
        affordable = 1e11 if layout.outputs <= 32 else 0.0
    else:
        affordable = 5e7 if stops_early else 5e8
    return unknowns <= LARGEST_DENSE and (layout.rows + unknowns) * unknowns**2 <= affordable


def _plan(
    backend: Backend,
    layout: Layout,
    batch: Batch,
    dtypes: list[DType],
    solver: str,
    checked: bool,
    options: Options,
) -> list[Route]:
    damping = options.damping
    if options.safeguard and damping is None:
        if backend.workers is not None and not checked:
            raise ValueError(
                "the default damping depends on the number of rows, which unchecked workers "
                "do not know; pass damping="
            )
        # Then one row's pull on its own predictions is the same at every batch size.
        damping = _DAMPING_PER_FEATURE * layout.width / layout.rows
    stops_early = checked or backend.compiles
    dense = prefers_dense(backend, layout, stops_early) if solver == "auto" else solver == "dense"
    pull = (batch.prox if isinstance(batch.prox, float) else 0.0) + (damping or 0.0)

    def route(dtype: DType, dense: bool, probes: bool) -> Route:
        limit = options.max_iterations or (_OPEN_LIMIT if stops_early else _FIXED_LIMIT)
        tolerance = (
            1e-5 if dtype == backend.xp.float32 else 1e-9 if layout.dtype != dtype else 1e-14
        )
        limit = _DENSE_LIMIT if dense else limit
        return Route(layout, dtype, options.loss, damping, dense, tolerance, limit, probes, checked)

    if not checked:
        return [route(dtypes[-1], dense, dense or pull < _WEAK_PULL)]
    routes = [route(dtype, dense, pull < _WEAK_PULL) for dtype in dtypes]
    routes.append(route(dtypes[-1], dense, True))
    if solver == "auto" and layout.unknowns <= LARGEST_DENSE:
        routes.append(route(dtypes[-1], True, True))
    return [r for index, r in enumerate(routes) if r not in routes[:index]]


def solve_newton(
    backend: Backend,
    layout: Layout,
    batch: Batch,
    dtypes: list[DType],
    solver: str,
    checked: bool,
    options: Options,
) -> Attempt:
    run = options.loss.runner(backend)
    routes = _plan(backend, layout, batch, dtypes, solver, checked, options)
    tracked = backend.is_tracked(*batch.arrays())
    fixed = batch.map(backend.detach) if tracked else batch
    result: Attempt
    if checked:
        advice = ["raise prox or ridge", "raise max_iterations"][: 1 if routes[-1].dense else 2]
        result = attempts.first_reliable(
            backend,
            lambda route: run(attempt, route, fixed),
            routes,
            lambda: raise_together(
                backend, fixed, partial(raise_for_batch, backend, layout, fixed, options.loss)
            ),
            attempts.remedy(backend, dtypes, *advice),
        )
    else:
        result = run(attempt, routes[0], fixed)
    if not tracked:
        return result

    # The solve ran on detached arrays. The envelope theorem gives the value's first derivatives,
    # and every other derivative raises.
    once = batch.map(lambda x: backend.differentiable_once(x) if is_float(backend, x) else x)
    route = routes[0]._replace(dtype=result.value.dtype)
    value = run(value_at, route, once, result.weight, result.bias)
    sources = [x for x in batch.arrays() if is_float(backend, x)]
    data_loss, grad, weight, bias = (backend.refuse_derivative(x, *sources) for x in result[1:5])
    value = result.value + (value - backend.detach(value))
    return Attempt(value, data_loss, grad, weight, bias, result.reliable)
