"""One run of one method. A seed gives every method the same first network and the same batches."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import ulr_array as ulr
from ulr_array.torch import ReducedHead
from validation.paper import networks, scoring, sphere
from validation.paper.cells import METHODS, Cell, Scale
from validation.paper.images import Splits

ORDINARY_PENALTY = 1e-3  # both λ and μ in Figure 5


class Start(NamedTuple):
    network: nn.Module
    ridge: float
    head: ulr.Head


def first_state(cell: Cell, scale: Scale, data: Splits, seed: int, ridge: float | None) -> Start:
    """The unsupervised network and its best head. Without a ridge, the hold-out chooses one."""
    torch.manual_seed(seed)
    images = data.train[0]
    if not cell.filters:
        network, ridge = networks.lenet().to(images.device), ORDINARY_PENALTY
    else:
        filters, is_lenet = min(cell.filters, scale.most_filters), cell.data == "mnist"
        network = (
            networks.lenet_ckn(filters, scale.side) if is_lenet else networks.all_cnn_ckn(filters)
        )
        networks.start_from_k_means(network.to(images.device), images)
    train, holdout = scoring.rows_of(cell, network, data.train, data.holdout)
    ridge = ridge or scoring.choose_ridge(cell, train, holdout, scale.whole_grid)
    return Start(network, ridge, scoring.best_head(cell, train, ridge))


def _batches(count: int, size: int, seed: int) -> Iterator[Tensor]:
    rng = np.random.default_rng(seed)
    while True:
        order = rng.permutation(count)[: count - count % size]
        yield from torch.from_numpy(order.reshape(-1, size))


def _set(linear: nn.Module, head: ulr.Head) -> None:
    linear.load_state_dict({"weight": head.weight.T, "bias": head.bias})


class Trainer:
    def __init__(
        self,
        cell: Cell,
        method: str,
        start: Start,
        train: tuple[Tensor, Tensor],
        *,
        batch: int,
        rate: float,
        prox: float,
        seed: int,
    ) -> None:
        self.cell, self.method, self.train = cell, METHODS[method], train
        self.rate, self.ridge = rate, start.ridge
        self.network = copy.deepcopy(start.network)
        torch.manual_seed(seed)
        self.head = self._first_head(start, prox)
        self.batches = _batches(len(train[0]), batch, seed)
        trained = [x for x in self.network.parameters() if x.requires_grad]
        self.filters = trained if cell.filters else []
        # The step on the sphere is not the optimiser's.
        weights = trained if self.method.adam or not cell.filters else []
        groups = [
            {"params": weights, "weight_decay": 0 if cell.filters else ORDINARY_PENALTY},
            {"params": list(self.head.parameters())},
        ]
        self.optimizer = (torch.optim.Adam if self.method.adam else torch.optim.SGD)(groups, rate)

    def _first_head(self, start: Start, prox: float) -> nn.Module:
        weight, loss = start.head.weight, self.cell.loss
        if self.method.head == "default":
            return ReducedHead(*weight.shape, loss=loss, device=weight.device)
        linear = nn.Linear(*weight.shape, device=weight.device)
        if self.method.starts_fitted:
            _set(linear, start.head)
        if self.method.head == "trained":
            return linear
        return ReducedHead.from_linear(linear, loss, method="paper", ridge=start.ridge, prox=prox)

    def _features(self, images: Tensor) -> Tensor:
        features = self.network(images)
        return networks.normalised(features) if self.cell.filters else features

    def step(self) -> None:
        rows = next(self.batches)
        images, labels = (x[rows] for x in self.train)
        features = self._features(images)
        if self.method.head == "trained":
            loss = scoring.mean_loss(self.cell.loss, self.head(features), labels)
            loss = loss + self.ridge * self.head.weight.square().sum() / 2
        else:
            loss = self.head(features, labels)
        self.network.zero_grad()
        self.head.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.method.adam:
            sphere.project(self.filters)
        else:
            sphere.step_on_sphere(self.filters, self.rate)
        # Line 5 of Algorithm 1. The squared loss's next step does not depend on it.
        if self.method.head == "paper" and self.cell.loss != "squared":
            with torch.no_grad():
                self.head.solve_again(self._features(images), labels)

    def refit(self) -> None:
        (rows,) = scoring.rows_of(self.cell, self.network, self.train)
        _set(self.head, scoring.best_head(self.cell, rows, self.ridge))

    def is_finite(self) -> bool:
        return all(bool(x.isfinite().all()) for x in self.network.parameters())
