"""A DeepONet learns the map from a function f to the solution of s′ = f − s, with s(0) = 0.

A DeepONet sums the products of two networks' outputs: the branch sees f at some sensors, and the
trunk sees the time. Here those products are the features, and the head weighs them.
"""

import argparse

import torch
from torch import Tensor, nn

from ulr_array.torch import fit_network

SENSORS, WIDTH = 12, 16
WAVES = torch.arange(1, 5, dtype=torch.float64) * 2


class DeepONet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch, self.trunk = (
            nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
            for inputs in (SENSORS, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x[:, :-1]) * self.trunk(x[:, -1:])


def examples(n: int) -> tuple[Tensor, Tensor]:
    """Each row is a random sum of cosines at the sensors, and a time."""
    amplitudes, t = torch.randn(n, 4).double() / WAVES, torch.rand(n, 1).double()
    f = amplitudes @ torch.cos(WAVES[:, None] * torch.linspace(0, 1, SENSORS).double())
    responses = (torch.cos(WAVES * t) + WAVES * torch.sin(WAVES * t) - torch.exp(-t)) / (
        1 + WAVES**2
    )
    return torch.cat([f, t], dim=1), (amplitudes * responses).sum(1)


def main(steps: int, plot: str | None = None) -> float:
    torch.manual_seed(0)
    fit = fit_network(DeepONet().double(), *examples(8000), steps=steps)
    if plot:
        fit.plot(plot)
    x, y = examples(2000)
    return float((fit.model(x)[:, 0].detach() - y).norm() / y.norm())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", default="deeponet.png")
    print(f"Relative error on new functions: {main(**vars(parser.parse_args())):.1e}")
