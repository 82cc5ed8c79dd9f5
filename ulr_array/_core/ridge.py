"""The centred least-squares problem that every route solves.

Let w be the weights scaled to mean 1 and s = √w. Eliminating the bias centres the rows. With

    A = s ∘ (Z − mean Z),    B = s ∘ (Y − mean Y),    α = m(λ + κ),    P = mκ·W_prev,

m times the objective is ‖AW − B‖²/2 + α‖W‖²/2 − ⟨P, W⟩ plus a constant. Working with sums
instead of means saves a pass over the features.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.rows import Rows


class Centred(NamedTuple):
    """A matrix X as `s ∘ ((X − pivot) − offset)`.

    The pivot is one of X's own rows, or among workers each column's largest entry. Taking it away
    first is exact for constant columns and nearly so under a large common shift, which a rounded
    mean would not be. A hurried route saves that pass over the features. The offset counts in the
    error estimate, so when it is large the route fails and the next one takes over.
    """

    values: Array
    pivot: Array | None
    offset: Array | None


@dataclass(frozen=True)
class Problem:
    backend: Backend
    spec: BatchSpec
    rows: Rows
    features: Centred
    targets: Centred
    root: Array | None  # s, (m, 1); None without weights
    averager: Array  # sᵀ/m, (1, m)
    penalty: Array | float  # α
    pull: Array | None  # P

    @property
    def a(self) -> Array:
        return self.features.values

    @property
    def b(self) -> Array:
        return self.targets.values

    def weighted(self, x: Array) -> Array:
        return x if self.root is None else self.root * x

    def recentre(self, owned: Array) -> tuple[Array, Array | None]:
        """Remove the component along s that rounding leaves, and return it too."""
        if not self.spec.intercept:
            return owned, None
        mean = self.backend.all_reduce_sum(self.averager @ owned)
        return self.backend.subtract_from(owned, self.weighted(mean)), mean

    def rounded_energy(self, energy: Array, centred: Centred) -> Array:
        """Squared column norms, (1, columns), of the numbers that centring had to round."""
        if centred.offset is None:
            return energy
        return energy + self.spec.rows * centred.offset * centred.offset


def _uniform(backend: Backend, m: int, dtype: DType) -> Array:
    return backend.xp.full((1, m), 1 / m, dtype=dtype, device=backend.device)


def centre(
    backend: Backend, spec: BatchSpec, batch: Batch, rows: Rows, dtype: DType, hurried: bool
) -> Problem:
    xp, m = backend.xp, spec.rows
    if rows.weights is None:
        uniform = backend.constant(_uniform, m, dtype)
        root, heaviest, shares, averager = None, None, uniform, uniform
    else:
        # The inner `where` keeps the derivative of the root finite at zero.
        live, zero = rows.weights > 0, xp.zeros_like(rows.weights)
        root = xp.where(live, xp.sqrt(xp.where(live, rows.weights, zero + 1)), rows.weights * 0)
        heaviest = xp.argmax(rows.weights, axis=-2, keepdims=True)
        shares, averager = rows.weights.mT / m, root.mT / m

    def centred(x: Array, pivoted: bool) -> Centred:
        pivot = offset = None
        if spec.intercept and not pivoted and x.dtype == dtype:
            offset = shares @ x
            x = backend.subtract(x, offset)
        elif spec.intercept:
            pivot = x[..., :1, :]
            if backend.workers is not None:
                pivot = backend.column_max(xp.where(live, x, xp.full_like(pivot, -math.inf)))
            elif heaviest is not None:
                pivot = xp.take_along_axis(x, xp.broadcast_to(heaviest, pivot.shape), axis=-2)
            pivot = backend.detach(pivot)  # no result depends on it
            x = backend.cast(backend.subtract(x, pivot), dtype)
            offset = backend.all_reduce_sum(shares @ x)
            x = backend.subtract_from(x, offset)
        x = backend.cast(x, dtype)
        return Centred(x if root is None else root * x, pivot, offset)

    pull = None
    if batch.previous_weight is not None:
        pull = (m * rows.prox) * backend.cast(batch.previous_weight, dtype)
    penalty = m * (rows.ridge + rows.prox)
    features, targets = centred(rows.features, not hurried), centred(rows.targets, True)
    return Problem(backend, spec, rows, features, targets, root, averager, penalty, pull)
