"""Contrasts and functions of coefficients, as values and gradients."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.checks import as_floats
from fcs.errors import FcsValueError, suggestion
from fcs.inference.pooling.estimates import labelled_values, term_index
from fcs.inference.pooling.spelling import respeller


def unknown_term(label: object, known: Any) -> FcsValueError:
    """Build the error for a label that is not among the `known` terms."""
    return FcsValueError(f"The model has no term {label!r}. {suggestion(label, known)}")


def contrast_weights(weights: Any, terms: pd.Index) -> tuple[pd.Index, np.ndarray]:
    """Return the names of c contrasts and their (c, k) weights; see `Mipo.contrast`."""
    if isinstance(weights, pd.DataFrame):
        weights = {name: row.dropna() for name, row in weights.iterrows()}
    if isinstance(weights, pd.Series | Mapping):
        several = all(isinstance(row, pd.Series | Mapping) for _, row in weights.items())
        rows: Any = weights if several and len(weights) else {"contrast": weights}
        return term_index(rows), np.array([_by_label(row, terms) for row in rows.values()])
    matrix = np.atleast_2d(as_floats("A contrast that is not a dict by term", weights))
    if matrix.shape[1:] != (len(terms),):
        raise FcsValueError(
            f"A contrast needs {len(terms)} weights, one for each term, not shape {matrix.shape}. "
            "Or give a dict by term."
        )
    return term_index(f"contrast {c + 1}" for c in range(len(matrix))), matrix


def _by_label(weights: Any, terms: pd.Index) -> np.ndarray:
    row: dict[Hashable, float] = dict.fromkeys(terms, 0.0)
    spelt = respeller(terms)
    for term, weight in labelled_values(weights, "A contrast").items():
        if spelt(term) not in row:
            raise unknown_term(term, terms)
        row[spelt(term)] += weight
    return np.array(list(row.values()))


def values_and_gradients(
    function: Callable[[pd.Series], Any], terms: pd.Index, qhat: np.ndarray, u: np.ndarray
) -> tuple[pd.Index, np.ndarray, np.ndarray]:
    """Return c names, the (m, c) values of `function` and its (m, c, k) central differences."""

    def at(point: np.ndarray) -> pd.Series:
        value = function(pd.Series(point, terms, copy=True))
        single = np.ndim(value) == 0 and not isinstance(value, Mapping)
        return labelled_values({"value": value} if single else value, "The function's result")

    values = [at(point) for point in qhat]
    gradients = np.zeros((len(qhat), len(values[0]), len(terms)))
    # Steps follow each coefficient's own uncertainty, so that units do not matter.
    steps = 1e-5 * np.sqrt(u) + 1e-9 * np.abs(qhat)
    for k, j in np.argwhere(u > 0):
        above, below = qhat[k].copy(), qhat[k].copy()
        above[j] += steps[k, j]
        below[j] -= steps[k, j]
        gradients[k, :, j] = (at(above).to_numpy() - at(below).to_numpy()) / (above[j] - below[j])
    return values[0].index, np.array(values), gradients
