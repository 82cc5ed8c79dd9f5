"""A batch as the Newton solvers see it: rows u = (z, 1) under a head V = [W; b]."""

from typing import NamedTuple

from ulr_array._backends import Array, Backend, DType
from ulr_array._maths.batch import Batch, Layout
from ulr_array._maths.losses import RowLoss
from ulr_array._maths.rows import is_held, prepare, raise_for_values


class Design(NamedTuple):
    inputs: Array  # U, (m, n), where n is d + 1 with an intercept and otherwise d
    targets: Array  # (m, k)
    weights: Array | None  # (m, 1), with mean 1
    rows: int  # m, over all workers

    def predict(self, head: Array) -> Array:
        # Stored column by column, in which order work across a few classes is many times faster.
        return (head.mT @ self.inputs.mT).mT

    def weighted(self, backend: Backend, x: Array) -> Array:
        """Rows times their weights. A loss may be undefined on rows of zero weight."""
        if self.weights is None:
            return x
        xp = backend.xp
        return xp.where(self.weights != 0, x, xp.zeros_like(self.weights)) * self.weights

    def mean(self, backend: Backend, x: Array) -> Array:
        """The weighted mean of the row sums, (1, 1)."""
        return backend.across(backend.total(self.weighted(backend, x))) / self.rows

    def correlate(self, backend: Backend, x: Array) -> Array:
        """The weighted mean of u xᵀ, (n, k)."""
        return backend.across(backend.matmul(self.inputs.mT, self.weighted(backend, x))) / self.rows

    def energy(self, backend: Backend) -> Array:
        """The weighted mean square of each input, (n, 1)."""
        squares = backend.column_dots(self.inputs, self.weighted(backend, self.inputs))
        return backend.across(squares).mT / self.rows


class Setting(NamedTuple):
    design: Design
    ridge: Array  # (n, 1): λ beside each feature, and 0 beside the intercept
    prox: Array | float
    previous: Array | None  # V₀, (n, k)
    valid: Array | bool


def arrange(backend: Backend, layout: Layout, batch: Batch, loss: RowLoss, dtype: DType) -> Setting:
    xp = backend.xp
    rows = prepare(backend, layout, batch, dtype)
    inputs, targets = backend.cast(rows.features, dtype), backend.cast(rows.targets, dtype)
    previous = batch.previous_weight
    previous = None if previous is None else backend.cast(previous, dtype)
    if layout.intercept:
        inputs = xp.concat([inputs, xp.ones_like(inputs[..., :1])], axis=-1)
        if previous is not None:
            previous = xp.concat([previous, backend.cast(batch.previous_bias, dtype)], axis=-2)
    design = Design(inputs, targets, rows.weights, layout.rows)
    valid = is_held(backend, batch.ridge, dtype) & rows.valid
    refused = None if layout.has_labels else loss.refuses(backend, targets)
    if refused is not None:
        valid = (design.mean(backend, backend.cast(refused, dtype)) == 0) & valid
    ridge = rows.ridge * is_feature(backend, layout, dtype)
    return Setting(design, ridge, rows.prox, previous, valid)


def is_feature(backend: Backend, layout: Layout, dtype: DType) -> Array:
    """(n, 1): one beside each feature, and zero beside the intercept."""
    index = backend.xp.arange(layout.width + layout.intercept, device=backend.device)
    return backend.cast(index < layout.width, dtype)[:, None]


def split_head(backend: Backend, layout: Layout, head: Array) -> tuple[Array, Array]:
    if layout.intercept:
        return head[..., :-1, :], head[..., -1:, :]
    return head, backend.xp.zeros_like(head[..., :1, :])


def raise_for_batch(
    backend: Backend, layout: Layout, batch: Batch, loss: RowLoss, may_be_empty: bool = False
) -> None:
    """Raise ValueError for bad values, targets outside the loss's domain included."""
    raise_for_values(backend, layout, batch, may_be_empty)
    if layout.has_labels:
        return
    refused = loss.refuses(backend, backend.cast(batch.targets, layout.dtype))
    if refused is not None:
        refused = refused if batch.weights is None else refused & (batch.weights != 0)
        if count := int(backend.xp.count_nonzero(refused)):
            raise ValueError(
                f"targets is out of range in {count} of its rows; this loss takes "
                f"{loss.accepted_targets}"
            )
