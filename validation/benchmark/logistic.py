"""One Newton step of the multinomial loss, against autodiff through a dense solve."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import ulr_array as ulr
from validation.benchmark.timing import (
    SMOKE,
    Call,
    Comparison,
    Effort,
    Shape,
    as_graph,
    peak_megabytes,
    race,
    table,
    threads,
)

RIDGE, PROX = 1e-3, 2.0**-7  # the paper's weakest pull, which takes the most iterations
CPU_SHAPES = [(1024, 128, 10), (1024, 512, 10)]
GPU_SHAPES = [*CPU_SHAPES, (1024, 128, 100)]
LARGEST = (4096, 2048, 1000)


def autodiff(z: Any, labels: Any, weight: Any, bias: Any) -> Any:
    """The baseline: build the (d+1)k Hessian from two products, solve, and call backward."""
    z = z.detach().requires_grad_()
    (m, d), k = z.shape, len(bias)
    u, start = torch.cat([z, torch.ones_like(z[:, :1])], 1), torch.cat([weight, bias[None]])
    around = (u @ start).detach()
    p = around.softmax(1)
    g = p - torch.nn.functional.one_hot(labels, k)
    spread = p[:, :, None] * u[:, None, :]
    flat = spread.reshape(m, -1)
    hessian = (torch.block_diag(*(flat.T @ u).reshape(k, d + 1, d + 1)) - flat.T @ flat) / m
    ridge = RIDGE * (torch.arange(d + 1, device=z.device) < d)[:, None]

    def curved(x: Any) -> Any:
        return p * (x - (p * x).sum(1, keepdim=True))

    slope = u.T @ (g + curved(u @ start - around)) / m + ridge * start
    step = torch.linalg.solve(
        hessian + torch.diag((ridge + PROX).repeat(k, 1)[:, 0]), slope.T.ravel()
    )
    head = start - step.reshape(k, d + 1).T
    moved = u @ head - around
    model = (moved * (g + curved(moved) / 2)).sum() / m
    (model + ((ridge * head**2).sum() + PROX * step.square().sum()) / 2).backward()
    return z.grad


def _data(shape: Shape, backend: str) -> list[Any]:
    """Labels drawn from a softmax model, and a last head that is near that model."""
    (m, d, k), rng = shape, np.random.default_rng(0)
    z, truth = rng.standard_normal((m, d)), rng.standard_normal((d, k)) / np.sqrt(d)
    labels = np.argmax(z @ truth + rng.gumbel(size=(m, k)), axis=1)
    weight = truth + 0.3 * rng.standard_normal((d, k)) / np.sqrt(d)
    arrays = z.astype(np.float32), labels, weight.astype(np.float32), np.zeros(k, np.float32)
    return [ulr.get_backend(backend).asarray(x) for x in arrays]


def _call(shape: Shape, backend: str, check: bool = True) -> Call:
    z, labels, *head = _data(shape, backend)
    options: dict[str, Any] = {"classes": shape[2], "previous": ulr.Head(*head), "check": check}
    return partial(ulr.reduced_objective, z, labels, RIDGE, loss="logistic", prox=PROX, **options)


def _rivals(shape: Shape, device: str, ours: dict[str, tuple[str, bool]]) -> dict[str, Call]:
    rivals: dict[str, Call] = {"Dense autodiff": partial(autodiff, *_data(shape, device))}
    theirs = rivals["Dense autodiff"]().cpu().numpy()
    for name, (backend, check) in ours.items():
        call = _call(shape, backend, check)
        out = call()
        grad = ulr.get_backend(backend).to_numpy(out.grad)
        if not out.reliable or np.linalg.norm(grad - theirs) > 1e-2 * np.linalg.norm(theirs):
            raise AssertionError(f"{name} disagrees with the baseline at {shape}")
        rivals[name] = call if check else as_graph(call)
    return rivals


def _largest(shape: Shape, effort: Effort) -> str:
    call = _call(shape, "numpy")
    seconds = race({"": call}, effort._replace(rounds=1))[""] / 1e3
    row = [str(shape), f"{seconds:.1f} s", f"{peak_megabytes(call):.0f} MB", str(call().reliable)]
    header = ["(m, d, k)", "Time", "Peak memory", "Reliable"]
    return table("Logistic loss, a thousand classes, NumPy", header, [row])


def run(effort: Effort, mnist: Path | None) -> Iterator[Comparison | str]:
    small = [(64, 8, 3)] if effort is SMOKE else None
    ours = {"torch": ("torch", True), "NumPy": ("numpy", True)}
    for count in (None, 1) if effort.on_cpu else ():
        with threads(count) as setting:
            title = f"Logistic loss, CPU, {setting}"
            shapes = tqdm(small or CPU_SHAPES, title, leave=False, disable=None)
            yield Comparison(title, {s: race(_rivals(s, "torch", ours), effort) for s in shapes})
    if effort.on_cpu:
        yield _largest(small[0] if small else LARGEST, effort)
    if torch.cuda.is_available():
        ours = {"torch": ("torch:cuda", True), "CUDA graph": ("torch:cuda", False)}
        times = {s: race(_rivals(s, "torch:cuda", ours), effort) for s in small or GPU_SHAPES}
        yield Comparison("Logistic loss, GPU", times)
