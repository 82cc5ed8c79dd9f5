"""The five figures. A band is one standard deviation over the trials."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from validation.ledger import Record
from validation.paper import two_variables
from validation.paper.cells import METHODS
from validation.paper.report import Result

_COLOURS = {name: f"C{index}" for index, name in enumerate(METHODS)}


def _paths(paths: dict[str, Record]) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    thetas, weights = np.linspace(-0.3, 5, 80), np.linspace(0.2, 2.1, 80)
    heights = two_variables.objective(*map(torch.tensor, np.meshgrid(thetas, weights)))
    axes.contour(thetas, weights, heights, np.logspace(-4, 0, 13), colors="0.85", linewidths=0.7)
    axes.plot(thetas, [two_variables.best_weight(x) for x in thetas], "k:", label="the best w")
    for name, found in paths.items():
        label = f"{name}, {found['arrival']:.0f} steps"
        axes.plot(*zip(*found["path"], strict=True), ".-", color=_COLOURS[name], label=label, lw=1)
    axes.plot(*two_variables.BEST, "k*", markersize=12)
    axes.set(xlabel="θ", ylabel="w", xlim=thetas[[0, -1]], ylim=weights[[0, -1]])
    axes.legend(loc="lower right")
    return figure


def _curves(axes: Any, result: Result, by_clock: bool, is_synthetic: bool) -> None:
    for method in result.outcomes:
        x = result.seconds(method) if by_clock else result.scale.stops
        losses = np.where(np.isfinite(result.losses(method)), result.losses(method), np.nan)
        mean, deviation = losses.mean(axis=0), losses.std(axis=0, ddof=1)
        axes.plot(x, mean, ".-", color=_COLOURS[method], label=method)
        axes.fill_between(x, mean - deviation, mean + deviation, color=_COLOURS[method], alpha=0.15)
    data = "MNIST" if result.cell.data == "mnist" else "CIFAR-10"
    axes.set_title(f"{result.name}, {'stripes' if is_synthetic else data}\n{result.scale}", size=9)
    axes.set(xlabel="seconds of training" if by_clock else "iteration", ylabel="test loss")


def draw(results: list[Result], paths: dict[str, Record], stem: Path, note: str | None) -> None:
    """`note` describes the CIFAR-10 files, and is None where the images are synthetic."""
    figures, kernels = {1: _paths(paths)}, [result for result in results if result.cell.filters]
    groups = {
        2: [result for result in kernels if result.cell.loss == "squared"],
        3: [result for result in kernels if result.cell.loss == "logistic"],
        4: kernels,
        5: [result for result in results if not result.cell.filters],
    }
    for number, group in groups.items():
        if not group:
            continue
        columns, rows = min(2, len(group)), math.ceil(len(group) / 2)
        figure = figures[number] = Figure(figsize=(5 * columns, 3.2 * rows), layout="constrained")
        for index, result in enumerate(group):
            _curves(figure.add_subplot(rows, columns, index + 1), result, number == 4, note is None)
        figure.axes[0].legend(fontsize=8)
        if note and any(result.cell.data == "cifar" for result in group):
            figure.supxlabel(note, size=9)
    for number, figure in figures.items():
        figure.savefig(stem.with_name(f"{stem.name}-figure-{number}.png"), dpi=72)
