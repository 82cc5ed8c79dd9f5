"""A module whose buffers are a head's state, through copies, casts and checkpoints."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from ulr_array._backends import Array
from ulr_array._online.state import HeadState, init_head
from ulr_array._online.update import Validated
from ulr_array.torch._buffers import (
    FORMAT_VERSION,
    NAMES,
    moved_only,
    overwrite,
    packed,
    snapshot,
    unpacked,
)
from ulr_array.torch._recomputation import Calls


class StateModule(nn.Module):  # type: ignore[misc]
    _last_step: tuple[HeadState, Array] | None  # the state before it, and its features
    _take_part: Callable[[Validated], Array] | None  # stands in for the step, while accumulating

    def __init__(self, state: HeadState, like: Array) -> None:
        super().__init__()
        self.in_features, self.out_features = state.weight.shape
        self.settings = state.settings
        for name, x in zip(NAMES, packed(state), strict=True):
            self.register_buffer(name, x)
        self.register_buffer("format_version", like.new_full((), FORMAT_VERSION, dtype=torch.int64))
        self.register_buffer("_like", like, persistent=False)
        self._forget_calls()

    @property
    def state(self) -> HeadState:
        """A copy of the state, as `update_head` takes it."""
        return self._as_state(snapshot(self._state_buffers()))

    @property
    def weight(self) -> Array:
        """A copy of the stored weight, (out_features, in_features) as in `nn.Linear`."""
        return self.head_weight.T.to(self._like.dtype, copy=True)

    @property
    def bias(self) -> Array:
        return self.head_bias.to(self._like.dtype, copy=True)

    def reset_parameters(self) -> None:
        """Forget everything. It also fills a head that was made on the meta device."""
        self._store(init_head(self.in_features, self.out_features, like=self._like))
        self.format_version.fill_(FORMAT_VERSION)
        self._forget_calls()

    def _state_buffers(self) -> list[Array]:
        return [self._buffers[name] for name in NAMES]

    def _as_state(self, buffers: list[Array]) -> HeadState:
        dtype = "float64" if self._like.dtype == torch.float64 else "float32"
        return unpacked(buffers, settings=self.settings, feature_dtype=dtype)

    def _store(self, state: HeadState) -> None:
        overwrite(self._state_buffers(), packed(state))

    def _stored(self) -> list[Array]:
        """The weight and bias, copied if a backward pass may need them after the next step."""
        stored = [self.head_weight, self.head_bias]
        return snapshot(stored) if torch.is_grad_enabled() else stored

    def _forget_calls(self) -> None:
        self._calls = Calls()
        self._last_step = None
        self._take_part = None

    def __getstate__(self) -> dict[str, Any]:
        transient = {"_calls": Calls(), "_last_step": None, "_take_part": None}
        return dict(super().__getstate__()) | transient

    def _apply(self, change: Any, recurse: bool = True) -> Self:
        kept = {name: self._buffers[name] for name in (*NAMES, "format_version")}
        like = change(self._like)
        moved = {name: moved_only(x, change, like) for name, x in kept.items()}
        self._buffers.update(moved | {"_like": like})
        self._forget_calls()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        version = state_dict.get(f"{prefix}format_version")
        if version is not None and not version.is_meta and int(version) > FORMAT_VERSION:
            raise ValueError(
                f"{prefix}format_version is {int(version)}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade ulr-array"
            )
        super()._load_from_state_dict(state_dict, prefix, *others)
        self._forget_calls()
