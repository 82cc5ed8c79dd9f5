"""Reading and writing .npz archives, with no pickle and no half-written file."""

import math
import os
import secrets
import zipfile
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

Arrays: TypeAlias = dict[str, np.ndarray[Any, Any]]

GREATEST_DEFLATION = 1032  # a limit of the format that zip and gzip share


def write_archive(path: Path, arrays: Arrays) -> None:
    """Replace `path` in one step, so that a failure leaves what was there."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        npy.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read_member(member: IO[bytes], name: str, size: int) -> np.ndarray[Any, Any]:
    old = npy.read_magic(member) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(member)
    if dtype.hasobject:
        raise ValueError(f"{name} holds pickled objects, which are never loaded")
    # Checked first, so that a false header cannot make us allocate what it promises.
    promised, held = math.prod(shape) * dtype.itemsize, size - member.tell()
    if promised != held:
        raise ValueError(f"{name} should have {promised} bytes of data but has {held}")
    member.seek(0)
    array = npy.read_array(member, allow_pickle=False)
    return np.asarray(array, dtype=array.dtype.newbyteorder("="))


def _check_size(entry: zipfile.ZipInfo, archive_size: int) -> None:
    """The directory is a header too, and may be as false as an array's own."""
    ratios = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: GREATEST_DEFLATION}
    capacity = min(entry.compress_size, archive_size) * ratios.get(entry.compress_type, math.inf)
    if entry.file_size > capacity:
        raise ValueError(f"{entry.filename} is listed as {entry.file_size} bytes, which cannot fit")


def read_archive(path: Path) -> Arrays:
    """Every array of an .npz file. Raises ValueError, in one line, if it is not a sound one."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                arrays = {}
                for entry in archive.infolist():
                    if entry.filename.endswith(".npy"):
                        _check_size(entry, path.stat().st_size)
                        with archive.open(entry) as member:
                            name = entry.filename.removesuffix(".npy")
                            arrays[name] = _read_member(member, name, entry.file_size)
                return arrays
        except Exception as error:  # damage surfaces from zipfile, zlib, ast and NumPy alike
            cause = " ".join(str(error).split())
            raise ValueError(f"{path} is damaged or is not an .npz file: {cause}") from error
