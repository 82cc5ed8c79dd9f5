"""The default head beside a linear layer: on its own, and in a whole LeNet-5 training step."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from ulr_array.torch import ReducedHead
from validation.benchmark.timing import SMOKE, Call, Effort, Shape, as_graph, race, table, threads
from validation.versus_adam.tasks import lenet
from validation.versus_adam.training import mean_loss

BATCHES = (32, 256, 1024, 4096)
SHAPES = {(256, 64, 1): "squared", (256, 84, 10): "logistic"}
SHAPES |= {(64, 768, 4): "logistic", (64, 2048, 100): "logistic"}
_STREAM = 24  # batches a call, so that the head's occasional reviews are counted in full


def _alone(shape: Shape, loss: str) -> dict[str, Call]:
    """Forward, backward and update, on a stream of features."""
    torch.manual_seed(0)
    m, d, k = shape
    features = torch.randn(_STREAM, m, d).tanh()
    scores = features @ torch.randn(d, k) / d**0.5 + 0.1 * torch.randn(_STREAM, m, k)
    targets = scores if loss == "squared" else scores.argmax(-1)
    batches = [(z.clone().requires_grad_(), y) for z, y in zip(features, targets, strict=True)]
    head, linear = ReducedHead(d, k, loss), nn.Linear(d, k)
    plain_loss = nn.functional.mse_loss if loss == "squared" else nn.functional.cross_entropy
    optimizer = torch.optim.Adam(linear.parameters(), fused=True)

    def plain() -> None:
        for z, y in batches:
            optimizer.zero_grad()
            plain_loss(linear(z), y).backward()
            optimizer.step()

    return {"Linear": plain, "ULR": lambda: [head(z, y).backward() for z, y in batches]}


def _alone_table(effort: Effort) -> str:
    rows, shapes = [], {(8, 4, 2): "logistic"} if effort is SMOKE else SHAPES
    for shape, loss in tqdm(shapes.items(), "The head alone", leave=False, disable=None):
        plain, ours = (x / _STREAM for x in race(_alone(shape, loss), effort).values())
        rows.append([str(shape), loss, f"{plain:.3g}", f"{ours:.3g} ({ours / plain:.1f}×)"])
    return table(
        "The head alone, CPU, one thread", ["(m, d, k)", "Loss", "Linear, ms", "ULR, ms"], rows
    )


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
        with threads(1):
            yield _alone_table(effort)
        with threads(None) as setting:
            yield _table(f"CPU, {setting}", "cpu", effort)
    if torch.cuda.is_available():
        yield _table("GPU", "cuda", effort)
        yield _table("CUDA graph", "cuda", effort, graphed=True)
