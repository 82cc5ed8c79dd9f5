"""The peak memory of a fit with 100,000 parameters and 100,000 residuals. Run it alone."""

import argparse
import resource
from typing import Any

import torch
from torch import Tensor, nn

from ulr_array.torch import fit_network, fit_residuals
from validation.second_order.tasks import franke


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m validation.second_order.large", description=__doc__
    )
    parser.add_argument("kind", choices=("function", "equation"))
    parser.add_argument("--seconds", type=float, default=60)
    given = parser.parse_args()
    torch.manual_seed(0)
    layers = [nn.Linear(inputs, 224) for inputs in (2, 224, 224)]
    body = nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh()))).double()
    x, edge, test = (2 * torch.rand(n, 2).double() - 1 for n in (100_000, 2000, 4000))
    edge[::2, 0], edge[1::2, 1] = edge[::2, 0].sign(), edge[1::2, 1].sign()

    def exact(x: Tensor) -> Tensor:
        return franke(x) if given.kind == "function" else (2 * x).sin().prod(-1)

    def equation(u: Any, x: Tensor) -> Tensor:
        return torch.func.hessian(u)(x)[0].diagonal().sum() / 8 + exact(x)

    if given.kind == "function":
        fit = fit_network(body, x, exact(x), seconds=given.seconds)
    else:
        terms = [(equation, x), (lambda u, x, y: u(x) - y, edge, exact(edge))]
        fit = fit_residuals(body, terms, seconds=given.seconds)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    error = (fit.model(test)[:, 0] - exact(test)).norm() / exact(test).norm()
    print(f"{fit}\nRelative error {error:.1e}; peak memory {peak:.2f} GB")


if __name__ == "__main__":
    main()
