"""The functions and equations of the race, each with its network, all in float64."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

VISCOSITY = 0.01 / math.pi
_FORCE = 13 * math.pi**2  # the size of the elliptic problems' sources, by which they are divided


class Equation(NamedTuple):
    # From u, its gradient and its unmixed second derivatives, each by axis, and the source.
    residual: Callable[[Any, Any, Any, Any], Any]
    inside: Tensor
    source: Tensor


class Task(NamedTuple):
    body: nn.Sequential
    x: Tensor  # where values are given: the data, or the boundary
    y: Tensor
    equation: Equation | None
    test_x: Tensor
    test_y: Tensor

    def error(self, predictions: Tensor) -> float:
        """The relative L2 error. A function's is relative to its variation about its mean."""
        size = self.test_y - (0 if self.equation else self.test_y.mean())
        return float((predictions.detach().reshape(-1) - self.test_y).norm() / size.norm())


def _cube(*shape: int) -> Tensor:
    return 2 * torch.rand(*shape, dtype=torch.float64) - 1


def _body(*widths: int, gain: float = 1.0) -> nn.Sequential:
    layers = [nn.Linear(*pair, dtype=torch.float64) for pair in itertools.pairwise(widths)]
    body = nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))
    for parameter in body.parameters():
        parameter.data *= gain
    return body


def franke(x: Tensor) -> Tensor:
    a, b = (4.5 * (x + 1)).T
    return (
        0.75 * torch.exp(-((a - 2) ** 2 + (b - 2) ** 2) / 4)
        + 0.75 * torch.exp(-((a + 1) ** 2) / 49 - (b + 1) / 10)
        + 0.5 * torch.exp(-((a - 7) ** 2 + (b - 3) ** 2) / 4)
        - 0.2 * torch.exp(-((a - 4) ** 2) - (b - 7) ** 2)
    )


def smooth(x: Tensor) -> Tensor:
    a, b, c, d, e = x.T
    return torch.sin(math.pi * a * b) + (c - 0.3) ** 2 * torch.exp(d / 2) + torch.cos(2 * e + a)


def _regression(function: Callable[[Tensor], Tensor], inputs: int, n: int, noise: float) -> Task:
    x, test = _cube(n, inputs), _cube(4000, inputs)
    y = function(x) + noise * torch.randn(n, dtype=torch.float64)
    return Task(_body(inputs, 32, 32, 32), x, y, None, test, function(test))


def _elliptic(cubic: float, *widths: int, gain: float) -> Task:
    """Δu − cu³ = f on a square, with u given on its edge."""

    def waves(x: Tensor) -> Tensor:
        return torch.sin(2 * math.pi * x[:, 0]) * torch.sin(3 * math.pi * x[:, 1])

    def exact(x: Tensor) -> Tensor:
        return waves(x) + x.prod(1)

    def residual(u: Any, first: Any, second: Any, source: Any) -> Any:
        linear = second[0] + second[1] - source
        return (linear - cubic * u**3 if cubic else linear) / _FORCE

    inside, edge, test = _cube(4000, 2), _cube(1000, 2), _cube(4000, 2)
    edge[::2, 0], edge[1::2, 1] = edge[::2, 0].sign(), edge[1::2, 1].sign()
    equation = Equation(residual, inside, -_FORCE * waves(inside) - cubic * exact(inside) ** 3)
    return Task(_body(2, *widths, gain=gain), edge, exact(edge), equation, test, exact(test))


def cole_hopf(points: Tensor) -> Tensor:
    """Burgers' solution from −sin πx: an average of the start over a heat kernel, reweighted."""
    z = torch.linspace(-14, 14, 1401, dtype=torch.float64)  # the trapezoid rule is spectral here
    x, t = points.T[..., None]
    angles = math.pi * (x - torch.sqrt(2 * VISCOSITY * t) * 2**0.5 * z)
    weights = torch.softmax(-(z**2) - torch.cos(angles) / (2 * math.pi * VISCOSITY), dim=1)
    return -(weights * torch.sin(angles)).sum(1)


def _burgers(width: int, n: int) -> Task:
    """uₜ + uuₓ = νuₓₓ for |x| < 1 and 0 < t < 1. A shock 0.01 wide forms at x = 0."""

    def residual(u: Any, first: Any, second: Any, source: Any) -> Any:
        return first[1] + u * first[0] - VISCOSITY * second[0]

    inside, edge, test = _cube(n, 2), _cube(n // 6, 2), _cube(4000, 2)
    for points in (inside, edge, test):
        points[:, 1] = (points[:, 1] + 1) / 2
    inside[: n // 3, 0] *= 0.05
    edge[::2, 1], edge[1::2, 0] = 0, edge[1::2, 0].sign()
    equation = Equation(residual, inside, 0 * inside[:, 0])
    values = -torch.sin(math.pi * edge[:, 0])
    return Task(_body(2, *[width] * 4, gain=2.5), edge, values, equation, test, cole_hopf(test))


TASKS: dict[str, tuple[float, Callable[[], Task]]] = {  # with the seconds for each run
    "Franke": (10, lambda: _regression(franke, 2, 4096, 0)),
    "smooth 5-D": (10, lambda: _regression(smooth, 5, 16384, 0)),
    "noisy 5-D": (10, lambda: _regression(smooth, 5, 16384, 0.05)),
    "Burgers": (60, lambda: _burgers(16, 6000)),
    "Poisson": (30, lambda: _elliptic(0, 24, 96, gain=2.5)),
    "nonlinear elliptic": (30, lambda: _elliptic(30, 200, gain=3.0)),
    "long Burgers": (600, lambda: _burgers(22, 12000)),
}


def make(name: str, seed: int) -> Task:
    torch.manual_seed(seed)
    return TASKS[name][1]()


def values(xp: Any, parameters: list[Any], x: Any) -> Any:
    """The network, with its last layer, from a list of weights and biases."""
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        x = xp.tanh(x @ weight.T + bias)
    return (x @ parameters[-2].T + parameters[-1])[..., 0]


def equation_residuals(
    xp: Any, equation: Equation, parameters: list[Any], x: Any, source: Any
) -> Any:
    """By derivatives carried forward by hand, which is the fastest way that the peers have."""
    first, second = xp.asarray(np.eye(2))[:, None, :], None
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        x, first = xp.tanh(x @ weight.T + bias), first @ weight.T
        slope, bend = 1 - x * x, -2 * x * first * first
        first, second = (
            slope * first,
            slope * (bend if second is None else second @ weight.T + bend),
        )
    head = parameters[-2][0]
    return equation.residual(x @ head + parameters[-1][0], first @ head, second @ head, source)
