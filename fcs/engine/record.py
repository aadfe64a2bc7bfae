"""What a `Mids` holds, and its translation to and from the state of the chains."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import LevelColumn
from fcs.data.frames import PANDAS, Flavour, unwrapped
from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.steps import Event, Outline, Plan
from fcs.engine.scheduler import ChainState, Memory


@dataclass(frozen=True, eq=False)
class Imputed:
    """For the sorted row positions `rows`, an array of the column's dtype for each imputation."""

    rows: np.ndarray
    values: Sequence[Any]

    @classmethod
    def from_stacked(cls, rows: np.ndarray, values: Any, m: int) -> "Imputed":
        """Split `values`, which hold one imputation after another."""
        return cls(rows, [values[k * len(rows) : (k + 1) * len(rows)] for k in range(m)])

    def within(self, keep: np.ndarray) -> "Imputed":
        """The cells that the mask `keep` marks."""
        if keep.all():
            return self
        return Imputed(self.rows[keep], [values[keep] for values in self.values])


@dataclass(frozen=True, eq=False)
class Record:
    """The data, its imputations and their history; nothing in it is ever changed.

    `imputed` are the cells that the user sees, and `hidden` those that only serve other models.
    `moments` holds each column's chain means, then variances: (2, iterations, m). `closed` says
    why the run cannot continue, or is empty. `other_seeds` are those of the runs joined to this.
    `flavour` is the kind of table to complete to. `software` names the versions that have run the
    chains, with "" for those now installed.
    """

    data: pd.DataFrame
    settings: Settings
    outline: Outline
    seed: int
    memory: list[Memory]
    imputed: Mapping[Hashable, Imputed] = field(default_factory=dict)
    hidden: Mapping[Hashable, Imputed] = field(default_factory=dict)
    iteration: int = 0
    is_started: bool = False
    moments: Mapping[Hashable, np.ndarray] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    closed: str = ""
    other_seeds: frozenset[int] = frozenset()
    flavour: Flavour = PANDAS
    software: tuple[str, ...] = ("",)

    @property
    def seeds(self) -> frozenset[int]:
        return self.other_seeds | {self.seed}

    @property
    def m(self) -> int:
        return len(self.memory)

    def moments_of(self, label: Hashable, iteration: int) -> np.ndarray:
        """A column's moments up to `iteration`, NaN where they were not recorded."""
        padded = np.full((2, iteration, self.m), np.nan)
        if label in self.moments:
            padded[:, : self.moments[label].shape[1]] = self.moments[label]
        return padded

    def state(self, plan: Plan) -> ChainState:
        """The state from which `plan` goes on."""
        known: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
        for slot, column in enumerate(plan.columns):
            for cells in (self.imputed.get(column.label), self.hidden.get(column.label)):
                if cells is not None and slot in plan.fields:
                    # After filter, an imputed level may be observed no more. It starts afresh.
                    encode = column.codes_of if isinstance(column, LevelColumn) else column.encode
                    numbers = np.array([encode(values) for values in cells.values])
                    known.setdefault(slot, []).append((cells.rows, numbers))
        return ChainState(self.seed, self.memory, known, self.iteration, self.is_started)

    def with_history(self, plan: Plan, state: ChainState) -> "Record":
        """Add what the latest sweeps of `state` traced and logged, but leave the imputations."""
        moments = {}
        for at, slot in enumerate(plan.requested):
            column, new = plan.columns[slot], state.moments[..., at].copy()
            new[0] += 1 if column.n_levels else float(column.origin)
            before = self.moments_of(column.label, self.iteration)
            moments[column.label] = np.concatenate([before, new], axis=1)
        n_sweeps = state.moments.shape[1]
        return dataclasses.replace(
            self,
            memory=state.memory,
            iteration=self.iteration + n_sweeps,
            is_started=state.is_started,
            moments=moments,
            events=(*self.events, *state.events),
            software=tuple(dict.fromkeys([*self.software, *[""] * (n_sweeps > 0)])),
        )

    def with_cells(self, plan: Plan, state: ChainState) -> "Record":
        """Take the imputations that a sampler left in `state`. Other columns keep theirs."""
        imputed, hidden = dict(self.imputed), {}
        for slot, ((rows, cells),) in state.cells.items():
            if len(rows):
                column, shown = plan.columns[slot], plan.requested_cells(slot)
                both = Imputed(rows, [unwrapped(column.decode(numbers)) for numbers in cells])
                if shown.any():
                    imputed[column.label] = both.within(shown)
                if not shown.all():
                    hidden[column.label] = both.within(~shown)
        return dataclasses.replace(self, imputed=imputed, hidden=hidden)
