"""Noise that varies from row to row: weigh each row by the inverse of its variance."""

import statistics
from typing import Any

import torch
from torch import nn

from ulr_array.torch import reduced_loss, solve_head

RIDGE = 1e-6


def truth(x: Any) -> Any:
    return torch.sin(3 * x[:, 0]) * torch.cos(2 * x[:, 1])


def error_of_fit(x: Any, y: Any, weights: Any, seed: int, steps: int) -> float:
    """The mean squared distance from the true function, on new points."""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh())
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for rows in torch.randint(len(x), (steps, 512)):
        optimizer.zero_grad()
        reduced_loss(network(x[rows]), y[rows], RIDGE, sample_weight=weights[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        head = solve_head(network(x), y, RIDGE, sample_weight=weights)
        points = 2 * torch.rand(4000, 2) - 1
        return float((head.predict(network(points)) - truth(points)).square().mean())


def main(trials: int = 5, steps: int = 300) -> dict[str, list[float]]:
    errors: dict[str, list[float]] = {"unweighted": [], "inverse variance": []}
    for seed in range(trials):
        torch.manual_seed(seed)
        x = 2 * torch.rand(2000, 2) - 1
        deviation = 0.05 * 20 ** torch.rand(len(x))  # known, and from 0.05 to 1
        y = truth(x) + deviation * torch.randn(len(x))
        errors["unweighted"].append(error_of_fit(x, y, torch.ones(len(x)), seed, steps))
        errors["inverse variance"].append(error_of_fit(x, y, deviation**-2, seed, steps))
    for name, each in errors.items():
        median = statistics.median(each)
        print(f"{name}: median error {median:.1e}, from {min(each):.1e} to {max(each):.1e}")
    return errors


if __name__ == "__main__":
    main()
