"""Finding, checking and standardising the data that `ulr-array train` is given."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ulr_array._backends import backend_of
from ulr_array._io.archive import Arrays, read_archive
from ulr_array._training.scaling import column_scales
from ulr_array.datasets._cifar import looks_like_cifar10, read_cifar10
from ulr_array.datasets._idx import read_mnist

_PARTS = ("x_train", "y_train", "x_test", "y_test")


class Dataset(NamedTuple):
    """Standardised float32 rows. Targets are float32 numbers, or indices into `labels`."""

    train: tuple[Any, Any]
    test: tuple[Any, Any]
    shift: Any
    scale: Any
    labels: tuple[int | str, ...] | None


def load_dataset(path: str | Path | None) -> Dataset:
    """Read a folder of IDX files, CIFAR-10 or an .npz file; or, for None, scikit-learn's digits."""
    if path is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _prepare(_split(digits.images, digits.target))
    path = Path(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist; DATA is a folder of IDX files or an .npz file")
    parts = _read(path)
    try:
        return _prepare(parts if len(parts) == len(_PARTS) else _split(*parts.values()))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read(path: Path) -> Arrays:
    is_cifar = looks_like_cifar10(path)
    if not (is_cifar or path.is_dir()):
        return _read_npz(path)
    train, test = read_cifar10(path) if is_cifar else read_mnist(path)
    return dict(zip(_PARTS, (*train, *test), strict=True))


def _read_npz(path: Path) -> Arrays:
    arrays = {name.lower(): array for name, array in read_archive(path).items()}
    for names in (_PARTS, ("x", "y")):
        if all(name in arrays for name in names):
            return {name: arrays[name] for name in names}
    raise ValueError(
        f"{path} holds {', '.join(arrays) or 'no arrays'}; it needs x and y, or {', '.join(_PARTS)}"
    )


def _check_rows(x: Any, y: Any) -> None:
    if x.ndim < 1 or x.size == 0 or y.size == 0 or y.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"inputs of shape {x.shape} and targets of shape {y.shape} need the same number of "
            "rows, and no empty axis"
        )


def _split(x: Any, y: Any) -> Arrays:
    """Keep a fixed random fifth for testing."""
    _check_rows(x, y)
    if len(x) < 5:
        raise ValueError(f"{len(x)} rows are too few to keep a fifth for testing")
    test, train = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 5])
    return dict(zip(_PARTS, (x[train], y[train], x[test], y[test]), strict=True))


def _prepare(parts: Arrays) -> Dataset:
    x, y, x_test, y_test = (parts[name] for name in _PARTS)
    _check_rows(x, y)
    _check_rows(x_test, y_test)
    for name, array in parts.items():
        if array.dtype.kind not in ("biuf" if name.startswith("x") else "biufUS"):
            raise ValueError(f"{name} has dtype {array.dtype}, which is not a real number")
        if array.dtype.kind == "f" and not np.all(np.abs(array) <= np.finfo(np.float32).max):
            raise ValueError(f"{name} holds NaN, infinity or numbers too large for float32")
    for name, train, test in (("inputs", x, x_test), ("targets", y, y_test)):
        kinds = {"number" if a.dtype.kind == "f" else a.dtype.kind in "US" for a in (train, test)}
        if train.shape[1:] != test.shape[1:] or (name == "targets" and len(kinds) > 1):
            raise ValueError(
                f"the training {name} are {train.dtype} of shape {train.shape}, but the test "
                f"{name} are {test.dtype} of shape {test.shape}"
            )

    labels = None
    if y.dtype.kind == "f":
        y, y_test = (a.reshape(len(a), -1).astype(np.float32) for a in (y, y_test))
    else:
        both = np.concatenate([_label_column(y), _label_column(y_test)])
        names, indices = np.unique(both, return_inverse=True)
        labels, (y, y_test) = tuple(names.tolist()), np.split(indices, [len(y)])

    # Pixels share one unit, and a rarely lit one must not be blown up. Columns each have theirs.
    is_image = x.ndim > 2 or x.dtype == np.uint8
    dtype = np.result_type(x.dtype, x_test.dtype, np.float32)
    x, x_test = (a.reshape(len(a), -1).astype(dtype) for a in (x, x_test))
    shift = x.mean(axis=0, dtype=np.float64).astype(dtype)
    x -= shift
    variance = np.einsum("ij,ij->j", x, x, dtype=np.float64) / len(x)
    variance = (
        np.full_like(variance, variance.mean()) if is_image else variance * (np.ptp(x, axis=0) > 0)
    )
    level = np.full_like(shift, abs(shift).mean()) if is_image else shift
    scale = column_scales(backend_of({"x": x}), level, variance, dtype).astype(dtype)
    x, x_test = (np.asarray(a / scale, np.float32) for a in (x, x_test - shift))
    return Dataset((x, y), (x_test, y_test), shift, scale, labels)


def _label_column(y: Any) -> Any:
    """Labels as a vector, from a vector, a single column or one-hot rows."""
    if y.size == len(y):
        return y.reshape(-1).astype(str) if y.dtype.kind == "S" else y.reshape(-1)
    one_hot = y.ndim == 2 and y.dtype.kind in "biu" and np.all((y == 0) | (y == 1))
    if one_hot and np.all(y.sum(axis=1) == 1):
        return y.argmax(axis=1)
    raise ValueError(
        f"targets of dtype {y.dtype} and shape {y.shape} are not one label a row; store them as "
        "floats if they are numbers"
    )
