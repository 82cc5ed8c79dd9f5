"""`reduced_objective`: check the arguments, choose the routes, shape the results."""

import math

from ulr_array._backends import Array, Backend, DType
from ulr_array._maths import attempts
from ulr_array._maths.batch import Layout, check_choice, check_flag, hand_over, pool
from ulr_array._maths.dtypes import is_float
from ulr_array._maths.head import Head, Reduced
from ulr_array._maths.squared import routes as squared_routes
from ulr_array._maths.squared import solve as squared


def reduced_objective(
    features: Array,
    targets: Array,
    ridge: Array | float,
    *,
    loss: str = "squared",
    classes: int | None = None,
    sample_weight: Array | None = None,
    intercept: bool = True,
    previous: Head | None = None,
    prox: Array | float = 0.0,
    expansion: Array | None = None,
    task_axes: int = 0,
    solver: str = "auto",
    precision: str = "auto",
    check: bool = True,
) -> Reduced:
    """Solve for the best affine head on a batch, and differentiate its loss in the features.

    The objective, minimised over the weight W and the bias b, is

        mean_i ‖z_i W + b − y_i‖²/2 + ridge·‖W‖²/2 + prox·‖W − previous.weight‖²/2.

    Args:
        features: (..., d). The leading axes are pooled into rows.
        targets: Floating-point (..., k) or (...), or integer labels (...) with `classes`.
        ridge: At least 0; a number or a 0-d array. scikit-learn's `alpha` over the row count.
        loss: "squared".
        classes: The number of classes, if the targets are labels. They are coded one-hot.
        sample_weight: (...), normalised by its sum. A row of zero weight may hold anything.
        intercept: Whether to fit the bias. Without it the bias is zero.
        previous: The last head.
        prox: The strength of the pull toward `previous`.
        expansion: The predictions to expand the loss around. No effect on the squared loss.
        task_axes: This many first axes are independent problems, each with its own head.
        solver: The first route: "auto" (by shape), "primal", "dual" or "orthogonal".
        precision: The arithmetic of the solve: "auto", "float32" or "float64".
        check: Whether values may be read on the host, to raise for bad ones and to move to a
            more careful route when needed. It is off under a tracer or graph capture.

    Returns:
        The value, its gradient, the head, and whether they meet the error bound: 1e-3 for
        float32 or narrower features and 1e-6 for float64, in relative Frobenius norm.

    Raises:
        TypeError, ValueError: For wrong shapes, dtypes, devices or options; with `check`, also
            for NaN, infinity, labels out of range, and negative or all-zero weights.
    """
    check_flag("check", check)
    check_choice("loss", loss, ("squared",))
    check_choice("solver", solver, squared_routes.SOLVERS)
    backend, layout, batch = pool(
        features,
        targets,
        ridge=ridge,
        classes=classes,
        sample_weight=sample_weight,
        intercept=intercept,
        previous=previous,
        prox=prox,
        task_axes=task_axes,
    )
    arrays = batch.arrays()
    checked = check and backend.is_readable(*arrays)
    caller, results = backend, layout
    m, d, k = layout.rows, layout.width, layout.outputs
    operations = math.prod(layout.tasks) * m * d * (min(m, d) + 4 * k)
    if checked and (stand_in := backend.stand_in(operations, *arrays)):
        backend, layout, batch = hand_over(caller, stand_in, layout, batch)
    dtypes = attempts.arithmetics(backend, layout, precision)
    unpenalised = all(_is_zero(x, checked) for x in (batch.ridge, batch.prox))
    routes = squared_routes.plan_routes(
        backend,
        layout,
        dtypes,
        solver,
        checked=checked,
        tracked=backend.is_tracked(*arrays),
        unpenalised=unpenalised,
    )
    if checked:
        result = attempts.first_reliable(
            backend, squared.attempt, routes, batch, lambda: _remedy(backend, dtypes, unpenalised)
        )
    else:
        result = backend.run(squared.attempt, routes[0], batch)
    if backend is not caller:
        result = attempts.Attempt(*map(caller.asarray, result))
    return _shape_like(caller, results, features, result)


def _is_zero(strength: Array | float, readable: bool) -> bool:
    return (readable or isinstance(strength, float)) and bool(strength == 0)


def _remedy(backend: Backend, dtypes: list[DType], unpenalised: bool) -> str:
    remedies = [
        "use a positive ridge, since the rank may be ambiguous" if unpenalised else "raise ridge",
        "bring features and targets nearer to unit scale",
    ]
    if not backend.has_float64:
        remedies.insert(0, backend.float64_remedy)
    elif dtypes[-1] == backend.xp.float32:
        remedies.insert(0, "use precision='auto'")
    return ", or ".join(remedies)


def _shape_like(
    backend: Backend, layout: Layout, features: Array, result: attempts.Attempt
) -> Reduced:
    tasks, dtype = layout.tasks, layout.dtype
    outputs = (layout.outputs,) if layout.has_output_axis else ()

    def shaped(x: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        x = backend.cast(x, dtype)
        return x if x.shape == shape else backend.xp.reshape(x, shape)

    with backend.full_precision():
        grad_dtype = features.dtype if is_float(backend, features) else dtype
        return Reduced(
            value=shaped(result.value, tasks, dtype),
            data_loss=shaped(result.data_loss, tasks, dtype),
            grad=shaped(result.grad, tuple(features.shape), grad_dtype),
            head=Head(
                shaped(result.weight, (*tasks, layout.width, *outputs), dtype),
                shaped(result.bias, (*tasks, *outputs), dtype),
                has_output_axis=layout.has_output_axis,
            ),
            reliable=backend.xp.reshape(result.reliable, tasks),
        )
