"""Pictures of fits. Only this file of the package imports matplotlib."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulr_array._training.second_order.loop import FitStep

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("plots need matplotlib; install ulr-array with its [demo] extra") from error

MOST_POINTS = 20000
Path = str | os.PathLike[str] | None


def _saved(figure: Figure, path: Path) -> Figure:
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure


def network_figure(
    points: Any, u: Any, error: Any, title: str, history: Sequence[FitStep], path: Path
) -> Figure:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    *panels, losses = figure.subplots(1, 3)
    points = points.reshape(len(points), -1)
    for axes, name, values in zip(panels, ("solution", title), (u, error), strict=True):
        axes.set_title(name)
        if points.shape[1] == 1:
            order = np.argsort(points[:, 0])
            axes.plot(points[order, 0], values[order])
            axes.set_xlabel("x")
        elif points.shape[1] == 2:
            figure.colorbar(axes.scatter(*points.T, c=values, s=20000 / (len(u) + 400)))
            axes.set(xlabel="x[0]", ylabel="x[1]")
        elif values is u:
            axes.hist(u, bins=50)
        else:
            axes.scatter(u, values, s=4)
            axes.set_xlabel("solution")
    seconds = [line.seconds for line in history]
    losses.plot(seconds, [line.loss for line in history], label="training")
    losses.plot(seconds, [line.held_out_loss for line in history], label="held out")
    losses.set(title="loss", xlabel="seconds", yscale="log" if history[0].loss > 0 else "linear")
    losses.legend()
    return _saved(figure, path)


def curve_figure(
    x: Any, y: Any, sigma: Any, curve: Any, half: Any, title: str, path: Path
) -> Figure:
    """`half` is half the band's width."""
    figure = Figure(figsize=(7, 5), layout="constrained")
    above, below = figure.subplots(2, 1, sharex=True, height_ratios=(3, 1))
    order = np.argsort(x)
    above.plot(x, y, ".", color="0.4", label="data")
    above.plot(x[order], curve[order], label="fit")
    above.fill_between(
        x[order], (curve - half)[order], (curve + half)[order], alpha=0.3, label="95% band"
    )
    above.set_title(title)
    above.legend()
    below.plot(x, (y - curve) / (1 if sigma is None else sigma), ".", color="0.4")
    below.axhline(0)
    below.set(xlabel="x", ylabel="residual" if sigma is None else "residual / sigma")
    return _saved(figure, path)
