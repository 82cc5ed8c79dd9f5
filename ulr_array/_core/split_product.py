"""AᵀX with far less than ordinary rounding, for X whose columns are centred.

At the solution AᵀR nearly cancels. Its rounding, and that of A itself, reach the head multiplied
by the square of the condition number, whichever factorisation is used. Both can be avoided.

Round each column of two matrices to b bits below its largest entry, where 2b + log₂ m bits fit
in the arithmetic. Every partial sum in the product of those high parts is then exact, and the
products that involve the low parts are 2⁻ᵇ times smaller, as is their rounding. The features
enter as Z − pivot, with the error of that subtraction recovered and added to the low part.
"""

import math
from collections.abc import Callable

from ulr_array._backends import Array, Backend
from ulr_array._core.dtypes import limits
from ulr_array._core.ridge import Problem


def _split(backend: Backend, x: Array, bits: int) -> tuple[Array, Array]:
    xp, fixed = backend.xp, backend.detach(x)
    largest = xp.max(xp.abs(fixed), axis=-2, keepdims=True)
    largest = xp.where(largest > 0, largest, xp.ones_like(largest))
    # nextafter yields a power of two exactly, which pow does not on every device.
    spacing = xp.nextafter(largest, largest * 2) - largest
    quantum = spacing * (2.0 ** (1 - bits) / limits(backend, x.dtype).eps)
    high = xp.round(fixed / quantum) * quantum
    return high, x - high


def transposed_product(problem: Problem, split: bool) -> tuple[Callable[[Array], Array], float]:
    """Return the map X → AᵀX, and its rounding as a fraction of the ordinary product's."""
    backend, dtype = problem.backend, problem.a.dtype
    if not split:
        return lambda x: backend.all_reduce_sum(backend.matmul(problem.a.mT, x)), 1.0
    xp, (_, pivot, offset) = backend.xp, problem.features
    digits = -math.log2(limits(backend, dtype).eps)
    bits = max(1, int((digits - math.log2(problem.spec.rows)) / 2))
    features = problem.rows.features
    shifted = features if pivot is None else features - pivot
    high, low = _split(backend, shifted, bits)
    if pivot is not None:
        fixed, shifted = backend.detach(features), backend.detach(shifted)
        taken = fixed - shifted  # Knuth's two-sum
        low = low + ((fixed - (shifted + taken)) + (taken - pivot))
    high, low = backend.cast(high, dtype).mT, backend.cast(low, dtype).mT

    def transposed(x: Array) -> Array:
        x = problem.weighted(x)
        x_high, x_low = _split(backend, x, bits)
        product = high @ x_high + (high @ x_low + low @ x)
        if offset is None:
            return product
        sums = xp.sum(x_high, axis=-2, keepdims=True) + xp.sum(x_low, axis=-2, keepdims=True)
        return product - offset.mT * sums

    # A column's largest entry, which sets the split, may be well above its typical one.
    return transposed, min(1.0, 2.0 ** (3 - bits))
