"""`fit_head`: the best head for all the data, from arrays or from a stream of batches."""

import warnings
from collections.abc import Iterator
from typing import Any

from ulr_array._backends import Array, DType
from ulr_array._maths import attempts
from ulr_array._maths.batch import check_amount, check_count
from ulr_array._maths.dtypes import wider
from ulr_array._maths.head import Head
from ulr_array._maths.losses import Loss, RowLoss, row_loss
from ulr_array._maths.newton.design import Design, arrange, is_feature, raise_for_batch, split_head
from ulr_array._maths.newton.fit import converge
from ulr_array._maths.newton.hessian import LARGEST_DENSE
from ulr_array._maths.newton.routes import prefers_dense
from ulr_array._maths.objective import reduced_objective, shaped_head
from ulr_array._maths.stream import Part, Stream

# float32 that has not converged by now is being held back by its rounding.
_NARROW_STEPS = 25


def fit_head(
    features: Any,
    targets: Array | None = None,
    *,
    ridge: Array | float,
    loss: str | Loss = "squared",
    classes: int | None = None,
    sample_weight: Array | None = None,
    intercept: bool = True,
    previous: Head | None = None,
    precision: str = "auto",
    tolerance: float | None = None,
    max_steps: int = 100,
) -> Head:
    """Minimise the mean loss plus ridge·‖W‖²/2 over the head, to convergence.

    Args:
        features: An array (..., d); or, with no `targets`, a re-iterable of batches, each
            `(features, targets)` or `(features, targets, sample_weight)`. Only one batch is held
            at a time, and every pass must give the same rows, in any order.
        targets, ridge, loss, classes, sample_weight, intercept, precision: As in
            `reduced_objective`.
        previous: A head to start from. It changes the time taken, and not the answer.
        tolerance: How far above its minimum the objective may be, relatively. The default is
            1e-9 for float32 features and 1e-15 for float64.
        max_steps: The limit on Newton steps. Reaching it gives an `UnreliableWarning`.
    """
    rows_loss, max_steps = row_loss(loss), check_count("max_steps", max_steps, 1)
    tolerance = None if tolerance is None else check_amount("tolerance", tolerance)
    options: dict[str, Any] = {"classes": classes, "intercept": intercept, "previous": previous}
    if targets is None and isinstance(features, tuple) and _is_pair(features):
        features, targets = features
    if targets is None and sample_weight is not None:
        raise ValueError("sample_weight goes inside each batch, as its third element")
    if targets is not None and isinstance(loss, str) and loss == "squared":
        options |= {"sample_weight": sample_weight, "precision": precision}
        return reduced_objective(features, targets, ridge, **options).head
    batches = features if targets is None else [(features, targets, sample_weight)]
    data = _Data(Stream(batches, ridge=ridge, **options), rows_loss, in_memory=targets is not None)
    backend, layout, _ = data.first
    xp = backend.xp
    if tolerance is None:
        tolerance = 1e-9 if layout.dtype == xp.float32 else 1e-15
    # Each iteration on a stream is a pass over it, which a dense Hessian saves.
    dense = (
        prefers_dense(backend, layout) if data.in_memory else layout.unknowns <= LARGEST_DENSE // 2
    )
    dense = dense and loss != "squared"  # for which the n × n preconditioner is exact
    dtypes = attempts.arithmetics(backend, layout, precision)
    if loss == "squared":
        dtypes = dtypes[-1:]

    with backend.full_precision():
        head = data.start(dtypes[0])
        for dtype in dtypes:
            kept = list(data.designs(dtype)) if data.in_memory else None
            head, converged = converge(
                backend,
                lambda: kept or data.designs(dtype),  # noqa: B023  (called before the loop moves on)
                rows_loss,
                float(data.first.batch.ridge) * is_feature(backend, layout, dtype),
                backend.cast(head, dtype),
                tolerance=tolerance,
                max_steps=max_steps if dtype == dtypes[-1] else min(max_steps, _NARROW_STEPS),
                dense=dense,
                in_memory=data.in_memory,
            )
            if converged:
                break
        weight, bias = split_head(backend, layout, head)
        bias = bias - backend.cast(data.origin, weight.dtype) @ weight
    if not converged:
        advice = attempts.remedy(
            backend,
            dtypes,
            "raise ridge, without which separable classes have no best head",
            "raise max_steps",
        )
        message = f"fit_head did not converge in {max_steps} steps: {advice}"
        warnings.warn(message, attempts.UnreliableWarning, stacklevel=2)
    return shaped_head(backend, layout, weight, bias)


def _is_pair(items: tuple[Any, ...]) -> bool:
    return len(items) == 2 and all(hasattr(x, "shape") for x in items)


class _Data:
    """A stream whose values have been checked, measured from an origin near its mean.

    The bias is not penalised, so moving the origin changes nothing but the conditioning.
    """

    def __init__(self, stream: Stream, loss: RowLoss, in_memory: bool) -> None:
        self._stream, self._loss, self.in_memory = stream, loss, in_memory
        self._total, first = 0.0, None
        for part in self._weighty():
            loss.check_layout(part.layout)
            if not part.backend.is_readable(*part.batch.arrays()):
                raise ValueError(
                    "fit_head reads values to decide when to stop, so it cannot be traced; use "
                    "reduced_objective for single steps"
                )
            raise_for_batch(*part, loss)
            self._total += part.weight_sum()
            first = first or part
        if first is None:
            raise ValueError("sample_weight is all zero; a head needs a row of positive weight")
        self.first: Part = first
        backend, layout, batch = first
        design = arrange(
            backend, layout._replace(intercept=False), batch, loss, layout.dtype
        ).design
        ones = backend.xp.ones_like(design.inputs[:, :1])
        self.origin = design.correlate(backend, ones).mT * int(layout.intercept)

    def _weighty(self) -> Iterator[Part]:
        for part in self._stream:
            if part.batch.weights is None or bool(part.backend.xp.any(part.batch.weights != 0)):
                yield part

    def designs(self, dtype: DType) -> Iterator[tuple[Design, float]]:
        for part in self._weighty():
            backend, layout, batch = part
            wide = wider(backend, dtype, layout.dtype)
            moved = backend.cast(batch.features, wide) - backend.cast(self.origin, wide)
            design = arrange(
                backend, layout, batch._replace(features=moved), self._loss, dtype
            ).design
            yield design, part.weight_sum() / self._total

    def start(self, dtype: DType) -> Array:
        backend, layout, batch = self.first
        xp = backend.xp
        if batch.previous_weight is None:
            shape = (layout.width + layout.intercept, layout.outputs)
            return xp.zeros(shape, dtype=dtype, device=backend.device)
        weight = backend.cast(batch.previous_weight, dtype)
        bias = backend.cast(batch.previous_bias, dtype) + backend.cast(self.origin, dtype) @ weight
        return xp.concat([weight, bias], axis=0) if layout.intercept else weight
