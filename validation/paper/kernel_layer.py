"""A layer of a convolutional kernel network.

Two patches have the kernel K(p, q) = ‖p‖ ‖q‖ k(⟨p, q⟩ / ‖p‖ ‖q‖), with k(s) = exp(−(1 − s)/σ²).
Nyström's method projects each patch's embedding on those of some unit filters, the rows of W:

    ψ(p) = ‖p‖ (k(W Wᵀ) + εI)^(−1/2) k(W p / ‖p‖),        ⟨ψ(p), ψ(q)⟩ ≈ K(p, q)

Average pooling follows. It commutes with the matrix in front, which is therefore applied to the
smaller, pooled map.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

BANDWIDTH, JITTER = 0.6, 1e-3
_LEAST_NORM = 1e-5


def sphere_kernel(cosines: Tensor) -> Tensor:
    return torch.exp((cosines - 1) / BANDWIDTH**2)


class InverseRoot(torch.autograd.Function):
    """A^(−1/2) for a positive definite A = V diag(r²) Vᵀ.

    In the basis V, its derivative multiplies entry (i, j) by the divided difference of x^(−1/2),
    which is −1 / (rᵢ rⱼ (rᵢ + rⱼ)). Unlike the derivative of `eigh`, this is finite at repeated
    eigenvalues, which orthogonal filters have.
    """

    @staticmethod
    def forward(context: Any, matrix: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        roots = values.sqrt()
        context.save_for_backward(roots, vectors)
        return (vectors / roots) @ vectors.T

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        roots, vectors = context.saved_tensors
        slopes = -1 / (roots[:, None] * roots * (roots[:, None] + roots))
        return vectors @ (slopes * (vectors.T @ upstream @ vectors)) @ vectors.T


class KernelLayer(nn.Module):
    """With `frozen`, the filters are the identity and are not trained."""

    def __init__(
        self,
        channels: int,
        filters: int,
        size: int,
        *,
        padding: int = 0,
        stride: int = 1,
        pool: int = 1,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        self.size, self.padding, self.stride, self.pool = size, padding, stride, pool
        length = channels * size * size
        start = torch.eye(filters, length) if frozen else torch.randn(filters, length)
        self.filters = nn.Parameter(functional.normalize(start), requires_grad=not frozen)

    def patches(self, maps: Tensor) -> Tensor:
        """(images, positions, length), in the order of a filter's entries."""
        return functional.unfold(maps, self.size, padding=self.padding, stride=self.stride).mT

    def forward(self, maps: Tensor) -> Tensor:
        # They are unit already; dividing makes each one's gradient tangent to the sphere.
        unit = functional.normalize(self.filters)
        window = {"padding": self.padding, "stride": self.stride}
        squares = maps.square().sum(dim=1, keepdim=True)
        squares = functional.avg_pool2d(squares, self.size, **window, divisor_override=1)
        norms = squares.clamp(min=_LEAST_NORM**2).sqrt()
        products = functional.conv2d(maps, unit.view(len(unit), -1, self.size, self.size), **window)
        # ‖p‖ k(s) = exp(log ‖p‖ + (s − 1)/σ²), which takes two passes over the map and not five.
        sharpness = BANDWIDTH**-2
        embedded = torch.addcmul(norms.log() - sharpness, products, sharpness / norms).exp_()
        if self.pool > 1:
            embedded = functional.avg_pool2d(embedded, self.pool, ceil_mode=True)
        gram = sphere_kernel(unit.double() @ unit.double().T)
        jitter = JITTER * torch.eye(len(unit), dtype=gram.dtype, device=gram.device)
        whitening = InverseRoot.apply(gram + jitter).to(maps.dtype)
        return (embedded.permute(0, 2, 3, 1) @ whitening).permute(0, 3, 1, 2)
