"""The contract's error bound, and the probes that error estimates are made with."""

from typing import NamedTuple

from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits

STEP_MARGIN = 2.0**2  # on the squared size of an error that a refinement step measured
# An answer under this fraction of the problem's scale is about zero,
_ABOUT_ZERO = 1e-7
# and then its error may be this many roundings of that scale.
_ROUNDINGS = 256


class Bound(NamedTuple):
    """Everything here is a squared norm, or a ratio of two. NaN fails every test."""

    tolerance: float
    small: float
    rounding: float
    # Sizes that underflow or overflow, in the arithmetic or in the result, prove nothing.
    floor: float
    ceiling: float

    @staticmethod
    def of(backend: Backend, spec: BatchSpec, dtype: DType) -> "Bound":
        arithmetic, result = limits(backend, dtype), limits(backend, spec.dtype)
        return Bound(
            tolerance=result.tolerance**2,
            small=max(_ABOUT_ZERO, 16 * arithmetic.eps) ** 2,
            rounding=(_ROUNDINGS * min(arithmetic.eps, result.eps)) ** 2,
            floor=max(arithmetic.tiny * 1e8, result.tiny**2 * spec.rows * spec.width),
            ceiling=min(arithmetic.largest, result.largest * result.largest),
        )

    def met(self, size: Array, error: Array) -> Array:
        return error + self.floor <= self.tolerance * size

    def about_zero(self, size: Array, error: Array, scale: Array) -> Array:
        rounded = error + self.floor <= self.rounding * scale
        return rounded & (size <= self.small * scale) & (scale < self.ceiling)


def underflow_error(backend: Backend, diagonal: Array, size: Array, terms: int = 1) -> Array:
    """What underflow may cost a solution of this `size`, given its system's `diagonal`, (n, 1).

    Each of the `terms` products in a sum may lose the least normal number, since JAX and some GPU
    libraries flush what is smaller to zero. The system's conditioning may multiply that by 1/ε.
    """
    precision = limits(backend, diagonal.dtype)
    least = backend.xp.min(diagonal, axis=-2, keepdims=True)
    lost = (terms * precision.tiny / precision.eps) / least
    return lost * (lost * (size + 1))


def vanishes(backend: Backend, x: Array) -> Array:
    return backend.everywhere(x == 0)
