"""The first stages of planning: every argument checked, and matched to the columns."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Column
from fcs.data.columns import check_frame, read_columns
from fcs.engine.plan import arguments, rules
from fcs.engine.plan.arguments import Blocks, Group, Labels, PredictorCodes, Settings, items
from fcs.engine.plan.choices import Choice, Chooser, convert_for, given_methods
from fcs.engine.plan.rules import Gate, Implication, Limits, Lineage, Post, Rule, is_passive
from fcs.engine.plan.steps import Event
from fcs.errors import FcsError, FcsValueError, Problems, error_context, listed
from fcs.expressions import Formula, Term

CLUSTER = -2


@dataclass(frozen=True, eq=False)
class Target:
    """A column's model: predictor `codes` by column, and the other `terms` of its formula.

    `companions` are the further columns of a multivariate method's block. A spare model is that of
    a complete column, which new rows may lack.
    """

    block: Hashable
    position: int
    choice: Choice
    codes: np.ndarray
    terms: tuple[Term, ...] = ()
    companions: tuple[int, ...] = ()
    is_spare: bool = False

    @property
    def predictors(self) -> np.ndarray:
        """The mask of columns in its design. Only multilevel methods have clusters."""
        if "multilevel" in self.choice.method.abilities:
            return (self.codes != 0) & (self.codes != CLUSTER)
        return self.codes != 0


@dataclass(frozen=True, eq=False)
class Specification:
    """What a run is to do, by column position and by block.

    A stage of planning takes one and returns a fuller one. Only `events` is shared between them.
    """

    # From `read_arguments`.
    data: pd.DataFrame
    settings: Settings
    labels: Labels
    columns: list[Column]
    widths: np.ndarray
    chooser: Chooser
    blocks: Blocks
    formulas: Mapping[Hashable, Formula]
    where: list[np.ndarray]
    n_requested: list[int]
    weights: np.ndarray | None
    trainable: np.ndarray | None
    by: tuple[int, ...]
    groups: tuple[Group, ...]
    order: list[Hashable]
    codes: PredictorCodes | None
    given_methods: Mapping[Hashable, Any]
    blots: Mapping[Hashable, Any]
    events: list[Event] = field(default_factory=list)
    # From `choose_methods` and `add_spare_models`. The user gets the `filled` columns back.
    method: dict[Hashable, Any] = field(default_factory=dict)
    targets: dict[Hashable, list[Target]] = field(default_factory=dict)
    passives: dict[int, Rule] = field(default_factory=dict)
    filled: set[int] = field(default_factory=set)
    in_run: np.ndarray | None = None  # For new rows, the columns that the run itself needed.
    # From `read_constraints`.
    gates: Mapping[int, Gate] = field(default_factory=dict)
    limits: Mapping[int, Limits] = field(default_factory=dict)
    posts: Mapping[int, Post] = field(default_factory=dict)
    implications: tuple[Implication, ...] = ()
    lineage: Lineage = field(default_factory=Lineage)
    # From `screen_predictors`. `hidden` models fill columns only so that they can serve others.
    unfit: Mapping[int, tuple[str, str]] = field(default_factory=dict)
    needed: frozenset[int] = frozenset()
    hidden: tuple[Target, ...] = ()
    # The columns of a substantive model learn from all rows, and have their own way to mix.
    in_substantive: frozenset[int] = frozenset()

    def copy(self, **changes: Any) -> "Specification":
        """A copy whose columns and methods a stage may fill in."""
        own = ("columns", "widths", "method", "targets", "passives", "filled")
        return replace(self, **{name: getattr(self, name).copy() for name in own} | changes)

    def log(self, position: int | None, meth: str, out: str, *, warn: bool = False) -> None:
        label = "" if position is None else self.labels.names[position]
        self.events.append(Event(0, 0, label, meth, out, warn))

    @property
    def for_new_rows(self) -> bool:
        return self.in_run is not None

    @property
    def models(self) -> list[Target]:
        """Each target once, the hidden ones first."""
        return [*self.hidden, *(one for held in self.targets.values() for one in held)]

    @functools.cached_property
    def block_of(self) -> dict[int, Hashable]:
        return {at: name for name, members in self.blocks.items() for at in members}

    @functools.cached_property
    def can_predict(self) -> np.ndarray:
        """The mask of columns that may be predictors."""
        mask = np.ones(len(self.columns), dtype=bool)
        mask[[*self.unfit, *self.by]] = False
        return mask

    def n_trainable(self, position: int) -> int:
        """The number of observed values that may train a column's model."""
        column = self.columns[position]
        if self.trainable is None:
            return len(self.data) - column.n_missing
        return int(np.count_nonzero(self.trainable & ~column.missing))

    def predictors_of(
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
        elif self.codes is None:
            codes = np.ones(len(self.columns), dtype=np.int64)
        elif (found := self.codes.find(block, position)) is not None:
            codes = found.copy()
        else:
            return None, ()
        codes[position] = 0
        return codes, terms

    def default_method(self, members: list[int], codes: np.ndarray | None, n_terms: int = 0) -> Any:
        """The default for the columns `members`, which depends on the size of their model."""
        size = 1 + n_terms + (0 if codes is None else int(self.widths[codes != 0].sum()))
        method, why = self.chooser.default([self.columns[at] for at in members], size)
        if why:
            self.log(members[0], method, why)
        return method

    def blots_of(self, block: Hashable, position: int) -> dict[Any, Any]:
        """The options that were given for a block, and for one of its columns."""
        label = self.labels.names[position]
        return dict(items(self.blots.get(block), "blots") + items(self.blots.get(label), "blots"))

    def posts_of(self, positions: Iterable[int]) -> dict[int, Post]:
        """What edits the imputations of some columns: their implications, and then their `post`."""
        posts = {}
        for at in positions:
            post = self.posts.get(at)
            if own := [one for one in self.implications if one.source == self.labels.names[at]]:
                post = rules.with_implications(own, post)
            if post:
                posts[at] = post
        return posts


def read_specification(data: pd.DataFrame, settings: Settings) -> Specification:
    """The models as the user asked for them, before their predictors are screened."""
    return read_constraints(choose_methods(read_arguments(data, settings)))


def read_arguments(data: pd.DataFrame, settings: Settings) -> Specification:
    """Read the columns, and the arguments that do not depend on the methods."""
    columns, labels = _read_columns(data, settings), Labels(data)
    chooser = Chooser(settings)
    blocks, formulas = arguments.resolve_blocks(labels, settings)
    where = arguments.requested_cells(data, [column.missing for column in columns], settings.where)
    n_requested = [int(np.count_nonzero(mask)) for mask in where]
    weights = arguments.row_weights(data, labels, settings.weights)
    ignored = arguments.ignored_rows(data, settings.ignore)
    ignored = ignored if weights is None else ignored | (weights == 0)
    by = () if settings.by is None else tuple(labels.positions(settings.by, "by"))
    matrix = settings.predictor_matrix
    return Specification(
        data=data,
        settings=settings,
        labels=labels,
        columns=columns,
        widths=np.array([column.width for column in columns]),
        chooser=chooser,
        blocks=blocks,
        formulas=formulas,
        where=where,
        n_requested=n_requested,
        weights=weights,
        trainable=~ignored if ignored.any() else None,
        by=by,
        groups=arguments.groups_of([columns[at] for at in by]),
        order=arguments.visit_order(settings.visit_sequence, blocks, n_requested, labels),
        codes=None if matrix is None else PredictorCodes(matrix, blocks, labels),
        given_methods=given_methods(settings.method, blocks, labels),
        blots=dict(items(settings.blots, "blots")),
    )


def _read_columns(data: pd.DataFrame, settings: Settings) -> list[Column]:
    """If a column cannot be read, the error also names the empty ones, which would be next."""
    problems = Problems()
    with problems:
        return read_columns(data)
    with suppress(FcsError):
        labels = Labels(check_frame(data))
        blocks = arguments.resolve_blocks(labels, settings)[0]
        given, is_empty = given_methods(settings.method, blocks, labels), data.isna().all().array
        modelled = [n for n in blocks if given.get(n) != "" and not is_passive(given.get(n))]
        if empty := [labels.names[at] for name in modelled for at in blocks[name] if is_empty[at]]:
            problems.errors.append(_nothing_observed(empty))
    raise problems.as_one()


def _nothing_observed(labels: list[Hashable]) -> FcsValueError:
    names = listed(labels, len(labels))
    subject, it = (
        (f"Column {names} has", "it") if len(labels) == 1 else (f"Columns {names} have", "each")
    )
    return FcsValueError(
        f"{subject} no observed value to learn from. Drop {it}, give it the empty method '', or "
        "derive it passively."
    )


def choose_methods(spec: Specification) -> Specification:
    """Give each block with cells to impute its targets, or its passive rule."""
    for name in spec.blots:
        if name not in spec.blocks and name not in spec.labels:
            raise arguments.unknown_block(name, spec.blocks, "blots")
    spec = spec.copy(method=dict.fromkeys(spec.blocks, ""))
    visited, problems, empty = set(spec.order), Problems(), list[int]()
    for block, members in spec.blocks.items():
        method = spec.given_methods.get(block)
        wanted = [at for at in members if spec.n_requested[at] and block in visited]
        if is_passive(method):
            with problems:
                _add_passive(spec, block, method, is_wanted=bool(wanted))
        elif method != "":
            if method is not None:
                with error_context(f"Choosing the method of {block!r}"):
                    spec.chooser.find(method)  # A misspelt name is an error even where unused.
            wanted = [at for at in wanted if not _is_left_out(spec, block, at)]
            empty += [at for at in wanted if spec.columns[at].n_missing == len(spec.data)]
            if wanted := [at for at in wanted if spec.columns[at].usable and at not in empty]:
                with problems:
                    _add_targets(spec, block, method, wanted)
    if empty:
        problems.errors.append(_nothing_observed([spec.labels.names[at] for at in empty]))
    problems.raise_all()
    spec.chooser.check_options()
    for option in dict.fromkeys(spec.chooser.needless):
        spec.log(None, "option", f"{option} has no effect, because fcs does not need it")
    _log_unfilled(spec)
    return spec


def _is_left_out(spec: Specification, block: Hashable, position: int) -> bool:
    """Whether the predictor matrix is over other columns, and no formula makes up for it."""
    if spec.codes is None or block in spec.formulas:
        return False
    return spec.codes.leaves_out(block, position)


def _add_targets(spec: Specification, block: Hashable, method: Any, wanted: list[int]) -> None:
    models = {at: spec.predictors_of(block, at) for at in wanted}
    codes, terms = models[wanted[0]]
    spec.method[block] = method = method or spec.default_method(wanted, codes, len(terms))
    if method == "":
        return
    problems, targets = Problems(), []
    for position, (codes, terms) in models.items():
        with problems:
            column = spec.columns[position]
            choice = spec.chooser.choose(method, spec.blots_of(block, position), column.label)
            spec.columns[position] = convert_for(choice, column)
            if codes is None:
                raise FcsValueError(
                    f"predictor_matrix has no row for {block!r}, which is imputed. Add one, or "
                    "give it the empty method ''."
                )
            targets.append(Target(block, position, choice, codes, terms))
    problems.raise_all()
    spec.targets[block] = _join_multivariate(spec, targets)
    spec.filled.update(wanted)


def _join_multivariate(spec: Specification, targets: list[Target]) -> list[Target]:
    """Make one target of a multivariate method's columns, constant ones apart."""
    varying = [one for one in targets if not spec.columns[one.position].is_constant]
    if len(varying) < 2 or "multivariate" not in varying[0].choice.method.abilities:
        return targets
    first, *others = varying
    joined = replace(first, companions=tuple(one.position for one in others))
    for at in joined.companions:
        same_rows = np.array_equal(spec.columns[at].missing, spec.columns[first.position].missing)
        if not same_rows or not np.array_equal(spec.where[at], spec.where[first.position]):
            raise FcsValueError(
                f"Method {first.choice.name!r} imputes block {first.block!r} as a whole, but "
                f"{listed(spec.labels.names[one] for one in (first.position, at))} are not "
                "missing in the same rows. Split the block, or use 'pmm'."
            )
    return [joined if one is first else one for one in targets if one not in others]


def _add_passive(spec: Specification, block: Hashable, method: Any, *, is_wanted: bool) -> None:
    if len(spec.blocks[block]) > 1:
        raise FcsValueError(f"Block {block!r} is passive, so it must have one column.")
    (position,) = spec.blocks[block]
    rule, column = rules.read_passive(method, spec.columns[position], spec.data, spec.labels)
    if is_wanted or column.n_missing:
        spec.passives[position], spec.columns[position] = rule, column
    elif sources := [spec.labels.names[at] for at in rule.sources if spec.columns[at].n_missing]:
        why = f"is passive but has no gaps, so it cannot follow {listed(sources)}"
        spec.log(position, "passive", f"{why}. {rules.STALE_PASSIVE_CURE}", warn=True)
    if is_wanted:
        spec.method[block] = method
        spec.filled.add(position)


def _log_unfilled(spec: Specification) -> None:
    """Tell the user of missing values that stay, other than by an empty method."""
    visited = set(spec.order)
    for position, column in enumerate(spec.columns):
        if not spec.n_requested[position] or position in spec.filled:
            continue
        block = spec.block_of.get(position, column.label)
        if not column.usable and column.n_missing < len(spec.data):
            why = f"it {column.unusable}"
        elif spec.given_methods.get(block) == "":
            continue
        elif _is_left_out(spec, block, position):
            why = "predictor_matrix leaves it out"
        elif position not in spec.block_of:
            why = "it is in no block or formula"
        elif block not in visited:
            why = "visit_sequence leaves it out"
        else:
            continue
        spec.log(position, "", f"keeps its missing values, because {why}", warn=True)


def add_spare_models(spec: Specification, needed: Iterable[int]) -> Specification:
    """Give complete columns methods too. They may read the columns that the run `needed`."""
    in_run = np.isin(np.arange(len(spec.columns)), list(needed))
    spec = spec.copy(in_run=in_run)
    is_complete = np.array([not column.n_missing for column in spec.columns])
    available = in_run | is_complete
    for position in np.flatnonzero(is_complete).tolist():
        if position in spec.filled or position in spec.by:
            continue
        block = spec.block_of.get(position, spec.labels.names[position])
        if is_passive(method := spec.given_methods.get(block)):
            _add_passive(spec, block, method, is_wanted=True)
        elif spec.columns[position].usable:
            in_block = position in spec.block_of
            codes, terms = spec.predictors_of(block, position) if in_block else (None, ())
            # quickpred gives a complete column no predictors, since it expects no model of it.
            if codes is None or not (codes.any() or block in spec.formulas):
                codes = (in_run if in_run.any() else available).astype(np.int64)
            codes = codes * available
            default = spec.default_method([position], codes, len(terms))
            choice = _spare_choice(spec, block, position, method, default)
            spare = Target(block, position, choice, codes, terms, is_spare=True)
            spec.targets[block] = [*spec.targets.get(block, ()), spare]
            spec.method[block] = spec.method.get(block) or choice.name
            spec.filled.add(position)
    return spec


def _spare_choice(spec: Specification, block: Hashable, position: int, *methods: Any) -> Choice:
    """The first of `methods` that can impute the column alone in new rows, or else pmm."""
    blots = spec.blots_of(block, position)
    for method in methods:
        with suppress(FcsError):
            choice = spec.chooser.choose(method, blots, block)
            abilities = choice.method.abilities & {"new rows", "multivariate"}
            if abilities == {"new rows"} and spec.columns[position].kind in choice.method.kinds:
                return choice
    return spec.chooser.find("pmm")


def read_constraints(spec: Specification) -> Specification:
    """Read `only_if`, `bounds` and `post`, and find which columns determine which."""
    labels, settings, columns = spec.labels, spec.settings, list(spec.columns)
    gates, limits, problems = {}, {}, Problems()
    for at, given in labels.keyed(settings.only_if, "only_if").items():
        with problems:
            gates[at], columns[at] = rules.read_gate(given, columns[at], spec.data, labels)
    for at, given in labels.keyed(settings.bounds, "bounds").items():
        with problems:
            limits[at] = rules.read_limits(given, columns[at], columns, labels)
    problems.raise_all()
    posts = {
        at: post
        for at, given in labels.keyed(settings.post, "post").items()
        if (post := rules.read_post(given, columns[at]))
    }
    if both := [labels.names[at] for at in spec.passives if at in gates or at in limits]:
        raise FcsValueError(
            f"A passive column takes neither only_if nor bounds: {listed(both)}. "
            "Put the condition or the limit in its expression."
        )
    derived = [labels.names[at] for at in spec.passives]
    implied = tuple(
        one for one in rules.find_implications(gates, columns) if one.source not in derived
    )
    sources = {at: gate.condition.sources for at, gate in gates.items()}
    sources |= {at: rule.sources for at, rule in spec.passives.items()}
    lineage = rules.trace_lineage(sources, labels)
    for position in sorted(spec.filled.intersection([*sources, *limits])):
        limiting = [at for at in limits.get(position, ()) if isinstance(at, int)]
        if circular := set(limiting).intersection(lineage.followers(position)):
            raise FcsValueError(
                f"Column {labels.names[circular.pop()]!r} cannot bound "
                f"{labels.names[position]!r}, which helps to determine it. Use another limit."
            )
        _check_sources(spec, position, [*sources.get(position, ()), *limiting])
    return replace(
        spec,
        columns=columns,
        gates=gates,
        limits=limits,
        posts=posts,
        implications=implied,
        lineage=lineage,
    )


def _check_sources(spec: Specification, position: int, sources: list[int]) -> None:
    """Warn where a rule, a condition or a limit reads other values than the user gets."""
    replaced = [
        spec.labels.names[at]
        for at in sources
        if at in spec.filled
        and (spec.where[at] & spec.where[position] & ~spec.columns[at].missing).any()
    ]
    if replaced:
        why = (
            f"follows the observed values of {listed(replaced)}, not the imputations that "
            "where puts in their place. Derive it afterwards, with assign"
        )
        spec.log(position, "where", why, warn=True)
