"""Which routes to try for the squared loss, cheapest first."""

from functools import partial

from ulr_array._accuracy.fallback import SolveResult, first_reliable, remedy
from ulr_array._api.distributed import check_on_all_workers
from ulr_array._api.validation import raise_for_values
from ulr_array._backends import Backend, DType
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.solve import SolverConfig, attempt

SQUARED_SOLVERS = ("auto", "primal", "dual", "orthogonal")
_LAST_REFINEMENTS = 3
_FAINT_PENALTY = 2.0**-28  # below which float64 Cholesky fails on raw pixels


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
    """One route if unchecked. `dtypes` are the arithmetics allowed, narrowest first.

    `penalty` is ridge + prox, if it is known on the host.
    """
    unpenalised = penalty == 0
    if backend.workers is not None:
        # The other systems would need every row in one place.
        if solver not in ("auto", "primal"):
            raise ValueError(f"among workers solver must be 'auto' or 'primal'; got {solver!r}")
        systems = ["primal", "spectral"] if unpenalised and checked else ["primal"]
        return [SolverConfig(spec, dtypes[-1], s, tracked, refinements=2) for s in systems]
    # Centring takes one dimension from the rows.
    by_shape = "dual" if spec.rows - spec.intercept <= spec.width else "primal"
    system = solver if solver in ("primal", "dual") else by_shape
    last_system = "minimum_norm" if unpenalised else by_shape
    last = SolverConfig(
        spec, dtypes[-1], last_system, tracked, orthogonal=True, refinements=_LAST_REFINEMENTS
    )
    # With no second chance, a faint penalty goes straight to the careful route; but not on an
    # accelerator, which its factorisations would stall.
    faint = penalty is not None and penalty < _FAINT_PENALTY and not backend.on_accelerator
    if solver == "orthogonal" or (faint and solver == "auto" and not checked):
        return [last]

    def careful(dtype: DType) -> SolverConfig:
        refinements = int(dtype == spec.dtype or dtype != backend.xp.float64)
        widest = dtype == dtypes[-1]
        return SolverConfig(
            spec, dtype, system, tracked, refinements=refinements, allow_zero=widest
        )

    if not checked:
        return [careful(dtypes[-1])]
    if unpenalised:
        return [*map(careful, dtypes), last]
    hurried = SolverConfig(spec, dtypes[0], system, tracked, hurried=True, allow_zero=False)
    return [hurried, careful(dtypes[-1]), last]


def solve_squared(
    backend: Backend, spec: BatchSpec, batch: Batch, dtypes: list[DType], solver: str, checked: bool
) -> SolveResult:
    strengths, penalty = (batch.ridge, batch.prox), None
    if checked or all(isinstance(x, float) for x in strengths):
        penalty = sum(x if isinstance(x, float) else float(backend.detach(x)) for x in strengths)
    tracked = backend.is_tracked(*batch.arrays())
    configs = _plan(
        backend, spec, dtypes, solver, checked=checked, tracked=tracked, penalty=penalty
    )
    if not checked:
        return backend.run(attempt, configs[0], batch)
    advice = (
        "use a positive ridge, since the rank may be ambiguous" if penalty == 0 else "raise ridge"
    )
    return first_reliable(
        backend,
        lambda config: backend.run(attempt, config, batch),
        configs,
        lambda: check_on_all_workers(
            backend, batch, partial(raise_for_values, backend, spec, batch)
        ),
        remedy(backend, dtypes, advice),
    )
