"""Timing rivals fairly, and reporting the result."""

import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

Shape = tuple[int, int, int]
Call = Callable[[], Any]


class Effort(NamedTuple):
    rounds: int
    seconds: float  # for each rival in each round
    rest: float  # lets the last rival's idle threads stop spinning
    on_cpu: bool = True  # whether to time the CPU, in suites that also time a GPU


FULL, SMOKE = Effort(5, 0.25, 0.15), Effort(1, 0.0, 0.0)


class Comparison(NamedTuple):
    """Median milliseconds by shape and rival. The first rival is the baseline."""

    title: str
    times: dict[Shape, dict[str, float]]

    def speedups(self) -> dict[str, dict[Shape, float]]:
        found: dict[str, dict[Shape, float]] = {}
        for shape, row in self.times.items():
            baseline, *rivals = row
            for rival in rivals:
                found.setdefault(rival, {})[shape] = row[baseline] / row[rival]
        return found

    def markdown(self) -> str:
        speedups = self.speedups()
        baseline = next(iter(next(iter(self.times.values()))))
        rows = [
            [str(shape), f"{row[baseline]:.3g}" if row[baseline] < 1e3 else f"{row[baseline]:.0f}"]
            + [f"{row[r]:.3g} ({by[shape]:.1f}×)" for r, by in speedups.items()]
            for shape, row in self.times.items()
        ]
        means = [f"**{statistics.geometric_mean(by.values()):.1f}×**" for by in speedups.values()]
        header = ["(m, d, k)", f"{baseline}, ms", *(f"{rival}, ms" for rival in speedups)]
        return table(self.title, header, [*rows, ["Geometric mean", "", *means]])


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def race(rivals: dict[str, Call], effort: Effort) -> dict[str, float]:
    """Median milliseconds a call. The rivals take turns, so that drift touches all alike."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(effort.rounds):
        for name, call in rivals.items():
            time.sleep(effort.rest)
            if turn == 0 or samples[name][-1] < effort.seconds:
                call()
            _wait_for_gpu()
            stop = time.perf_counter() + effort.seconds
            while True:
                start = time.perf_counter()
                call()
                _wait_for_gpu()
                samples[name].append(time.perf_counter() - start)
                if time.perf_counter() > stop:
                    break
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def peak_megabytes(call: Call) -> float:
    """The most memory that a call on NumPy arrays holds at once, beyond its inputs."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def threads(count: int | None) -> Iterator[str]:
    """Limit every thread pool, or none. Yields the setting in words."""
    default = torch.get_num_threads()
    torch.set_num_threads(count or default)
    try:
        with threadpool_limits(count):
            yield "one thread" if count == 1 else f"default threads ({default})"
    finally:
        torch.set_num_threads(default)


def as_graph(call: Call) -> Call:
    """Capture a call in a CUDA graph. Capture fails if the call synchronises."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = call()
    return lambda: (graph.replay(), kept)


def machine() -> str:
    cpu = platform.processor() or platform.machine()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), cpu)
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{cpu}{gpu}; NumPy {np.__version__}, torch {torch.__version__}"
