"""Fit a potential's values and its derivatives together, as one does for a force field."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ulr_array.torch import fit_network, fit_residuals


def potential(x: Tensor) -> Tensor:
    return (x[..., 0] ** 2 - 0.5) ** 2 + torch.cos(2 * x[..., 1] + x[..., 0]) * x[..., 2].exp()


def both(u: Callable[[Tensor], Tensor], x: Tensor, energy: Tensor, force: Tensor) -> Tensor:
    return torch.cat([u(x) - energy, torch.func.jacrev(u)(x)[0] + force])


def main(steps: int, plot: str | None = None) -> dict[str, float]:
    def body() -> nn.Module:
        return nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh()).double()

    torch.manual_seed(0)
    x, test = (2 * torch.rand(n, 3).double() - 1 for n in (120, 4000))
    forces = -torch.vmap(torch.func.grad(potential))(x)
    fits = {
        "energies": fit_network(body(), x, potential(x), steps=steps),
        "energies and forces": fit_residuals(
            body(), [(both, x, potential(x), forces)], steps=steps
        ),
    }
    if plot:
        fits["energies and forces"].plot(plot, exact=potential)
    errors = {name: fit.model(test)[:, 0].detach() - potential(test) for name, fit in fits.items()}
    return {name: float(error.norm() / potential(test).norm()) for name, error in errors.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", default="energies_and_forces.png")
    for name, error in main(**vars(parser.parse_args())).items():
        print(f"Relative error from {name}: {error:.1e}")
