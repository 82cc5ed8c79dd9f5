"""A global fit of time-resolved spectra: A turns into B, which decays.

Each wavelength is one curve in time. All share the two lifetimes and the instrument's response,
and their coefficients are the spectra of A and B, which cannot be negative.
"""

import argparse
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import log_ndtr

import ulr_array as ulr

TRUTH = np.array([1.5, 12.0, 0.2])  # the lifetimes of A and B, and the pulse's width, in ps


def concentrations(params: Any, t: Any) -> Any:
    first, second, width = params
    # An exponential that a Gaussian pulse starts.
    a, b = (
        np.exp((width / life) ** 2 / 2 - t / life + log_ndtr(t / width - width / life))
        for life in (first, second)
    )
    return np.stack([a, (b - a) * second / (second - first)], axis=-1)


def main(wavelengths: int, plot: str | None = None) -> Any:
    """The errors of the parameters, in standard errors."""
    t, colours = (
        np.r_[np.linspace(-1, 2, 40), np.geomspace(2.1, 60, 60)],
        np.linspace(400, 700, wavelengths),
    )
    spectra = 0.05 + np.exp(-(((colours[:, None] - [480, 580]) / [40, 60]) ** 2))
    y = spectra @ concentrations(TRUTH, t).T + np.random.default_rng(0).normal(
        0, 0.02, (wavelengths, len(t))
    )

    fit = ulr.fit_separable(
        concentrations, t, y, [0.5, 30, 0.1], bounds=(0.01, None), nonnegative=True, shared=True
    )
    print(fit.summary(["lifetime of A", "lifetime of B", "pulse width", "A", "B"]))
    if plot:
        figure = Figure(figsize=(9, 3.5), layout="constrained")
        left, right = figure.subplots(1, 2)
        left.plot(t, concentrations(fit.params, t), label=["A", "B"])
        left.set(xlabel="time, ps", ylabel="concentration", xscale="symlog")
        right.plot(colours, fit.coefficients)
        right.set(xlabel="wavelength, nm", ylabel="fitted spectrum")
        left.legend()
        figure.savefig(plot)
    return (fit.params - TRUTH) / fit.standard_errors[0, :3]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wavelengths", type=int, default=300)
    parser.add_argument("--plot", default="global_fit.png")
    print("Off by these standard errors:", main(**vars(parser.parse_args())).round(1))
