"""The optimisers. Each returns its errors over time, as (seconds, error).

The peers are favoured: compiling and scoring are off their clocks, and on a regression their last
layer is refitted exactly before each score. Ours is timed from the start of the call to its end.
"""

import itertools
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ulr_array as ulr
from ulr_array.torch import fit_network, fit_residuals
from validation.second_order.tasks import Task, equation_residuals, values

Curve = list[tuple[float, float]]
_SCORES = 20
_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)


def ours(task: Task, seconds: float, setting: None, eliminate: bool = True) -> Curve:
    curve: Curve = []

    def score(fit: ulr.NetworkFit) -> None:
        if fit.history[-1].seconds >= seconds * len(curve) / _SCORES:
            curve.append((fit.history[-1].seconds, task.error(fit.model(task.test_x))))

    options: dict[str, Any] = {
        "seconds": seconds,
        "eliminate": eliminate,
        "callback": score,
        "progress": False,
    }
    began = time.perf_counter()
    if (equation := task.equation) is None:
        fit = fit_network(task.body, task.x, task.y, **options)
    else:

        def inside(u: Any, x: Tensor, source: Tensor) -> Tensor:
            first, second = torch.func.jacrev(u)(x)[0], torch.func.hessian(u)(x)[0].diagonal()
            return equation.residual(u(x)[0], first, second, source)

        edge = (lambda u, x, y: u(x) - y, task.x, task.y)
        fit = fit_residuals(task.body, [(inside, *equation[1:]), edge], **options)
    return [*curve, (time.perf_counter() - began, task.error(fit.model(task.test_x)))]


class _Clock:
    def __init__(self, task: Task, seconds: float) -> None:
        self.task, self.seconds, self.began = task, seconds, time.perf_counter()
        self.curve: Curve = []

    @property
    def part(self) -> float:
        return (time.perf_counter() - self.began) / self.seconds

    def runs(self, parameters: Callable[[], list[Tensor]]) -> bool:
        """Scores the parameters if that is due, and says whether time is left."""
        part = self.part
        if part * _SCORES >= len(self.curve) or part >= 1:
            self.curve.append((part * self.seconds, self._error(parameters())))
            self.began = time.perf_counter() - part * self.seconds
        return part < 1

    @torch.no_grad()
    def _error(self, parameters: list[Tensor]) -> float:
        task = self.task
        error = task.error(values(torch, parameters, task.test_x))
        if task.equation or not math.isfinite(error):
            return error if math.isfinite(error) else 1e9
        named = dict(zip(dict(task.body.named_parameters()), parameters, strict=False))
        z, test = (torch.func.functional_call(task.body, named, x) for x in (task.x, task.test_x))
        head = torch.linalg.lstsq(nn.functional.pad(z, (0, 1), value=1), task.y, driver="gelsd")[0]
        return min(error, task.error(test @ head[:-1] + head[-1]))


def _parameters(task: Task) -> list[Tensor]:
    last = nn.Linear(task.body[-2].out_features, 1, dtype=torch.float64)
    return [*task.body.parameters(), *last.parameters()]


def _loss(xp: Any, task: Task, parameters: list[Any], pick: Callable[..., Any]) -> Any:
    x, y = pick(task.x, task.y)
    loss = ((values(xp, parameters, x) - y) ** 2).mean()
    if task.equation:
        loss += (
            equation_residuals(xp, task.equation, parameters, *pick(*task.equation[1:])) ** 2
        ).mean()
    return loss


def _batch(size: int, *arrays: Tensor) -> list[Tensor]:
    rows = torch.randint(len(arrays[0]), (min(size, len(arrays[0]) // 4),))
    return [x[rows] for x in arrays]


def _first_order(
    make: Callable[..., Any], batch: int, task: Task, seconds: float, rate: float
) -> Curve:
    """With a warm-up and a cosine decay."""
    parameters = _parameters(task)
    optimizer = make(parameters, lr=rate)

    def step(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        _loss(torch, task, parameters, partial(_batch, batch)).backward()
        optimizer.step()

    for _ in range(12):  # whatever compiles does so here
        step(rate / 100)
    clock = _Clock(task, seconds)
    for count in itertools.count(1):
        if not clock.runs(lambda: parameters):
            break
        step(rate * min(1, count / 50) * (1 + math.cos(math.pi * min(1, clock.part))) / 2)
    return clock.curve


def _soap(parameters: list[Tensor], lr: float) -> Any:
    import heavyball

    options = {"betas": (0.95, 0.99), "eps": 1e-15, "weight_decay": 0, "precondition_frequency": 5}
    return heavyball.SOAP(parameters, lr, storage_dtype="float64", **options)


def lbfgs(task: Task, seconds: float, history: int) -> Curve:
    parameters = _parameters(task)
    limits = {"max_iter": 10, "max_eval": 50, "tolerance_grad": 0, "tolerance_change": 0}
    optimizer = torch.optim.LBFGS(
        parameters, history_size=history, line_search_fn="strong_wolfe", **limits
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = _loss(
            torch, task, parameters, lambda *arrays: arrays
        ).log()  # so that it stays large
        loss.backward()
        return loss

    clock = _Clock(task, seconds)
    while clock.runs(lambda: parameters):
        optimizer.step(closure)
    return clock.curve


class _Rows(nn.Module):
    """The residual of each row: a point, its datum, whether it is inside, and its weight."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.equation, self.weights = task.equation, nn.ParameterList(_parameters(task))

    def forward(self, rows: Tensor) -> Tensor:
        x, (datum, is_inside, weight), parameters = rows[:, :-3], rows[:, -3:].T, list(self.weights)
        residuals = values(torch, parameters, x) - datum
        if self.equation:
            inside = equation_residuals(torch, self.equation, parameters, x, datum)
            residuals = torch.where(is_inside > 0, inside, residuals)
        return (weight * residuals)[:, None]


def levenberg_marquardt(task: Task, seconds: float, batch: int) -> Curve:
    import torch_levenberg_marquardt as tlm

    parts = [(task.x, task.y), *([task.equation[1:]] if task.equation else [])]
    total = sum(len(x) for x, _ in parts)
    rows = torch.cat([
        torch.column_stack([x, y, 0 * y + kind, 0 * y + (total / len(y)) ** 0.5])
        for kind, (x, y) in enumerate(parts)
    ])  # fmt: skip
    model = _Rows(task)
    damping = tlm.damping.StandardDampingStrategy(1e-3, 1 / 2, 3, 1e-16, conditional_stopping=False)
    module = tlm.training.LevenbergMarquardtModule(
        model, tlm.loss.MSELoss(), damping, solve_method="cholesky"
    )
    clock = _Clock(task, seconds)
    while clock.runs(lambda: list(model.weights)):
        chosen = rows[torch.randperm(total)[:batch]]
        module.training_step(chosen, 0 * chosen[:, :1])
    return clock.curve


def broyden(task: Task, seconds: float, stride: int) -> Curve:
    """On one point in every `stride`."""
    # XLA would spend minutes folding the first inverse Hessian into a constant.
    flags = "--xla_disable_hlo_passes=constant_folding --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    os.environ.setdefault("JAX_ENABLE_X64", "1")
    import jax.numpy as jnp
    import ssbroyden_optimistix
    from jax.flatten_util import ravel_pytree
    from ssbroyden_optimistix.contrib import run

    def pick(*arrays: Tensor) -> list[Any]:
        return [jnp.asarray(x[::stride].numpy()) for x in arrays]

    clocks: list[_Clock] = []

    def is_done(count: int, parameters: Any, *_: Any) -> bool:
        if count < 3:  # the first steps compile
            return False
        if not clocks:
            clocks.append(_Clock(task, seconds))
        return not clocks[0].runs(
            lambda: [torch.from_numpy(np.array(x)) for x in unravel(parameters)]
        )

    start, unravel = ravel_pytree([jnp.asarray(x.detach().numpy()) for x in _parameters(task)])
    solver = ssbroyden_optimistix.SSBroyden(rtol=0.0, atol=0.0)
    run(
        solver,
        lambda parameters: _loss(jnp, task, unravel(parameters), pick),
        start,
        10**8,
        is_done,
    )
    return clocks[0].curve


OURS, PLAIN = "ours", "ours, not eliminated"
# With the settings that are tried.
ENTRANTS: dict[str, tuple[Callable[..., Curve], tuple[Any, ...]]] = {
    "Adam": (
        partial(_first_order, partial(torch.optim.Adam, eps=1e-15, fused=True), 512),
        _RATES,
    ),
    "L-BFGS": (lbfgs, (100,)),
    # Its own work takes most of a step on a CPU, so a larger batch is nearly free.
    "SOAP": (partial(_first_order, _soap, 2048), _RATES),
    "torch-levenberg-marquardt": (levenberg_marquardt, (64, 128, 256, 512, 1024, 2048)),
    "self-scaled Broyden": (broyden, (1, 3)),
    PLAIN: (partial(ours, eliminate=False), (None,)),
    OURS: (ours, (None,)),
}
