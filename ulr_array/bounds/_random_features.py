"""The theorem of Carratino, Rudi and Rosasco on SGD with random features."""

from typing import NamedTuple

from ulr_array._checks import check_count, check_positive


class ExcessRisk(NamedTuple):
    noise: float  # γ/b
    sampling: float  # (γt/M + 1)·γt/n
    optimisation: float  # 1/γt
    features: float  # 1/M

    @property
    def total(self) -> float:
        return sum(self)


def sgd_excess_risk(
    rows: int, *, width: int, batch_size: int, step: float, steps: int
) -> ExcessRisk:
    """The four terms that bound the squared loss's excess risk, up to a constant factor.

    The factor is not given, so this compares settings and predicts no number. It is for a constant
    step that is small enough to be stable, and features of bounded norm.
    """
    n, m = check_count("rows", rows, 1), check_count("width", width, 1)
    time = check_positive("step", step) * check_count("steps", steps, 1)
    noise = float(step) / check_count("batch_size", batch_size, 1)
    return ExcessRisk(noise, (time / m + 1) * time / n, 1 / time, 1 / m)
