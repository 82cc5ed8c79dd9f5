"""The affine head, and the result of solving for one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ulr_array._backends import STATIC, Array, Record, backend_of, on_arrays_device
from ulr_array._checks import check_axis
from ulr_array._core.dtypes import float_dtype, wider


@dataclass(frozen=True, eq=False)
class Head(Record):
    """An affine map from features to predictions: `features @ weight + bias`.

    Attributes:
        weight: (d, k), or (d,) for one number a row. Task axes, if any, come first.
        bias: (k,), or () for one number a row, after the same task axes.
        has_output_axis: Whether there is a k axis. It is read from the shapes unless given, and
            is needed only for d tasks of d features and one number a row.
    """

    weight: Array
    bias: Array
    has_output_axis: bool | None = field(default=None, kw_only=True, repr=False, metadata=STATIC)

    # Not a field, so that every head has one structure for a framework's transformations.
    _std: ClassVar[Callable[..., Array] | None] = None

    def __post_init__(self) -> None:
        if self.has_output_axis is None:
            weight, bias = (tuple(getattr(x, "shape", ())) for x in (self.weight, self.bias))
            found = len(weight) != 1 and bias == weight[:-2] + weight[-1:]
            object.__setattr__(self, "has_output_axis", found)
        super().__post_init__()

    @on_arrays_device
    def predict(self, features: Array, *, feature_dim: int = -1) -> Array:
        """Map features (..., d) to (..., k), or to (...) if the head has no k axis.

        With `feature_dim`, that is the axis of d and of k.
        """
        backend = backend_of({"features": features, "weight": self.weight, "bias": self.bias})
        xp = backend.xp
        if feature_dim != -1:
            moved = self.predict(xp.moveaxis(features, check_axis(feature_dim, features.ndim), -1))
            return xp.moveaxis(moved, -1, feature_dim) if self.has_output_axis else moved
        weight = self.weight if self.has_output_axis else self.weight[..., None]
        *tasks, d, k = weight.shape
        outputs = (k,) if self.has_output_axis else ()
        if tuple(self.bias.shape) != (*tasks, *outputs):
            raise ValueError(
                f"bias has shape {tuple(self.bias.shape)}; a weight of shape "
                f"{tuple(self.weight.shape)} needs {(*tasks, *outputs)}"
            )
        shape = tuple(features.shape)
        if shape[-1:] != (d,) or list(shape[:-1][: len(tasks)]) != tasks:
            needed = ", ".join([*map(str, tasks), "...", str(d)])
            raise ValueError(f"features has shape {shape}; this head needs ({needed})")
        dtype = wider(
            backend,
            float_dtype(backend, "features", features),
            float_dtype(backend, "weight", weight),
        )
        rows = xp.reshape(features, (*tasks, math.prod(shape[len(tasks) : -1]), d))
        bias = xp.reshape(backend.cast(self.bias, dtype), (*tasks, 1, k))
        with backend.full_precision():
            predictions = backend.gemm(
                backend.cast(rows, dtype), backend.cast(weight, dtype), 1.0, bias
            )
        return xp.reshape(predictions, (*shape[:-1], *outputs))

    def predictive_std(self, features: Array) -> Array:
        """The standard deviation of new targets about `predict`, as in `Moments.predictive_std`.

        A head has one if it was fitted to moments or to a stream under the squared loss, or if
        `select_ridge` made it from more rows than features. Saving it, or passing it through a
        framework's transformation, keeps only the weight and the bias.
        """
        if self._std is None:
            raise ValueError(
                "this head holds no covariance; for error bars under the squared loss, make it by "
                "fit_head(moments(features, targets), ridge=...), or keep the moments and use "
                "their predictive_std"
            )
        return self._std(features)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_std"}


def with_error_bars(head: Head, std: Callable[[Array], Array]) -> Head:
    """For a head that was just made."""
    object.__setattr__(head, "_std", std)
    return head


@dataclass(frozen=True, eq=False)
class Reduced(Record):
    """What `reduced_objective` returns.

    Attributes:
        value: The objective at the best head, one per task.
        data_loss: The true mean loss at that head, with no penalty.
        grad: d value / d features, with the features' shape, dtype and device.
        head: The best head.
        reliable: One boolean per task: whether `grad` and `head.weight` meet the error bound.
    """

    value: Array
    data_loss: Array
    grad: Array
    head: Head
    reliable: Array
