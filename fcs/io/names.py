"""Names and labels within the limits of Stata and SPSS."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from fcs.expressions.values import level_text

_RESERVED = {
    "stata": "_all _b byte _coef _cons double float if in int long _n _pi _pred _rc _skip strl "
    "using with _mi_m _mi_id _mi_miss",
    "spss": "all and by eq ge gt le lt ne not or to with",
}


class Limit(NamedTuple):
    """The most characters, or with `in_bytes` the most bytes of UTF-8, that a text may have."""

    size: int
    in_bytes: bool

    def __str__(self) -> str:
        return f"{self.size} {'bytes' if self.in_bytes else 'characters'}"

    def fitted(self, text: str, ending: str = "") -> str:
        """Return `text` and then `ending`, with as much of `text` cut off as is needed."""
        if not self.in_bytes:
            return text[: self.size - len(ending)] + ending
        return text.encode()[: self.size - len(ending.encode())].decode(errors="ignore") + ending

    def shortened(self, text: str, number: Any) -> str:
        """Return `text` if it fits, and otherwise its start with `number` to keep it distinct."""
        return (
            text if self.fitted(text) == text else self.fitted(text, f"... ({level_text(number)})")
        )


NAMES = {"stata": Limit(32, False), "spss": Limit(64, True)}
VARIABLE_LABELS = {"stata": Limit(80, False), "spss": Limit(255, True)}
VALUE_LABELS = {"stata": Limit(32_000, True), "spss": Limit(120, True)}


def legal_names(labels: list[str], program: str) -> list[str]:
    """Return distinct variable names, each as near to its label as `program` allows."""
    taken, names, limit = set(_RESERVED[program].split()), {}, NAMES[program]
    stems = {label: _stem(label, program) for label in labels}
    for label in sorted(labels, key=lambda label: limit.fitted(stems[label]) != label):
        name, number = re.sub(r"\.$", "_", limit.fitted(stems[label])), 0
        while name.casefold() in taken:  # The labels that are legal have chosen first.
            number += 1
            name = limit.fitted(stems[label], f"_{number}")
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


def level_names(labels: Mapping[Any, str]) -> list[str]:
    """Name each code by its value label, with the code added where that is blank or repeated."""
    uses = Counter(labels.values())
    return [
        label if uses[label] == 1 and label.strip() else f"{label} ({level_text(code)})".strip()
        for code, label in labels.items()
    ]
