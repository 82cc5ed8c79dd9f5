"""Keeping a state in buffers that stay at one address, as CUDA graphs need."""

from typing import Any

import torch

from ulr_array._backends import Array
from ulr_array._backends.torch import is_transformed


class _Overwrite(torch.autograd.Function):  # type: ignore[misc]
    """`old.copy_(new)` beneath torch.func's wrappers, which forbid changing a captured tensor."""

    @staticmethod
    def forward(old: Array, new: Array) -> Array:
        old.copy_(new)
        return old.new_empty(0)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Array) -> None:
        context.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, axes: Any, old: Array, new: Array) -> tuple[Array, None]:
        # One state cannot follow many batches, so it stays. Stacked states each follow theirs.
        if axes[0] is not None:
            _Overwrite.apply(old.movedim(axes[0], 0), new.movedim(axes[1], 0))
        return torch.empty(0), None


def overwrite(buffers: list[Array], values: list[Array]) -> None:
    pairs = zip(buffers, values, strict=True)
    if torch.compiler.is_compiling() or not is_transformed(values[0]):
        for old, new in pairs:
            old.copy_(new)
    else:
        for old, new in pairs:
            _Overwrite.apply(old, new)


def moved_only(buffer: Array, change: Any) -> Array:
    """Follow a module's change of device, but not of dtype."""
    changed = change(buffer)
    if changed.dtype == buffer.dtype:
        return changed
    narrow = changed.device.type == "mps" and buffer.is_floating_point()
    return buffer.to(changed.device, torch.float32 if narrow else buffer.dtype)
