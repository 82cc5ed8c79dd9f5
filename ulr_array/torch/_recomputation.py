"""Activation checkpointing calls a module again during the backward pass.

The second call must start from the state that the first one saw, and must not advance it. torch
has no public way to tell which call is being repeated. But autograd numbers its nodes in the order
in which they were made, so the node that asks for the repeat places it among the first calls:

- The reentrant kind is one node, made just before the calls in its region.
- In the other kind a node of the region asks for a tensor that it saved, and the region's calls
  are those made under the same hook. A node that came before them all does not use their values.
"""

import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.module_tracker import ModuleTracker

from ulr_array.torch._buffers import Start, snapshot

_MOST_PENDING = 64
_TRACKER = ModuleTracker()


def is_recomputing() -> bool:
    return bool(not torch.compiler.is_compiling() and _TRACKER.is_bw)


def _saving_hook() -> Any:
    if torch.compiler.is_compiling():
        return None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def kept_for_backward() -> AbstractContextManager[Any]:
    """A scope whose tensors are saved as they are, and never recomputed."""
    if _saving_hook() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)  # type: ignore[no-any-return]


@dataclass
class _Call:
    position: int  # the number that the next node was to get
    region: Any  # a weak reference to its hook, or None in the reentrant kind
    start: Start
    is_repeated: bool = False


class Calls:
    """The buffers that checkpointed calls began from, until their backward passes."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._asker: Any = None
        self._queue: list[_Call] = []

    def record(self, start: Start) -> None:
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return
        hook, is_reentrant = _saving_hook(), not torch._C._is_fwd_grad_enabled()
        if is_reentrant or hook is not None:
            region = None if is_reentrant else weakref.ref(hook)
            # A hook lives as long as its graph.
            pending = [c for c in self._calls if (c.region() if c.region else not c.is_repeated)]
            call = _Call(
                torch.autograd._get_sequence_nr(),
                region,
                start._replace(buffers=snapshot(start.buffers)),
            )
            self._calls, self._queue = [*pending[-_MOST_PENDING:], call], []

    def recall(self) -> Start:
        node = torch._C._current_autograd_node()
        if not self._calls or node is None:
            raise RuntimeError("ReducedHead was called in a backward pass that it has no record of")
        asker = torch._C._current_graph_task_id(), node._sequence_nr()
        if asker != self._asker or not self._queue:
            self._asker, self._queue = asker, self._region_of(node)
        call = self._queue.pop(0)
        call.is_repeated = True
        return call.start

    def _region_of(self, node: Any) -> list[_Call]:
        earlier = [call for call in self._calls if call.position <= node._sequence_nr()]
        later = self._calls[len(earlier) :]
        if later and later[0].region is None and isinstance(node, BackwardCFunction):
            return later
        region = (earlier or later)[-1 if earlier else 0].region
        return [call for call in self._calls if call.region is region]
