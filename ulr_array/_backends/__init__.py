"""The only layer below the front doors that names an array library."""

from ulr_array._backends.arrays import Array, DType
from ulr_array._backends.communication import Workers
from ulr_array._backends.current_device import on_arrays_device
from ulr_array._backends.records import STATIC, Record
from ulr_array._backends.selection import LIBRARIES, backend_of, describe, get_backend
from ulr_array._backends.standard import Backend

__all__ = [
    "LIBRARIES",
    "STATIC",
    "Array",
    "Backend",
    "DType",
    "Record",
    "Workers",
    "backend_of",
    "describe",
    "get_backend",
    "on_arrays_device",
]
