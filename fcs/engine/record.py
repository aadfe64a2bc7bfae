"""What a `Mids` holds."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.foreign import PANDAS, Flavour
from fcs.engine.batch import Memory
from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.steps import Event, Outline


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
