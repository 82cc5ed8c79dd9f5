"""The data of each task, as float32 rows split three ways. Nothing here depends on a run's seed."""

import gzip
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_sample_image

from ulr_array.datasets import load_dataset, read_cifar10

Pair = tuple[Any, Any]


class Splits(NamedTuple):
    train: Pair
    validation: Pair
    test: Pair


def _tensors(*pairs: Pair) -> Splits:
    def tensor(x: Any) -> Any:
        return torch.tensor(x, dtype=torch.float32 if x.dtype.kind == "f" else torch.int64)

    return Splits(*((tensor(x), tensor(y)) for x, y in pairs))


def _regression(x: Any, y: Any, held: int) -> Splits:
    """Shuffle, keep `held` rows each for validation and test, and standardise by the rest."""
    test, validation, train = np.split(
        np.random.default_rng(0).permutation(len(x)), [held, 2 * held]
    )
    x = (x - x[train].mean(axis=0)) / x[train].std(axis=0)
    y = y.reshape(len(y), -1) - y[train].mean(axis=0)
    y = y / y[train].std()
    return _tensors(*((x[rows], y[rows]) for rows in (train, validation, test)))


def smooth(_: Path) -> Splits:
    """Franke's function of two variables, without noise."""
    points = np.random.default_rng(1).uniform(size=(24_576, 2))
    x, y = 9 * points.T
    height = (
        0.75 * np.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * np.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * np.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * np.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )
    return _regression(points, height, 4096)


def photograph(_: Path) -> Splits:
    """The colour of each pixel of scikit-learn's flower, halved in size, from its position."""
    image = load_sample_image("flower.jpg")[:426].reshape(213, 2, 320, 2, 3).mean(axis=(1, 3))
    positions = np.indices((213, 320)).reshape(2, -1).T / 320
    angles = 2 * np.pi * positions @ np.random.default_rng(2).normal(scale=8, size=(2, 32))
    return _regression(np.c_[np.sin(angles), np.cos(angles)], image.reshape(-1, 3), 6000)


def _runge_kutta(slope: Any, state: Any, duration: float, steps: int) -> Any:
    h = duration / steps
    for _ in range(steps):
        a = slope(state)
        b = slope(state + h / 2 * a)
        c = slope(state + h / 2 * b)
        state = state + h / 6 * (a + 2 * b + 2 * c + slope(state + h * c))
    return state


def solve_burgers(start: Any, viscosity: float, duration: float, steps: int) -> Any:
    """u_t + u u_x = viscosity·u_xx on a circle of length 2π, by Fourier collocation."""
    waves = np.arange(start.shape[-1] // 2 + 1)
    unaliased = waves < start.shape[-1] / 3

    def slope(modes: Any) -> Any:
        flux = np.fft.rfft(np.fft.irfft(modes) ** 2) / 2
        return unaliased * (-1j * waves * flux - viscosity * waves**2 * modes)

    return np.fft.irfft(_runge_kutta(slope, np.fft.rfft(start), duration, steps))


def burgers(_: Path) -> Splits:
    """The solution at 128 points and time 1, from the six Fourier coefficients of its start."""
    coefficients = np.random.default_rng(3).uniform(-1, 1, size=(14_000, 6))
    waves = np.arange(1, 4)[:, None]
    angles = waves * np.linspace(0, 2 * np.pi, 128, endpoint=False)
    start = coefficients @ np.r_[np.sin(angles) / waves, np.cos(angles) / waves]
    chunks = [solve_burgers(chunk, 0.1, 1.0, 80) for chunk in np.array_split(start, 50)]
    return _regression(coefficients, np.concatenate(chunks), 2000)


def lorenz(_: Path) -> Splits:
    """The Lorenz system's state a quarter of a time unit later, measured with 1% noise."""

    def slope(state: Any) -> Any:
        x, y, z = state
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 * z / 3])

    rng = np.random.default_rng(4)
    start = rng.uniform([-15, -20, 5], [15, 20, 45], size=(24_000, 3))
    end = _runge_kutta(slope, start.T, 0.25, 50).T
    return _regression(start, end + 0.01 * end.std(axis=0) * rng.normal(size=end.shape), 4000)


def california_table(folder: Path) -> tuple[dict[str, Any], Any]:
    """The input columns by name, and the prices."""
    with gzip.open(folder / "california_housing.csv.gz", "rt") as file:
        table = np.genfromtxt(file, delimiter=",", names=True)
    columns = {name: table[name] for name in table.dtype.names or ()}
    prices = columns.pop("MedHouseVal")
    return columns, prices


def california(folder: Path) -> Splits:
    columns, prices = california_table(folder)
    # A few districts are hundreds of deviations out in these, and would decide the test loss.
    skewed = ("AveRooms", "AveBedrms", "Population", "AveOccup")
    x = np.column_stack([np.log(x) if name in skewed else x for name, x in columns.items()])
    return _regression(x, prices, 3000)


def _images(train: Pair, test: Pair) -> Splits:
    x, y = train
    return _tensors((x[:-10_000], y[:-10_000]), (x[-10_000:], y[-10_000:]), test)


def mnist(folder: Path) -> Splits:
    return _images(*load_dataset(folder / "mnist")[:2])


def fashion(folder: Path) -> Splits:
    return _images(*load_dataset(folder / "fashion-mnist")[:2])


def cifar(folder: Path) -> Splits:
    splits = read_cifar10(folder / "cifar-10-batches-bin")
    return _images(*(((x.reshape(len(x), -1).astype(np.float32) - 120) / 64, y) for x, y in splits))
