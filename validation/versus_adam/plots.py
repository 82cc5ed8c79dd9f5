"""Test loss against steps and against the clock: the median, and the range over seeds."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from validation.versus_adam.report import Outcome


def draw(outcomes: list[Outcome], folder: Path) -> None:
    titles = list(dict.fromkeys(found.cell.title for found in outcomes))
    batches = sorted({found.cell.batch for found in outcomes})
    for unit in ("steps", "seconds"):
        figure = Figure(figsize=(3.6 * len(batches), 2.1 * len(titles) + 0.4), layout="constrained")
        panels = figure.subplots(len(titles), len(batches), squeeze=False)
        for found in outcomes:
            axes = panels[titles.index(found.cell.title), batches.index(found.cell.batch)]
            for label, side in (("Adam", found.adam), ("ULR", found.ulr)):
                x = side.steps * (side.step_seconds if unit == "seconds" else 1)
                low, middle, high = np.sort(side.best_known, axis=0)
                axes.semilogy(x, middle, label=label)
                axes.fill_between(x, low, high, alpha=0.25, linewidth=0)
            axes.set_title(f"{found.cell.title}, batch {found.cell.batch}", fontsize=10)
            axes.tick_params(which="both", labelsize=8)
            if np.ptp(np.log10(axes.get_ylim())) > 1:
                axes.yaxis.set_minor_formatter(NullFormatter())
        panels[0, 0].legend()
        figure.supxlabel(unit)
        figure.supylabel("test loss")
        figure.savefig(folder / f"versus-adam-{unit}.png", dpi=70)
