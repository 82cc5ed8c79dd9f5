"""Print the benchmark's tables in Markdown, and plot the speed-ups."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from validation.benchmark import (
    estimators,
    features,
    head,
    learnt,
    logistic,
    peers,
    probe,
    ridge,
    scaling,
    squared,
    targets,
)
from validation.benchmark.timing import FULL, SMOKE, Comparison, Effort, machine

SUITES: dict[str, Callable[[Effort, Path | None], Iterator[Comparison | str]]] = {
    "squared": squared.run,
    "scaling": scaling.run,
    "peers": peers.run,
    "logistic": logistic.run,
    "learnt": learnt.run,
    "head": head.run,
    "ridge": ridge.run,
    "targets": targets.run,
    "probe": probe.run,
    "features": features.run,
    "estimators": estimators.run,
}


def plot(comparisons: list[Comparison], path: Path) -> None:
    figure = Figure(figsize=(11, 3 * len(comparisons)), layout="constrained")
    panels = figure.subplots(len(comparisons), squeeze=False)[:, 0]
    colours: dict[str, str] = {}
    for axes, comparison in zip(panels, comparisons, strict=True):
        speedups, places = comparison.speedups(), np.arange(len(comparison.times))
        width = 0.8 / len(speedups)
        for index, (rival, by_shape) in enumerate(speedups.items()):
            shift = (index - (len(speedups) - 1) / 2) * width
            colour = colours.setdefault(rival, f"C{len(colours)}")
            bars = axes.bar(places + shift, [*by_shape.values()], width, color=colour)
            bars.set_label(rival.replace("`", ""))
            axes.bar_label(bars, fmt="%.1f×", fontsize=8, rotation=90, padding=3)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(places, [str(shape) for shape in comparison.times])
        axes.set(title=comparison.title, ylabel="speed-up")
        axes.margins(y=0.25)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.benchmark", description=__doc__)
    parser.add_argument("--only", choices=SUITES, help="run one suite")
    parser.add_argument("--smoke", action="store_true", help="tiny shapes, to test the script")
    parser.add_argument("--gpu-only", action="store_true", help="leave out the tables for the CPU")
    parser.add_argument("--plots", type=Path, default=Path("validation/results"), metavar="DIR")
    parser.add_argument(
        "--mnist",
        type=Path,
        metavar="DIR",
        help="for the learnt and estimators suites; California housing is looked for beside it",
    )
    arguments = parser.parse_args(argv)
    effort = SMOKE if arguments.smoke else FULL._replace(on_cpu=not arguments.gpu_only)
    print(machine(), end="\n\n")
    for name in [arguments.only] if arguments.only else SUITES:
        comparisons = []
        for result in SUITES[name](effort, arguments.mnist):
            if isinstance(result, Comparison):
                comparisons.append(result)
            print(result if isinstance(result, str) else result.markdown(), flush=True)
        if comparisons:
            plot(comparisons, arguments.plots / f"speed-{name}.png")


if __name__ == "__main__":
    main()
