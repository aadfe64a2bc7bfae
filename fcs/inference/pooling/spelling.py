"""Terms matched by meaning: ``b:a`` is ``a:b``, and ``I(x ^ 2)`` is ``I(x^2)``."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable


def _meaning(label: Hashable) -> Hashable:
    if isinstance(label, tuple):
        return tuple(map(_meaning, label))
    if not isinstance(label, str):
        return label
    factors, depth = [""], 0
    for character in label:
        depth += (character in "([") - (character in ")]")
        if character == ":" and depth <= 0:
            factors.append("")
        elif character != " " or depth <= 0:
            factors[-1] += character
    return ":".join(sorted(factor.strip() for factor in factors))


def respeller(known: Iterable[Hashable]) -> Callable[[Hashable], Hashable]:
    """Return a function that spells a label as in `known`, if just one there means the same."""
    meanings = {label: _meaning(label) for label in known}
    counts = Counter(meanings.values())
    spelling = {meaning: label for label, meaning in meanings.items() if counts[meaning] == 1}
    return lambda label: label if label in meanings else spelling.get(_meaning(label), label)
