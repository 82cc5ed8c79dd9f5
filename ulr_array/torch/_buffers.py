"""Keeping a state in buffers that stay at one address, as CUDA graphs need."""

from typing import Any

import torch

from ulr_array._backends import Array, backend_of
from ulr_array._backends.torch import is_transformed
from ulr_array._core.dtypes import widest
from ulr_array._online.state import HeadState

FORMAT_VERSION = 1
# `weight` and `bias` are left for the module's properties, which are shaped like a Linear's.
NAMES = ("head_weight", "head_bias", "mean", "covariance", "lag", "steps", "skipped", "tuning")
_WHOLE = ("weight", "bias", *NAMES[2:-1])
# These share a vector, because torch.compile drops writes to a 0-d float64 buffer on the CPU.
_TUNING = (
    "mass",
    "span",
    "ridge",
    "wanted_span",
    "lag_signal",
    "noise",
    "batch_ridge",
    "batch_error",
)


def packed(state: HeadState) -> list[Array]:
    tuning = torch.stack([getattr(state, name) for name in _TUNING])
    return [*[getattr(state, name) for name in _WHOLE], tuning]


def unpacked(buffers: list[Array], **static: Any) -> HeadState:
    arrays = zip((*_WHOLE, *_TUNING), (*buffers[:-1], *buffers[-1].unbind()), strict=True)
    return HeadState(**dict(arrays), **static)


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


@torch.library.custom_op("ulr_array::snapshot", mutates_args=())  # type: ignore[untyped-decorator]
def _opaque_copies(buffers: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.clone() for x in buffers]


_opaque_copies.register_fake(lambda buffers: [torch.empty_like(x) for x in buffers])
_opaque_copies.register_vmap(lambda info, axes, buffers: (_opaque_copies(buffers), axes[0]))


def snapshot(buffers: list[Array]) -> list[Array]:
    """Copies that a later `overwrite` cannot reach.

    torch.compile sees through `clone`, and may then recompute from the buffers in the backward
    pass, after they have changed. That gives a wrong gradient with no error.
    """
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return list(_opaque_copies(buffers))
    return [x.clone() for x in buffers]


def overwrite(buffers: list[Array], values: list[Array]) -> None:
    pairs = zip(buffers, values, strict=True)
    if torch.compiler.is_compiling() or not is_transformed(values[0]):
        for old, new in pairs:
            old.copy_(new)
    else:
        for old, new in pairs:
            _Overwrite.apply(old, new)


def moved_only(buffer: Array, change: Any, like: Array) -> Array:
    """Follow a module's change of device, but not of dtype. `like` has been through the change."""
    # A device with no float64 refuses such a tensor, so it is narrowed before it moves.
    dtype = widest(backend_of({"like": like})) if buffer.is_floating_point() else buffer.dtype
    buffer = buffer.to(dtype) if dtype == torch.float32 else buffer
    changed = change(buffer)
    return changed if changed.dtype == dtype else buffer.to(changed.device).to(dtype)
