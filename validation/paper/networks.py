"""The paper's three networks, up to their features."""

import torch
from torch import Tensor, nn

from validation.paper.kernel_layer import KernelLayer
from validation.paper.sphere import draw_patches, spherical_k_means

_PATCHES, _CHUNK = 10_000, 128


def lenet_ckn(filters: int, side: int = 28) -> nn.Module:
    """At half the side, patches are 3 × 3, which covers about as much of a digit as 5 × 5 did."""
    if side not in (14, 28):
        raise ValueError(f"the LeNet-5 CKN takes images of side 28 or 14; got {side}")
    size = 5 if side == 28 else 3
    return nn.Sequential(
        KernelLayer(1, filters, size, padding=size // 2, pool=2),
        KernelLayer(filters, filters, 1, frozen=True),
        KernelLayer(filters, filters, size, pool=2),
        KernelLayer(filters, filters, 1, frozen=True),
        KernelLayer(filters, filters, size),
        KernelLayer(filters, filters, 1),
        nn.Flatten(),
    )


def all_cnn_ckn(filters: int) -> nn.Module:
    """It takes `whitened_patches`, so its first 3 × 3 layer is 1 × 1 over their 27 entries."""
    return nn.Sequential(
        KernelLayer(27, filters, 1),
        KernelLayer(filters, filters, 3, padding=1),
        KernelLayer(filters, filters, 3, stride=2),
        KernelLayer(filters, filters, 3, padding=1),
        KernelLayer(filters, filters, 3, padding=1),
        KernelLayer(filters, filters, 3, stride=2),
        KernelLayer(filters, filters, 3, padding=1),
        KernelLayer(filters, filters, 1),
        KernelLayer(filters, filters, 1),
        nn.AdaptiveAvgPool2d(1),  # 7 × 7 for images of side 32
        nn.Flatten(),
    )


def lenet() -> nn.Module:
    """The ordinary LeNet-5, with tanh and average pooling."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
        nn.Flatten(),
        *(nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh()),
    ).to(memory_format=torch.channels_last)


@torch.no_grad()
def start_from_k_means(network: nn.Module, images: Tensor) -> None:
    """Layer by layer, cluster patches of what the layers below make of the images."""
    chunks = images[torch.randperm(len(images))[:_PATCHES]].split(_CHUNK)
    for layer in network:
        if isinstance(layer, KernelLayer) and layer.filters.requires_grad:
            patches = torch.cat([draw_patches(layer.patches(maps)) for maps in chunks])
            layer.filters.copy_(spherical_k_means(patches, len(layer.filters)))
        chunks = [layer(maps) for maps in chunks]


def normalised(features: Tensor, like: Tensor | None = None) -> Tensor:
    """Subtract each row's own mean, and divide by the mean norm of these rows, or of `like`'s."""
    centred = features - features.mean(dim=1, keepdim=True)
    others = centred if like is None else like - like.mean(dim=1, keepdim=True)
    return centred / others.norm(dim=1).mean()
