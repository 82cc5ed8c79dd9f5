"""`check_implementation`."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ulr_array.testing._catalogue import Shape, catalogue
from ulr_array.testing._diagnosis import diagnose
from ulr_array.testing._report import OracleFailure, Report, Result, grade


def check_implementation(
    f: Callable[..., Any],
    dtype: Any = "float64",
    supports: Iterable[str] = (),
    shapes: Iterable[Shape] | None = None,
    *,
    strict: bool = False,
) -> Report:
    """Run `f` on graded cases, and compare it with the reference.

    Args:
        f: Called as `f(features, targets, ridge, **options)`, on C-contiguous NumPy matrices that
            are already rounded to `dtype`. It returns a mapping with any of "value", "grad",
            "weight" and "bias", whose arrays may be of any backend.
        dtype: "float64" or "float32".
        supports: The options that `f` takes: "sample_weight", "intercept", "classes", "previous"
            and "prox", and with those two "loss", which is then "logistic". The names "logistic"
            and "binary" ask for that loss's cases alone, which pass `loss`, `previous` and `prox`.
        shapes: The only (m, d, k) that `f` takes.
        strict: Add cases that a plain solve fails, and hold `f` to this library's own bound.

    Raises:
        OracleFailure: An AssertionError that gives the smallest failing case and the likely
            mistake.
    """
    __tracebackhide__ = True  # for pytest
    if not callable(f):
        raise TypeError(f"f must be a function of features, targets and ridge; got {f!r}")
    results, cause = [], None
    for case in catalogue(dtype, supports, shapes, strict):
        features, targets, ridge, options = copy.deepcopy(case.problem)  # f may write over them
        try:
            answer = f(features, targets, ridge, **options)
        except Exception as error:
            results.append(Result(case, fault=f"f raised {type(error).__name__}: {error}"))
            cause = cause or error
        else:
            results.append(grade(case, answer))
    report = Report(tuple(results), diagnose(results))
    if not report.passed:
        raise OracleFailure(report) from cause
    return report
