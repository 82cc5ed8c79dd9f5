"""Trying routes in turn until one is reliable, and saying so when none is."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ulr_array._backends import Array, Backend, DType
from ulr_array._maths.batch import Layout, check_choice


class UnreliableWarning(RuntimeWarning):
    """A result could not be shown to meet the error bound."""


def warn(message: str) -> None:
    """Give an `UnreliableWarning` that points at the first caller outside this library."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ulr_array."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UnreliableWarning, stacklevel=level)


class Attempt(NamedTuple):
    """Every field is a matrix after the task axes; single numbers are (1, 1)."""

    value: Array
    data_loss: Array
    grad: Array
    weight: Array
    bias: Array
    reliable: Array


def arithmetics(backend: Backend, layout: Layout, precision: str) -> list[DType]:
    """The dtypes in which a solve may run, narrowest first."""
    check_choice("precision", precision, ("auto", "float32", "float64"))
    xp = backend.xp
    if not backend.has_float64:
        if precision == "float64":
            raise ValueError(
                f"precision='float64' is not available here: {backend.float64_remedy}, "
                "or use precision='auto'"
            )
        return [xp.float32]
    shared = backend.workers is not None and precision == "auto"
    if not backend.has_true_float32 or precision == "float64" or shared:
        return [xp.float64]
    if precision == "float32":
        return [xp.float32]
    return [xp.float32, xp.float64] if layout.dtype == xp.float32 else [xp.float64]


def remedy(backend: Backend, dtypes: list[DType], *remedies: str) -> str:
    """What to try about an unreliable solve, in words."""
    if not backend.has_float64:
        remedies = (backend.float64_remedy, *remedies)
    elif dtypes[-1] == backend.xp.float32:
        remedies = ("use precision='auto'", *remedies)
    return ", or ".join([*remedies, "bring features and targets nearer to unit scale"])


def first_reliable(
    backend: Backend,
    attempt: Callable[[Any], Attempt],
    routes: Sequence[Any],
    diagnose: Callable[[], None],
    remedy: str,
) -> Attempt:
    """Give each task the first result that is reliable, or else the last. Reads on the host.

    `diagnose` raises if the values themselves are to blame for a failure.
    """
    xp = backend.xp
    best: Attempt | None = None
    for route in routes:
        latest = attempt(route)
        if not backend.anywhere(~latest.reliable):
            return latest
        if best is None:
            diagnose()
        elif backend.anywhere(best.reliable & ~latest.reliable):
            kept = best.reliable & ~latest.reliable
            pairs = zip(best, latest, strict=True)
            latest = Attempt(*(xp.where(kept, backend.cast(x, y.dtype), y) for x, y in pairs))
        best = latest
    assert best is not None
    if backend.anywhere(~best.reliable):
        failed = int(xp.count_nonzero(~best.reliable))
        which = f" for {failed} of the tasks" if routes[0].layout.tasks else ""
        warn(
            f"the solve could not be shown to meet its error bound{which}, so `reliable` is "
            f"false: {remedy}"
        )
    return best
