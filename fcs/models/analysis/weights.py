"""Whether weights count repeated rows or come from sampling, where a likelihood needs to know."""

import numpy as np

# A table of counts seldom has this many rows with such large counts.
_MANY_ROWS, _LARGE_COUNT = 200, 20


def are_whole(weights: np.ndarray | None) -> bool:
    """Tell whether `weights` can be counts."""
    return weights is None or bool((np.abs(weights - np.rint(weights)) <= 1e-12 * weights).all())


def count_notes(weights: np.ndarray | None) -> list[str]:
    """Return a sentence if weights that are about to be read as counts look like a survey's."""
    if weights is None or len(weights) < _MANY_ROWS or weights.mean() < _LARGE_COUNT:
        return []
    return [
        f"The weights are whole numbers, so {len(weights):,} rows count as {weights.sum():,.0f} "
        "cases. If they are sampling weights the standard errors are far too small: pass "
        "robust=True. If they are counts, pass robust=False."
    ]
