"""What a stateful head is told, what it remembers, and `init_head`."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ulr_array._accuracy.fallback import arithmetic_dtypes
from ulr_array._backends import STATIC, Array, Backend, Record, backend_of, on_arrays_device
from ulr_array._checks import check_amount, check_choice, check_count, check_flag, check_shape
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import dtype_name, float_dtype, widest
from ulr_array._core.head import Head
from ulr_array._core.losses import Loss, row_loss

_PAPER_RIDGE, _PAPER_PROX = 1e-3, 2.0**-4
_TRUSTED_BATCHES = 30.0  # the weight of a head that was trained elsewhere


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the head."""

    loss: str | Loss
    ridge: float | None
    prox: float | None
    memory: float | None
    intercept: bool
    precision: str

    @property
    def is_squared(self) -> bool:
        return isinstance(self.loss, str) and self.loss == "squared"

    @property
    def is_untuned(self) -> bool:
        """Whether each step is `reduced_objective` on its batch alone."""
        return self.memory == 0 and self.ridge is not None and self.prox is not None


@dataclass(frozen=True, eq=False)
class HeadState(Record):
    """What `init_head` makes and `update_head` advances. It is float64 wherever that exists.

    Attributes:
        head: The head to predict with.
        steps, skipped: How many batches it has learnt from, and how many it had to pass over.
        span: How many batches its memory amounts to.
        ridge: The ridge of its last step.

    The other fields are its working memory.
    """

    weight: Array  # (d, k)
    bias: Array  # (k,)
    mass: Array  # the remembered rows' mean curvature, by which their moments are weighted
    mean: Array  # (d,)
    covariance: Array  # (d, d), times the mass
    lag: Array  # (d + 1, k): how the head would differ had its memory been longer
    span: Array
    ridge: Array
    wanted_span: Array  # of the past alone
    lag_signal: Array  # the running mean square of the evidence on the memory
    noise: Array  # the share of the targets' variance that the head leaves unexplained
    batch_ridge: Array  # relative, for the head of the batch alone
    batch_error: Array  # the logarithm of that head's relative estimation error
    steps: Array
    skipped: Array
    settings: Settings = field(metadata=STATIC)
    feature_dtype: str = field(metadata=STATIC)

    @property
    @on_arrays_device
    def head(self) -> Head:
        backend = backend_of({"weight": self.weight})
        dtype = getattr(backend.xp, self.feature_dtype)
        weight, bias = (backend.cast(x, dtype) for x in (self.weight, self.bias))
        return Head(weight, bias, has_output_axis=True)


_ARRAYS = tuple(entry.name for entry in dataclasses.fields(HeadState) if not entry.metadata)
TUNING = ("wanted_span", "lag_signal", "noise", "batch_ridge", "batch_error", "skipped")
_COUNTS = ("steps", "skipped")


def _arrays_of(state: HeadState) -> list[Array]:
    return [getattr(state, name) for name in _ARRAYS]


def mapped(state: HeadState, change: Callable[..., Array], *others: HeadState) -> HeadState:
    """Change every array, given the same one of any other states."""
    fields: list[Any] = [
        change(*same) for same in zip(*map(_arrays_of, (state, *others)), strict=True)
    ]
    fields += [state.settings, state.feature_dtype]
    return HeadState(*fields)


@on_arrays_device
def init_head(
    in_features: int,
    out_features: int,
    *,
    loss: str | Loss = "squared",
    like: Array,
    ridge: float | None = None,
    prox: float | None = None,
    memory: float | None = None,
    intercept: bool = True,
    precision: str = "auto",
    method: str = "auto",
    head: Head | None = None,
) -> HeadState:
    """The first state of a head that chooses its own memory, damping and ridge.

    Args:
        in_features, out_features: d and k.
        loss, intercept, precision: As in `reduced_objective`.
        like: An array of the features' library, device and dtype.
        ridge, prox: Fix these, as in `reduced_objective`.
        memory: Fix the past's share of the weight against each new batch, from 0 to under 1.
            With `memory=0` and a `ridge`, the squared loss is solved on each batch alone.
        method: "paper" tunes nothing: it is `memory=0`, with `ridge` 1e-3 unless given, and for
            other losses than the squared one the printed Newton step, with `prox` 1/16.
        head: A trained head to start from, instead of zeros.
    """
    d, k = check_count("in_features", in_features, 1), check_count("out_features", out_features, 1)
    check_flag("intercept", intercept)
    settings = Settings(loss, *_strengths(loss, ridge, prox, memory, method), intercept, precision)
    backend = backend_of({"like": like})
    xp, dtype = backend.xp, float_dtype(backend, "like", like)
    spec = BatchSpec((), 1, d, k, False, True, intercept, dtype)
    row_loss(loss).check_spec(spec)
    arithmetic_dtypes(backend, spec, precision)

    shapes = {"weight": (d, k), "bias": (k,), "mean": (d,), "covariance": (d, d), "lag": (d + 1, k)}
    integer = xp.int64 if backend.has_float64 else xp.int32
    arrays = {
        name: xp.zeros(
            shapes.get(name, ()),
            dtype=integer if name in _COUNTS else widest(backend),
            device=backend.device,
        )
        for name in _ARRAYS
    }
    arrays["wanted_span"] = arrays["wanted_span"] + 1
    state = HeadState(**arrays, settings=settings, feature_dtype=dtype_name(backend, dtype))
    return state if head is None else with_head(backend, state, head)


def _strengths(
    loss: Any, ridge: Any, prox: Any, memory: Any, method: str
) -> tuple[float | None, float | None, float | None]:
    check_choice("method", method, ("auto", "paper"))
    named = {"ridge": ridge, "prox": prox, "memory": memory}
    ridge, prox, memory = (x if x is None else check_amount(n, x) for n, x in named.items())
    if memory is not None and memory >= 1:
        raise ValueError(f"memory is the past's share of the weight, below 1; got {memory}")
    if method == "paper":
        if memory:
            raise ValueError(f"method='paper' has no memory; leave out memory={memory}")
        memory, ridge = 0.0, _PAPER_RIDGE if ridge is None else ridge
        prox = _PAPER_PROX if prox is None and loss != "squared" else prox
    if memory == 0 and ridge is not None and prox is None and loss == "squared":
        prox = 0.0
    return ridge, prox, memory


def with_head(backend: Backend, state: HeadState, head: Head) -> HeadState:
    """The state with a head that was fitted elsewhere, which later batches move only gradually."""
    if not isinstance(head, Head):
        raise TypeError(f"head must be a Head; got {type(head).__name__}")
    backend_of({"the state": state.weight, "head.weight": head.weight, "head.bias": head.bias})
    xp, (d, k) = backend.xp, state.weight.shape
    outputs = () if k == 1 and not head.has_output_axis else (k,)
    check_shape("head.weight", head.weight, (d, *outputs), "for in_features and out_features")
    check_shape("head.bias", head.bias, outputs, "for out_features")
    if backend.is_readable(head.weight):
        if backend.anywhere(~xp.isfinite(head.weight)) or backend.anywhere(~xp.isfinite(head.bias)):
            raise ValueError("head holds NaN or infinity; pass a finite one")
        if not state.settings.intercept and backend.anywhere(head.bias != 0):
            raise ValueError("head has a bias, but intercept is False")

    def copied(x: Array, like: Array) -> Array:
        return xp.reshape(backend.cast(backend.detach(x), like.dtype), like.shape) + 0

    return dataclasses.replace(
        state,
        weight=copied(head.weight, state.weight),
        bias=copied(head.bias, state.bias),
        lag=xp.zeros_like(state.lag),
        span=backend.clip(state.span, low=_TRUSTED_BATCHES),
        wanted_span=backend.clip(state.wanted_span, low=_TRUSTED_BATCHES),
    )
