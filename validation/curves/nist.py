"""NIST's separable problems: their forms, their files, and problems of the same kinds."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ulr_array as ulr


class Form(NamedTuple):
    """Parameters are numbered as NIST numbers them: b[1] is the first."""

    columns: Callable[[Any, Any, Any], list[Any]]  # of the array library, x and b
    linear: list[int]
    swappable: tuple[list[int], ...] = ()  # terms of one kind, whose order means nothing
    unsigned: tuple[int, ...] = ()  # widths, which are only squared


class Problem(NamedTuple):
    x: Any
    y: Any
    starts: Any  # (2, parameters)
    values: Any
    deviations: Any


def _waves(xp: Any, x: Any, b: Any) -> list[Any]:
    return [x**0, *(wave(2 * np.pi * x / t) for t in (12, b[4], b[7]) for wave in (xp.cos, xp.sin))]


def _rational(degree: int) -> Form:
    def columns(xp: Any, x: Any, b: Any) -> list[Any]:
        below = 1 + sum(b[degree + 1 + i] * x**i for i in range(1, degree + 1))
        return [x**i / below for i in range(degree + 1)]

    return Form(columns, list(range(1, degree + 2)))


_RISE = Form(lambda xp, x, b: [-xp.expm1(-b[2] * x)], [1])
_PEAKS = Form(
    lambda xp, x, b: [
        xp.exp(-b[2] * x),
        *(xp.exp(-(((x - b[i]) / b[i + 1]) ** 2)) for i in (4, 7)),
    ],
    [1, 3, 6],
    ([3, 4, 5], [6, 7, 8]),
    (5, 8),
)
_DECAYS = Form(
    lambda xp, x, b: [xp.exp(-b[i] * x) for i in (2, 4, 6)], [1, 3, 5], ([1, 2], [3, 4], [5, 6])
)
FORMS = {
    "Misra1a": _RISE,
    "Misra1b": Form(lambda xp, x, b: [1 - (1 + b[2] * x / 2) ** -2], [1]),
    "Misra1c": Form(lambda xp, x, b: [1 - (1 + 2 * b[2] * x) ** -0.5], [1]),
    "Misra1d": Form(lambda xp, x, b: [b[2] * x / (1 + b[2] * x)], [1]),
    "BoxBOD": _RISE,
    "DanWood": Form(lambda xp, x, b: [x ** b[2]], [1]),
    **dict.fromkeys(("Gauss1", "Gauss2", "Gauss3"), _PEAKS),
    **dict.fromkeys(("Lanczos1", "Lanczos2", "Lanczos3"), _DECAYS),
    "MGH09": Form(lambda xp, x, b: [(x**2 + x * b[2]) / (x**2 + x * b[3] + b[4])], [1]),
    "MGH10": Form(lambda xp, x, b: [xp.exp(b[2] / (x + b[3]))], [1]),
    "MGH17": Form(
        lambda xp, x, b: [x**0, xp.exp(-b[4] * x), xp.exp(-b[5] * x)], [1, 2, 3], ([2, 4], [3, 5])
    ),
    "ENSO": Form(_waves, [1, 2, 3, 5, 6, 8, 9], ([4, 5, 6], [7, 8, 9])),
    "Kirby2": _rational(2),
    "Hahn1": _rational(3),
    "Thurber": _rational(3),
    "Rat42": Form(lambda xp, x, b: [1 / (1 + xp.exp(b[2] - b[3] * x))], [1]),
    "Rat43": Form(lambda xp, x, b: [(1 + xp.exp(b[2] - b[3] * x)) ** (-1 / b[4])], [1]),
    "Eckerle4": Form(lambda xp, x, b: [xp.exp(-0.5 * ((x - b[3]) / b[2]) ** 2) / b[2]], [1]),
    "Bennett5": Form(lambda xp, x, b: [(b[2] + x) ** (-1 / b[3])], [1]),
}

# For generated problems: the range of x, the points, the noise, the truth, and two starts as
# factors on it. Their sizes, and how far off the starts are, resemble those of NIST's problems.
_LIKE: dict[str, tuple[Any, ...]] = {
    "Misra1a": (80, 760, 14, 0.1, [240, 5e-4], [1, 0.2], [1, 0.9]),
    "Misra1b": (80, 760, 14, 0.07, [340, 4e-4], [1, 0.25], [1, 0.5]),
    "Misra1c": (80, 760, 14, 0.06, [640, 2e-4], [1, 0.5], [1, 0.95]),
    "Misra1d": (80, 760, 14, 0.07, [440, 3e-4], [1, 0.33], [1, 0.98]),
    "BoxBOD": (1, 10, 6, 10, [210, 0.55], [1, 1.8], [1, 1.4]),
    "DanWood": (1.3, 1.7, 6, 0.03, [0.77, 3.9], [1, 1.3], [1, 1.04]),
    "Gauss3": (
        1,
        250,
        250,
        2.3,
        [99, 0.011, 101, 112, 23, 74, 148, 20],
        [1, 0.8, 1, 1.01, 0.86, 1, 0.95, 1],
        [1, 0.9, 1, 0.98, 1.07, 1, 0.94, 1.27],
    ),
    "Lanczos3": (
        0,
        1.15,
        24,
        3e-5,
        [0.09, 0.95, 0.84, 3, 1.6, 5],
        [1, 0.3, 1, 1.85, 1, 1.5],
        [1, 0.73, 1, 1.4, 1, 1.26],
    ),
    "MGH09": (0.06, 4, 30, 0.002, [0.19, 0.19, 0.12, 0.14], [1, 200, 340, 290], [1, 2, 3.4, 2.9]),
    "MGH10": (50, 125, 16, 2.6, [5.6e-3, 6200, 345], [1, 65, 72], [1, 0.65, 0.72]),
    "MGH17": (
        0,
        320,
        33,
        1.4e-3,
        [0.38, 1.9, -1.5, 0.013, 0.022],
        [1, 1, 1, 78, 90],
        [1, 1, 1, 0.78, 0.9],
    ),
    "ENSO": (
        1,
        168,
        168,
        1.5,
        [10, 3, 0.5, 44, -1.6, 0.5, 27, 0.2, 1.5],
        [1, 1, 1, 0.9, 1, 1, 0.93, 1, 1],
        [1, 1, 1, 0.99, 1, 1, 0.97, 1, 1],
    ),
    "Kirby2": (
        10,
        370,
        151,
        0.16,
        [1.7, -0.14, 2.6e-3, -1.7e-3, 2.2e-5],
        [1, 1, 1, 0.58, 0.46],
        [1, 1, 1, 0.87, 0.92],
    ),
    "Hahn1": (
        14,
        850,
        236,
        0.08,
        [1.1, -0.12, 4.1e-3, -1.4e-6, -5.8e-3, 2.4e-4, -1.2e-7],
        [1, 1, 1, 1, 8.7, 4.2, 8.1],
        [1, 1, 1, 1, 0.87, 0.42, 0.81],
    ),
    "Thurber": (
        -3,
        2.2,
        37,
        13,
        [1290, 1490, 583, 75, 0.97, 0.4, 0.05],
        [1, 1, 1, 1, 0.72, 0.75, 0.6],
        [1, 1, 1, 1, 1.03, 1, 1.01],
    ),
    "Rat42": (9, 79, 9, 1.1, [72, 2.6, 0.067], [1, 0.38, 1.5], [1, 0.95, 1.04]),
    "Rat43": (1, 15, 15, 20, [700, 5.3, 0.76, 1.3], [1, 1.9, 1.3, 0.78], [1, 0.95, 0.99, 1.02]),
    "Eckerle4": (400, 500, 35, 0.007, [1.55, 4.1, 451.5], [1, 2.4, 1.107], [1, 1.2, 0.997]),
    "Bennett5": (7.4, 12.3, 154, 1.9e-3, [-2500, 47, 0.93], [1, 1.07, 0.86], [1, 0.96, 0.91]),
}
KINDS = list(_LIKE)


def read(path: Path) -> Problem:
    lines = path.read_text().splitlines()
    rows = np.array(
        [line.split()[2:6] for line in lines[:60] if re.match(r"\s*b\d+ =", line)], float
    )
    y, x = np.loadtxt(lines[60:]).T
    return Problem(x, y, rows[:, :2].T, rows[:, 2], rows[:, 3])


def generate(name: str, seed: int) -> Problem:
    """Noise that is orthogonal to the Jacobian leaves the planted values at the minimum."""
    (low, high, m, noise, truth, *factors), form = _LIKE[name], FORMS[name]
    rng, x = np.random.default_rng(seed), np.linspace(low, high, m)
    truth = np.array(truth) * rng.uniform(0.995, 1.005, len(truth))

    def curve(values: Any) -> Any:
        b = np.r_[0, values]
        return np.stack(form.columns(np, x, b), axis=1) @ b[form.linear]

    # The complex step gives derivatives to rounding. Each is for a relative change.
    jacobian = np.stack(
        [curve(truth * (1 + 1e-30j * unit)).imag * 1e30 for unit in np.eye(len(truth))], 1
    )
    tangent, triangle = np.linalg.qr(jacobian)
    errors = noise * rng.normal(size=m)
    errors -= tangent @ (tangent.T @ errors)
    spread = np.linalg.norm(errors) / np.sqrt(m - len(truth))
    deviations = spread * np.abs(truth) * np.linalg.norm(np.linalg.inv(triangle), axis=1)
    return Problem(x, curve(truth) + errors, truth * factors, truth, deviations)


def digits(
    name: str, problem: Problem, start: int, backend: ulr.Backend
) -> tuple[float, float, bool]:
    """Of the worst value and deviation, in the best order of the terms; and `converged`."""
    form, xp = FORMS[name], backend.xp
    others = [i for i in range(1, len(problem.values) + 1) if i not in form.linear]

    def basis(params: Any, x: Any) -> Any:
        return xp.stack(
            form.columns(xp, x, {i: params[place] for place, i in enumerate(others)}), axis=-1
        )

    x, y = backend.asarray(problem.x), backend.asarray(problem.y)
    fit = ulr.fit_separable(basis, x, y, problem.starts[start, np.array(others) - 1])
    found = np.zeros((2, len(problem.values) + 1))
    found[0, others + form.linear] = np.r_[
        backend.to_numpy(fit.params), backend.to_numpy(fit.coefficients)
    ]
    found[1, others + form.linear] = backend.to_numpy(fit.standard_errors)
    found[0, form.unsigned] = np.abs(found[0, form.unsigned])
    errors, places = [], list(itertools.chain(*form.swappable))
    for terms in itertools.permutations(form.swappable):
        ordered = found.copy()
        ordered[:, places] = found[:, list(itertools.chain(*terms))]
        errors.append(
            tuple(np.abs(ordered[:, 1:] / [problem.values, problem.deviations] - 1).max(1))
        )
    value, deviation = -np.log10(np.nan_to_num(min(errors), nan=1).clip(1e-11, 1))
    return value, deviation, bool(fit.converged)
