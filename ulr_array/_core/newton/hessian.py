"""The Hessian of a batch's mean loss in the head, E[u uᵀ ⊗ H], in three forms."""

from dataclasses import dataclass
from typing import Any, Protocol

from ulr_array._backends import Array, Backend
from ulr_array._core.losses import Expansion
from ulr_array._core.newton.design import Design

LARGEST_DENSE = 4096  # unknowns; no larger matrix is formed unless solver="dense" asks for it
_CHUNK_ENTRIES = 1 << 23


class Hessian(Protocol):
    def product(self, direction: Array) -> Array:
        """Its product with an (n, k) direction, in O(m·n·k)."""

    def gram(self) -> Array:
        """The lower triangle of E[c u uᵀ], (n, n), where c·I stands in for each row's H."""

    def dense(self) -> Array:
        """Its lower triangle, (k·n, k·n), ordered class by class."""


def _correlations(xp: Any, scales: Array, inputs: Array) -> Array:
    """Uᵀ diag(s) U for each column s of `scales`, stacked."""
    spread = scales[..., None] * inputs[..., None, :]
    return xp.reshape(spread, (*inputs.shape[:-1], -1)).mT @ inputs


@dataclass(frozen=True)
class BatchHessian:
    backend: Backend
    design: Design
    expansion: Expansion

    def product(self, direction: Array) -> Array:
        curved = self.expansion.product(self.design.predict(direction))
        return self.design.correlate(self.backend, curved)

    def gram(self) -> Array:
        backend, inputs = self.backend, self.design.inputs
        shares = self.design.weighted(backend, self.expansion.curvature) / self.design.rows
        return backend.all_reduce_sum(backend.gram(inputs * backend.xp.sqrt(shares)))

    def dense(self) -> Array:
        backend, inputs, gradient = self.backend, self.design.inputs, self.expansion.gradient
        xp, (*tasks, m, n), k = backend.xp, inputs.shape, gradient.shape[-1]
        identity = xp.eye(k, dtype=inputs.dtype, device=backend.device)
        size = max(4096, _CHUNK_ENTRIES // (k * n))
        chunks = [slice(start, min(start + size, m)) for start in range(0, m, size)]
        columns = []
        for c in range(k):
            hessian_column = self.expansion.precise_product(
                xp.zeros_like(gradient) + identity[c, :]
            )
            below = self.design.weighted(backend, hessian_column[..., c:]) / self.design.rows
            block = sum(_correlations(xp, below[..., i, :], inputs[..., i, :]) for i in chunks)
            above = xp.zeros((*tasks, c * n, n), dtype=inputs.dtype, device=backend.device)
            columns.append(xp.concat([above, block], axis=-2))
        return backend.all_reduce_sum(xp.concat(columns, axis=-1))
