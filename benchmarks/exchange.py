"""Tables and imputations as files that R and Python both read without loss.

A table is its doubles, column after column, with categories as codes from 0, and a JSON file of
names and levels. Imputations are the missing cells in that same order, imputation by imputation.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd


def levels(column: pd.Series) -> list[str]:
    """Return a column's categories; none for numbers."""
    return list(column.cat.categories) if isinstance(column.dtype, pd.CategoricalDtype) else []


def numbers(table: pd.DataFrame) -> np.ndarray:
    """Return (rows, columns) doubles, NaN where missing."""
    columns = [c.cat.codes.where(c.notna()) if levels(c) else c for _, c in table.items()]
    return np.column_stack([column.to_numpy(float) for column in columns])


def write_table(table: pd.DataFrame, path: Path) -> str:
    """Write `table`, and return its path as both languages can quote it."""
    columns = {
        name: {"levels": levels(column), "ordered": bool(levels(column) and column.cat.ordered)}
        for name, column in table.items()
    }
    Path(f"{path}.json").write_text(json.dumps(columns))
    numbers(table).T.tofile(path)
    return path.as_posix()


def read_table(path: Path | str) -> pd.DataFrame:
    columns = json.loads(Path(f"{path}.json").read_text())
    table = {}
    rows = np.fromfile(path).reshape(len(columns), -1)
    for (name, kind), values in zip(columns.items(), rows, strict=True):
        # R's NA is a signalling NaN, which arithmetic would warn of.
        table[name] = np.where(np.isnan(values), np.nan, values)
        if kind["levels"]:
            codes = np.nan_to_num(table[name], nan=-1).astype(int)
            table[name] = pd.Categorical.from_codes(codes, kind["levels"], kind["ordered"])
    return pd.DataFrame(table)


def read_completed(table: pd.DataFrame, path: Path) -> Iterator[np.ndarray]:
    """Yield `table` as (rows, columns) doubles, filled by each stored imputation."""
    values = numbers(table)
    missing = np.isnan(values)
    for cells in np.fromfile(path).reshape(-1, missing.sum()):
        if np.isnan(cells).any():
            raise ValueError(f"The imputations in {path} have gaps.")
        completed = values.copy()
        completed.T[missing.T] = cells
        for j, (_, column) in enumerate(table.items()):
            if levels(column):  # A tool without categories imputes any number.
                completed[:, j] = completed[:, j].round().clip(0, len(levels(column)) - 1)
        yield completed
