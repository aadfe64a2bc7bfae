"""Sums between rows and event times. Row i is at risk at the times `first[i]` to `last[i]`.

No row crosses into a time that `opens` marks, so running sums start afresh there. They are kept
in twice the precision, since taking a large risk off again must leave the small ones intact.
"""

import numpy as np

from fcs.jit import kernel


@kernel
def _add(sums: np.ndarray, at: int, column: int, value: float) -> None:
    """Knuth's two-sum: ``sums[at, column]`` holds a total and its rounding error."""
    before = sums[at, column, 0]
    total = before + value
    taken = total - before
    sums[at, column, 0] = total
    sums[at, column, 1] += (before - (total - taken)) + (value - taken)


@kernel
def over_rows(
    risks: np.ndarray, values: np.ndarray, first: np.ndarray, last: np.ndarray, opens: np.ndarray
) -> np.ndarray:
    """Sum (rows,) `risks` times (rows, columns) `values` over each risk set: (times, columns)."""
    times, columns = len(opens), values.shape[1]
    sums = np.zeros((times, columns, 2))
    for row in range(len(values)):
        for column in range(columns):
            _add(sums, last[row], column, risks[row] * values[row, column])
        if not opens[first[row]]:
            for column in range(columns):
                _add(sums, first[row] - 1, column, -risks[row] * values[row, column])
    out = np.empty((times, columns))
    for time in range(times - 1, -1, -1):
        for column in range(columns):
            if time + 1 < times and not opens[time + 1]:
                _add(sums, time, column, sums[time + 1, column, 0])
                sums[time, column, 1] += sums[time + 1, column, 1]
            out[time, column] = sums[time, column, 0] + sums[time, column, 1]
    return out


@kernel
def over_times(
    values: np.ndarray, first: np.ndarray, last: np.ndarray, opens: np.ndarray
) -> np.ndarray:
    """Sum (times, columns) `values` over the times at which each row is at risk."""
    times, columns = values.shape
    sums = np.zeros((times, columns, 2))
    for time in range(times):
        for column in range(columns):
            if not opens[time]:
                sums[time, column, 0] = sums[time - 1, column, 0]
                sums[time, column, 1] = sums[time - 1, column, 1]
            _add(sums, time, column, values[time, column])
    out = np.empty((len(first), columns))
    for row in range(len(first)):
        for column in range(columns):
            total, error = sums[last[row], column, 0], sums[last[row], column, 1]
            if not opens[first[row]]:
                total -= sums[first[row] - 1, column, 0]
                error -= sums[first[row] - 1, column, 1]
            out[row, column] = total + error
    return out
