"""Figure 1: the path of each method on y = w·exp(−θx), which has one weight and one parameter.

The paper's text does not give its function, so this one is ours. Every method takes full batches,
and starts with the best w for the first θ.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

import ulr_array as ulr
from ulr_array.torch import ReducedHead
from validation.ledger import Record
from validation.paper.cells import METHODS

METHOD_NAMES = ("SGO", "ULR-SGO", "Adam", "default head")
FIRST, BEST = 0.0, (3.0, 1.5)  # θ; and θ and w
NEAR = 0.01
INPUTS = torch.linspace(0, 1, 32, dtype=torch.float64)[:, None]
TARGETS = BEST[1] * torch.exp(-BEST[0] * INPUTS)


def best_weight(theta: float) -> float:
    return float(ulr.fit_head(torch.exp(-theta * INPUTS), TARGETS, ridge=0, intercept=False).weight)


def objective(theta: Tensor, weight: Tensor) -> Tensor:
    errors = weight[..., None] * torch.exp(-theta[..., None] * INPUTS[:, 0]) - TARGETS[:, 0]
    return errors.square().mean(dim=-1) / 2


def path(method: str, rate: float, steps: int) -> list[tuple[float, float]]:
    """(θ, w) before each step, for as long as θ stays in sight."""
    kind, adam, *_ = METHODS[method]
    theta, weight = (nn.Parameter(INPUTS.new_tensor(x)) for x in (FIRST, best_weight(FIRST)))
    options: dict[str, Any] = {"ridge": 0.0, "memory": 0.0} if kind == "paper" else {}
    head = ReducedHead(1, 1, "squared", intercept=False, dtype=torch.float64, **options)
    optimizer = (torch.optim.Adam if adam else torch.optim.SGD)([theta, weight], rate)
    points: list[tuple[float, float]] = []
    while len(points) <= steps and abs(theta.item()) < 50:
        trained = kind == "trained"
        loss = objective(theta, weight) if trained else head(torch.exp(-theta * INPUTS), TARGETS)
        points.append((theta.item(), (weight if trained else head.weight).item()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return points


def tuned_path(method: str, steps: int) -> Record:
    """At the rate, a power of two, after whose fewest steps θ stays within 1% of the best."""

    def arrival(points: list[tuple[float, float]]) -> tuple[float, float]:
        errors = [abs(theta / BEST[0] - 1) for theta, _ in points]
        last_far = max(step for step, error in enumerate(errors) if not error <= NEAR)
        return (last_far + 1 if last_far < len(points) - 1 else math.inf), errors[-1]

    exponents = range(-5, 2) if METHODS[method].adam else range(-1, 9)
    paths = {exponent: path(method, 2.0**exponent, steps) for exponent in exponents}
    best = min(paths, key=lambda exponent: arrival(paths[exponent]))
    taken = arrival(paths[best])[0]
    return {"exponent": best, "arrival": taken, "path": paths[best][: int(min(taken, steps)) + 1]}
