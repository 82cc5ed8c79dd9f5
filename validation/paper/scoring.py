"""How every method is scored: by the best head for the whole training set, on other images."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import ulr_array as ulr
from validation.paper.cells import Cell
from validation.paper.networks import normalised

CLASSES = 10
_RIDGES = [2.0**power for power in range(0, -41, -1)]
_PATIENCE = 4


class Rows(NamedTuple):
    features: Tensor
    labels: Tensor


def mean_loss(loss: str, predictions: Tensor, labels: Tensor) -> Tensor:
    if loss == "logistic":
        return functional.cross_entropy(predictions, labels)
    return (predictions - functional.one_hot(labels, CLASSES)).square().sum(dim=1).mean() / 2


@torch.no_grad()
def rows_of(cell: Cell, network: nn.Module, *splits: tuple[Tensor, Tensor]) -> list[Rows]:
    """The features of each split, in float64. The first is the training set."""
    chunk = 2048 if splits[0][0].is_cuda else 256
    found = [torch.cat([network(x) for x in images.split(chunk)]).double() for images, _ in splits]
    if cell.filters:
        found = [normalised(features, like=found[0]) for features in found]
    return [Rows(features, labels) for features, (_, labels) in zip(found, splits, strict=True)]


def best_head(cell: Cell, rows: Rows, ridge: float, start: ulr.Head | None = None) -> ulr.Head:
    return ulr.fit_head(
        *rows, ridge=ridge, loss=cell.loss, classes=CLASSES, previous=start, tolerance=1e-6
    )


def score(cell: Cell, head: ulr.Head, rows: Rows) -> tuple[float, float]:
    """The mean loss, with no penalty, and the accuracy."""
    predictions = head.predict(rows.features)
    right = predictions.argmax(dim=1) == rows.labels
    return float(mean_loss(cell.loss, predictions, rows.labels)), float(right.double().mean())


def choose_ridge(cell: Cell, train: Rows, holdout: Rows, whole_grid: bool) -> float:
    """From 2⁰ down to 2⁻⁴⁰; or, short of the whole grid, until the hold-out has stopped gaining."""
    losses, head = [], None
    for ridge in _RIDGES:
        head = best_head(cell, train, ridge, head)
        losses.append(score(cell, head, holdout)[0])
        if not whole_grid and losses.index(min(losses)) < len(losses) - _PATIENCE:
            break
    return _RIDGES[losses.index(min(losses))]
