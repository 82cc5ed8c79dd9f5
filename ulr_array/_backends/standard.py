"""The primitives that the mathematics needs, written with the Array API standard alone.

Each library's subclass replaces the ones that it can do faster or must do differently.
Matrices are the last two axes; any axes before them are independent tasks.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

# The standard defines no types that every library's arrays satisfy.
Array: TypeAlias = Any
DType: TypeAlias = Any

Result = TypeVar("Result")

NO_DERIVATIVE = (
    "only the first derivative of `value` is available here; detach the head, `grad` and "
    "`data_loss` before using them in what you differentiate. For the squared loss, "
    "reduced_objective and solve_head have every derivative"
)
# Workers vote on ending a loop this seldom, so that most iterations cost them one sum.
_VOTE_EVERY = 4


class Workers(Protocol):
    """Processes that each hold some of a batch's rows, and make the same calls in turn."""

    @property
    def count(self) -> int: ...

    def sum(self, x: Array) -> Array: ...

    def max(self, x: Array) -> Array: ...


@dataclass(frozen=True)
class Backend:
    """An array library and one of its devices.

    Attributes:
        name: The name that `get_backend` takes, such as "numpy" or "torch:cuda".
        xp: The Array API namespace.
        device: The device on which `asarray` places arrays.
        workers: Who else holds rows of the batch; None for a process on its own.
    """

    name: str
    xp: Any
    device: Any
    workers: Workers | None = field(default=None, repr=False)

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        """Return `x`, an array of this library or anything NumPy reads, on this device."""
        return self.xp.asarray(x, dtype=dtype, device=self.device)

    def to_numpy(self, x: Array) -> np.ndarray[Any, Any]:
        """Return an array of this library as a NumPy array on the host."""
        host = self.xp.__array_namespace_info__().default_device()
        return np.from_dlpack(x.to_device(host))

    def synchronize(self, x: Array) -> None:
        """Wait until `x` has been computed, so that it can be timed."""

    # What the library and the device can do.

    @property
    def has_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    @property
    def float64_remedy(self) -> str:
        return "move the arrays to a device that has float64"

    @property
    def has_true_float32(self) -> bool:
        """False if float32 products are rounded further and `full_precision` cannot stop it."""
        return True

    @property
    def on_accelerator(self) -> bool:
        """True if reading a value, or a factorisation that iterates, stalls a device."""
        return False

    @property
    def compiles(self) -> bool:
        """True if `run` traces its function, which then cannot read values."""
        return False

    def is_readable(self, *arrays: Array) -> bool:
        """False under a tracer or graph capture, where values cannot be read on the host."""
        return True

    def is_tracked(self, *arrays: Array) -> bool:
        """True if a framework may differentiate or transform what is computed from these."""
        return False

    def detach(self, x: Array) -> Array:
        return x

    def full_precision(self) -> AbstractContextManager[Any]:
        """A scope with no autocast, no reduced-precision products and no warnings about NaN."""
        return np.errstate(all="ignore")  # for libraries built on NumPy

    def run(self, function: Callable[..., Result], plan: Any, *arrays: Any) -> Result:
        """`call`, compiled once for each hashable plan if that pays."""
        return self.call(function, plan, *arrays)

    def call(self, function: Callable[..., Result], plan: Any, *arrays: Any) -> Result:
        """`function(self, plan, *arrays)`, at full precision."""
        with self.full_precision():
            return function(self, plan, *arrays)

    def iterate(
        self,
        step: Callable[[Result], Result],
        state: Result,
        unfinished: Callable[[Result], Array],
        limit: int,
        may_read: bool,
    ) -> Result:
        """Apply `step` up to `limit` times, to a tuple of arrays.

        The loop ends once nothing is `unfinished`, if that can be known. So a step must leave
        finished tasks as they are.
        """
        for index in range(limit):
            asks = may_read and (self.workers is None or index % _VOTE_EVERY == 1)
            if asks and not self.anywhere(unfinished(state)):
                break
            state = step(state)
        return state

    def anywhere(self, condition: Array) -> bool:
        """Whether any entry is true, on any worker. Reads on the host."""
        found = self.xp.any(condition)
        return bool(found if self.workers is None else self.all_reduce_count(found))

    def is_known_true(self, condition: Array) -> bool:
        """True only if a lone boolean is true and costs nothing to look at. For short cuts."""
        return False

    def refuse_derivative(self, x: Array, *sources: Array) -> Array:
        """`x`, made to raise if a framework asks how it depends on `sources`."""
        return x

    def differentiable_once(self, x: Array) -> Array:
        """`x`, made to raise if a framework takes a second derivative through it."""
        return x

    def with_gradient(self, value: Array, x: Array, gradient: Array) -> Array:
        """A detached `value`, given this gradient in `x` and made to raise for a second one.

        The value's axes are the first axes of `x`.
        """
        return value

    def numpy_delegate(self, operations: float, *arrays: Array) -> "Backend | None":
        """A backend that is faster for `to_numpy` of these readable arrays, if there is one.

        `operations` is the work to be done, apart from the primitives below on single matrices.
        """
        return None

    def constant(self, make: Callable[..., Array], *key: Any) -> Array:
        """`make(self, *key)`, which the backend may remember. The caller must not change it."""
        return make(self, *key)

    # Rows that are spread over workers. On one worker these change nothing.

    def among(self, workers: Workers | None) -> "Backend":
        if workers is None and self.workers is None:
            return self
        return type(self)(self.name, self.xp, self.device, workers)

    def all_reduce_sum(self, x: Array) -> Array:
        """The sum of `x` over the workers."""
        return x if self.workers is None else self.workers.sum(x)

    def all_reduce_sums(self, *arrays: Array) -> tuple[Array, ...]:
        """`all_reduce_sum` for arrays of one dtype, in one exchange."""
        if self.workers is None:
            return arrays
        summed = self.all_reduce_sum(self.xp.concat([self.xp.reshape(x, (-1,)) for x in arrays]))
        parts, start = [], 0
        for x in arrays:
            stop = start + math.prod(x.shape)
            parts.append(self.xp.reshape(summed[start:stop], x.shape))
            start = stop
        return tuple(parts)

    def all_reduce_count(self, condition: Array) -> Array:
        """On how many workers each entry is true."""
        return self.all_reduce_sum(self.cast(condition, self.xp.float32))

    def column_max(self, x: Array) -> Array:
        """The largest entry of each column on any worker, (..., 1, columns), detached."""
        largest = self.detach(self.xp.max(x, axis=-2, keepdims=True))
        return largest if self.workers is None else self.workers.max(largest)

    def everywhere(self, condition: Array) -> Array:
        """Whether each matrix is true throughout, on every worker, shaped (..., 1, 1)."""
        holds = self.xp.all(condition, axis=(-2, -1), keepdims=True)
        return holds if self.workers is None else self.all_reduce_count(~holds) == 0

    # Released names.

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

    # Arithmetic.

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def subtract(self, x: Array, row: Array) -> Array:
        """`x - row`, where the row may be far shorter than `x` is tall."""
        return x - row

    def subtract_from(self, owned: Array, x: Array) -> Array:
        """`owned - x`, reusing the memory of `owned`, which the caller gives up."""
        owned -= x
        return owned

    def matmul(self, tall: Array, thin: Array) -> Array:
        """A product whose right factor may have few columns."""
        return tall @ thin

    def matmul_over(self, owned: Array, x: Array, y: Array) -> Array:
        """`x @ y`, reusing the memory of `owned`, which has its shape and is given up."""
        return x @ y

    def cosines(self, x: Array, y: Array, size: float) -> Array:
        """`size * cos(x @ y)`, for two matrices."""
        return size * self.xp.cos(x @ y)

    def quiet_threads(self) -> AbstractContextManager[Any]:
        """A scope for small products, whose idle threads would slow what comes after."""
        return nullcontext()

    def take_rows(self, x: Array, indices: Array) -> Array:
        return self.xp.take(x, indices, axis=0)

    def column_dots(self, x: Array, y: Array) -> Array:
        """The dot product of each pair of columns, shaped (..., 1, columns)."""
        return self.xp.sum(x * y, axis=-2, keepdims=True)

    def row_sums(self, x: Array) -> Array:
        return self.xp.sum(x, axis=-1, keepdims=True)

    def inner(self, x: Array, y: Array) -> Array:
        """The Frobenius inner product of each pair of matrices, shaped (..., 1, 1)."""
        return self.total(x * y)

    def total(self, x: Array) -> Array:
        """The sum over each matrix, shaped (..., 1, 1)."""
        return self.xp.sum(x, axis=(-2, -1), keepdims=True)

    def squared_norm(self, x: Array) -> Array:
        """The squared Frobenius norm of each matrix, shaped (..., 1, 1)."""
        return self.total(x * x)

    def diagonal(self, x: Array) -> Array:
        """The diagonal as a column, (..., n, 1), that outlives changes to `x`."""
        return self.xp.linalg.diagonal(x)[..., None] + 0

    def gram(self, x: Array) -> Array:
        """`xᵀx`. Only the lower triangle is promised."""
        return x.mT @ x

    def add_to_diagonal(self, owned: Array, amount: Array | float) -> Array:
        """Add a number or a column to the diagonal of a matrix that the caller gives up."""
        return owned + amount * self.xp.eye(owned.shape[-1], dtype=owned.dtype, device=self.device)

    def cholesky(self, owned: Array) -> tuple[Array, Array]:
        """Factor a lower triangle that the caller gives up. Never raises because of values.

        Returns the lower factor and, shaped (..., 1, 1), whether the factorisation succeeded.
        """
        xp = self.xp
        n = owned.shape[-1]
        symmetric = xp.reshape(xp.tril(owned) + xp.tril(owned, k=-1).mT, (-1, n, n))
        factors = []
        for task in range(math.prod(owned.shape[:-2])):
            try:
                factors.append(xp.linalg.cholesky(symmetric[task, ...]))
            except (ValueError, RuntimeError):  # the standard names no exception
                factors.append(xp.zeros_like(symmetric[task, ...]))
        return self.invertible(xp.reshape(xp.stack(factors), owned.shape))

    def invertible(self, lower: Array) -> tuple[Array, Array]:
        """Replace singular or non-finite triangles by the identity, and say which were kept."""
        xp = self.xp
        kept = xp.all(xp.isfinite(lower) & (self.diagonal(lower) != 0), axis=(-2, -1))
        kept = kept[..., None, None]
        identity = xp.eye(lower.shape[-1], dtype=lower.dtype, device=self.device)
        return xp.where(kept, lower, identity), kept

    def cholesky_solve(self, lower: Array, rhs: Array) -> Array:
        """Solve `lower lowerᵀ x = rhs`."""
        # On an upper triangle LU never pivots, so it is back substitution. Reversing both axes
        # turns the lower triangle into one.
        xp = self.xp
        half = xp.linalg.solve(xp.flip(lower, axis=(-2, -1)), xp.flip(rhs, axis=-2))
        return xp.linalg.solve(lower.mT, xp.flip(half, axis=-2))
