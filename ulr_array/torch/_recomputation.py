"""Activation checkpointing calls a module again during the backward pass.

The second call must start from the state that the first one saw, and must not advance it. torch
has no public way to tell that a first call will be repeated, so this asks its autograd engine.
"""

from dataclasses import dataclass

import torch
from torch.utils.module_tracker import ModuleTracker

from ulr_array._backends import Array
from ulr_array._online.state import HeadState

_MOST_PENDING = 64
_TRACKER = ModuleTracker()


def is_recomputing() -> bool:
    return bool(not torch.compiler.is_compiling() and _TRACKER.is_bw)


def _may_be_recomputed() -> bool:
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    # The reentrant kind runs inside a Function, and the other under hooks on saved tensors.
    inside_function = not torch._C._is_fwd_grad_enabled()
    return inside_function or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _fingerprint(features: Array, targets: Array) -> Array:
    return torch.stack([x.detach().float().nan_to_num().sum() for x in (features, targets)])


@dataclass
class _Call:
    fingerprint: Array
    state: HeadState
    repeated: bool = False


class Calls:
    """The states that checkpointed calls began from, until their backward passes."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def record(self, features: Array, targets: Array, state: HeadState) -> None:
        if _may_be_recomputed():
            pending = [call for call in self._calls if not call.repeated][-_MOST_PENDING:]
            self._calls = [*pending, _Call(_fingerprint(features, targets), state)]

    def recall(self, features: Array, targets: Array) -> HeadState:
        """Reads on the host only if there are several calls to choose from."""
        if not self._calls:
            raise RuntimeError("ReducedHead was called in a backward pass that it has no record of")
        call = self._calls[0]
        if len(self._calls) > 1:
            found = _fingerprint(features, targets)
            call = min(
                reversed(self._calls),
                key=lambda call: (float((call.fingerprint - found).abs().sum()), call.repeated),
            )
        call.repeated = True
        return call.state
