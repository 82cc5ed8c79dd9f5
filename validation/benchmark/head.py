"""A whole LeNet-5 training step, under the default head and under a linear layer."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from ulr_array.torch import ReducedHead
from validation.benchmark.timing import SMOKE, Call, Effort, as_graph, race, table, threads
from validation.versus_adam.tasks import lenet
from validation.versus_adam.training import mean_loss

BATCHES = (32, 256, 1024, 4096)


def _step(batch: int, device: str, loss: str, solved: bool) -> Call:
    torch.manual_seed(0)
    head = ReducedHead(84, 10, loss) if solved else nn.Linear(84, 10)
    body, head = lenet().to(device), head.to(device)
    parameters = [*body.parameters(), *head.parameters()]
    # A rate of zero keeps the features alive, and the work the same.
    optimizer = torch.optim.Adam(parameters, 0.0, fused=True, capturable=device == "cuda")
    x, y = torch.randn(batch, 784, device=device), torch.randint(10, (batch,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        (head(body(x), y) if solved else mean_loss(loss, head(body(x)), y)).backward()
        optimizer.step()

    return step


def _table(title: str, device: str, effort: Effort, graphed: bool = False) -> str:
    rows = []
    for batch in tqdm((8,) if effort is SMOKE else BATCHES, title, leave=False, disable=None):
        row = [str(batch)]
        for loss in ("squared", "logistic"):
            steps = {name: _step(batch, device, loss, name == "ULR") for name in ("Linear", "ULR")}
            steps = {name: as_graph(step) if graphed else step for name, step in steps.items()}
            plain, ours = race(steps, effort._replace(rounds=3 * effort.rounds)).values()
            row += [f"{plain:.3g}", f"{ours:.3g} ({ours / plain:.2f}×)"]
        rows.append(row)
    header = ["Batch", "Linear, squared, ms", "ULR, ms", "Linear, logistic, ms", "ULR, ms"]
    return table(f"LeNet-5 step, {title}", header, rows)


def run(effort: Effort, mnist: Path | None) -> Iterator[str]:
    if effort.on_cpu:
        with threads(None) as setting:
            yield _table(f"CPU, {setting}", "cpu", effort)
    if torch.cuda.is_available():
        yield _table("GPU", "cuda", effort)
        yield _table("CUDA graph", "cuda", effort, graphed=True)
