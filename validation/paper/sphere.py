"""Filters live on the unit sphere: where they start, and how they move."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import normalize


def spherical_k_means(points: Tensor, count: int, iterations: int = 30) -> Tensor:
    """Unit centroids that maximise each point's cosine with its nearest one."""
    if len(points) < count:
        raise ValueError(f"{count} centroids need as many points; got {len(points)}")
    points = normalize(points)
    centroids = points[torch.randperm(len(points))[:count]]
    for _ in range(iterations):
        cosines, nearest = (points @ centroids.T).max(dim=1)
        sums = torch.zeros_like(centroids).index_add_(0, nearest, points)
        empty = torch.bincount(nearest, minlength=count) == 0
        sums[empty] = points[cosines.argsort()[: int(empty.sum())]]  # the worst served
        centroids = normalize(sums)
    return centroids


def draw_patches(patches: Tensor) -> Tensor:
    """From (images, positions, length), one random patch of each image that is not constant."""
    varied = patches.amax(dim=2) - patches.amin(dim=2) > 1e-4 * patches.abs().amax(dim=2)
    chosen = (varied + torch.rand(varied.shape).to(patches.device)).argmax(dim=1)
    images = torch.arange(len(patches), device=patches.device)
    return patches[images, chosen][varied.any(dim=1)]


@torch.no_grad()
def project(filters: Iterable[Tensor]) -> None:
    for rows in filters:
        rows.copy_(normalize(rows))


@torch.no_grad()
def step_on_sphere(filters: Iterable[Tensor], length: float) -> None:
    """Move every filter this far against its gradient, and back to the sphere."""
    for rows in filters:
        rows.copy_(normalize(rows - length * normalize(rows.grad, eps=1e-30)))
