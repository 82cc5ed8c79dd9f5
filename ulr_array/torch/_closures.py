"""One loss function for each step of an optimiser that takes a closure.

A line search evaluates the closure several times, and compares the values. So every evaluation
starts from the state in which the step found each head, and the heads advance once a step.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ulr_array._backends import Array
from ulr_array._online.step import Timing
from ulr_array.torch._buffers import NAMES, overwrite, snapshot

_STEPS = NAMES.index("steps")
_THREAD = threading.local()


class _Rewinding:
    """A closure that first puts back every head that it has advanced."""

    def __init__(self, closure: Callable[[], Any], optimizer: Any) -> None:
        self.closure, self.optimizer, self.evaluations = closure, optimizer, 0
        self.starts: dict[int, tuple[list[Array], list[Array]]] = {}

    def __call__(self) -> Any:
        loss = self.evaluate()
        if self.evaluations == 1 and self.searches and self._has_fresh_head():
            # A fresh head takes its units from the batch, so they would move with the parameters.
            self.starts = {}
            loss = self.evaluate()
        return loss

    @property
    def searches(self) -> bool:
        return isinstance(self.optimizer, torch.optim.LBFGS)

    def _has_fresh_head(self) -> bool:
        return any(start[_STEPS] == 0 for _, start in self.starts.values())

    def evaluate(self) -> Any:
        for buffers, start in self.starts.values():
            overwrite(buffers, start)
        outer, _THREAD.closure = getattr(_THREAD, "closure", None), self
        self.evaluations += 1
        try:
            return self.closure()
        finally:
            _THREAD.closure = outer


def timing_within_closure(buffers: list[Array]) -> Timing | None:
    """Call this before a head's buffers are advanced. It is None outside a closure."""
    closure = None if torch.compiler.is_compiling() else getattr(_THREAD, "closure", None)
    if closure is None:
        return None
    if id(buffers[0]) not in closure.starts:
        closure.starts[id(buffers[0])] = buffers, snapshot(buffers)
    return Timing(None, closure.searches)


def _closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kwargs.get("closure", args[1] if len(args) > 1 else None)


def _wrap_closure(optimizer: Any, args: Any, kwargs: Any) -> Any:
    closure = _closure_in(args, kwargs)
    if not callable(closure) or isinstance(closure, _Rewinding) or torch.compiler.is_compiling():
        return None
    wrapped = _Rewinding(closure, optimizer)
    if "closure" in kwargs:
        return args, kwargs | {"closure": wrapped}
    return (args[0], wrapped, *args[2:]), kwargs


def _settle(optimizer: Any, args: Any, kwargs: Any) -> None:
    """L-BFGS need not end where it last evaluated, and the heads must fit where it ends."""
    closure = _closure_in(args, kwargs)
    is_ours = isinstance(closure, _Rewinding) and closure.optimizer is optimizer
    if is_ours and closure.searches and closure.starts:
        with torch.enable_grad():
            closure.evaluate()


register_optimizer_step_pre_hook(_wrap_closure)
register_optimizer_step_post_hook(_settle)
