"""Dates and times in Stata, SPSS and SAS: numbers that only their display format marks.

pyreadstat converts them too, but knows few formats, takes every time unit of pandas for another,
and reads 30 hours as 06:00.
"""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from fcs.data.column import durations, in_units

_DAY = 86400


class _Program(NamedTuple):
    """Times count `unit`s from `epoch`, and dates `day` to a day. The rest match formats."""

    epoch: str
    unit: Literal["s", "ms"]
    day: int
    clocks: str
    moments: str
    dates: str


_PROGRAMS = {
    "stata": _Program("1960-01-01", "ms", 1, r"%-?t[cC][HhMSsAaPpm.:_]+$", "%-?t[cC]", "%-?t?d"),
    "spss": _Program(
        "1582-10-14", "s", _DAY, "[DM]?TIME", "DATETIME|YMDHMS", "[AEJS]?DATE|(MO|Q|WK)YR"
    ),
    "sas": _Program(
        "1960-01-01",
        "s",
        1,
        r"(TIME(AMPM)?|HHMM|MMSS|TOD|([BE]|IS)8601TM)[\d.]*$",
        r"(DATETIME|DATEAMPM|MDYAMPM|DTDATE|NLDATM|([BE]|IS)8601D[NTZ])[\d.]*$",
        r"((YYMMDD|MMDDYY|DDMMYY|YYMM|MMYY|YYQ)[BCDNPS]?|(NL)?DATE|MONYY|YYMON|JULIAN"
        r"|W(EEK|ORD)DAT[EX]|([BE]|IS)8601DA)[\d.]*$",
    ),
}
_PROGRAMS["xport"] = _PROGRAMS["sas"]
_WRITTEN = {"stata": ("%td", "%tc"), "spss": ("DATE11", "DATETIME20")}
# The months that began after a leap second, which Stata's %tC counts.
_LEAPS = (
    "1972-07 1973-01 1974-01 1975-01 1976-01 1977-01 1978-01 1979-01 1980-01 1981-07 1982-07 "
    "1983-07 1985-07 1988-01 1990-01 1991-01 1992-07 1993-07 1994-07 1996-01 1997-07 1999-01 "
    "2006-01 2009-01 2012-07 2015-07 2017-01"
)


def as_numbers(series: pd.Series, program: str) -> tuple[pd.Series, str] | None:
    """Return dates or moments as `program` stores them, and their format; None for the rest."""
    own, (date_format, moment_format) = _PROGRAMS[program], _WRITTEN[program]
    epoch = np.datetime64(own.epoch, own.unit).astype(np.int64)
    if series.dtype.kind == "M":
        return pd.Series(in_units(series, own.unit) - epoch), moment_format
    if series.dtype == object and infer_dtype(series) == "date":
        days = in_units(series, "D") - np.datetime64(own.epoch, "D").astype(np.int64)
        return pd.Series(days * own.day), date_format
    return None


def as_times(series: pd.Series, format: str | None, program: str) -> pd.Series:
    """Return a stored column as dates, moments, times of day or durations, if `format` says so."""
    own, format = _PROGRAMS[program], format or ""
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
