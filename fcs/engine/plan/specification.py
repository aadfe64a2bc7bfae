"""The first half of planning: every argument read, and matched to the columns."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column, LevelColumn
from fcs.data.columns import check_frame, read_columns, read_levels
from fcs.engine.plan.arguments import (
    Labels,
    PredictorCodes,
    Settings,
    groups_of,
    ignored_rows,
    items,
    requested_cells,
    resolve_blocks,
    row_weights,
    unknown_block,
    visit_order,
)
from fcs.engine.plan.choices import Choice, Chooser, given_methods, suited
from fcs.engine.plan.rules import (
    Gate,
    Limits,
    Lineage,
    Post,
    Rule,
    implications,
    is_passive,
    read_gate,
    read_limits,
    read_post,
    read_rule,
    with_implications,
)
from fcs.engine.plan.steps import Event
from fcs.errors import FcsError, FcsValueError, Problems, error_context, listed
from fcs.expressions import Term


@dataclass(eq=False)
class Target:
    """A column's model: predictor `codes` by column, and the other `terms` of its formula.

    `companions` are the further columns of a multivariate method's block.
    """

    block: Hashable
    position: int
    choice: Choice
    codes: np.ndarray
    terms: tuple[Term, ...] = ()
    companions: tuple[int, ...] = ()


def _without_rows(column: Column) -> Column:
    """A column's type alone, since a rule is sent to workers."""
    return replace(column, series=column.series.iloc[:0].copy(), values=np.empty(0))


def _nothing_observed(labels: list[Hashable]) -> FcsValueError:
    names = listed(labels, len(labels))
    subject, it = (
        (f"Column {names} has", "it") if len(labels) == 1 else (f"Columns {names} have", "each")
    )
    return FcsValueError(
        f"{subject} no observed value to learn from. Drop {it}, give it the empty method '', or "
        "derive it passively."
    )


def _read_columns(data: pd.DataFrame, settings: Settings) -> list[Column]:
    """If a column cannot be read, the error also names the empty ones, which would be next."""
    problems = Problems()
    with problems:
        return read_columns(data)
    with suppress(FcsError):
        labels = Labels(check_frame(data))
        blocks = resolve_blocks(labels, settings)[0]
        given, is_empty = given_methods(settings.method, blocks, labels), data.isna().all().array
        modelled = [n for n in blocks if given.get(n) != "" and not is_passive(given.get(n))]
        if empty := [labels.names[at] for name in modelled for at in blocks[name] if is_empty[at]]:
            problems.errors.append(_nothing_observed(empty))
    raise problems.as_one()


class Specification:
    """The arguments of a run by column position, checked one by one."""

    def __init__(self, data: pd.DataFrame, settings: Settings) -> None:
        self.data, self.settings = data, settings
        self.columns = _read_columns(data, settings)
        self.labels = labels = Labels(data)
        self.events: list[Event] = []
        self.chooser = Chooser(settings)
        self.blocks, self.formulas = resolve_blocks(labels, settings)
        self.where = requested_cells(data, [c.missing for c in self.columns], settings.where)
        self.weights = row_weights(data, labels, settings.weights)
        ignored = ignored_rows(data, settings.ignore)
        ignored = ignored if self.weights is None else ignored | (self.weights == 0)
        self.trainable = ~ignored if ignored.any() else None
        self.by = [] if settings.by is None else labels.positions(settings.by, "by")
        self.groups = groups_of([self.columns[position] for position in self.by])
        self._wanted = [int(np.count_nonzero(mask)) for mask in self.where]
        counts = {name: sum(self._wanted[at] for at in held) for name, held in self.blocks.items()}
        self.order = visit_order(settings.visit_sequence, self.blocks, counts, labels)
        self._read_codes()
        self.method: dict[Hashable, Any] = {}
        self.passives: dict[int, Rule] = {}
        self.targets: dict[Hashable, list[Target]] = {}
        self.filled: set[int] = set()
        self._empty: list[Hashable] = []
        self._read_methods()
        self._read_constraints()

    def log(self, position: int | None, meth: str, out: str, *, warn: bool = False) -> None:
        label = "" if position is None else self.labels.names[position]
        self.events.append(Event(0, 0, label, meth, out, warn))

    def log_stale(self, position: int, fault: str) -> None:
        """Warn that a passive column holds values where it should have gaps."""
        cure = (
            "Make it missing where its sources are: in pandas NaN > 0 is False, and sum skips NaN"
        )
        self.log(position, "passive", f"is passive but {fault}. {cure}", warn=True)

    def _read_codes(self) -> None:
        given = self.settings.predictor_matrix
        self._codes = None if given is None else PredictorCodes(given, self.blocks, self.labels)
        self.widths = np.array([column.width for column in self.columns])

    def model_of(
        self, block: Hashable, position: int
    ) -> tuple[np.ndarray | None, tuple[Term, ...]]:
        """Return a column's predictor codes, if any were given, and its formula's other terms."""
        terms: tuple[Term, ...] = ()
        if block in self.formulas:
            codes = np.zeros(len(self.columns), dtype=np.int64)
            codes[list(self.blocks[block])] = 1
            for term in self.formulas[block].terms:
                if term.column is None:
                    terms += (term,)
                else:
                    codes[self.labels.position(term.column, "formulas")] = 1
        elif self._codes is None:
            codes = np.ones(len(self.columns), dtype=np.int64)
        elif (found := self._codes.find(block, position)) is not None:
            codes = found.copy()
        else:
            return None, ()
        codes[position] = 0
        return codes, terms

    def _read_methods(self) -> None:
        given = given_methods(self.settings.method, self.blocks, self.labels)
        blots = dict(items(self.settings.blots, "blots"))
        for name in blots:
            if name not in self.blocks and name not in self.labels:
                raise unknown_block(name, self.blocks, "blots")
        visited, problems = set(self.order), Problems()
        for name, members in self.blocks.items():
            method = given.get(name)
            if not is_passive(method) and method not in (None, ""):
                with error_context(f"Choosing the method of {name!r}"):
                    self.chooser.find(method)  # A misspelt name is an error even where unused.
            wanted = [at for at in members if self._wanted[at] and name in visited]
            with problems:
                self._read_method(name, method, wanted, blots)
        if self._empty:
            problems.errors.append(_nothing_observed(self._empty))
        problems.raise_all()
        self.chooser.check_options()
        for option in dict.fromkeys(self.chooser.needless):
            self.log(None, "option", f"{option} has no effect, because fcs does not need it")
        self._report_unfilled(given)

    def _read_method(
        self, block: Hashable, method: Any, wanted: list[int], blots: dict[Any, Any]
    ) -> None:
        self.method[block] = ""
        if is_passive(method):
            self._read_passive(block, method, wanted)
            return
        if method != "" and (wanted := self._imputable(block, wanted)):
            self.method[block] = method = method or self._default(block, wanted)
            if method != "":
                problems, targets = Problems(), []
                for position in wanted:
                    with problems:
                        targets.append(self._target(block, position, method, blots))
                problems.raise_all()
                self.targets[block] = self._joined(targets)
                self.filled.update(wanted)

    def _is_left_out(self, block: Hashable, position: int) -> bool:
        """Whether the predictor matrix is over other columns, and no formula makes up for it."""
        if self._codes is None or block in self.formulas:
            return False
        return self._codes.leaves_out(block, position)

    def _imputable(self, block: Hashable, positions: list[int]) -> list[int]:
        imputable = []
        for position in positions:
            column = self.columns[position]
            if self._is_left_out(block, position):
                continue
            if column.n_missing == len(self.data):
                self._empty.append(column.label)
            elif column.usable:
                imputable.append(position)
        return imputable

    def _default(self, block: Hashable, members: list[int]) -> Any:
        codes, terms = self.model_of(block, members[0])
        n_coefficients = 1 + len(terms) + (0 if codes is None else self.widths[codes != 0].sum())
        return self.default_for(members, int(n_coefficients))

    def default_for(self, members: list[int], n_coefficients: int) -> Any:
        method, why = self.chooser.default([self.columns[at] for at in members], n_coefficients)
        if why:
            self.log(members[0], method, why)
        return method

    def _target(self, block: Hashable, position: int, method: Any, blots: dict[Any, Any]) -> Target:
        label = self.labels.names[position]
        options = dict(items(blots.get(block), "blots") + items(blots.get(label), "blots"))
        choice = self.chooser.with_options(self.chooser.find(method), options, label)
        self.columns[position] = suited(self.columns[position], choice)
        codes, terms = self.model_of(block, position)
        if codes is None:
            raise FcsValueError(
                f"predictor_matrix has no row for {block!r}, which is imputed. Add one, or give "
                "it the empty method ''."
            )
        return Target(block, position, choice, codes, terms)

    def _joined(self, targets: list[Target]) -> list[Target]:
        """Make one target of a multivariate method's columns, constant ones apart."""
        varying = [one for one in targets if not self.columns[one.position].is_constant]
        if len(varying) < 2 or "multivariate" not in varying[0].choice.method.abilities:
            return targets
        first, *others = varying
        first.companions = tuple(one.position for one in others)
        for at in first.companions:
            same_gaps = np.array_equal(
                self.columns[at].missing, self.columns[first.position].missing
            )
            if not same_gaps or not np.array_equal(self.where[at], self.where[first.position]):
                raise FcsValueError(
                    f"Method {first.choice.name!r} imputes block {first.block!r} as a whole, but "
                    f"{listed(self.labels.names[one] for one in (first.position, at))} are not "
                    "missing in the same rows. Split the block, or use 'pmm'."
                )
        return [one for one in targets if one not in others]

    def _read_passive(self, block: Hashable, method: Any, wanted: list[int]) -> None:
        if len(self.blocks[block]) > 1:
            raise FcsValueError(f"Block {block!r} is passive, so it must have one column.")
        (position,) = self.blocks[block]
        column = self.columns[position]
        if isinstance(column, LevelColumn):
            column = read_levels(column.label, column.series, declared=True)
        title = f"The method of column {column.label!r}"
        rule = read_rule(method, self.data, self.labels, title, _without_rows(column))
        if not (wanted or column.n_missing):
            if gappy := [
                self.labels.names[at] for at in rule.sources if self.columns[at].n_missing
            ]:
                self.log_stale(position, f"has no gaps, so it cannot follow {listed(gappy)}")
        else:
            self.passives[position], self.columns[position] = rule, column
        if wanted:
            self.method[block] = method
            self.filled.add(position)

    def _report_unfilled(self, given: dict[Hashable, Any]) -> None:
        """Tell the user of gaps that stay, other than by an empty method."""
        visited = set(self.order)
        block_of = {at: name for name, members in self.blocks.items() for at in members}
        declined = {label for label, method in given.items() if method == ""}
        for position, column in enumerate(self.columns):
            if not self._wanted[position] or position in self.filled:
                continue
            block = block_of.get(position, column.label)
            if not column.usable and column.n_missing < len(self.data):
                why = f"it {column.unusable}"
            elif block in declined:
                continue
            elif self._is_left_out(block, position):
                why = "predictor_matrix leaves it out"
            elif block in visited and position in block_of:
                continue
            elif position in block_of:
                why = "visit_sequence leaves it out"
            else:
                why = "it is in no block or formula"
            self.log(position, "", f"keeps its missing values, because {why}", warn=True)

    def _read_constraints(self) -> None:
        labels, settings, columns = self.labels, self.settings, self.columns
        self.gates: dict[int, Gate] = {}
        self.limits: dict[int, Limits] = {}
        problems = Problems()
        for at, given in labels.keyed(settings.only_if, "only_if").items():
            with problems:
                self.gates[at], columns[at] = read_gate(given, columns[at], self.data, labels)
        for at, given in labels.keyed(settings.bounds, "bounds").items():
            with problems:
                self.limits[at] = read_limits(given, columns[at], columns, labels)
        problems.raise_all()
        self.posts = {
            at: post
            for at, given in labels.keyed(settings.post, "post").items()
            if (post := read_post(given, columns[at]))
        }
        if both := [labels.names[at] for at in self.passives if at in {*self.gates, *self.limits}]:
            raise FcsValueError(
                f"A passive column takes neither only_if nor bounds: {listed(both)}. "
                "Put the condition or the limit in its expression."
            )
        derived = [labels.names[at] for at in self.passives]
        self.implications = [
            one for one in implications(self.gates, columns) if one.source not in derived
        ]
        sources = {at: gate.condition.sources for at, gate in self.gates.items()}
        sources |= {at: rule.sources for at, rule in self.passives.items()}
        self.lineage = Lineage(sources, labels)
        for position in sorted(self.filled):
            limits = [at for at in self.limits.get(position, ()) if isinstance(at, int)]
            if circular := set(limits).intersection(self.lineage.followers(position)):
                raise FcsValueError(
                    f"Column {labels.names[circular.pop()]!r} cannot bound "
                    f"{labels.names[position]!r}, which helps to determine it. Use another limit."
                )
            self._check_sources(position, [*sources.get(position, ()), *limits])

    def _check_sources(self, position: int, sources: list[int]) -> None:
        """Warn where a rule, a condition or a limit reads other values than the user gets."""
        replaced = [
            self.labels.names[at]
            for at in sources
            if at in self.filled
            and (self.where[at] & self.where[position] & ~self.columns[at].missing).any()
        ]
        if replaced:
            why = (
                f"follows the observed values of {listed(replaced)}, not the imputations that "
                "where puts in their place. Derive it afterwards, with assign"
            )
            self.log(position, "where", why, warn=True)

    def posts_of(self, positions: Iterable[int]) -> dict[int, Post]:
        posts = {}
        for at in positions:
            post = self.posts.get(at)
            if own := [one for one in self.implications if one.source == self.labels.names[at]]:
                post = with_implications(own, post)
            if post:
                posts[at] = post
        return posts

    def n_trainable(self, position: int) -> int:
        """The number of observed values that may train a column's model."""
        column = self.columns[position]
        if self.trainable is None:
            return len(self.data) - column.n_missing
        return int(np.count_nonzero(self.trainable & ~column.missing))
