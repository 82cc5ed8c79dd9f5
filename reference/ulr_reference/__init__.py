"""A float64 NumPy oracle for Ultimate Layer Reversal, written to be read and not to be fast.

It shares no code with `ulr_array` and takes a different numerical route.
"""

from ulr_reference.derivatives import (
    finite_difference_gradient,
    finite_difference_jacobian,
    parameter_gradient,
)
from ulr_reference.gauss_newton import gauss_newton_step
from ulr_reference.objective import reduced_objective
from ulr_reference.random_features import fourier_features, gaussian_kernel, sgd
from ulr_reference.records import Head, Reduced

__all__ = [
    "Head",
    "Reduced",
    "finite_difference_gradient",
    "finite_difference_jacobian",
    "fourier_features",
    "gauss_newton_step",
    "gaussian_kernel",
    "parameter_gradient",
    "reduced_objective",
    "sgd",
]
