"""A function of one point as a plain graph of tensor operations, with its waste removed.

Nested torch.func transformations cost milliseconds a call, repeat the forward pass for each
derivative, and multiply by tangents that are zero. Tracing them once leaves only the arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_ZEROS = (aten.zeros.default, aten._efficientzerotensor.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_PRODUCTS = (aten.mm.default, aten.mul.Tensor, aten.mul.Scalar)
_LINEAR_IN_FIRST = (aten.tanh_backward.default, aten.sigmoid_backward.default, aten.t.default)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return x @ weight + bias if alpha == beta == 1 else alpha * (x @ weight) + beta * bias


def trace(function: Callable[..., Tensor], examples: Sequence[Tensor]) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx  # it takes a second to import

    decompositions = {aten.addmm.default: _addmm}
    module = make_fx(lambda *x: function(*x), decompositions)(*examples)
    if any(node.op == "call_function" and node.is_impure() for node in module.graph.nodes):
        module = make_fx(torch.func.functionalize(module))(*examples)
    _simplify(module)
    _fold_constants(module)
    return module


def _is_pure(node: fx.Node) -> bool:
    return node.op == "call_function" and not node.is_impure()


def _layout(node: Any) -> Any:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


def _is_zero(node: fx.Node, zeros: set[fx.Node]) -> bool:
    if node.target in _PRODUCTS:
        return any(x in zeros for x in node.all_input_nodes)
    if node.target in (*_RESHAPES, *_LINEAR_IN_FIRST, aten._to_copy.default):
        return node.args[0] in zeros
    return node.target in _ZEROS


def _passed_through(node: fx.Node, zeros: set[fx.Node]) -> fx.Node | None:
    """The argument that this operation returns unchanged, if there is one."""
    kept = None
    if node.target in (aten.alias.default, aten._to_copy.default, *_RESHAPES):
        kept = node.args[0]
    elif node.target is aten.add.Tensor and not node.kwargs:
        x, y = node.args
        kept = x if y in zeros else y if x in zeros else None
    return kept if kept is not None and _layout(kept) == _layout(node) else None


def _simplify(module: fx.GraphModule) -> None:
    """Drop additions of zero and operations that change nothing, and compute the rest once."""
    zeros: set[fx.Node] = set()
    seen: dict[str, fx.Node] = {}
    for node in list(module.graph.nodes):
        if not _is_pure(node):
            continue
        if _is_zero(node, zeros):
            zeros.add(node)
        twin = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
        same = _passed_through(node, zeros) or twin
        if same is not node:
            node.replace_all_uses_with(same)
    module.graph.eliminate_dead_code()
    module.recompile()


def _fold_constants(module: fx.GraphModule) -> None:
    """Compute now what depends on no input, such as the unit vectors that seed a derivative."""
    known: dict[fx.Node, Any] = {}
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            known[node] = getattr(module, node.target).detach()
        elif node.target in (aten.new_zeros.default, aten.zeros_like.default):
            shape, dtype, device = _layout(node)
            known[node] = torch.zeros(shape, dtype=dtype, device=device)
        elif _is_pure(node) and all(x in known for x in node.all_input_nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.get)
            known[node] = node.target(*args, **kwargs)
    for node, value in known.items():
        if isinstance(value, Tensor) and any(user not in known for user in node.users):
            module.register_buffer(f"folded_{node.name}", value)
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(f"folded_{node.name}"))
    module.graph.eliminate_dead_code()
    module.recompile()
