"""Changing the chances from which a categorical method draws."""

from collections.abc import Callable

import numpy as np

from fcs.backends.rows import Block
from fcs.backends.visit import Recipients

Reweighting = Callable[[np.ndarray, slice], np.ndarray]
"""From (chains, classes, rows) chances, and the rows' span among the recipients, to new chances."""


class Reweighted(Recipients):
    """The same recipients with the same noise, whose categories are drawn from changed chances."""

    def __init__(self, recipients: Recipients, change: Reweighting) -> None:
        vars(self).update(vars(recipients))
        self._change = change

    def draw_categories(self, chances: Callable[[Block], np.ndarray]) -> np.ndarray:
        return super().draw_categories(lambda block: self._change(chances(block), block.span))


def tilted(chances: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """Multiply (chains, classes, rows) chances by weights, and make them sum to one again."""
    logs = np.log(np.maximum(chances, np.finfo(float).tiny)) + log_weights
    weighted = np.exp(logs - logs.max(axis=1, keepdims=True))
    return weighted / weighted.sum(axis=1, keepdims=True)
