"""The squared loss: `reduced_objective`, checks on, against autodiff through a solve."""

import importlib.util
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

RIDGE = 1e-3
CPU_SHAPES = [(1024, 128, 10), (4096, 84, 10), (256, 2048, 100), (4096, 512, 10), (4096, 1024, 100)]
GPU_SHAPES = [*CPU_SHAPES, (4096, 2048, 1000), (65536, 1024, 100)]
SMOKE_SHAPES = [(64, 8, 2), (8, 64, 2)]


def autodiff(z: Any, y: Any) -> Any:
    """The baseline: centre, solve the smaller system, and call backward."""
    z = z.detach().requires_grad_()
    m, d = z.shape
    zc, yc = z - z.mean(0), y - y.mean(0)
    penalty = RIDGE * torch.eye(min(m, d), device=z.device)
    if m > d:
        weight = torch.linalg.solve(zc.T @ zc / m + penalty, zc.T @ yc / m)
    else:
        weight = zc.T @ torch.linalg.solve(zc @ zc.T / m + penalty, yc) / m
    value = (zc @ weight - yc).square().sum() / (2 * m) + RIDGE * weight.square().sum() / 2
    value.backward()
    return z.grad


def _data(shape: Shape, backend: str) -> tuple[Any, Any]:
    (m, d, k), rng = shape, np.random.default_rng(0)
    z = rng.standard_normal((m, d), dtype=np.float32)
    y = z @ rng.standard_normal((d, k)) / np.sqrt(d) + 0.5 * rng.standard_normal((m, k))
    asarray = ulr.get_backend(backend).asarray
    return asarray(z), asarray(y.astype(np.float32))


def _ours(shape: Shape, backend: str, check: bool = True) -> Call:
    """The call to time, once it is seen to be reliable and to agree with the baseline."""
    call = partial(ulr.reduced_objective, *_data(shape, backend), ridge=RIDGE, check=check)
    out, theirs = call(), autodiff(*_data(shape, "torch")).numpy()
    grad = ulr.get_backend(backend).to_numpy(out.grad)
    if not out.reliable or np.linalg.norm(grad - theirs) > 1e-2 * np.linalg.norm(theirs):
        raise AssertionError(f"{backend} disagrees with the baseline at {shape}")
    return call


def _cpu_rivals(shape: Shape) -> dict[str, Call]:
    rivals: dict[str, Call] = {"Autodiff": partial(autodiff, *_data(shape, "torch"))}
    return rivals | {"torch": _ours(shape, "torch"), "NumPy": _ours(shape, "numpy")}


def _gpu_rivals(shape: Shape) -> dict[str, Call]:
    rivals: dict[str, Call] = {
        "Autodiff": partial(autodiff, *_data(shape, "torch:cuda")),
        "torch": _ours(shape, "torch:cuda"),
        "CUDA graph": as_graph(_ours(shape, "torch:cuda", check=False)),
    }
    if importlib.util.find_spec("cupy"):
        rivals["CuPy"] = _ours(shape, "cupy")
    return rivals


def _growth(shapes: list[Shape], effort: Effort) -> str:
    rows = []
    for m, d, k in tqdm([s for s in shapes if s[0] > s[1]], "rows × 10", leave=False, disable=None):
        row = [str((m, d, k))]
        for backend in ("torch", "numpy"):
            calls = {str(n): _ours((n, d, k), backend) for n in (m, 10 * m)}
            usual, tenfold = race(calls, effort).values()
            row.append(f"{tenfold / usual:.1f}×")
        usual, tenfold = map(peak_megabytes, calls.values())
        rows.append([*row, f"{usual:.1f} → {tenfold:.1f} MB ({tenfold / usual:.1f}×)"])
    header = ["(m, d, k)", "torch, time", "NumPy, time", "NumPy, peak memory"]
    return table("Squared loss, ten times the rows", header, rows)


def run(effort: Effort, mnist: Path | None) -> Iterator[Comparison | str]:
    shapes = SMOKE_SHAPES if effort is SMOKE else CPU_SHAPES
    for count in (None, 1):
        with threads(count) as setting:
            title = f"Squared loss, CPU, {setting}"
            progress = tqdm(shapes, title, leave=False, disable=None)
            yield Comparison(title, {s: race(_cpu_rivals(s), effort) for s in progress})
    yield _growth(shapes, effort)
    if torch.cuda.is_available():
        progress = tqdm(shapes if effort is SMOKE else GPU_SHAPES, "GPU", leave=False, disable=None)
        yield Comparison("Squared loss, GPU", {s: race(_gpu_rivals(s), effort) for s in progress})
