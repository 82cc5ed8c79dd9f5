"""MNIST and CIFAR-10, split and preprocessed. Every statistic comes from the training rows."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ulr_array.datasets import read_cifar10, read_mnist

# Added to each eigenvalue before whitening, relative to their mean. The paper gives no value.
_ZCA_FLOOR, _PATCH_FLOOR = 0.01, 0.1


class Splits(NamedTuple):
    train: tuple[Tensor, Tensor]
    holdout: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Splits":
        return Splits(*((change(images), labels) for images, labels in self))


def standardiser(images: Tensor) -> Callable[[Tensor], Tensor]:
    """By channel."""
    deviation, mean = torch.std_mean(images, dim=(0, 2, 3), keepdim=True)
    return lambda x: (x - mean) / deviation


def _whitening(centred: Tensor, floor: float) -> Tensor:
    """For rows (..., n, d). Of all whitening matrices, ZCA's symmetric one changes them least."""
    values, vectors = torch.linalg.eigh((centred.mT @ centred).double() / centred.shape[-2])
    values = values + floor * values.mean(dim=-1, keepdim=True) + 1e-12
    return ((vectors * values.rsqrt()[..., None, :]) @ vectors.mT).to(centred.dtype)


def zca_whitener(images: Tensor, floor: float = _ZCA_FLOOR) -> Callable[[Tensor], Tensor]:
    mean = images.mean(dim=0)
    matrix = _whitening((images - mean).flatten(1), floor)
    return lambda x: ((x - mean).flatten(1) @ matrix).view(x.shape)


def whitened_patches(images: Tensor, floor: float = _PATCH_FLOOR) -> Tensor:
    """Each image's padded 3 × 3 patches, whitened among themselves, as the channels of a map."""
    maps = []
    for chunk in images.split(1024):
        patches = functional.unfold(chunk, 3, padding=1).mT
        patches = patches - patches.mean(dim=1, keepdim=True)
        maps.append((patches @ _whitening(patches, floor)).unflatten(1, chunk.shape[2:]))
    return torch.cat(maps).permute(0, 3, 1, 2)


def _stripes(count: int, channels: int, side: int, seed: int) -> tuple[Any, Any]:
    """Noisy stripes whose direction is the class, for a run that has no data."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % 10
    directions = np.exp(1j * np.pi * labels / 10)[:, None, None, None]
    rows, columns = np.indices((side, side))
    phase = rng.uniform(0, 2 * np.pi, (count, channels, 1, 1))
    images = np.sin(10 / side * (directions * (rows + 1j * columns)).real + phase)
    return images + rng.normal(size=images.shape), labels


def load(
    name: str, folder: Path | None, side: int, counts: tuple[int, int, int], device: str
) -> Splits:
    """At most `counts` images of each split, averaged down to `side`."""
    if folder is None:
        shape = (1, 28) if name == "mnist" else (3, 32)
        train, test = _stripes(sum(counts[:2]), *shape, 0), _stripes(counts[2], *shape, 1)
    elif name == "mnist":
        train, test = read_mnist(folder / "mnist")
    else:
        train, test = read_cifar10(folder / "cifar-10-batches-bin")

    def take(pair: Any, rows: Any) -> tuple[Tensor, Tensor]:
        images, labels = (torch.as_tensor(x[rows], device=device) for x in pair)
        images = images.float().view(len(images), -1, *images.shape[-2:])
        return functional.adaptive_avg_pool2d(images, side), labels.long()

    # MNIST's files are ordered by writer, so a part of one must be drawn at random.
    order, test_order = (np.random.default_rng(0).permutation(len(x)) for x, _ in (train, test))
    held, kept = np.split(order, [counts[1]])
    splits = Splits(
        take(train, kept[: counts[0]]), take(train, held), take(test, test_order[: counts[2]])
    )
    splits = splits.mapped(standardiser(splits.train[0]))
    if name == "mnist":
        return splits
    return splits.mapped(zca_whitener(splits.train[0])).mapped(whitened_patches)
