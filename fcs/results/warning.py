"""Turning logged events into warnings, one for each cause."""

import re
from collections.abc import Hashable, Iterable

from fcs.engine.plan.steps import Event
from fcs.errors import listed, warn

# What differs between messages of one cause: the group, lists of quoted names, and numbers.
_GROUP = re.compile(r"^within .*? (?=(?:has|is|holds) )")
_DETAIL = r"""(?:'[^']*'|"[^"]*"|-?\d[\w.:+%-]*|True|False)"""
_DETAILS = re.compile(rf"{_DETAIL}(?:, {_DETAIL})*(?: and \d+ more(?: like it)?)?")


def announce(events: Iterable[Event]) -> None:
    """Give the first warning of each cause in full, with the other columns that it concerns."""
    by_cause: dict[str, list[tuple[Hashable, str]]] = {}
    for label, message in dict.fromkeys((event.dep, event.out) for event in events if event.warn):
        cause = _DETAILS.sub("", _GROUP.sub("", message)).replace("values", "value")
        by_cause.setdefault(cause, []).append((label, message))
    for (label, message), *rest in by_cause.values():
        text = f"{message}." if label == "" else f"Column {label!r} {message}."
        if rest:
            others = listed(dict.fromkeys(other for other, _ in rest if other != label), 12)
            text += f" logged_events has {len(rest)} more of this kind"
            text += f", for {others}." if others else "."
        warn(text)
