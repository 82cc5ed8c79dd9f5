"""`update_head`: check the arguments, take the step, and give a framework its derivatives."""

from dataclasses import replace
from typing import Any, NamedTuple

from ulr_array._backends import Array, Backend, Workers, backend_of
from ulr_array._maths import attempts
from ulr_array._maths.attempts import Attempt
from ulr_array._maths.batch import Batch, Layout, check_flag, hand_over, pool
from ulr_array._maths.dtypes import is_float, is_integer
from ulr_array._maths.head import Head, Reduced
from ulr_array._maths.losses import Custom, row_loss
from ulr_array._maths.newton import routes as newton
from ulr_array._maths.newton.design import raise_for_batch
from ulr_array._maths.newton.step import Route, value_at
from ulr_array._maths.objective import shape_like
from ulr_array._maths.squared.routes import solve_squared
from ulr_array._maths.stateful.state import TUNING, HeadState, mapped
from ulr_array._maths.stateful.step import Plan, conclude, tuned_step
from ulr_array._maths.together import pool_among, raise_together


class Pooled(NamedTuple):
    backend: Backend
    layout: Layout
    batch: Batch

    def plan(self, state: HeadState) -> Plan:
        dtype = attempts.arithmetics(self.backend, self.layout, state.settings.precision)[-1]
        return Plan(self.layout, dtype, row_loss(state.settings.loss))


def update_head(
    state: HeadState,
    features: Array,
    targets: Array,
    *,
    sample_weight: Array | None = None,
    expansion: Array | None = None,
    check: bool = False,
) -> tuple[Reduced, HeadState]:
    """Learn from one batch. Returns its loss and gradient, and the next state.

    Args:
        state: From `init_head` or the last call. It is not modified, and never differentiated.
        features: (..., d).
        targets: Floating-point (..., k), or (...) if k is 1; or integer labels (...).
        sample_weight, expansion: As in `reduced_objective`.
        check: Read values on the host, and raise for bad ones. Without it nothing is read, and a
            batch that is not finite or cannot be solved reliably is skipped: `value` is NaN,
            `grad` is zero, `reliable` is false, and the state changes only in `skipped`.

    `out.head` is the head at which the gradient was taken; predict with `state.head`. A framework
    can take the first derivative of `out.value`, with the head's own choices held fixed.
    """
    pooled = pool_for(state, features, targets, sample_weight, expansion, check=check)
    result, new = advance(pooled, state, check)
    backend = pooled.backend
    sources = [x for x in pooled.batch.arrays() if is_float(backend, x)]
    if sources and backend.is_tracked(*sources):
        refused = (backend.refuse_derivative(x, *sources) for x in result[1:5])
        result = Attempt(*[attach(pooled, state, result), *refused, result.reliable])
    return shape_like(backend, pooled.layout, features, result), new


def read_targets(state: HeadState, features: Array, targets: Array) -> tuple[Array, int | None]:
    """The targets, and `classes` if they are labels."""
    backend = backend_of({"features": features, "targets": targets, "the head": state.weight})
    k = state.weight.shape[1]
    if is_float(backend, targets):
        return targets, None
    if state.settings.loss == "binary" and (k == 1 or targets.ndim == features.ndim):
        return backend.cast(targets, backend.xp.float32), None
    if k == 1 and is_integer(backend, targets):
        raise TypeError(
            f"targets has dtype {targets.dtype}, which means labels, but the head has one output; "
            "cast them to floating point if they are numbers"
        )
    return targets, k


def pool_for(
    state: HeadState,
    features: Array,
    targets: Array,
    sample_weight: Array | None = None,
    expansion: Array | None = None,
    *,
    check: bool = False,
    workers: Workers | None = None,
    may_be_empty: bool = False,
    old_features: Array | None = None,
) -> Pooled:
    """Raise for anything wrong that needs no value to be read.

    With `old_features`, the loss is expanded around the state's predictions for those.
    """
    if not isinstance(state, HeadState):
        raise TypeError(f"state must come from init_head; got {type(state).__name__}")
    check_flag("check", check)
    targets, classes = read_targets(state, features, targets)
    if old_features is not None:
        expansion = Head(state.weight, state.bias, has_output_axis=True).predict(old_features)
        expansion = expansion if classes or targets.ndim == features.ndim else expansion[..., 0]
    data: dict[str, Any] = {"ridge": 0.0, "classes": classes, "sample_weight": sample_weight}
    data |= {"intercept": state.settings.intercept, "expansion": expansion}
    if workers is None:
        pooled = Pooled(*pool(features, targets, may_be_empty=may_be_empty, **data))
    else:
        pooled = Pooled(*pool_among(workers, check, None, features, targets, **data))
    require_shapes(state, pooled.layout)
    return pooled


def require_shapes(state: HeadState, layout: Layout) -> None:
    d, k = state.weight.shape
    if layout.width != d:
        raise ValueError(f"features has {layout.width} columns; this head takes {d}")
    if layout.outputs != k:
        raise ValueError(
            f"targets has {layout.outputs} outputs a row; this head takes {k}, or integer labels"
        )


def advance(pooled: Pooled, state: HeadState, check: bool) -> tuple[Attempt, HeadState]:
    """The step itself, with nothing tracked."""
    caller, layout, batch = pooled
    batch = batch.map(caller.detach)
    if caller.is_tracked(state.weight, state.bias):
        state = mapped(state, caller.detach)
    loss, arrays = row_loss(state.settings.loss), [*batch.arrays(), state.weight]
    checked, backend = check and caller.is_readable(*arrays), caller
    m, d, k = batch.features.shape[0], layout.width, layout.outputs
    # A user's own loss expects the user's own arrays.
    if not isinstance(loss, Custom) and caller.is_readable(*arrays):
        backend = caller.stand_in((m + d) * d * (d + 4 * k), *arrays) or caller
    if backend is not caller:
        _, layout, batch = hand_over(caller, backend, layout, batch)
        state = mapped(state, caller.to_numpy)
    here = Pooled(backend, layout, batch)
    if state.settings.is_untuned:
        result, new = _untuned_step(here, state, checked)
    else:
        result, new = loss.runner(backend)(tuned_step, here.plan(state), state, batch)
    if checked and not state.settings.is_untuned and backend.anywhere(~result.reliable):
        raise_together(backend, batch, lambda lax: raise_for_batch(*here, loss, lax))
        advice = attempts.remedy(backend, [here.plan(state).dtype], "leave ridge and prox unset")
        attempts.warn(
            f"the step could not be shown to meet its error bound, so it was skipped: {advice}"
        )
    if backend is not caller:
        result, new = Attempt(*map(caller.asarray, result)), mapped(new, caller.asarray)
    return result, new


def solve_again(pooled: Pooled, before: HeadState, after: HeadState, check: bool) -> HeadState:
    """Take the step from `before` to `after` again, at moved features."""
    backend, (result, again) = pooled.backend, advance(pooled, before, check)
    # The features have been trained on this batch, so it no longer tests the head's choices.
    again = replace(again, **{name: getattr(after, name) for name in TUNING})
    skipped = replace(after, skipped=after.skipped + 1)
    return mapped(again, lambda x, y: backend.xp.where(result.reliable[0, 0], x, y), skipped)


def _anchored(batch: Batch, state: HeadState) -> Batch:
    return batch._replace(previous_weight=state.weight, previous_bias=state.bias[None, :])


def _untuned_step(pooled: Pooled, state: HeadState, checked: bool) -> tuple[Attempt, HeadState]:
    (backend, layout, batch), settings = pooled, state.settings
    batch = batch._replace(ridge=settings.ridge, prox=settings.prox)
    if settings.prox or not settings.is_squared:
        batch = _anchored(batch, state)
    dtypes = attempts.arithmetics(backend, layout, settings.precision)
    if settings.is_squared:
        result = solve_squared(backend, layout, batch, dtypes, "auto", checked)
    else:
        options = newton.Options(row_loss(settings.loss), False, None, None)
        result = newton.solve_newton(backend, layout, batch, dtypes, "auto", checked, options)
    result = Attempt(*map(backend.detach, result))
    ones = backend.xp.ones_like(state.span)
    new = replace(
        state, weight=result.weight, bias=result.bias[0, :], span=ones, ridge=ones * settings.ridge
    )
    return backend.call(conclude, None, result, state, new)


def attach(pooled: Pooled, state: HeadState, result: Attempt) -> Array:
    """The value, (1, 1), with its first derivatives in the batch's arrays. The second raise.

    Among workers the derivative is scaled up by their number, for the caller to average.
    """
    backend, layout, batch = pooled
    xp, value, reliable = backend.xp, backend.cast(result.value, layout.dtype), result.reliable
    grad = result.grad if backend.workers is None else result.grad * backend.workers.count
    carrier = xp.zeros_like(value[0, 0])
    if is_float(backend, batch.features):
        carrier = backend.with_gradient(carrier, batch.features, grad)
    others = [x for x in (batch.targets, batch.weights) if x is not None and is_float(backend, x)]
    if not any(backend.is_tracked(x) for x in others):
        return value + carrier

    # At a fixed head the framework can differentiate the loss in its targets and weights.
    def gated(x: Array) -> Array:
        if x is None or not is_float(backend, x):
            return x
        return xp.where(reliable, backend.differentiable_once(x), backend.detach(x))

    fixed = _anchored(batch.map(backend.detach), mapped(state, backend.detach))
    fixed = fixed._replace(targets=gated(batch.targets), weights=gated(batch.weights))
    plan, damping = pooled.plan(state), None if state.settings.is_untuned else 0.0
    route = Route(layout, plan.dtype, plan.loss, damping, False, 0.0, 0, False, False)
    # The zero ties this to the features, so that a mixed second derivative raises too.
    tie = backend.cast(xp.where(reliable, carrier * 0, xp.zeros_like(carrier)), result.weight.dtype)
    side = plan.loss.runner(backend)(value_at, route, fixed, result.weight + tie, result.bias)
    return value + carrier + backend.cast(side - backend.detach(side), value.dtype)
