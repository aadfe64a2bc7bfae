"""A visit over plain arrays, so that one method can build on the fits and draws of another."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from fcs.backends.chains import Chains
from fcs.backends.table import Field, Selection, Table
from fcs.backends.visit import Recipients, Regression, Training, Visit
from fcs.data.column import Column, LevelColumn


def visit_arrays(
    y: np.ndarray,
    x: np.ndarray,
    x_new: np.ndarray,
    rng: np.random.Generator,
    *,
    n_levels: int = 0,
    names: list[str] | None = None,
    memory: dict | None = None,
    log: Callable[[str, bool], None] = lambda message, warn: None,
) -> tuple[Training, Recipients]:
    """Return one chain's training rows (`y`, `x`) and recipients (`x_new`), seeded from `rng`.

    `x` and `x_new` are (rows, predictors), without an intercept. `y` holds numbers, or codes below
    `n_levels`. `log` gets each event's message, and whether it deserves a warning.
    """
    n, p = x.shape
    n_rows = n + len(x_new)
    values = np.append(y, np.full(len(x_new), np.nan))
    series, rows = pd.Series(values, copy=False), np.arange(n_rows)
    column = Column("y", series, values)
    if n_levels:
        column = LevelColumn("y", series, values, levels=np.arange(n_levels))
    fields = {p: Field(("y",), values, rows[n:], values, n_levels)}
    for j, own in enumerate(np.concatenate([x.T, x_new.T], axis=1, dtype=float)):
        fields[j] = Field((names[j] if names else f"x{j + 1}",), own, rows[:0], own[:n])
    table, slots = Table(fields, n_rows), np.arange(p + 1)
    chains = Chains(table, 1, slots[:0])
    visit = Visit(
        chains,
        chains.everyone,
        Regression(column, p, slots[:p], np.ones(p, dtype=np.int64)),
        rng.integers(2**64, size=1, dtype=np.uint64),
        [{} if memory is None else memory],
        lambda chain, message, warn: log(message, warn),
    )
    known, wanted = (Selection(table, part, slots) for part in (rows[:n], rows[n:]))
    return Training(visit, known), Recipients(visit, wanted)
