"""Which routes to try for the squared loss, cheapest first."""

from ulr_array._backends import Backend, DType
from ulr_array._maths.batch import Layout
from ulr_array._maths.squared.solve import Route

SOLVERS = ("auto", "primal", "dual", "orthogonal")
_ORTHOGONAL_REFINEMENTS = 3


def plan_routes(
    backend: Backend,
    layout: Layout,
    dtypes: list[DType],
    solver: str,
    *,
    checked: bool,
    tracked: bool,
    unpenalised: bool,
) -> list[Route]:
    """One route if unchecked. `dtypes` are the arithmetics allowed, narrowest first."""
    # Centring takes one dimension from the rows.
    by_shape = "dual" if layout.rows - layout.intercept <= layout.width else "primal"
    system = solver if solver in ("primal", "dual") else by_shape
    last_system = "minimum_norm" if unpenalised else by_shape
    last = Route(
        layout, dtypes[-1], last_system, True, _ORTHOGONAL_REFINEMENTS, False, True, tracked
    )
    # Deciding a rank takes an SVD, which would stall an accelerator.
    needs_rank = unpenalised and solver == "auto" and not backend.on_accelerator
    if solver == "orthogonal" or (needs_rank and not checked):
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
