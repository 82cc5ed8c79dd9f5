"""One training run, the same for both sides but for the last layer."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

import ulr_array as ulr
from ulr_array.torch import ReducedHead
from validation.versus_adam.data import Splits
from validation.versus_adam.tasks import Cell

SIDES = ("adam", "ulr")
_CHECKPOINTS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0)


def mean_loss(loss: str, predictions: Any, targets: Any) -> Any:
    if loss == "logistic":
        return nn.functional.cross_entropy(predictions, targets)
    if not targets.is_floating_point():
        targets = nn.functional.one_hot(targets, predictions.shape[-1]).to(predictions.dtype)
    return nn.functional.mse_loss(predictions, targets, reduction="sum") / (2 * len(targets))


class Trainer:
    """Adam under a cosine schedule. A seed gives both sides the same network and batches."""

    def __init__(self, cell: Cell, data: Splits, side: str, rate: float, seed: int, steps: int):
        torch.manual_seed(seed)
        task = cell.task
        self.cell, self.data, self.side, self.rate, self.steps = cell, data, side, rate, steps
        self.network = task.network()
        if side == "ulr":
            self.head = ReducedHead(task.width, task.outputs, loss=cell.loss)
        else:
            self.head = nn.Linear(task.width, task.outputs)
        parameters = [*self.network.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.Adam(parameters, rate, fused=True)
        self.batches, self.taken = self._batches(np.random.default_rng(seed)), 0

    def _batches(self, rng: np.random.Generator) -> Iterator[Any]:
        n, size = len(self.data.train[0]), self.cell.batch
        while True:
            yield from torch.from_numpy(rng.permutation(n)[: n - n % size].reshape(-1, size))

    def step(self) -> None:
        decay = (1 + math.cos(math.pi * self.taken / self.steps)) / 2
        self.optimizer.param_groups[0]["lr"] = self.rate * decay
        rows = next(self.batches)
        x, y = (array[rows] for array in self.data.train)
        z = self.network(x)
        loss = self.head(z, y) if self.side == "ulr" else mean_loss(self.cell.loss, self.head(z), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.taken += 1

    @torch.no_grad()
    def features(self, x: Any) -> Any:
        return torch.cat([self.network(chunk) for chunk in x.split(512)])

    @torch.no_grad()
    def standing_loss(self, z: Any, y: Any) -> float:
        return float(mean_loss(self.cell.loss, self.head(z), y))

    def refit(self) -> tuple[ulr.Head, float] | None:
        """The head for all the training rows whose ridge is best on validation, and its loss."""
        train, held = ((self.features(x).numpy(), y.numpy()) for x, y in self.data[:2])
        scale = float(train[0].var(axis=0, dtype=np.float64).mean())
        if not 0 < scale < math.inf:
            return None
        classes = None if train[1].dtype.kind == "f" else self.cell.task.outputs
        if self.cell.loss == "logistic":
            return self._refit_logistic(train, held, scale)
        ridges = scale * np.logspace(-12, 0, 25)
        stats, held_stats = (
            ulr.moments(z.astype(float), y, classes=classes) for z, y in (train, held)
        )
        with warnings.catch_warnings(action="ignore", category=ulr.UnreliableWarning):
            head = ulr.select_ridge(stats, ridges=ridges, holdout=held_stats).head
        return head, self.loss_of(head, *held)

    def _refit_logistic(self, train: Any, held: Any, scale: float) -> tuple[ulr.Head, float]:
        """Lower the ridge while validation gains a thousandth."""
        head, best = None, None
        for ridge in scale * np.logspace(-0.5, -6, 12):
            head = ulr.fit_head(
                train,
                ridge=float(ridge),
                loss="logistic",
                classes=self.cell.task.outputs,
                previous=head,
                tolerance=1e-3,
            )
            last, loss = math.inf if best is None else best[1], self.loss_of(head, *held)
            best = (head, loss) if loss < last else best
            if loss > 0.999 * last:
                break
        assert best is not None
        return best

    def loss_of(self, head: ulr.Head, z: Any, y: Any) -> float:
        predictions = torch.from_numpy(head.predict(np.asarray(z, np.float64)))
        y = torch.as_tensor(y)
        return float(mean_loss(self.cell.loss, predictions, y.double() if y.ndim > 1 else y))


def run(cell: Cell, data: Splits, side: str, rate: float, seed: int, steps: int) -> dict[str, Any]:
    """Train, and return the validation loss after a refit and the test losses along the way."""
    trainer, (x, y) = Trainer(cell, data, side, rate, seed, steps), data.test
    record: dict[str, Any] = {"at": [], "standing": [], "refitted": [], "validation": math.inf}
    for stop in sorted({math.ceil(share * steps) for share in _CHECKPOINTS}):
        while trainer.taken < stop:
            trainer.step()
        z = trainer.features(x)
        if stop >= steps / 10 and not z.std(dim=0).max() > 0:
            return record | {"validation": math.inf}  # every unit has died, or overflowed
        # A pass over the images costs as much as hundreds of steps, so they get one refit.
        fitted = trainer.refit() if stop == steps or y.is_floating_point() else None
        record["at"].append(stop)
        record["standing"].append(trainer.standing_loss(z, y))
        record["refitted"].append(fitted and trainer.loss_of(fitted[0], z, y))
        record["validation"] = fitted[1] if fitted else math.inf
    return record
