"""Control flow and derivatives, for arrays that a framework may trace."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ulr_array._backends.arrays import Array, Result
from ulr_array._backends.communication import Communication

NO_DERIVATIVE = (
    "only the first derivative of `value` is available here; detach the head, `grad` and "
    "`data_loss` before using them in what you differentiate. For the squared loss, "
    "reduced_objective and solve_head have every derivative"
)
# Workers vote on ending a loop this seldom, so that most iterations cost them one sum.
_VOTE_EVERY = 4


class Tracing(Communication):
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

    def is_known_true(self, condition: Array) -> bool:
        """True only if a lone boolean is true and costs nothing to look at. For short cuts."""
        return False

    def full_precision(self) -> AbstractContextManager[Any]:
        """A scope for this thread, with no autocast and no warnings about NaN."""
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

    def unless(self, done: Array, result: Result, otherwise: Callable[[], Result]) -> Result:
        """`result` if every entry of `done` is true. It reads on the host unless it `compiles`."""
        return otherwise() if self.anywhere(~done) else result

    def when(
        self, condition: Array, compute: Callable[[], list[Array]], otherwise: list[Array]
    ) -> list[Array]:
        """`compute()` if a lone boolean is true. With no host read, it may always run."""
        pairs = zip(compute(), otherwise, strict=True)
        return [x if x is y else self.xp.where(condition, x, y) for x, y in pairs]

    def after(self, earlier: Array, x: Array) -> Array:
        """The matrix `x`, which a compiler may not use until the matrix `earlier` is computed."""
        return x

    def constant(self, make: Callable[..., Array], *key: Any) -> Array:
        """`make(self, *key)`, which the backend may remember. The caller must not change it."""
        return make(self, *key)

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

    def derivatives_of(self, function: Callable[..., Array], like: Array, *arrays: Any) -> Array:
        """Zeros shaped `like` `function(*arrays)`, with all of its derivatives."""
        result = function(*arrays)
        return result - self.detach(result)
