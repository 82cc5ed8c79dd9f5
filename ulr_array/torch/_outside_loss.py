"""A head whose predictions go into a loss outside it, as in `cross_entropy(head(z), y)`.

It never sees the targets, but the backward pass brings each row's slope g. For the logistic losses
g = w(p − y), with probabilities p and a weight w that holds any loss scale, class weight or mask.
The least w for which y = p − g/w are probabilities gives a batch with just those slopes, and for
hard labels it is the true one. The head takes that batch when the optimiser next steps, as a
linear layer would. The squared loss's slope does not show its w, so there the head can only warn.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ulr_array._accuracy.fallback import warn
from ulr_array._backends import Array, backend_of
from ulr_array._backends.torch import is_transformed
from ulr_array._core.losses import row_loss
from ulr_array.torch._step import Recipe, Rows, recipe_from, take_step

TEACHABLE = ("logistic", "binary")
_MOST_PENDING = 64
_PENDING: deque[tuple[Recipe, list[Array], Rows]] = deque(maxlen=_MOST_PENDING)


def _note(
    recipe: Recipe, buffers: list[Array], features: Array, predictions: Array, slopes: Array
) -> None:
    name = recipe.settings.loss
    if name not in TEACHABLE:
        warn(
            "ReducedHead is not learning: its predictions went into a loss outside it, and it has "
            "never been given targets. Compute the loss as head(features, targets), or call "
            "head.eval() if it is meant to stay fixed"
        )
        return
    p = row_loss(name).predicted(backend_of({"predictions": predictions}), predictions)
    tiny = torch.finfo(p.dtype).tiny
    needed = slopes / (p + tiny)
    if name == "binary":
        needed = torch.maximum(needed, -slopes / (torch.sigmoid(-predictions) + tiny))
    # Where p has underflowed, the slopes still bound w from below.
    weights = torch.maximum(needed, slopes.abs()).amax(-1, keepdim=True)
    targets = (p - slopes / (weights + tiny)).clamp(0, 1)
    if name == "logistic":
        targets = targets / targets.sum(-1, keepdim=True)
    # What was recovered has had the outside loss's options applied to it already.
    plain = replace(recipe.settings, class_weight=None, label_smoothing=0.0, pos_weight=None)
    recipe = recipe._replace(settings=plain, ignore_index=None)
    _PENDING.append((recipe, buffers, Rows(features, targets, weights[..., 0], None)))


def _learn(*_: Any) -> None:
    while not torch.compiler.is_compiling() and _PENDING:
        take_step(*_PENDING.popleft())


register_optimizer_step_post_hook(_learn)


@torch.library.custom_op("ulr_array::note", mutates_args=())  # type: ignore[untyped-decorator]
def _opaque_note(
    slopes: torch.Tensor,
    features: torch.Tensor,
    predictions: torch.Tensor,
    buffers: list[torch.Tensor],
    recipe: str,
) -> torch.Tensor:
    _note(recipe_from(recipe), buffers, features.clone(), predictions, slopes)
    return slopes.clone()


_opaque_note.register_fake(lambda slopes, *others: torch.empty_like(slopes))


class _Watch(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, recipe: str, predictions: Array, *others: Array) -> Array:
        context.recipe = recipe
        context.save_for_backward(predictions, *others)
        return predictions.clone()

    @staticmethod
    def backward(context: Any, slopes: Array) -> tuple[Any, ...]:
        predictions, features, *buffers = context.saved_tensors
        slopes = _opaque_note(slopes, features, predictions, buffers, context.recipe)
        return None, slopes, None, *[None] * len(buffers)


def watched(
    recipe: Recipe,
    buffers: list[Array],
    features: Array,
    predictions: Array,
    is_wanted: Callable[[], bool],
) -> Array:
    """The predictions, whose slopes will reach the head if it then still `is_wanted`."""
    if torch.compiler.is_compiling():
        text = None if torch.compiler.is_exporting() else recipe.as_text()
        return _Watch.apply(text, predictions, features.detach(), *buffers) if text else predictions
    if is_transformed(predictions):
        return predictions
    seen = features.detach(), predictions.detach().clone()

    def note(slopes: Array | None) -> None:
        # With create_graph the slopes are part of a model, such as a residual, and not a loss's.
        if slopes is not None and is_wanted() and not torch.is_grad_enabled():
            _note(recipe, buffers, *seen, slopes)

    predictions.register_hook(note)
    return predictions


@torch.compiler.disable  # type: ignore[untyped-decorator]
def teach(
    recipe: Recipe, buffers: list[Array], features: Array, predictions: Array, targets: Array
) -> None:
    """For an outside loss whose targets are known, one row of them for each example.

    A model may predict at every token and keep only one, which the slopes then show.
    """
    shape = (len(predictions), *[1] * (predictions.ndim - 2), predictions.shape[-1])
    targets = targets.detach().to(predictions).reshape(shape).expand_as(predictions)
    seen = features.detach()

    def note(slopes: Array | None) -> None:
        if slopes is not None:
            _PENDING.append((recipe, buffers, Rows(seen, targets, None, (slopes != 0).any(-1))))

    predictions.register_hook(note)
