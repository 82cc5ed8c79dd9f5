"""The picture of a comparison."""

from pathlib import Path

from matplotlib.figure import Figure

from ulr_array import Training


def plot_curves(runs: dict[str, Training], title: str, path: Path) -> None:
    panels = [("step", "loss"), ("seconds", "loss")]
    if next(iter(runs.values())).evaluations[-1].accuracy is not None:
        panels.append(("step", "accuracy"))
    figure = Figure(figsize=(4 * len(panels), 3.6), layout="constrained")
    for axes, (across, up) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for name, run in runs.items():
            points = [(getattr(e, across), getattr(e, up)) for e in run.evaluations]
            axes.plot(*zip(*points, strict=True), marker=".", label=name)
        positive = all(e.loss > 0 for run in runs.values() for e in run.evaluations)
        axes.set(xlabel=across, ylabel=f"test {up}")
        axes.set_yscale("log" if up == "loss" and positive else "linear")
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].legend()
    figure.suptitle(f"{title}; heads refitted at each point", parse_math=False)
    figure.savefig(path, dpi=110)
