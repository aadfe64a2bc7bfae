"""The arguments of `mice` that say what to impute and how, as the user gave them."""

import copy
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

DEFAULT_METHODS = ("pmm", "logreg", "polyreg", "polr")


@dataclass(frozen=True, eq=False)
class Settings:
    """See `fcs.mice`. `options` holds its further keywords."""

    method: Any = None
    predictor_matrix: Any = None
    ignore: Any = None
    where: Any = None
    blocks: Any = None
    visit_sequence: Any = None
    formulas: Any = None
    blots: Any = None
    post: Any = None
    default_method: Any = DEFAULT_METHODS
    only_if: Any = None
    bounds: Any = None
    by: Any = None
    weights: Any = None
    substantive: Any = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Scripts edit `meth` and `pred` between runs, which must not reach a finished one.
        for one in fields(self):
            object.__setattr__(self, one.name, _detached(getattr(self, one.name)))


def _detached(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_detached(item) for item in value]
    if isinstance(value, pd.Series | pd.DataFrame | np.ndarray):
        return value.copy()
    return copy.copy(value) if isinstance(value, set) else value
