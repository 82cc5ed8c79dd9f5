"""Turning a mask and ignored labels into row weights."""

from collections.abc import Iterator
from typing import Any

import torch

from ulr_array._api.fit_head import is_pair
from ulr_array._api.stream import check_batches
from ulr_array._backends import Array, backend_of
from ulr_array._checks import check_shape


def row_weights(
    features: Array, targets: Array, weights: Array, mask: Array, ignore_index: int | None
) -> Array | None:
    given = {"features": features, "targets": targets, "sample_weight": weights, "mask": mask}
    for name, x in given.items():
        if not isinstance(x, torch.Tensor) and (x is not None or name in ("features", "targets")):
            raise TypeError(f"{name} must be a torch tensor; got {type(x).__name__}")
    backend = backend_of({name: x for name, x in given.items() if x is not None})
    rows = tuple(features.shape[:-1])
    if mask is not None:
        check_shape("mask", mask, rows, "one entry for each row of features")
        if mask.is_floating_point():
            raise TypeError(f"mask has dtype {mask.dtype}; pass booleans, or use sample_weight")
        mask = mask != 0
    is_integer = not targets.is_floating_point() and targets.dtype != torch.bool
    if ignore_index is not None and is_integer and targets.shape == rows:
        kept = targets.long() != ignore_index
        # Weights cost time, so leave them out where looking is free.
        free = backend.is_readable(kept) and backend.numpy_delegate(0, kept) is not None
        if not (free and backend.to_numpy(kept).all()):
            mask = kept if mask is None else mask & kept
    if weights is None or mask is None:
        return mask if weights is None else weights
    check_shape("sample_weight", weights, rows, "one weight for each row of features")
    return weights.masked_fill(~mask, 0)


class Unignored:
    """Re-iterable batches, with a weight of zero wherever the label is to be ignored."""

    def __init__(self, batches: Any, ignore_index: int | None) -> None:
        self._batches = [batches] if isinstance(batches, tuple) and is_pair(batches) else batches
        self._ignore_index = ignore_index
        check_batches(self._batches)

    def __iter__(self) -> Iterator[Any]:
        for item in self._batches:
            if isinstance(item, tuple | list) and len(item) in (2, 3):
                features, targets, weights = (*item, None)[:3]
                weights = row_weights(features, targets, weights, None, self._ignore_index)
                item = features, targets, weights
            yield item
