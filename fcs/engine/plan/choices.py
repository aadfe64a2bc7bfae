"""Choosing each block's method, and handing out options."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pandas as pd
from pandas.api.types import is_list_like

from fcs.data.column import KINDS, Column
from fcs.data.columns import read_levels
from fcs.engine.plan.arguments import (
    DEFAULT_METHODS,
    Blocks,
    Labels,
    Settings,
    items,
    unknown_block,
)
from fcs.engine.plan.rules import is_passive
from fcs.errors import FcsError, FcsTypeError, FcsValueError, unknown_keyword
from fcs.kit import Method
from fcs.methods.dense import MOST_DEFAULT_PARAMETERS
from fcs.methods.registry import Registry, as_method

MethodLike: TypeAlias = str | Method | Callable[..., Any]
"""A method's name, a `Method` or a subclass of it, or a plain function."""

MOST_PARAMETERS = 4000
_MOST_NUMERIC_LEVELS = 50

_ARGUMENTS = (
    *(field.name for field in dataclasses.fields(Settings) if field.name != "options"),
    *("m", "maxit", "print_flag", "seed", "data_init"),
    *("n_jobs", "device", "executor", "checkpoint"),
)
# R's knobs for screening and optimisers that fcs does not have.
_NEEDLESS = (
    *("ridge", "eps", "maxcor", "threshold", "ls_meth", "use_matcher", "calltype"),
    *("remove_collinear", "remove_constant", "allow_na"),
    *("nnet_maxit", "nnet_max_nwts", "nnet_trace", "polr_to_logged_events"),
)


@dataclass(frozen=True)
class Choice:
    """A method with its options set, under the name and origin that messages use."""

    name: str
    method: Method
    origin: str = ""


def given_methods(given: Any, blocks: Blocks, labels: Labels) -> dict[Hashable, Any]:
    """Return the entries of the `method` argument by block; a block left out takes its default."""
    if given is None:
        return {}
    if isinstance(given, Mapping | pd.Series):
        entries = dict(items(given, "method"))
        for name, method in entries.items():
            if name not in blocks and not (name in labels and _is_empty(method)):
                raise unknown_block(name, blocks, "method")
    elif is_list_like(given) and len(given) != 1:
        if len(given) != len(blocks):
            raise FcsValueError(
                f"method has {len(given)} entries for {len(blocks)} columns or blocks. "
                "Give one each, or a dict by name."
            )
        entries = dict(zip(blocks, given, strict=True))
    else:
        one = next(iter(given)) if is_list_like(given) else given
        if is_passive(one) and len(blocks) > 1:
            raise FcsValueError("A passive method belongs to one column: method={column: '~ ...'}.")
        entries = dict.fromkeys(blocks, one)
    return {name: "" if _is_empty(method) else method for name, method in entries.items()}


def _is_empty(method: Any) -> bool:
    return not method.strip() if isinstance(method, str) else method is None


class Chooser:
    """Turns names and functions into methods, and keeps track of who took which option."""

    def __init__(self, settings: Settings) -> None:
        defaults = settings.default_method
        if isinstance(defaults, Mapping) or not is_list_like(defaults) or len(defaults) != 4:
            raise FcsValueError(
                "default_method must list four methods, for numeric, binary, unordered and "
                f"ordered columns, as {DEFAULT_METHODS} does."
            )
        self._defaults = dict(zip(KINDS, defaults, strict=True))
        self._registry = Registry()
        self._options = settings.options
        self._offered: set[str] = set()
        self.needless = [name for name in self._options if name in _NEEDLESS]

    def find(self, given: Any) -> Choice:
        if isinstance(given, str):
            choice = Choice(given, *self._registry.find(given))
        else:
            choice = Choice(method_name(given), as_method(given))
        self._offered.update(choice.method.option_names)
        return choice

    def default(self, members: Sequence[Column], n_coefficients: int) -> tuple[Any, str]:
        """Return the default for a block, and why it is not the usual one, if it is not."""
        kinds = {column.kind for column in members}
        default = self._defaults[kinds.pop() if len(kinds) == 1 else "numeric"]
        if _is_empty(default):
            return "", ""
        method = self.find(default).method
        size = max(method.n_parameters(column.n_levels, n_coefficients) for column in members)
        if size <= MOST_DEFAULT_PARAMETERS:
            return default, ""
        return "cart", (
            f"{method_name(default)!r} would have {size} parameters, past the "
            f"{MOST_DEFAULT_PARAMETERS} of a default, so 'cart' is used"
        )

    def choose(self, given: Any, blots: Mapping[Any, Any], label: Hashable) -> Choice:
        """Find a method, and set its options: those of the whole run, then its own `blots`."""
        choice = self.find(given)
        known = choice.method.option_names
        for name in blots:
            if name not in known and name not in _NEEDLESS:
                taker = f"Method {choice.name!r} of column {label!r}"
                raise unknown_keyword(name, [*known, *_matching(name, _NEEDLESS)], taker)
        self.needless += [name for name in blots if name not in known]
        options = {k: v for k, v in {**self._options, **blots}.items() if k in known}
        if not options:
            return choice
        try:
            return dataclasses.replace(choice, method=choice.method.with_options(options))
        except FcsError as error:
            raise type(error)(f"Column {label!r}, method {choice.name!r}: {error}") from None

    def check_options(self) -> None:
        """Raise for an option that no method of the run takes."""
        for name in self._options:
            if name not in self._offered and name not in _NEEDLESS:
                known = [*_ARGUMENTS, *sorted(self._offered), *_matching(name, _NEEDLESS)]
                raise unknown_keyword(name, known, "mice(), with the methods of this run,")


def _matching(given: str, names: Sequence[str]) -> list[str]:
    """Those of `names` that are `given` but for case and punctuation."""
    bare = "".join(filter(str.isalnum, str(given).lower()))
    return [name for name in names if name.replace("_", "") == bare]


def method_name(given: Any) -> str:
    if isinstance(given, str) or is_passive(given):
        return str(given)
    return getattr(given, "__name__", type(given).__name__)


def convert_for(choice: Choice, column: Column) -> Column:
    """Return `column` as the method can take it: a number with few values may be a category."""
    kinds = choice.method.kinds
    if column.kind in kinds or column.is_constant or (column.n_levels == 2 and "binary" in kinds):
        return column
    holds = f"has {column.n_levels} levels"
    if column.kind == "numeric":
        distinct = column.series.nunique()
        most = _MOST_NUMERIC_LEVELS if "ordered" in kinds else 2 * ("binary" in kinds)
        if distinct <= most:
            return read_levels(column.label, column.series)
        holds = f"is numeric, with {distinct} distinct values"
    usual = dict(zip(KINDS, DEFAULT_METHODS, strict=True))[column.kind]
    raise FcsTypeError(
        f"Column {column.label!r} {holds}, but {choice.name!r} imputes only "
        f"{' or '.join(kinds)} columns; use {usual!r}."
    )
