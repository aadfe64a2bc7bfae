"""Single values that JSON lacks, as a tag and plain arguments."""

import base64
import datetime
import uuid
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd


def zone_name(zone: datetime.tzinfo | None) -> Any:
    """Describe a time zone by its fixed offset in seconds, or by its name in the IANA database.

    The name is in a list where the zone is not zoneinfo's, which pandas 2 tells apart from pytz's.
    """
    if zone is None or isinstance(zone, ZoneInfo):
        return zone and zone.key
    _, found, name = getattr(zone, "_filename", "").rpartition("zoneinfo/")  # dateutil's zones.
    if name := getattr(zone, "zone", None) or (found and name):
        return [name]
    offset = zone.utcoffset(None)
    if offset is None:
        raise TypeError(f"times in the zone {zone}, which has no name")
    return offset.total_seconds()


def zone_of(described: Any) -> Any:
    if isinstance(described, list):
        return pd.Timestamp(0, tz=ZoneInfo(*described).key).tz
    if isinstance(described, float):
        return datetime.timezone(datetime.timedelta(seconds=described))
    return described and ZoneInfo(described)


def _timestamp(ticks: int, unit: Any, zone: Any) -> pd.Timestamp:
    moment = pd.Timestamp(np.datetime64(ticks, unit))
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone_of(zone))


def _ticks(value: Any) -> tuple[int, str]:
    return int(value.asm8.view(np.int64)), value.unit


def _clock(value: datetime.datetime | datetime.time) -> tuple[Any, ...]:
    zone = zone_name(value.tzinfo)
    if isinstance(zone, list):  # pytz's zones cannot simply be attached to a time.
        zone = zone[0]
        value = value.astimezone(ZoneInfo(zone)) if isinstance(value, datetime.datetime) else value
    return value.replace(tzinfo=None).isoformat(), zone, value.fold


def _from_clock(kind: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: kind.fromisoformat(text).replace(
        tzinfo=zone_of(zone), fold=fold
    )


def _fraction(numerator: int, denominator: int) -> Fraction:
    return Fraction(numerator, denominator)


# By tag: the type, the arguments that describe a value, and what makes it again from them.
SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "float": (float, lambda x: [repr(x)], float),
    "complex": (complex, lambda x: [x.real, x.imag], complex),
    "decimal": (Decimal, lambda x: [str(x)], Decimal),
    "fraction": (Fraction, Fraction.as_integer_ratio, _fraction),
    "bytes": (bytes, lambda x: [base64.b64encode(x).decode()], base64.b64decode),
    "uuid": (uuid.UUID, lambda x: [x.hex], uuid.UUID),
    "range": (range, lambda x: [x.start, x.stop, x.step], range),
    "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, _clock, _from_clock(datetime.time)),
    "datetime": (datetime.datetime, _clock, _from_clock(datetime.datetime)),
    "timedelta": (
        datetime.timedelta,
        lambda x: [x.days, x.seconds, x.microseconds],
        datetime.timedelta,
    ),
    "NA": (type(pd.NA), lambda x: [], lambda: pd.NA),
    "NaT": (type(pd.NaT), lambda x: [], lambda: pd.NaT),
    "Timestamp": (pd.Timestamp, lambda x: [*_ticks(x), zone_name(x.tz)], _timestamp),
    "Timedelta": (pd.Timedelta, _ticks, lambda n, unit: pd.Timedelta(np.timedelta64(n, unit))),
    "Period": (
        pd.Period,
        lambda x: [x.ordinal, x.freqstr],
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "Interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], pd.Interval),
}
