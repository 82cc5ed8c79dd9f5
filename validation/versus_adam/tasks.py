"""The benchmark's cells: a data set, a network, a loss and a batch size."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from validation.versus_adam import data

BATCHES = (32, 256, 2048)


def mlp(activation: Any, *widths: int) -> Any:
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))


def lenet() -> Any:
    """LeNet-5 with ReLU and max pooling, up to its 84 features."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
        mlp(nn.ReLU, 400, 120, 84),
    ).to(memory_format=torch.channels_last)


def strided_convnet() -> Any:
    return nn.Sequential(
        nn.Unflatten(1, (3, 32, 32)),
        *(nn.Conv2d(3, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=4), nn.ReLU()),
        nn.Flatten(),
        mlp(nn.GELU, 512, 96),
    ).to(memory_format=torch.channels_last)


class Task(NamedTuple):
    load: Callable[[Path], data.Splits]
    network: Callable[[], Any]
    width: int
    outputs: int
    steps: tuple[int, int, int]  # for each of BATCHES
    losses: tuple[str, ...] = ("squared",)
    real: bool = False
    held_out: bool = False  # not run with the head until its design was fixed


_EVEN, _BOTH = (2000, 2000, 2000), ("squared", "logistic")
TASKS = {
    "smooth": Task(data.smooth, lambda: mlp(nn.Tanh, 2, 64, 64), 64, 1, _EVEN),
    "photograph": Task(
        data.photograph, lambda: mlp(nn.ReLU, 64, 128, 128), 128, 3, (2000, 2000, 1000), real=True
    ),
    "burgers": Task(data.burgers, lambda: mlp(nn.Tanh, 6, 128, 128), 128, 128, (2000, 2000, 1000)),
    "california": Task(
        data.california, lambda: mlp(nn.ReLU, 8, 64, 64), 64, 1, (2000, 2000, 1000), real=True
    ),
    "mnist": Task(
        data.mnist, lambda: mlp(nn.ReLU, 784, 256, 128), 128, 10, (2000, 1000, 250), _BOTH, True
    ),
    "fashion": Task(data.fashion, lenet, 84, 10, (2000, 800, 200), _BOTH, True),
    "lorenz": Task(data.lorenz, lambda: mlp(nn.SiLU, 3, 96, 96, 48), 48, 3, _EVEN, held_out=True),
    "cifar": Task(data.cifar, strided_convnet, 96, 10, (2000, 800, 200), ("logistic",), True, True),
}


class Cell(NamedTuple):
    name: str
    loss: str
    batch: int

    @property
    def task(self) -> Task:
        return TASKS[self.name]

    @property
    def title(self) -> str:
        return self.name if self.task.losses == ("squared",) else f"{self.name}, {self.loss}"

    @property
    def steps(self) -> int:
        return self.task.steps[BATCHES.index(self.batch)]


CELLS = [Cell(n, loss, b) for n, task in TASKS.items() for loss in task.losses for b in BATCHES]
