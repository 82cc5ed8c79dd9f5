"""A batch's rows as floating-point numbers, and what is wrong with their values.

Bad values are found in two ways. `prepare` reads nothing on the host: it gives a verdict as an
array, and lets NaN and infinity spread to the error estimate, which costs no pass over the data.
`raise_for_values` runs only after a solve has failed, and names the cause.
"""

from typing import NamedTuple

from ulr_array._backends import Array, Backend, DType
from ulr_array._maths.batch import Batch, Layout, check_amount
from ulr_array._maths.dtypes import float_dtype, is_integer, limits, wider


class Rows(NamedTuple):
    features: Array  # (m, d), at least as wide as the arithmetic; zero in rows of zero weight
    targets: Array  # (m, k), likewise; labels are one-hot
    weights: Array | None  # (m, 1), with mean 1
    ridge: Array | float
    prox: Array | float
    valid: Array | bool  # (1, 1)


def _indices(backend: Backend, labels: Array) -> Array:
    # Narrow types would wrap when compared with the number of classes.
    xp = backend.xp
    return backend.cast(labels, xp.int64 if xp.iinfo(labels.dtype).bits > 32 else xp.int32)


def is_held(backend: Backend, strength: Array | float, dtype: DType) -> Array | bool:
    """Whether a ridge or pull is zero or else keeps its digits in `dtype`."""
    least = limits(backend, dtype).tiny
    if isinstance(strength, float):
        return strength == 0 or strength >= least
    return backend.xp.reshape((strength == 0) | (backend.cast(strength, dtype) >= least), (1, 1))


def prepare(backend: Backend, layout: Layout, batch: Batch, dtype: DType) -> Rows:
    """Cast, normalise the weights, blank the rows of zero weight and expand labels."""
    xp = backend.xp

    def widened(x: Array) -> Array:
        # Never narrowed here: rounding before centring would lose digits to the offset.
        return backend.cast(x, wider(backend, dtype, float_dtype(backend, "", x)))

    features, targets, weights = widened(batch.features), batch.targets, batch.weights
    verdicts = []
    if weights is not None:
        weights = widened(weights)
        live = weights != 0
        verdicts.append(backend.everywhere(weights >= 0))
        weights = weights / backend.column_max(weights)
        weights = weights * (layout.rows / backend.across(backend.total(weights)))
        weights = backend.cast(weights, dtype)
        features = xp.where(live, features, xp.zeros_like(features[..., :1, :1]))
        targets = xp.where(live, targets, xp.zeros_like(targets[..., :1, :1]))
    if features.dtype == xp.float32 and is_integer(backend, batch.features):
        verdicts.append(backend.everywhere(xp.abs(features) < 2.0**24))  # held exactly
    if layout.has_labels:
        labels = _indices(backend, targets)
        verdicts.append(backend.everywhere((labels >= 0) & (labels < layout.outputs)))
        classes = xp.arange(layout.outputs, dtype=labels.dtype, device=backend.device)
        # Built class by class: comparing along the long axis is several times faster.
        targets = backend.cast(labels.mT == classes[:, None], dtype).mT
    else:
        targets = widened(targets)

    if batch.previous_weight is not None:  # which may be large enough to make any pull count
        verdicts.append(is_held(backend, batch.prox, dtype))
    strengths = []
    for strength in (batch.ridge, batch.prox):
        if not isinstance(strength, float):
            strength = xp.reshape(backend.cast(strength, dtype), (1, 1))
            verdicts.append(strength >= 0)
        strengths.append(strength)
    valid: Array = True
    for verdict in verdicts:
        valid = verdict & valid
    return Rows(features, targets, weights, strengths[0], strengths[1], valid)


def raise_for_values(
    backend: Backend, layout: Layout, batch: Batch, may_be_empty: bool = False
) -> None:
    """Raise ValueError if a value is one that no solver could accept. Reads on the host."""
    xp = backend.xp

    def refuse(name: str, bad: Array, what: str, remedy: str) -> None:
        count = int(xp.count_nonzero(bad))
        if count:
            raise ValueError(f"{name} holds {what} in {count} place{'s' * (count > 1)}; {remedy}")

    for name, strength in (("ridge", batch.ridge), ("prox", batch.prox)):
        if not isinstance(strength, float):
            check_amount(name, float(backend.detach(strength)))
    live: Array = True
    if batch.weights is not None:
        weights = backend.cast(batch.weights, float_dtype(backend, "", batch.weights))
        refuse("sample_weight", ~xp.isfinite(weights), "NaN or infinity", "weights must be finite")
        refuse("sample_weight", weights < 0, "negative weights", "weights must be at least 0")
        live = weights != 0
        if not may_be_empty and not bool(xp.all(xp.any(live, axis=-2))):
            raise ValueError("sample_weight is all zero; each task needs a row of positive weight")
    numbers = {"features": batch.features}
    if batch.expansion is not None:
        numbers["expansion"] = batch.expansion
    if layout.has_labels:
        labels = _indices(backend, batch.targets)
        outside = ((labels < 0) | (labels >= layout.outputs)) & live
        if bool(xp.any(outside)):
            raise ValueError(
                f"targets holds the label {int(labels[outside][0])}; with "
                f"classes={layout.outputs} labels must lie in 0..{layout.outputs - 1}"
            )
    else:
        numbers["targets"] = batch.targets
    for name, x in numbers.items():
        x = backend.cast(x, float_dtype(backend, name, x))
        remedy = "remove those rows or give them a sample_weight of zero"
        refuse(name, ~xp.isfinite(x) & live, "NaN or infinity", remedy)
    for name, x in (("weight", batch.previous_weight), ("bias", batch.previous_bias)):
        if x is not None:
            refuse(f"previous.{name}", ~xp.isfinite(x), "NaN or infinity", "pass a finite head")
