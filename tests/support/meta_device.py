"""torch's meta device holds no values, so a call that runs there reads none on the host."""

import jax
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These run on the meta device, but on a GPU they wait for their status.
_WAITING = ("svd", "eigh", "check_errors", "cholesky_solve", "nonzero")


class Launches(TorchDispatchMode):
    """Counts the operations that a GPU would launch, and refuses those that it would wait for."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(name in operation.name() for name in _WAITING), operation
        self.count += not operation.is_view
        return operation(*args, **(kwargs or {}))


def on_meta(tree):
    return jax.tree.map(lambda x: x.to("meta") if torch.is_tensor(x) else x, tree)


def outline(tree):
    """Everything about some arguments or results but the values of their arrays."""
    leaves, structure = jax.tree.flatten(tree)
    return str([structure, *((x.shape, x.dtype) if hasattr(x, "shape") else x for x in leaves)])
