"""Race the Gauss–Newton fits against their peers. Finished runs are kept, so it can resume.

The peers are heavyball, torch-levenberg-marquardt and ssbroyden-optimistix, in the [peers] extra.
Each is tuned on seed 0, by its test error. Pin the process to one core, since JAX takes them all.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure

from validation.benchmark.timing import table
from validation.ledger import Ledger, Record
from validation.second_order.entrants import ENTRANTS, OURS, PLAIN
from validation.second_order.tasks import TASKS, make

Results = dict[str, dict[str, list[Record]]]  # by task and entrant, one for each seed


def error_of(run: Record) -> float:
    """Ours is judged on the model that it returns, and a peer on the best that it passed."""
    errors = [error for _, error in run["curve"]]
    return errors[-1] if run["entrant"] in (OURS, PLAIN) else min(errors)


def race(ledger: Ledger, task: str, entrant: str, seconds: float, seeds: int) -> list[Record]:
    function, settings = ENTRANTS[entrant]

    def run(setting: object, seed: int) -> Record:
        key = task, entrant, seconds, setting, seed
        record = ledger.get(key, lambda: {"curve": function(make(task, seed), seconds, setting)})
        print(*key, f"{error_of(record):.1e}", flush=True)
        return record

    # From the middle of the grid, until neither neighbour is better.
    place, tried = len(settings) // 2, dict[int, Record]()
    while new := [i for i in range(len(settings)) if abs(i - place) <= 1 and i not in tried]:
        tried |= {i: run(settings[i], 0) for i in new}
        place = min(tried, key=lambda i: error_of(tried[i]))
    return [tried[place], *(run(settings[place], seed) for seed in range(1, seeds))]


def report(results: Results) -> str:
    rows = [
        [
            entrant,
            *(f"{statistics.median(map(error_of, by[entrant])):.1e}" for by in results.values()),
        ]
        for entrant in next(iter(results.values()))
    ]
    return table("Median relative L2 error", ["", *results], rows)


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(13, 3.8 * -(-len(results) // 3) + 0.5), layout="constrained")
    for place, (task, by_entrant) in enumerate(results.items(), 1):
        axes = figure.add_subplot(-(-len(results) // 3), min(3, len(results)), place)
        for colour, (entrant, runs) in enumerate(by_entrant.items()):
            style = (
                {"color": "black", "lw": 2} if entrant == OURS else {"color": f"C{colour}", "lw": 1}
            )
            for run in runs:
                axes.semilogy(
                    *zip(*run["curve"], strict=True), label=entrant * (run is runs[0]), **style
                )
        axes.set(title=task, xlabel="seconds", ylabel="relative L2 error")
        axes.set_ylim(top=3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.savefig(path, dpi=90)


def main(arguments: Sequence[str] | None = None) -> Results:
    parser = argparse.ArgumentParser(prog="python -m validation.second_order", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS)[:-1])
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    parser.add_argument("--seconds", type=float, help="for each run, in place of the task's own")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("validation/results"))
    given = parser.parse_args(arguments)
    ledger = Ledger(
        given.results / "second-order.jsonl", ("task", "entrant", "seconds", "setting", "seed")
    )
    results = {
        task: {
            entrant: race(ledger, task, entrant, given.seconds or TASKS[task][0], given.seeds)
            for entrant in given.entrants
        }
        for task in given.tasks
    }
    print(report(results))
    plot(results, given.results / "second-order.png")
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
