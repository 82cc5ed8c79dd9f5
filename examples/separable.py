"""Fit two decays over an offset to 10,000 curves at once, with error bars."""

import argparse
from typing import Any

import numpy as np

import ulr_array as ulr


def decays(rates: Any, t: Any) -> Any:
    slow, fast = np.exp(-rates[..., :1] * t), np.exp(-rates[..., 1:] * t)
    return np.stack([slow, fast, np.ones_like(slow)], axis=-1)


def main(curves: int, plot: str | None = None) -> float:
    """The share of the 95% intervals that hold the true rates."""
    rng, t = np.random.default_rng(0), np.linspace(0, 10, 64)
    rates = rng.uniform([0.2, 1.5], [0.5, 4], (curves, 2))
    y = (decays(rates, t) @ rng.uniform(0.5, 2, (curves, 3, 1)))[..., 0]
    y += rng.normal(0, 0.01, y.shape)
    y[0, 20:30] = np.nan  # missing points

    fit = ulr.fit_separable(decays, t, y, start=[0.3, 2.5])
    print(fit.summary(["slow rate", "fast rate", "slow size", "fast size", "offset"]))
    if plot:
        fit.plot(plot, index=0)
    lower, upper = fit.intervals(0.95)
    return float(np.mean((lower[:, :2] < rates) & (rates < upper[:, :2])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=int, default=10000)
    parser.add_argument("--plot", default="separable.png")
    print(f"The intervals hold {main(**vars(parser.parse_args())):.1%} of the true rates.")
