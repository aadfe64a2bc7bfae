"""The files of Stata, SPSS and SAS, in which a category is a number with a label.

A date or time is a number that only its display format marks. pyreadstat converts them too, but
knows few formats, takes every time unit of pandas for another, and reads 30 hours as 06:00.
"""

import errno
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from fcs.data.column import durations, in_units
from fcs.errors import FcsValueError, listed, warn
from fcs.expressions.values import level_text

_TITLE = "Imputed by fcs"
_PROGRAMS = {".dta": "stata", ".sav": "spss"}
_READERS = {"spss": "read_sav", "stata": "read_dta", "sas": "read_sas7bdat", "xport": "read_xport"}
# Past this, a .dta file needs release 119, which only Stata/MP opens.
_MOST_VARIABLES_118 = 32_767
_RESERVED = {
    "stata": "_all _b byte _coef _cons double float if in int long _n _pi _pred _rc _skip strl "
    "using with _mi_m _mi_id _mi_miss",
    "spss": "all and by eq ge gt le lt ne not or to with",
}
_DAY = 86400
_WRITTEN = {"stata": ("%td", "%tc"), "spss": ("DATE11", "DATETIME20")}
# The months that began after a leap second, which Stata's %tC counts.
_LEAPS = (
    "1972-07 1973-01 1974-01 1975-01 1976-01 1977-01 1978-01 1979-01 1980-01 1981-07 1982-07 "
    "1983-07 1985-07 1988-01 1990-01 1991-01 1992-07 1993-07 1994-07 1996-01 1997-07 1999-01 "
    "2006-01 2009-01 2012-07 2015-07 2017-01"
)


class _Limit(NamedTuple):
    """The most characters, or with `in_bytes` the most bytes of UTF-8, that a text may have."""

    size: int
    in_bytes: bool

    def __str__(self) -> str:
        return f"{self.size} {'bytes' if self.in_bytes else 'characters'}"

    def cut_to_fit(self, text: str, ending: str = "") -> str:
        """Return `text` and then `ending`, with as much of `text` cut off as is needed."""
        if not self.in_bytes:
            return text[: self.size - len(ending)] + ending
        return text.encode()[: self.size - len(ending.encode())].decode(errors="ignore") + ending

    def shorten(self, text: str, number: Any) -> str:
        """Return `text` if it fits, and otherwise its start with `number` to keep it distinct."""
        if self.cut_to_fit(text) == text:
            return text
        return self.cut_to_fit(text, f"... ({level_text(number)})")


_NAMES = {"stata": _Limit(32, False), "spss": _Limit(64, True)}
_VARIABLE_LABELS = {"stata": _Limit(80, False), "spss": _Limit(255, True)}
_VALUE_LABELS = {"stata": _Limit(32_000, True), "spss": _Limit(120, True)}


class _Calendar(NamedTuple):
    """Times count `unit`s from `epoch`, and dates `day` to a day. The rest match formats."""

    epoch: str
    unit: Literal["s", "ms"]
    day: int
    clocks: str
    moments: str
    dates: str


_CALENDARS = {
    "stata": _Calendar("1960-01-01", "ms", 1, r"%-?t[cC][HhMSsAaPpm.:_]+$", "%-?t[cC]", "%-?t?d"),
    "spss": _Calendar(
        "1582-10-14", "s", _DAY, "[DM]?TIME", "DATETIME|YMDHMS", "[AEJS]?DATE|(MO|Q|WK)YR"
    ),
    "sas": _Calendar(
        "1960-01-01",
        "s",
        1,
        r"(TIME(AMPM)?|HHMM|MMSS|TOD|([BE]|IS)8601TM)[\d.]*$",
        r"(DATETIME|DATEAMPM|MDYAMPM|DTDATE|NLDATM|([BE]|IS)8601D[NTZ])[\d.]*$",
        r"((YYMMDD|MMDDYY|DDMMYY|YYMM|MMYY|YYQ)[BCDNPS]?|(NL)?DATE|MONYY|YYMON|JULIAN"
        r"|W(EEK|ORD)DAT[EX]|([BE]|IS)8601DA)[\d.]*$",
    ),
}
_CALENDARS["xport"] = _CALENDARS["sas"]


@dataclass(frozen=True)
class Codebook:
    """What a source file said of a column: `title`, `labels` by code, and `codes` by level."""

    title: str = ""
    labels: Mapping[Any, str] = field(default_factory=dict)
    codes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class StoredColumn:
    """A column of a file that has types.

    `storage` is pyreadstat's name for its type there. `letters` are those of the extended missing
    values, .a to .z, that it held; in `values` they are missing like any other.
    """

    values: pd.Series
    book: Codebook = field(default_factory=Codebook)
    is_ordinal: bool = False
    storage: str = ""
    letters: Sequence[str] = ()


def read(
    path: Path, program: str, encoding: str | None = None, rows: int | None = None
) -> tuple[list[StoredColumn], str]:
    """Return a file's columns and its label. Empty text and SPSS's missing codes are missing."""
    import pyreadstat

    options: dict[str, Any] = {"encoding": encoding, "row_limit": rows or 0}
    if program in ("stata", "sas"):
        options["user_missing"] = True
    reader = getattr(pyreadstat, _READERS[program])
    frame, details = reader(str(path), disable_datetime_conversion=True, **options)
    columns = []
    for name, values in frame.items():
        storage = details.readstat_variable_types[name]
        if letters := details.missing_user_values.get(name, ()):
            values = values.mask(values.isin(letters), np.nan).infer_objects()
        elif storage == "string":
            values = values.mask(values == "")
        labels = _code_labels(name, details.variable_value_labels.get(name, {}), program)
        if not is_fully_labelled(values, labels):
            values = as_times(values, details.original_variable_types[name], program)
        book = Codebook(details.column_names_to_labels.get(name) or "", labels)
        is_ordinal = details.variable_measure.get(name) == "ordinal"
        columns.append(StoredColumn(values, book, is_ordinal, storage, letters))
    return columns, details.file_label


def read_frame(path: Path) -> pd.DataFrame:
    """Undo `write`: a fully labelled column gets all of its labels as levels, used or not."""
    import pyreadstat

    try:
        columns, file_label = read(path, _PROGRAMS[path.suffix.lower()])
    except (pyreadstat.PyreadstatError, pyreadstat.ReadstatError) as error:
        raise FcsValueError(f"{str(path)!r} cannot be read: {error}") from None
    parts = []
    for column in columns:
        values, book = column.values, column.book
        if is_fully_labelled(values, book.labels):
            values = as_categories(values, book.labels, column.is_ordinal)
        parts.append(values.rename(book.title) if book.title and file_label == _TITLE else values)
    return pd.concat(parts, axis=1)


def _code_labels(name: str, given: Mapping[Any, str], program: str) -> dict[Any, str]:
    """Return the value labels that may become levels, in the order of their codes."""
    if name == "Imputation_":  # SPSS labels the numbers of its imputations.
        return {}
    # Stata's labels of .a to .z have letters for codes.
    codes = sorted(code for code in given if program == "spss" or not isinstance(code, str))
    return {code: given[code] for code in codes}


def is_fully_labelled(values: pd.Series, labels: Mapping[Any, str]) -> bool:
    return bool(labels) and bool(values.dropna().isin(list(labels)).all())


def as_categories(values: pd.Series, labels: Mapping[Any, str], ordered: bool) -> pd.Series:
    """Make a level of each label, with its code added where the label is blank or repeated."""
    uses = Counter(labels.values())
    levels = [
        label if uses[label] == 1 and label.strip() else f"{label} ({level_text(code)})".strip()
        for code, label in labels.items()
    ]
    categories = pd.Categorical(values, list(labels), ordered).rename_categories(levels)
    return pd.Series(categories, name=values.name)


def as_times(series: pd.Series, format: str | None, program: str) -> pd.Series:
    """Return a stored column as dates, moments, times of day or durations, if `format` says so."""
    own, format = _CALENDARS[program], format or ""
    patterns = {"clock": own.clocks, "moment": own.moments, "date": own.dates}
    kind = next((name for name, pattern in patterns.items() if re.match(pattern, format)), "")
    if not kind or infer_dtype(series) == "string":
        return series
    numbers = series.to_numpy(float, na_value=np.nan)
    if kind == "date":
        spans = durations(numbers * (_DAY // own.day), "s")
    else:
        spans = durations(numbers, own.unit)
    if kind == "clock":
        is_clock = not ((spans < pd.Timedelta(0)) | (spans.days >= 1)).any()
        # In Stata, the same formats show the time of day of a full date and time.
        if not (is_clock or program == "stata"):
            return pd.Series(spans, series.index, name=series.name)
        kind = "clock" if is_clock else "moment"
    moments = pd.DatetimeIndex(np.datetime64(own.epoch, "us") + spans.to_numpy())
    if program == "spss" and kind != "clock":  # A double holds its seconds to 2 microseconds.
        moments = moments.round("10us")
    if re.match("%-?tC", format):
        leaps = np.array(_LEAPS.split(), "M8[us]") + np.arange(27).astype("m8[s]")
        moments -= np.searchsorted(leaps, moments.to_numpy(), "right").astype("m8[s]")
    values = moments.time if kind == "clock" else moments
    if kind == "date" and (moments.isna() | (moments == moments.normalize())).all():
        values = moments.date
    times = pd.Series(values, series.index, name=series.name)
    return times.where(times.notna(), None) if times.dtype == object else times


def write(frame: pd.DataFrame, path: Path, suffix: str, books: Mapping[str, Codebook]) -> None:
    """Write `frame`; a name that is not legal there becomes the label of a column without one."""
    program = _PROGRAMS[suffix]
    names = _legal_names(list(frame.columns), program)
    columns, labels, measures, formats = {}, {}, {}, {}
    for name, (original, series) in zip(names, frame.items(), strict=True):
        book = books.get(original, Codebook())
        measures[name] = "nominal" if series.dtype.kind in "Ob" else "scale"
        if isinstance(series.dtype, pd.CategoricalDtype):
            measures[name] = "ordinal" if series.dtype.ordered else "nominal"
            is_kept = book.codes and all(_is_code(code, suffix) for code in book.codes.values())
            series, labels[name] = (
                _encode_as_source(series, book, suffix) if is_kept else _encode(series)
            )
        elif series.dtype.kind in "iuf":
            own = _number_labels(book, suffix)
            if not is_fully_labelled(series, own):  # It would be read as a category.
                labels[name] = own
        elif stored := _times_as_numbers(series, program):
            series, formats[name], measures[name] = *stored, "scale"
        columns[name] = _storable(series)
    originals = dict(zip(names, frame.columns, strict=True))
    # Under its own title alone, `read_frame` takes the labels for the columns' names.
    has_titles = any(book.title for book in books.values())
    details: dict[str, Any] = {
        "file_label": _TITLE + ", with the labels of its source" * has_titles,
        "column_labels": _variable_labels(originals, books, program),
        "variable_value_labels": _value_labels(labels, originals, program),
        "variable_format": formats,
    }
    if program == "spss":
        details["variable_measure"] = measures
    else:
        details["version"] = 14 if len(names) <= _MOST_VARIABLES_118 else 15
    _write_whole(pd.DataFrame(columns), path, suffix, details)


def _variable_labels(
    originals: Mapping[str, str], books: Mapping[str, Codebook], program: str
) -> dict[str, str]:
    limit, titles, cut = _VARIABLE_LABELS[program], {}, []
    for number, (name, original) in enumerate(originals.items(), 1):
        if title := books.get(original, Codebook()).title:
            titles[name] = limit.cut_to_fit(title)
        elif original != name:
            titles[name] = limit.shorten(original, number)
            cut += [name] * (titles[name] != original)
    if cut:
        warn(
            f"A variable label ends at {limit} in this format, so the file has only the start of "
            f"the names of the columns that became {listed(cut)}."
        )
    return titles


def _value_labels(
    labels: Mapping[str, Mapping[Any, str]], originals: Mapping[str, str], program: str
) -> dict[str, dict[Any, str]]:
    limit = _VALUE_LABELS[program]
    fitted = {
        name: {code: limit.shorten(label, code) for code, label in own.items()}
        for name, own in labels.items()
        if own
    }
    if cut := [originals[name] for name, own in fitted.items() if own != labels[name]]:
        warn(
            f"A value label ends at {limit} in this format, so the long levels of {listed(cut)} "
            "are cut short and end in their code."
        )
    return fitted


def _write_whole(frame: pd.DataFrame, path: Path, suffix: str, details: dict[str, Any]) -> None:
    """pyreadstat may return from a failed write as if all were well, and never gives the cause."""
    import pyreadstat

    writer, reader = (getattr(pyreadstat, f"{verb}_{suffix[1:]}") for verb in ("write", "read"))
    errors, is_whole = (pyreadstat.PyreadstatError, pyreadstat.ReadstatError), False
    try:
        writer(frame, path, **details)
    except errors as error:
        if "Unable to write data" not in str(error):
            _check_room(path)
            raise FcsValueError(f"The data does not fit a {suffix} file: {error}") from None
    else:
        with suppress(*errors):
            last = reader(path, row_offset=len(frame) - 1, disable_datetime_conversion=True)[0]
            is_whole = len(last) == 1
    _check_room(path)
    if not is_whole:
        raise OSError(errno.EIO, f"{os.strerror(errno.EIO)}; the disk may be full")


def _check_room(path: Path) -> None:
    """Raise the system's own error if the file cannot grow."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        file.write(b" ")
        file.truncate(size)


def _encode(series: pd.Series) -> tuple[pd.Series, dict[int, str]]:
    """Rising whole numbers are their own codes; two levels get 0 and 1, as logit needs."""
    levels = series.dtype.categories
    codes = np.arange(len(levels)) + (len(levels) != 2)
    is_rising = levels.dtype.kind in "iuf" and levels.is_monotonic_increasing
    if is_rising and all(level % 1 == 0 and abs(level) < 2**30 for level in levels):
        codes = levels.to_numpy(np.int64)
    numbers = np.append(codes, np.nan)[series.array.codes]
    return pd.Series(numbers), dict(zip(codes.tolist(), map(str, levels), strict=True))


def _is_code(code: Any, suffix: str) -> bool:
    """Stata labels only whole numbers."""
    return suffix == ".sav" or (not isinstance(code, str) and code % 1 == 0 and abs(code) < 2**30)


def _number_labels(book: Codebook, suffix: str) -> dict[Any, str]:
    return {
        int(code) if suffix == ".dta" else code: label
        for code, label in book.labels.items()
        if not isinstance(code, str) and _is_code(code, suffix)
    }


def _encode_as_source(
    series: pd.Series, book: Codebook, suffix: str
) -> tuple[pd.Series, dict[Any, str]]:
    """Give each level its code in the source, and keep the labels of codes that nobody has."""
    codes = {level: int(code) if suffix == ".dta" else code for level, code in book.codes.items()}
    by_label = {label: code for code, label in _number_labels(book, suffix).items()} | codes
    labels = {code: label for label, code in by_label.items()}
    labels |= {code: level for level, code in codes.items()}
    return series.astype(object).map(codes), labels


def _storable(series: pd.Series) -> pd.Series:
    if series.dtype.kind == "m":
        return pd.Series(in_units(series, "s"))
    if infer_dtype(series) == "string":  # Stata's long strings cannot be missing.
        return series.fillna("")
    if series.dtype.kind in "biuf":
        return pd.Series(series.to_numpy(float, na_value=np.nan))
    return series


def _legal_names(labels: list[str], program: str) -> list[str]:
    """Return distinct variable names, each as near to its label as `program` allows."""
    taken, names, limit = set(_RESERVED[program].split()), {}, _NAMES[program]
    stems = {label: _stem(label, program) for label in labels}
    for label in sorted(labels, key=lambda label: limit.cut_to_fit(stems[label]) != label):
        name, number = re.sub(r"\.$", "_", limit.cut_to_fit(stems[label])), 0
        while name.casefold() in taken:  # The labels that are legal have chosen first.
            number += 1
            name = limit.cut_to_fit(stems[label], f"_{number}")
        taken.add(name.casefold())
        names[label] = name
    return [names[label] for label in labels]


def _stem(label: str, program: str) -> str:
    """Both take the letters of any script, and SPSS also points and combining marks."""

    def is_legal(one: str) -> bool:
        is_mark = one == "." or unicodedata.category(one).startswith("M")
        return one.isalpha() or one in "0123456789" or (is_mark and program == "spss")

    stem = "".join(one if is_legal(one) else "_" for one in unicodedata.normalize("NFC", label))
    if program == "stata" and stem[:1].isdigit():
        return f"_{stem}"
    may_start = stem[:1].isalpha() or (program == "stata" and stem[:1] == "_")
    return stem if may_start and not re.fullmatch(r"str\d+", stem) else f"v{stem}"


def _times_as_numbers(series: pd.Series, program: str) -> tuple[pd.Series, str] | None:
    """Return dates or moments as `program` stores them, and their format; None for the rest."""
    own, (date_format, moment_format) = _CALENDARS[program], _WRITTEN[program]
    epoch = np.datetime64(own.epoch, own.unit).astype(np.int64)
    if series.dtype.kind == "M":
        return pd.Series(in_units(series, own.unit) - epoch), moment_format
    if series.dtype == object and infer_dtype(series) == "date":
        days = in_units(series, "D") - np.datetime64(own.epoch, "D").astype(np.int64)
        return pd.Series(days * own.day), date_format
    return None
