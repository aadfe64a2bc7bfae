"""The container: an uncompressed ZIP of a JSON manifest and the bytes of its arrays."""

import json
import math
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from fcs.engine.capacity import free_bytes
from fcs.errors import FcsValueError
from fcs.io.atomic import replacing

FORMAT, VERSION = "fcs", 1
_MANIFEST, _ARRAYS = "manifest.json", "arrays.bin"
_PIECE = 1 << 22
_PLAIN_DTYPE = re.compile(r"[<|][biufcSU][1-9]\d{0,5}|<[mM]8(\[\d*[a-zA-Z]{1,2}\])?")


class Shelf:
    """Takes arrays in turn, hands their bytes to `write`, and keeps only their `shapes`."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write
        self.shapes: list[dict[str, Any]] = []

    def add(self, array: np.ndarray) -> int:
        array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        if not _PLAIN_DTYPE.fullmatch(array.dtype.str):
            raise TypeError(f"arrays of {array.dtype}")
        self._write(array.reshape(-1).view(np.uint8).data)
        self.shapes.append({"dtype": array.dtype.str, "shape": list(array.shape)})
        return len(self.shapes) - 1


def write(path: Any, describe: Callable[[Shelf], dict[str, Any]]) -> None:
    """Write the manifest that `describe` returns, and the arrays that it puts on the shelf."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        with archive.open(_ARRAYS, "w", force_zip64=True) as member:
            shelf = Shelf(member.write)
            described = describe(shelf)
        manifest = {"format": FORMAT, "version": VERSION, **described, "arrays": shelf.shapes}
        text = json.dumps(manifest, allow_nan=False, separators=(",", ":"))
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)


def read(file: IO[bytes], path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the manifest and the arrays. No size is believed that the file does not have."""
    if file.read(2) != b"PK":
        raise _foreign(path)
    size = file.seek(0, 2)
    with zipfile.ZipFile(file) as archive:
        if _MANIFEST not in archive.namelist():
            raise _foreign(path)
        _check_size(archive.getinfo(_MANIFEST), size)
        manifest = json.loads(archive.read(_MANIFEST))
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise _foreign(path)
        if manifest["version"] > VERSION:
            raise FcsValueError(
                f"{str(path)!r} has format {manifest['version']}, from fcs {manifest.get('fcs')}, "
                f"but this fcs reads formats up to {VERSION}. Upgrade fcs."
            )
        member = archive.getinfo(_ARRAYS)
        _check_size(member, size)
        if sum(map(_size, manifest["arrays"])) != member.file_size:
            raise ValueError("its arrays do not have the size that it claims")
        if member.file_size > _PIECE and member.file_size > (free := free_bytes()):
            raise FcsValueError(
                f"{str(path)!r} needs {size / 2**30:.1f} GiB, but {free / 2**30:.1f} GiB are free."
            )
        with archive.open(member) as stream:  # Reaching its end checks the CRC.
            return manifest, [_array(stream, **entry) for entry in manifest["arrays"]]


def _foreign(path: Path) -> FcsValueError:
    return FcsValueError(
        f"{str(path)!r} was not written by Mids.save. For the long form, use fcs.as_mids."
    )


def _check_size(member: zipfile.ZipInfo, most: int) -> None:
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{member.filename} has been compressed")
    if not member.file_size == member.compress_size <= most:
        raise ValueError(f"{member.filename} does not have the size that it claims")


def _size(entry: dict[str, Any]) -> int:
    shape = entry["shape"]
    is_sound = all(type(length) is int and length >= 0 for length in shape)
    if not is_sound or not _PLAIN_DTYPE.fullmatch(entry["dtype"]):
        raise ValueError(f"it describes an impossible array, {entry!r:.80}")
    return math.prod(shape) * np.dtype(entry["dtype"]).itemsize


def _array(stream: Any, dtype: str, shape: list[int]) -> np.ndarray:
    array = np.empty(shape, dtype)
    raw = array.reshape(-1).view(np.uint8)
    for start in range(0, len(raw), _PIECE):
        raw[start : start + _PIECE] = np.frombuffer(stream.read(min(_PIECE, len(raw) - start)), "B")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
