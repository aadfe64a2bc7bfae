"""A run in one file: an uncompressed ZIP of a JSON manifest and the bytes of its arrays.

docs/storage.md describes the format. Every name in the manifest is spelt out here, so that renaming
a field inside fcs changes no file.
"""

import functools
import json
import math
import platform
import zipfile
from collections.abc import Hashable, Mapping
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from fcs.data.arguments import FilePath
from fcs.data.frames import Flavour, concatenated
from fcs.engine.capacity import free_bytes
from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.choices import method_name
from fcs.engine.plan.steps import Event, Outline
from fcs.engine.record import Imputed, Record
from fcs.errors import FcsError, FcsTypeError, FcsValueError, warn
from fcs.io.atomic import as_path, replacing
from fcs.io.placeholders import Placeholder, options_of
from fcs.io.serialization import PLAIN_DTYPE, ArrayWriter, Decoder, Encoder

_MODELS = ("blocks", "method", "predictor_matrix", "visit_sequence", "formulas")
_TABLE = ("kind", "schema", "dtypes", "enums")

_FORMAT, _VERSION = "fcs", 1
_MANIFEST, _ARRAYS = "manifest.json", "arrays.bin"
_PIECE = 1 << 22


@functools.cache
def release() -> str:
    """The version of fcs, or nothing where it runs without being installed."""
    try:
        return metadata.version("fcs-mice")
    except metadata.PackageNotFoundError:
        return ""


@functools.cache
def _installed() -> str:
    libraries = (f"{name} {metadata.version(name)}" for name in ("NumPy", "Numba", "pandas"))
    own = f"fcs {release()}".strip()
    return f"{own} (Python {platform.python_version()}, {', '.join(libraries)})"


def software_of(record: Record) -> list[str]:
    """The versions that made a run, in turn."""
    return list(dict.fromkeys(one or _installed() for one in record.software))


def save(record: Record, path: FilePath, **extras: Any) -> None:
    """Write `record`, with `extras` as further entries of the manifest."""
    manifest = {"format": _FORMAT, "version": _VERSION, "fcs": release(), **extras}
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        with archive.open(_ARRAYS, "w", force_zip64=True) as member:
            writer = ArrayWriter(member.write)
            manifest |= _describe(record, writer)
        manifest["arrays"] = writer.shapes
        text = json.dumps(manifest, allow_nan=False, separators=(",", ":"))
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)


def read(given: FilePath) -> tuple[Record, dict[str, Any]]:
    """Return the record in a file, and its manifest."""
    path = as_path(given)
    with path.open("rb") as file:
        try:
            manifest, arrays = _read_archive(file, path)
            return _decode_record(manifest, Decoder(arrays)), manifest
        except (FcsError, MemoryError):
            raise
        except Exception as error:  # Damage can trip any check of zipfile, json or pandas.
            raise FcsValueError(
                f"{str(path)!r} is cut short or damaged ({error}). Copy or save it again."
            ) from error


def describe_data(data: pd.DataFrame, encode: Encoder) -> Any:
    try:
        return encode(data)
    except TypeError as error:
        culprits = (f"Column {label!r}" for label, one in data.items() if not _can_save(one.array))
        culprit = next(culprits, "The index, or a column's label,")
        raise FcsTypeError(
            f"{culprit} holds {error}, which only code could make again. Convert them, for "
            "example to text, or use pickle."
        ) from None


def _can_save(value: Any) -> bool:
    try:
        Encoder(ArrayWriter(len))(value)
    except TypeError:
        return False
    return True


def _encode_or_drop(value: Any, what: str, encode: Encoder) -> Any:
    if _can_save(value):
        return encode(value)
    warn(f"The file leaves out {what}, because it holds objects that only code could make again.")
    return None


def _describe(record: Record, writer: ArrayWriter) -> dict[str, Any]:
    left_out: dict[int, Placeholder] = {}

    def stand_in(value: Any) -> Any:
        if hasattr(value, "__array__"):
            return np.asarray(value)
        options = value.options if isinstance(value, Placeholder) else options_of(value)
        return left_out.setdefault(
            id(value), Placeholder(len(left_out), method_name(value), options)
        )

    def cells(imputed: Mapping[Hashable, Imputed]) -> list[Any]:
        return [encode([key, one.rows, concatenated(one.values)]) for key, one in imputed.items()]

    encode, leniently, defaults = Encoder(writer), Encoder(writer, stand_in), vars(Settings())
    settings = {k: v for k, v in vars(record.settings).items() if not (v is defaults[k] is None)}
    state = _encode_or_drop(record.memory, "what a method keeps between visits", encode)
    return {
        "m": record.m,
        "iteration": int(record.iteration),
        "started": record.is_started,
        "seed": record.seed,
        "other_seeds": sorted(record.other_seeds),
        "closed": record.closed,
        "software": software_of(record),
        "data": describe_data(record.data, encode),
        "attrs": _encode_or_drop(record.data.attrs, "the frame's attrs", encode),
        "table": {name: encode(getattr(record.flavour, name)) for name in _TABLE},
        "imputed": cells(record.imputed),
        "hidden": cells(record.hidden),
        "settings": {name: leniently(value) for name, value in settings.items()},
        "models": {name: leniently(getattr(record.outline, name)) for name in _MODELS},
        "traces": encode([list(pair) for pair in record.moments.items()]),
        "events": encode([list(event) for event in record.events]),
        "state": state or [None] * record.m,
    }


def _decode_record(manifest: dict[str, Any], decode: Decoder) -> Record:
    def named(section: str) -> dict[str, Any]:
        return {name: decode(node) for name, node in manifest[section].items()}

    data, m = decode(manifest["data"]), manifest["m"]
    data.attrs = decode(manifest["attrs"]) or {}
    # What methods keep is private to a release. Chains are valid without it, only not the same.
    is_own = manifest["fcs"] == release()
    memory: list[Any] = [decode(node) if is_own and node else {} for node in manifest["state"]]
    moments = dict(decode(manifest["traces"]))
    _check_counts(manifest, data, moments)
    record = Record(
        data,
        Settings(**named("settings")),
        Outline(**named("models")),
        manifest["seed"],
        memory,
        imputed=_decode_cells(decode(manifest["imputed"]), data, m),
        hidden=_decode_cells(decode(manifest["hidden"]), data, m),
        iteration=manifest["iteration"],
        is_started=manifest["started"],
        moments=moments,
        events=tuple(Event(*event) for event in decode(manifest["events"])),
        closed=manifest["closed"],
        other_seeds=frozenset(manifest["other_seeds"]),
        flavour=Flavour(**named("table")),
        software=tuple(manifest.get("software", [f"fcs {manifest['fcs']}"])),
    )
    # Only assign, which closes a run, takes the imputations from a column that has a trace.
    is_traced = record.closed or moments.keys() <= record.imputed.keys()
    if not is_traced or (is_own and decode.n_unused):
        raise ValueError("it does not list all of its imputed cells")
    return record


def _check_counts(
    manifest: dict[str, Any], data: pd.DataFrame, moments: dict[Hashable, np.ndarray]
) -> None:
    m, iteration, state = manifest["m"], manifest["iteration"], manifest["state"]
    is_sound = all(type(count) is int for count in (m, iteration, manifest["seed"]))
    if not (is_sound and data.size and 0 < m == len(state) and iteration >= 0) or any(
        trace.shape[::2] != (2, m) or trace.shape[1] > iteration for trace in moments.values()
    ):
        raise ValueError("it does not have the imputations that it claims")


def _decode_cells(entries: list[Any], data: pd.DataFrame, m: int) -> dict[Hashable, Imputed]:
    found = {}
    for label, rows, values in entries:
        n, bounds = len(rows), np.concatenate([[-1], rows, [len(data)]])
        is_rising = (bounds[1:] > bounds[:-1]).all()
        if label not in data.columns or not is_rising or values.shape != (m * n,):
            raise ValueError(f"the imputations of {label!r} do not fit the data")
        found[label] = Imputed.from_stacked(rows, values, m)
    return found


def _read_archive(file: IO[bytes], path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the manifest and the arrays. No size is believed that the file does not have."""
    if file.read(2) != b"PK":
        raise _not_a_run(path)
    size = file.seek(0, 2)
    with zipfile.ZipFile(file) as archive:
        if _MANIFEST not in archive.namelist():
            raise _not_a_run(path)
        _check_size(archive.getinfo(_MANIFEST), size)
        manifest = json.loads(archive.read(_MANIFEST))
        if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
            raise _not_a_run(path)
        if manifest["version"] > _VERSION:
            raise FcsValueError(
                f"{str(path)!r} has format {manifest['version']}, from fcs {manifest.get('fcs')}, "
                f"but this fcs reads formats up to {_VERSION}. Upgrade fcs."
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
            return manifest, [_read_array(stream, **entry) for entry in manifest["arrays"]]


def _not_a_run(path: Path) -> FcsValueError:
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
    if not is_sound or not PLAIN_DTYPE.fullmatch(entry["dtype"]):
        raise ValueError(f"it describes an impossible array, {entry!r:.80}")
    return math.prod(shape) * np.dtype(entry["dtype"]).itemsize


def _read_array(stream: Any, dtype: str, shape: list[int]) -> np.ndarray:
    array = np.empty(shape, dtype)
    raw = array.reshape(-1).view(np.uint8)
    for start in range(0, len(raw), _PIECE):
        raw[start : start + _PIECE] = np.frombuffer(stream.read(min(_PIECE, len(raw) - start)), "B")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
