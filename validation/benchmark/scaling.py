"""The squared loss at large sizes: its distance from the floor, and its growth with the rows."""

from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from validation.benchmark.floor import race_with_floor
from validation.benchmark.squared import CPU_SHAPES, LARGE_SHAPES, SMOKE_SHAPES, ours
from validation.benchmark.timing import SMOKE, Effort, Shape, peak_megabytes, race, table


def _beside_the_floor(shapes: list[Shape], effort: Effort) -> str:
    rows = []
    for shape in tqdm(shapes, "large", leave=False, disable=None):
        rivals = {backend: ours(shape, backend) for backend in ("torch", "numpy")}
        *times, floor = race_with_floor(shape, rivals, effort).values()
        rows.append([str(shape), f"{floor:.0f}", *(f"{t:.0f} ({t / floor:.2f}×)" for t in times)])
    header = ["(m, d, k)", "Floor, ms", "torch, ms", "NumPy, ms"]
    return table("Squared loss, large shapes, in multiples of the floor", header, rows)


def _growth(shapes: list[Shape], effort: Effort) -> str:
    rows = []
    for m, d, k in tqdm([s for s in shapes if s[0] > s[1]], "rows × 10", leave=False, disable=None):
        row = [str((m, d, k))]
        for backend in ("torch", "numpy"):
            calls = {str(n): ours((n, d, k), backend) for n in (m, 10 * m)}
            usual, tenfold = race(calls, effort).values()
            row.append(f"{tenfold / usual:.1f}×")
        usual, tenfold = map(peak_megabytes, calls.values())
        rows.append([*row, f"{usual:.1f} → {tenfold:.1f} MB ({tenfold / usual:.1f}×)"])
    header = ["(m, d, k)", "torch, time", "NumPy, time", "NumPy, peak memory"]
    return table("Squared loss, ten times the rows", header, rows)


def run(effort: Effort, mnist: Path | None) -> Iterator[str]:
    yield _beside_the_floor(SMOKE_SHAPES if effort is SMOKE else LARGE_SHAPES, effort)
    yield _growth(SMOKE_SHAPES if effort is SMOKE else CPU_SHAPES, effort)
