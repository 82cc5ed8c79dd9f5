"""ULR for torch: a module that replaces the last linear layer and its loss, and functions."""

from ulr_array.torch._functional import reduced_loss, solve_head
from ulr_array.torch._head import ReducedHead
from ulr_array.torch._refit import refit

__all__ = ["ReducedHead", "reduced_loss", "refit", "solve_head"]
