"""Ultimate Layer Reversal: solve a model's last linear layer exactly, train what lies beneath."""

from ulr_array._backends import Backend, get_backend
from ulr_array._maths.attempts import UnreliableWarning
from ulr_array._maths.head import Head, Reduced
from ulr_array._maths.objective import reduced_objective

__all__ = ["Backend", "Head", "Reduced", "UnreliableWarning", "get_backend", "reduced_objective"]
