"""The tables on which a method is tried, the running of it, and the tracing of its errors."""

import itertools
import traceback
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.column import Kind
from fcs.errors import FcsError
from fcs.kit import Method
from fcs.results.imputing import mice
from fcs.results.mids import Mids

Target = Callable[[np.ndarray, np.random.Generator], np.ndarray]

N_CLUSTERS = 10
BALLAST = "ballast"
"""Columns whose names start so predict z, but not the targets."""
_NOISE = 0.6
_CUTS = {"binary": [0.0], "unordered": [-0.5, 0.5], "ordered": [-0.5, 0.5]}
_LEVELS = ["low", "middle", "high"]
_UNUSED = ("cluster", "weight", "limit")
_METHODS = Path(__file__).parents[1] / "methods"


class Failure(Exception):
    """What a check raises."""


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def _first_error(error: BaseException) -> BaseException:
    """The exception that was raised first, of which the later ones only add context."""
    while (earlier := error.__cause__ or _rephrased(error)) is not None:
        error = earlier
    return error


def _rephrased(error: BaseException) -> BaseException | None:
    """The engine raises an error of fcs anew, with the names of the method and the column."""
    context = error.__context__
    return context if isinstance(context, FcsError) and str(context) in str(error) else None


def method_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The traceback of the first error from the method's own code on; empty if it never ran it."""
    frames = traceback.extract_tb(_first_error(error).__traceback__)
    return list(itertools.dropwhile(lambda frame: _is_engine(Path(frame.filename)), frames))


def _is_engine(file: Path) -> bool:
    is_method = _METHODS in file.parents and file.parent.name != "substantive"
    return file.name == "contextlib.py" or (_METHODS.parent in file.parents and not is_method)


def cause_of(error: BaseException) -> Hashable:
    """What two errors share if one fault raised both: their type and where they were raised."""
    first = _first_error(error)
    if isinstance(first, Failure):
        return str(first)
    frames = method_frames(first) or traceback.extract_tb(first.__traceback__)[-1:]
    return type(first), *((frame.filename, frame.lineno) for frame in frames)


def counts(signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.poisson(np.exp(1.2 + 0.5 * signal)).astype(float)


def numbers(values: pd.Series) -> np.ndarray:
    """A column's values, or the codes of its categories."""
    is_coded = isinstance(values.dtype, pd.CategoricalDtype)
    return (values.cat.codes if is_coded else values).to_numpy(dtype=float)


@dataclass(frozen=True)
class Trial:
    """One method on one kind of column. `target` makes a numeric one that is not just normal."""

    method: Method
    kind: Kind
    options: Mapping[str, Any]
    target: Target | None
    per_cluster: bool
    seed: int

    @property
    def targets(self) -> list[str]:
        return ["y", "y2"] if "multivariate" in self.method.abilities else ["y"]

    @property
    def is_multilevel(self) -> bool:
        return "multilevel" in self.method.abilities

    def table(self, n: int, shift: Any = 0.0, strength: float = 1.0) -> pd.DataFrame:
        """Complete rows, whose targets follow `strength` (x + z/2) + `shift`, with shared noise."""
        rng = np.random.default_rng([self.seed, n])
        x, z, noise = rng.standard_normal((3, n))
        table = pd.DataFrame({"x": x, "z": z})
        signal = strength * (x + 0.5 * z) + shift
        if self.is_multilevel:
            table["cluster"] = np.arange(n) % (n if self.per_cluster else N_CLUSTERS)
            signal += 0.2 * rng.standard_normal(n)[table["cluster"]]
        for label in self.targets:
            own = _NOISE * (0.95 * noise + 0.3 * rng.standard_normal(n))
            table[label] = self._values(signal, own, rng)
        return table

    def _values(self, signal: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> Any:
        if self.kind == "numeric":
            return signal + noise if self.target is None else self.target(signal, rng)
        cuts = _CUTS[self.kind]
        codes = np.searchsorted(cuts, signal + noise)
        levels = _LEVELS[:: 2 // len(cuts)]
        return pd.Categorical.from_codes(codes, levels, ordered=self.kind == "ordered")

    def run(self, table: pd.DataFrame, n_observed: int, m: int, **arguments: Any) -> Mids:
        """Impute the targets, deleted from all rows but the first `n_observed`."""
        data = table.copy()
        for label in self.targets:
            data[label] = data[label].where(np.arange(len(data)) < n_observed)
        if self.per_cluster:
            data = data.iloc[np.arange(len(data)).repeat(2)].reset_index(drop=True)
        blocks = {"y": self.targets} | ({"z": ["z"]} if "z" in data else {})
        codes = pd.DataFrame(1, list(blocks), data.columns)
        codes[data.columns.intersection(_UNUSED)] = 0
        codes.loc["y", data.columns.str.startswith(BALLAST)] = 0
        if self.is_multilevel:
            codes.loc["y", "cluster"] = -2
        return mice(
            data,
            m,
            {"y": self.method},
            codes,
            blocks=blocks,
            blots={"y": dict(self.options)},
            print_flag=False,
            **{"maxit": 1, "seed": self.seed, "n_jobs": 1, **arguments},
        )

    def draws(self, table: pd.DataFrame, n_observed: int, m: int, **arguments: Any) -> np.ndarray:
        """Like `run`, but return the imputed numbers or codes: (targets, chains, rows)."""
        drawn = self.drawn(self.run(table, n_observed, m, **arguments))
        return drawn[:, :, ::2] if self.per_cluster else drawn

    def drawn(self, imp: Mids) -> np.ndarray:
        return np.array([[numbers(v) for _, v in imp.imp[label].items()] for label in self.targets])

    def truth(self, table: pd.DataFrame) -> np.ndarray:
        """The targets as numbers or codes: (targets, rows)."""
        return np.array([numbers(table[label]) for label in self.targets])
