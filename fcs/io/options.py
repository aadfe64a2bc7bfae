"""The formats of files, and the options that say how to read one. Nothing heavy is imported."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from fcs.errors import FcsValueError, suggestion, unknown_column

FORMATS = {
    "csv": (".csv", ".txt"),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "excel": (".xlsx", ".xlsm"),
    "spss": (".sav", ".zsav"),
    "stata": (".dta",),
    "sas": (".sas7bdat",),
    "xport": (".xpt",),
    "rds": (".rds",),
    "run": (".fcs",),
}
TYPES = ("number", "integer", "category", "ordered", "date")
ROW_NAMES = "row.names"
"""The name for the first column of R's write.csv, which is carried."""


@dataclass(frozen=True)
class ReadOptions:
    """The options of the group "reading", and `--carry`; None where one was not given."""

    file: Path
    format: str
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    na: Sequence[str] = ()
    not_na: Sequence[str] = ()
    type: Sequence[str] = ()
    sheet: str | None = None
    header: int | None = None
    skip: Sequence[int] = ()
    rows: int | None = None
    empty_rows: str | None = None
    rename: Sequence[str] = ()
    carry: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.thousands == self.point:
            raise FcsValueError("--thousands and --decimal must differ; give both.")
        text, grids = ("csv", "tsv"), ("csv", "tsv", "excel")
        takers: dict[str, tuple[str, ...]] = {"sep": text, "sheet": ("excel",)}
        takers |= dict.fromkeys(("header", "skip", "empty_rows"), grids)
        if self.format == "run":
            takers |= dict.fromkeys(("na", "not_na", "type", "rows", "rename"), grids)
        for name, formats in takers.items():
            if getattr(self, name) not in (None, (), []) and self.format not in formats:
                flag = name.replace("_", "-")
                raise FcsValueError(
                    f"--{flag} does not apply to {self.file}, a {self.format} file."
                )

    @property
    def separator(self) -> str:
        return self.sep or ("\t" if self.format == "tsv" else ",")

    @property
    def point(self) -> str:
        """The decimal mark."""
        return self.decimal or "."

    def carried(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name in self.carry or name == ROW_NAMES]

    def by_column(self, names: Collection[str]) -> dict[str, "ColumnOptions"]:
        """Hand each of the columns `names` what was said of it."""
        if unknown := [name for name in self.carry if name not in names]:
            raise unknown_column(unknown[0], names, "--carry")
        types = {name: _type(given) for name, given in split_by_column(self.type, names, "--type")}
        if None in types:
            raise FcsValueError("--type needs a column, as in --type stage=category.")
        missing = split_by_column(self.na, names, "--na")
        real = split_by_column(self.not_na, names, "--not-na")
        declared, carried = {}, self.carried(names)
        for name in names:
            kept = frozenset(code for owner, code in real if owner in (None, name))
            codes = frozenset(
                code for owner, code in missing if owner == name or not (owner or code in kept)
            )
            kind, detail = types.get(name, ("", ""))
            declared[name] = ColumnOptions(kind, detail, codes, kept, name in carried)
        return declared


@dataclass(frozen=True)
class ColumnOptions:
    """One column's type and its levels or date format, its missing codes, and real values."""

    type: str = ""
    detail: str = ""
    missing: frozenset[str] = frozenset()
    real: frozenset[str] = frozenset()
    is_carried: bool = False


def format_of(path: Path) -> str | None:
    return next((name for name, ends in FORMATS.items() if path.suffix.lower() in ends), None)


def split_by_column(
    given: Sequence[str], names: Collection[str], flag: str
) -> list[tuple[str | None, str]]:
    """Split each COLUMN=VALUE, where both may hold "="; the column is None for a bare value."""
    found: list[tuple[str | None, str]] = []
    for entry in given:
        owners = [name for name in names if entry.startswith(f"{name}=")]
        if not owners and "=" in entry:
            raise unknown_column(entry.partition("=")[0], names, flag)
        owner = max(owners, key=len, default=None)
        found.append((owner, (entry if owner is None else entry[len(owner) + 1 :]).strip()))
    return found


def option(flag: str, name: str, value: str) -> str:
    """Spell an option for a message, ready to paste into a shell."""
    given = f"{name}={value}"
    return f"{flag} {shlex.quote(given) if given.isprintable() else repr(given)}"


def _type(given: str) -> tuple[str, str]:
    kind, _, detail = given.partition(":")
    if kind not in TYPES or (detail and kind in ("number", "integer")):
        raise FcsValueError(f"There is no --type {given!r}. {suggestion(kind, TYPES)}")
    return kind, detail
