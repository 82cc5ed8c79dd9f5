"""Which routes to try for a Newton step, and the derivatives of its result."""

from functools import partial
from typing import Any, NamedTuple

from ulr_array._accuracy.fallback import SolveResult, first_reliable, remedy
from ulr_array._api.distributed import check_on_all_workers
from ulr_array._api.validation import raise_for_batch
from ulr_array._backends import Backend, DType
from ulr_array._checks import check_amount, check_count, check_flag
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.dtypes import is_float
from ulr_array._core.losses import RowLoss
from ulr_array._core.newton.hessian import LARGEST_DENSE
from ulr_array._core.newton.step import SolverConfig, attempt, value_at

NEWTON_SOLVERS = ("auto", "dense", "cg")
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


def prefers_dense(backend: Backend, spec: BatchSpec, stops_early: bool = True) -> bool:
    """Whether forming the Hessian costs less than the iterations that it saves."""
    unknowns = spec.unknowns
    if backend.on_accelerator:  # where iterations are bound by launches
        affordable = 1e11 if spec.outputs <= 32 else 0.0
    else:
        affordable = 5e7 if stops_early else 5e8
    return unknowns <= LARGEST_DENSE and (spec.rows + unknowns) * unknowns**2 <= affordable


def _plan(
    backend: Backend,
    spec: BatchSpec,
    batch: Batch,
    dtypes: list[DType],
    solver: str,
    checked: bool,
    options: Options,
) -> list[SolverConfig]:
    damping = options.damping
    if options.safeguard and damping is None:
        if backend.workers is not None and not checked:
            raise ValueError(
                "the default damping depends on the number of rows, which unchecked workers "
                "do not know; pass damping="
            )
        # Then one row's pull on its own predictions is the same at every batch size.
        damping = _DAMPING_PER_FEATURE * spec.width / spec.rows
    stops_early = checked or backend.compiles
    dense = prefers_dense(backend, spec, stops_early) if solver == "auto" else solver == "dense"
    pull = (batch.prox if isinstance(batch.prox, float) else 0.0) + (damping or 0.0)

    def config(dtype: DType, dense: bool, probes: bool) -> SolverConfig:
        limit = options.max_iterations or (_OPEN_LIMIT if stops_early else _FIXED_LIMIT)
        tolerance = 1e-5 if dtype == backend.xp.float32 else 1e-9 if spec.dtype != dtype else 1e-14
        limit = _DENSE_LIMIT if dense else limit
        return SolverConfig(
            spec, dtype, options.loss, damping, dense, tolerance, limit, probes, checked
        )

    if not checked:
        return [config(dtypes[-1], dense, dense or pull < _WEAK_PULL)]
    configs = [config(dtype, dense, pull < _WEAK_PULL) for dtype in dtypes]
    configs.append(config(dtypes[-1], dense, True))
    if solver == "auto" and spec.unknowns <= LARGEST_DENSE:
        configs.append(config(dtypes[-1], True, True))
    return [r for index, r in enumerate(configs) if r not in configs[:index]]


def solve_newton(
    backend: Backend,
    spec: BatchSpec,
    batch: Batch,
    dtypes: list[DType],
    solver: str,
    checked: bool,
    options: Options,
) -> SolveResult:
    run = options.loss.runner(backend)
    configs = _plan(backend, spec, batch, dtypes, solver, checked, options)
    tracked = backend.is_tracked(*batch.arrays())
    fixed = batch.map(backend.detach) if tracked else batch
    result: SolveResult
    if checked:
        advice = ["raise prox or ridge", "raise max_iterations"][: 1 if configs[-1].dense else 2]
        result = first_reliable(
            backend,
            lambda config: run(attempt, config, fixed),
            configs,
            lambda: check_on_all_workers(
                backend, fixed, partial(raise_for_batch, backend, spec, fixed, options.loss)
            ),
            remedy(backend, dtypes, *advice),
        )
    else:
        result = run(attempt, configs[0], fixed)
    if not tracked:
        return result

    # The solve ran on detached arrays. The envelope theorem gives the value's first derivatives,
    # and every other derivative raises.
    once = batch.map(lambda x: backend.differentiable_once(x) if is_float(backend, x) else x)
    config = configs[0]._replace(dtype=result.value.dtype)
    value = run(value_at, config, once, result.weight, result.bias)
    sources = [x for x in batch.arrays() if is_float(backend, x)]
    data_loss, grad, weight, bias = (backend.refuse_derivative(x, *sources) for x in result[1:5])
    value = result.value + (value - backend.detach(value))
    return SolveResult(value, data_loss, grad, weight, bias, result.reliable)
