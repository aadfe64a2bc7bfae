"""Numbers that tell rows apart, wherever and whenever they are imputed."""

import numpy as np
import pandas as pd

from fcs.backends.cpu.draw_kernels import subkeys


def identities(values: list[np.ndarray], index: pd.Index | None) -> np.ndarray:
    """Hash each row's `values`, its label, and the number of rows before it that share both.

    Keyed by its position instead, every row of a stream of one-row calls would get the same noise;
    keyed by its values alone, so would all the equal rows of a table of categories.
    """
    matrix = np.array(values) + 0.0
    matrix[np.isnan(matrix)] = np.inf
    hashes = subkeys(matrix.view(np.uint64).ravel(), 0).reshape(matrix.shape)
    hashes *= subkeys(np.arange(len(matrix), dtype=np.uint64), 0)[:, None] | np.uint64(1)
    combined = hashes.sum(axis=0)
    if index is not None:
        is_whole = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iu"
        labels = index if is_whole else pd.util.hash_pandas_object(index)
        combined += subkeys(labels.to_numpy().astype(np.uint64), 1)
    if len(combined) > 1 and not np.diff(np.sort(combined)).all():
        combined += pd.Series(combined).groupby(combined, sort=False).cumcount().to_numpy("uint64")
    # The kernels double a row's number, which must stay within a signed integer.
    return (subkeys(combined, 2) >> np.uint64(3)).astype(np.int64)
