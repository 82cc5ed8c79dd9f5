"""`Backend`, whose methods are written with the Array API standard alone.

Each library's subclass replaces the ones that it can do faster or must do differently.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from ulr_array._backends.arrays import Array
from ulr_array._backends.communication import Workers
from ulr_array._backends.kernels import Kernels
from ulr_array._backends.tracing import Tracing


@dataclass(frozen=True)
class Backend(Kernels, Tracing):
    """An array library and one of its devices.

    Attributes:
        name: The name that `get_backend` takes, such as "numpy" or "torch:cuda".
        xp: The Array API namespace.
        device: The device on which `asarray` places arrays.
        workers: Who else holds rows of the batch; None for a process on its own.
    """

    def among(self, workers: Workers | None) -> "Backend":
        if workers is None and self.workers is None:
            return self
        return type(self)(self.name, self.xp, self.device, workers)

    def numpy_delegate(self, operations: float, *arrays: Array) -> "Backend | None":
        """A backend that is faster for `to_numpy` of these readable arrays, if there is one.

        `operations` is the work to be done, apart from the primitives below on single matrices.
        """
        return None

    # Released names that the library itself does not use.

    def across(self, x: Array) -> Array:
        return self.all_reduce_sum(x)

    def each_across(self, *arrays: Array) -> tuple[Array, ...]:
        return self.all_reduce_sums(*arrays)

    def count_across(self, condition: Array) -> Array:
        return self.all_reduce_count(condition)

    def surely(self, condition: Array) -> bool:
        return self.is_known_true(condition)

    def stand_in(self, operations: float, *arrays: Array) -> "Backend | None":
        return self.numpy_delegate(operations, *arrays)

    def quiet_threads(self) -> AbstractContextManager[Any]:
        """A scope for small products, whose idle threads would slow what comes after."""
        return nullcontext()
