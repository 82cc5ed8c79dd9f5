"""A caller's arguments, checked for shape and type and pooled into rows."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from ulr_array._backends import Array, Backend, DType, backend_of
from ulr_array._maths.dtypes import float_dtype, is_float, is_integer
from ulr_array._maths.head import Head


class Batch(NamedTuple):
    """Every array starts with the task axes, and keeps the dtype it came in."""

    features: Array  # (m, d)
    targets: Array  # (m, k), or labels (m, 1)
    weights: Array | None  # (m, 1)
    ridge: Array | float
    prox: Array | float
    previous_weight: Array | None  # (d, k)
    previous_bias: Array | None  # (1, k)
    expansion: Array | None  # (m, k)

    def map(self, change: Callable[[Array], Array]) -> "Batch":
        changed: list[Any] = [x if x is None or isinstance(x, float) else change(x) for x in self]
        return Batch(*changed)

    def arrays(self) -> list[Array]:
        return [x for x in self if x is not None and not isinstance(x, float)]


class Layout(NamedTuple):
    """What is known of a batch without reading a value."""

    tasks: tuple[int, ...]
    rows: int  # among workers, the sum to which the weights of all their rows are scaled
    width: int
    outputs: int
    has_labels: bool
    has_output_axis: bool
    intercept: bool
    dtype: DType  # of the value and the head

    @property
    def unknowns(self) -> int:
        """The numbers in one task's head."""
        return (self.width + self.intercept) * self.outputs


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return int(value)


def check_amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0; got {value}")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if check_amount(name, value) == 0:
        raise ValueError(f"{name} must be positive; got 0")
    return float(value)


def check_strength(name: str, value: Any) -> Array | float:
    if isinstance(value, numbers.Real) or not hasattr(value, "shape"):
        return check_amount(name, value)
    if tuple(value.shape) != ():
        raise ValueError(f"{name} must be a number or a 0-d array; got shape {tuple(value.shape)}")
    return value


def check_shape(name: str, x: Array, needed: tuple[int, ...], why: str) -> None:
    if tuple(x.shape) != needed:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {needed}, {why}")


def _count_outputs(
    backend: Backend, targets: Array, leading: tuple[int, ...], classes: int | None
) -> tuple[int, bool]:
    """k, and whether the head has an axis for it."""
    if classes is not None:
        if not is_integer(backend, targets):
            raise TypeError(
                f"targets has dtype {targets.dtype}; with classes= it must hold integer labels"
            )
        check_shape("targets", targets, leading, "one label for each row of features")
        return check_count("classes", classes, 1), True
    if not is_float(backend, targets):
        raise TypeError(
            f"targets has dtype {targets.dtype}; pass classes= if these are labels, or cast them "
            "to floating point if they are numbers"
        )
    shape = tuple(targets.shape)
    if shape == leading:
        return 1, False
    if shape[:-1] != leading or shape[-1] == 0:
        raise ValueError(
            f"targets has shape {shape}; it needs {leading}, or that and an axis of k >= 1 "
            "outputs, to match the rows of features"
        )
    return shape[-1], True


def pool(
    features: Array,
    targets: Array,
    *,
    ridge: Array | float,
    classes: int | None = None,
    sample_weight: Array | None = None,
    intercept: bool = True,
    previous: Head | None = None,
    prox: Array | float = 0.0,
    expansion: Array | None = None,
    task_axes: int = 0,
    may_be_empty: bool = False,
) -> tuple[Backend, Layout, Batch]:
    """Raise for anything wrong that needs no value to be read, and pool the leading axes.

    A batch that may be empty, and is, gets one row of zero weight.
    """
    check_flag("intercept", intercept)
    task_axes = check_count("task_axes", task_axes, 0)
    ridge, prox = check_strength("ridge", ridge), check_strength("prox", prox)
    named = {"features": features, "targets": targets}
    optional = {"sample_weight": sample_weight, "expansion": expansion}
    named |= {name: x for name, x in optional.items() if x is not None}
    named |= {n: x for n, x in (("ridge", ridge), ("prox", prox)) if not isinstance(x, float)}
    if previous is not None:
        if not isinstance(previous, Head):
            raise TypeError(f"previous must be a Head; got {type(previous).__name__}")
        named |= {"previous.weight": previous.weight, "previous.bias": previous.bias}
    elif not isinstance(prox, float) or prox > 0:
        raise ValueError("prox pulls toward the last head: pass previous=, or leave prox at 0")
    backend = backend_of(named)
    dtypes = {name: float_dtype(backend, name, x) for name, x in named.items()}

    shape = tuple(features.shape)
    needed = (*shape[:task_axes], *shape[-1:]) if may_be_empty else shape
    if len(shape) < task_axes + 2 or 0 in needed:
        raise ValueError(
            f"features has shape {shape}; with task_axes={task_axes} it needs at least "
            f"{task_axes + 2} axes, none empty: (..., rows, features)"
        )
    leading, tasks, d = shape[:-1], shape[:task_axes], shape[-1]
    m = math.prod(leading[task_axes:])
    k, has_output_axis = _count_outputs(backend, targets, leading, classes)

    def shaped(x: Array, *matrix: int) -> Array:
        return x if x.shape == (*tasks, *matrix) else backend.xp.reshape(x, (*tasks, *matrix))

    if sample_weight is not None:
        check_shape("sample_weight", sample_weight, leading, "one weight for each row of features")
        sample_weight = shaped(sample_weight, m, 1)
    previous_weight = previous_bias = None
    outputs, why = (k,) if has_output_axis else (), "to match features and targets"
    if expansion is not None:
        check_shape("expansion", expansion, (*leading, *outputs), why)
        expansion = shaped(expansion, m, k)
    if previous is not None:
        check_shape("previous.weight", previous.weight, (*tasks, d, *outputs), why)
        check_shape("previous.bias", previous.bias, (*tasks, *outputs), why)
        previous_weight, previous_bias = shaped(previous.weight, d, k), shaped(previous.bias, 1, k)

    has_labels = classes is not None
    layout = Layout(tasks, m, d, k, has_labels, has_output_axis, intercept, dtypes["features"])
    features, targets = shaped(features, m, d), shaped(targets, m, 1 if has_labels else k)
    batch = Batch(
        features, targets, sample_weight, ridge, prox, previous_weight, previous_bias, expansion
    )
    if m == 0:
        return backend, layout._replace(rows=1), _padded(backend, weighted(backend, layout, batch))
    return backend, layout, batch


def weighted(backend: Backend, layout: Layout, batch: Batch) -> Batch:
    """The batch with weights, even if they are all one."""
    if batch.weights is not None:
        return batch
    return batch._replace(weights=backend.xp.ones_like(batch.features[..., :1], dtype=layout.dtype))


def _padded(backend: Backend, empty: Batch) -> Batch:
    def padded(x: Array) -> Array:
        # Joined to the empty array, so that a framework's backward pass still reaches it.
        shape = (*x.shape[:-2], 1, x.shape[-1])
        row = backend.xp.zeros(shape, dtype=x.dtype, device=backend.device)
        return backend.xp.concat([x, row], axis=-2)

    return empty._replace(
        features=padded(empty.features),
        targets=padded(empty.targets),
        weights=padded(empty.weights),
        expansion=None if empty.expansion is None else padded(empty.expansion),
    )


def hand_over(
    source: Backend, host: Backend, layout: Layout, batch: Batch
) -> tuple[Backend, Layout, Batch]:
    """The same batch for the source's `stand_in`, sharing its memory."""
    dtype = host.xp.float32 if layout.dtype == source.xp.float32 else host.xp.float64
    return host, layout._replace(dtype=dtype), batch.map(source.to_numpy)
