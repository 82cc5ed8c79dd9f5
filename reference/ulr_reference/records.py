"""What the reference returns."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.float64]


class Head(NamedTuple):
    weight: Floats
    bias: Floats


class Reduced(NamedTuple):
    """As in `ulr_array`, with `error` in place of `reliable`.

    `error` is the reference's estimate of its own relative error, the larger of the gradient's
    and the weight's, one per task.
    """

    value: Floats
    data_loss: Floats
    grad: Floats
    head: Head
    error: Floats


class Task(NamedTuple):
    """One problem, without its rows of zero weight."""

    features: Floats  # (m, d)
    targets: Floats  # (m, k)
    shares: Floats  # (m, 1), summing to 1
    previous: Head  # (d, k) and (k,)
    expansion: Floats | None  # (m, k)
    emphasis: Floats | None = None  # (m, k): each output's weight over its row's; its mean is 1


class Options(NamedTuple):
    """Of the built-in losses, as torch defines them."""

    class_weight: ArrayLike = 1.0
    label_smoothing: float = 0.0
    pos_weight: ArrayLike = 1.0
    delta: float = 1.0
    has_labels: bool = False


PLAIN = Options()


class Answer(NamedTuple):
    value: float
    data_loss: float
    grad: Floats
    weight: Floats
    bias: Floats
