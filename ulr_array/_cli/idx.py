"""The IDX format of MNIST: two zero bytes, a type, a count of axes, their sizes, then the data.

All numbers are big-endian.
"""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def read_idx(path: Path) -> np.ndarray[Any, Any]:
    """Read an IDX file, gzipped or not, whatever its name."""
    data = path.read_bytes()
    if data.startswith(_GZIP_MAGIC):
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from error
    if len(data) < 4:
        raise ValueError(f"{path} is cut short: expected at least 4 bytes, found {len(data)}")
    if data[:2] != b"\0\0" or data[2] not in _TYPES or not 0 < data[3] <= 32:
        raise ValueError(f"{path} is not an IDX file: it starts with the bytes {data[:4].hex(' ')}")
    header = 4 + 4 * data[3]
    if len(data) < header:
        raise ValueError(
            f"{path} is cut short: expected at least {header} bytes, found {len(data)}"
        )
    shape, dtype = struct.unpack(f">{data[3]}I", data[4:header]), np.dtype(_TYPES[data[2]])
    expected = header + math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise ValueError(
            f"{path} does not match its header, which gives shape {shape}: expected {expected} "
            f"bytes, found {len(data)}"
        )
    return np.frombuffer(data, dtype.newbyteorder(">"), offset=header).reshape(shape).astype(dtype)
