"""Checks of single arguments, shared by every layer."""

import math
import numbers
from typing import Any

from ulr_array._backends import Array


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return int(value)


def check_amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0; got {value}")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if check_amount(name, value) == 0:
        raise ValueError(f"{name} must be positive; got 0")
    return float(value)


def check_strength(name: str, value: Any) -> Array | float:
    if isinstance(value, numbers.Real) or not hasattr(value, "shape"):
        return check_amount(name, value)
    if tuple(value.shape) != ():
        raise ValueError(f"{name} must be a number or a 0-d array; got shape {tuple(value.shape)}")
    return value


def check_shape(name: str, x: Array, needed: tuple[int, ...], why: str) -> None:
    if tuple(x.shape) != needed:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {needed}, {why}")


def check_axis(feature_dim: Any, ndim: int) -> int:
    if check_count("feature_dim", feature_dim, -ndim) >= ndim:
        raise ValueError(f"feature_dim is {feature_dim}, but features has {ndim} axes")
    return int(feature_dim)


def check_factors(name: str, value: Any, k: int) -> tuple[float, ...]:
    """One weight for each of k outputs, read on the host. A lone `pos_weight` serves them all."""
    given = value.tolist() if hasattr(value, "tolist") else value
    is_sequence = isinstance(given, list | tuple)
    if name == "pos_weight" and (not is_sequence or len(given) == 1):
        given = list(given) * k if is_sequence else [given] * k
    elif not is_sequence:
        raise TypeError(f"{name} must be an array or a list of {k} numbers; got {value!r}")
    if len(given) != k:
        raise ValueError(f"{name} has {len(given)} entries; it needs {k}, one for each output")
    return tuple(check_amount(name, x) for x in given)


def check_version(path: Any, version: Any) -> None:
    if type(version) is not int:
        raise ValueError(
            f"{path} has format version {version!r}, of type {type(version).__name__}; it must be "
            "an integer"
        )
