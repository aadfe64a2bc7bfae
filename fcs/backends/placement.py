"""Small arrays live on the host; those as long as the rows live with their table's back end."""

from typing import Any

import numpy as np


def beside(array: np.ndarray, other: Any) -> Any:
    """Return a host `array` in the memory that `other` is in."""
    return array if isinstance(other, np.ndarray) else np.asarray(array, like=other)


def on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()
