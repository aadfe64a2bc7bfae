"""Stata's and SPSS's files, in which a category is a number with a label."""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import in_units
from fcs.errors import FcsValueError, listed, warn
from fcs.io import times
from fcs.io.names import VALUE_LABELS, VARIABLE_LABELS, legal_names, level_names

_TITLE = "Imputed by fcs"
_PROGRAMS = {".dta": "stata", ".sav": "spss"}
# Past this, a .dta file needs release 119, which only Stata/MP opens.
_MOST_VARIABLES_118 = 32_767


@dataclass(frozen=True)
class Codebook:
    """What a source file said of a column: `title`, `labels` by code, and `codes` by level."""

    title: str = ""
    labels: Mapping[Any, str] = field(default_factory=dict)
    codes: Mapping[str, Any] = field(default_factory=dict)


def write(frame: pd.DataFrame, path: Path, suffix: str, books: Mapping[str, Codebook]) -> None:
    """Write `frame`; a name that is not legal there becomes the label of a column without one."""
    program = _PROGRAMS[suffix]
    names = legal_names(list(frame.columns), program)
    columns, labels, measures, formats = {}, {}, {}, {}
    for name, (original, series) in zip(names, frame.items(), strict=True):
        book = books.get(original, Codebook())
        measures[name] = "nominal" if series.dtype.kind in "Ob" else "scale"
        if isinstance(series.dtype, pd.CategoricalDtype):
            measures[name] = "ordinal" if series.dtype.ordered else "nominal"
            is_kept = book.codes and all(_is_code(code, suffix) for code in book.codes.values())
            series, labels[name] = _recoded(series, book, suffix) if is_kept else _coded(series)
        elif series.dtype.kind in "iuf":
            own = _number_labels(book, suffix)
            if not series.dropna().isin(list(own)).all():  # It would be read as a category.
                labels[name] = own
        elif stored := times.as_numbers(series, program):
            series, formats[name], measures[name] = *stored, "scale"
        columns[name] = _storable(series)
    originals = dict(zip(names, frame.columns, strict=True))
    # Under its own title alone, `read` takes the labels for the columns' names.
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
    limit, titles, cut = VARIABLE_LABELS[program], {}, []
    for number, (name, original) in enumerate(originals.items(), 1):
        if title := books.get(original, Codebook()).title:
            titles[name] = limit.fitted(title)
        elif original != name:
            titles[name] = limit.shortened(original, number)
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
    limit = VALUE_LABELS[program]
    fitted = {
        name: {code: limit.shortened(label, code) for code, label in own.items()}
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


def _coded(series: pd.Series) -> tuple[pd.Series, dict[int, str]]:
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


def _recoded(series: pd.Series, book: Codebook, suffix: str) -> tuple[pd.Series, dict[Any, str]]:
    """Give each level its code in the source, and keep the labels of codes that nobody has."""
    codes = {level: int(code) if suffix == ".dta" else code for level, code in book.codes.items()}
    by_label = {label: code for code, label in _number_labels(book, suffix).items()} | codes
    labels = {code: label for label, code in by_label.items()}
    labels |= {code: level for level, code in codes.items()}
    return series.astype(object).map(codes), labels


def _storable(series: pd.Series) -> pd.Series:
    if series.dtype.kind == "m":
        return pd.Series(in_units(series, "s"))
    if pd.api.types.infer_dtype(series) == "string":  # Stata's long strings cannot be missing.
        return series.fillna("")
    if series.dtype.kind in "biuf":
        return pd.Series(series.to_numpy(float, na_value=np.nan))
    return series


def read(path: Path) -> pd.DataFrame:
    """Read a file, with each column that has a label for all of its values as a category."""
    import pyreadstat

    program = _PROGRAMS[path.suffix.lower()]
    reader = pyreadstat.read_sav if program == "spss" else pyreadstat.read_dta
    try:
        frame, details = reader(path, disable_datetime_conversion=True)
    except (pyreadstat.PyreadstatError, pyreadstat.ReadstatError) as error:
        raise FcsValueError(f"{str(path)!r} cannot be read: {error}") from None
    for name, series in frame.items():
        if pd.api.types.infer_dtype(series) == "string":
            frame[name] = series = series.mask(series == "")
        given = details.variable_value_labels.get(name, {})
        # Stata's labels of .a to .z have letters for codes.
        codes = sorted(code for code in given if program == "spss" or not isinstance(code, str))
        labels = {code: given[code] for code in codes}
        if labels and name != "Imputation_" and series.dropna().isin(list(labels)).all():
            levels = level_names(labels)
            dtype = pd.CategoricalDtype(levels, details.variable_measure.get(name) == "ordinal")
            frame[name] = series.map(dict(zip(labels, levels, strict=True))).astype(dtype)
        else:
            frame[name] = times.as_times(series, details.original_variable_types[name], program)
    if details.file_label == _TITLE:
        frame.columns = [details.column_names_to_labels.get(name) or name for name in frame.columns]
    return frame
