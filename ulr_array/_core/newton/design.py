"""A batch as the Newton solvers see it: rows u = (z, 1) under a head V = [W; b]."""

from typing import NamedTuple

from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.losses import RowLoss
from ulr_array._core.rows import Rows, is_held, prepare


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
        return backend.all_reduce_sum(backend.total(self.weighted(backend, x))) / self.rows

    def correlate(self, backend: Backend, x: Array) -> Array:
        """The weighted mean of u xᵀ, (n, k)."""
        x, share = self.weighted(backend, x), 1 / self.rows
        if backend.on_accelerator:  # stored class by class like the solves, which saves copies
            return backend.all_reduce_sum(backend.gemm(x.mT, self.inputs, share)).mT
        return backend.all_reduce_sum(backend.gemm(self.inputs.mT, x, share))

    def mean_product(self, backend: Backend, x: Array, y: Array) -> Array:
        """The weighted mean of each row's ⟨x, y⟩, (1, 1)."""
        if self.weights is not None:
            return self.mean(backend, x * y)
        return backend.scaled_inner(x, y, 1 / self.rows)

    def mean_squares(self, backend: Backend) -> Array:
        """The weighted mean square of each input, (n, 1)."""
        squares = backend.column_dots(self.inputs, self.weighted(backend, self.inputs))
        return backend.all_reduce_sum(squares).mT / self.rows


class Setting(NamedTuple):
    design: Design
    ridge: Array  # (n, 1): λ beside each feature, and 0 beside the intercept
    prox: Array | float
    previous: Array | None  # V₀, (n, k)
    valid: Array | bool


def prepare_design(
    backend: Backend, spec: BatchSpec, batch: Batch, loss: RowLoss, dtype: DType
) -> tuple[Design, Array | bool, Rows]:
    """The design, whether its values are valid, and the rows that it was made from."""
    xp, rows = backend.xp, prepare(backend, spec, batch, dtype)
    inputs, targets = backend.cast(rows.features, dtype), backend.cast(rows.targets, dtype)
    if spec.intercept:
        inputs = xp.concat([inputs, xp.ones_like(inputs[..., :1])], axis=-1)
    design, valid = Design(inputs, targets, rows.weights, spec.rows), rows.valid
    refused = None if spec.has_labels else loss.refuses(backend, targets)
    if refused is not None:
        valid = (design.mean(backend, backend.cast(refused, dtype)) == 0) & valid
    return design, valid, rows


def build_design(
    backend: Backend, spec: BatchSpec, batch: Batch, loss: RowLoss, dtype: DType
) -> Setting:
    design, valid, rows = prepare_design(backend, spec, batch, loss, dtype)
    previous = batch.previous_weight
    previous = None if previous is None else backend.cast(previous, dtype)
    if spec.intercept and previous is not None:
        previous = backend.xp.concat([previous, backend.cast(batch.previous_bias, dtype)], axis=-2)
    ridge = rows.ridge * is_feature(backend, spec, dtype)
    return Setting(design, ridge, rows.prox, previous, is_held(backend, batch.ridge, dtype) & valid)


def is_feature(backend: Backend, spec: BatchSpec, dtype: DType) -> Array:
    """(n, 1): one beside each feature, and zero beside the intercept."""
    index = backend.xp.arange(spec.width + spec.intercept, device=backend.device)
    return backend.cast(index < spec.width, dtype)[:, None]


def split_head(backend: Backend, spec: BatchSpec, head: Array) -> tuple[Array, Array]:
    if spec.intercept:
        return head[..., :-1, :], head[..., -1:, :]
    return head, backend.xp.zeros_like(head[..., :1, :])
