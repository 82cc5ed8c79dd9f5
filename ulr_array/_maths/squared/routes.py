"""Which routes to try for the squared loss, cheapest first."""

from ulr_array._backends import Backend, DType
from ulr_array._maths import attempts
from ulr_array._maths.batch import Batch, Layout
from ulr_array._maths.rows import raise_for_values
from ulr_array._maths.squared.solve import Route, attempt

SOLVERS = ("auto", "primal", "dual", "orthogonal")
_ORTHOGONAL_REFINEMENTS = 3
_FAINT_PENALTY = 2.0**-28  # below which float64 Cholesky fails on raw pixels


def _plan(
    backend: Backend,
    layout: Layout,
    dtypes: list[DType],
    solver: str,
    *,
    checked: bool,
    tracked: bool,
    penalty: float | None,
) -> list[Route]:
    """One route if unchecked. `dtypes` are the arithmetics allowed, narrowest first.

    `penalty` is ridge + prox, if it is known on the host.
    """
    unpenalised = penalty == 0
    # Centring takes one dimension from the rows.
    by_shape = "dual" if layout.rows - layout.intercept <= layout.width else "primal"
    system = solver if solver in ("primal", "dual") else by_shape
    last_system = "minimum_norm" if unpenalised else by_shape
    last = Route(
        layout, dtypes[-1], last_system, True, _ORTHOGONAL_REFINEMENTS, False, True, tracked
    )
    # With no second chance, a faint penalty goes straight to the careful route; but not on an
    # accelerator, which its factorisations would stall.
    faint = penalty is not None and penalty < _FAINT_PENALTY and not backend.on_accelerator
    if solver == "orthogonal" or (faint and solver == "auto" and not checked):
        return [last]

    def careful(dtype: DType) -> Route:
        widened = dtype != layout.dtype and dtype == backend.xp.float64
        return Route(
            layout, dtype, system, False, int(not widened), False, dtype == dtypes[-1], tracked
        )

    if not checked:
        return [careful(dtypes[-1])]
    if unpenalised:
        return [*map(careful, dtypes), last]
    return [
        Route(layout, dtypes[0], system, False, 0, True, False, tracked),
        careful(dtypes[-1]),
        last,
    ]


def solve_squared(
    backend: Backend, layout: Layout, batch: Batch, dtypes: list[DType], solver: str, checked: bool
) -> attempts.Attempt:
    strengths, penalty = (batch.ridge, batch.prox), None
    if checked or all(isinstance(x, float) for x in strengths):
        penalty = sum(x if isinstance(x, float) else float(backend.detach(x)) for x in strengths)
    tracked = backend.is_tracked(*batch.arrays())
    routes = _plan(
        backend, layout, dtypes, solver, checked=checked, tracked=tracked, penalty=penalty
    )
    if not checked:
        return backend.run(attempt, routes[0], batch)
    advice = (
        "use a positive ridge, since the rank may be ambiguous" if penalty == 0 else "raise ridge"
    )
    return attempts.first_reliable(
        backend,
        lambda route: backend.run(attempt, route, batch),
        routes,
        lambda: raise_for_values(backend, layout, batch),
        attempts.remedy(backend, dtypes, advice),
    )
