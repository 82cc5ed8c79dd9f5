"""Measure fit_separable: NIST's digits, its speed beside its peers, and its intervals.

lmfit and optimistix are in the [peers] extra. Without them their rows are left out.
"""

import argparse
import importlib.util
import resource
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import ulr_array as ulr
from validation.benchmark.timing import Call, Effort, race, table
from validation.curves import decays, nist


def certified(folder: Path | None, backend: ulr.Backend, seeds: Sequence[int]) -> str:
    files = {name: folder / f"{name}.dat" for name in nist.FORMS} if folder else {}
    groups = {
        "NIST's files": [(name, nist.read(path)) for name, path in files.items() if path.exists()],
        "Generated": [(name, nist.generate(name, seed)) for name in nist.KINDS for seed in seeds],
    }
    rows = []
    for title, problems in groups.items():
        found = [
            (name, nist.digits(name, problem, start, backend))
            for name, problem in problems
            for start in (0, 1)
        ]
        missed = [name for name, (value, deviation, _) in found if value < 6 or deviation < 3]
        if met := [each[:2] for name, each in found if each[0] >= 6]:
            least = [f"{x:.1f}" for x in np.min(met, axis=0)]
            rows.append([title, str(len(found)), *least, ", ".join(missed) or "none"])
    return table(
        "Correct digits", ["", "Starts", "Least in values", "In deviations", "Missed"], rows
    )


def speed(n: int, backend: ulr.Backend, rounds: int) -> str:
    """The loops get a tenth of the curves, and lmfit a fiftieth."""
    y, numpy = decays.simulate(n)[0], ulr.get_backend("numpy")
    rivals: dict[str, tuple[decays.Fitter, int]] = {
        "curve_fit, with a Jacobian": (decays.scipy_loop(True), n // 10),
        "curve_fit": (decays.scipy_loop(False), n // 10),
        "ours, with a Jacobian": (decays.ours(numpy, jacobian=decays.jacobian), n),
        "ours": (decays.ours(numpy), n),
    }
    if backend.name != "numpy":
        rivals[f"ours, on {backend.name}"] = decays.ours(backend), n
    if importlib.util.find_spec("lmfit"):
        rivals["lmfit"] = decays.lmfit_loop(), n // 50
    if importlib.util.find_spec("optimistix"):
        rivals["optimistix, under vmap"] = decays.optimistix_vmap(), n // 10
    calls: dict[str, Call] = {
        name: partial(fit, y[:count], decays.GOOD_START) for name, (fit, count) in rivals.items()
    }
    times = {
        name: 1e3 * ms / rivals[name][1] for name, ms in race(calls, Effort(rounds, 0, 0)).items()
    }
    poor = {name: fit(y[:count], decays.POOR_START) for name, (fit, count) in rivals.items()}
    best = decays.ours(numpy)(y, decays.GOOD_START)
    for misfits in poor.values():
        best[: len(misfits)] = np.minimum(best[: len(misfits)], misfits)
    rows = [
        [name, f"{times[name]:.0f}", f"{np.mean(found <= 1.0001 * best[: len(found)]):.1%}"]
        for name, found in poor.items()
    ]
    return table(
        f"{n:,} decays", ["", "µs a curve", "At the best minimum from the poor start"], rows
    )


def coverage(n: int) -> str:
    y, truth = decays.simulate(n, seed=1)
    basis = decays.basis_on(np)
    fit = ulr.fit_separable(basis, decays.TIMES, y, decays.GOOD_START)
    curves = (basis(truth[:, :2], decays.TIMES) @ truth[:, 2:, None])[..., 0]
    (lower, upper), (below, above) = fit.intervals(), fit.band()
    shares = [
        *np.mean((lower < truth) & (truth < upper), axis=0),
        np.mean((below < curves) & (curves < above)),
    ]
    header = ["Slow rate", "Fast rate", "Slow size", "Fast size", "Offset", "Band"]
    return table("Coverage of 95% intervals", header, [[f"{share:.1%}" for share in shares]])


def many(n: int, backend: ulr.Backend) -> str:
    t, y = backend.asarray(decays.TIMES), backend.asarray(decays.simulate(n)[0])
    began = time.perf_counter()
    fit = ulr.fit_separable(decays.basis_on(backend.xp), t, y, decays.GOOD_START)
    share, seconds = backend.to_numpy(fit.converged).mean(), time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return f"{n:,} curves: {seconds:.1f} s, {share:.4%} converged, {peak:.1f} GB on the host"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.curves", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("nist", "speed", "coverage", "million"))
    parser.add_argument("--nist", type=Path, help="holds NIST's .dat files")
    parser.add_argument("--backend", default="numpy")
    given = parser.parse_args()
    if importlib.util.find_spec("jax"):
        importlib.import_module("jax").config.update("jax_enable_x64", True)
    backend = ulr.get_backend(given.backend)
    parts = {
        "nist": lambda: certified(given.nist, backend, range(100, 105)),
        "speed": lambda: speed(10_000, backend, 5),
        "coverage": lambda: coverage(10_000),
        "million": lambda: many(1_000_000, backend),
    }
    for part in given.parts:
        print(parts[part](), flush=True)


if __name__ == "__main__":
    main()
