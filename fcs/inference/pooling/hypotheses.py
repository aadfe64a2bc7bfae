"""Which coefficients a test concerns."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from pandas.api.types import is_list_like

from fcs.errors import FcsValueError, listed
from fcs.inference.pooling.derived import unknown_term
from fcs.inference.pooling.estimates import last_labels
from fcs.inference.pooling.mipo import Mipo
from fcs.inference.pooling.spelling import respeller


def check_one_null(fit0: object, terms: object) -> None:
    """Refuse two statements of the null hypothesis."""
    if fit0 is not None and terms is not None:
        raise FcsValueError("Give either the smaller model or terms, not both.")


def check_comparable(one: Mipo, other: Mipo) -> None:
    """Refuse two models that were not fitted to the same imputations and rows."""
    if one.m != other.m:
        raise FcsValueError(
            f"The models were fitted to {one.m} and {other.m} imputations. Fit both to the same."
        )
    rows = [pooled.glanced.get("nobs", np.full(one.m, np.nan)) for pooled in (one, other)]
    if (differ := np.flatnonzero(np.abs(np.subtract(*map(np.asarray, rows))) > 0)).size:
        raise FcsValueError(
            f"The models use different numbers of rows in imputation {differ[0] + 1}. Fit both to "
            "the same rows; a column with gaps left in it drops rows."
        )


def extra_terms(larger: Mipo, smaller: Mipo) -> np.ndarray:
    """Return the positions of the coefficients that `smaller` lacks."""
    check_comparable(larger, smaller)
    known, spelt = set(larger.terms), respeller(larger.terms)
    kept = dict.fromkeys(map(spelt, smaller.terms))
    if foreign := [term for term in kept if term not in known]:
        raise FcsValueError(
            f"The models are not nested: the larger one lacks {listed(foreign)}. Write the smaller "
            "model with some of the larger one's terms."
        )
    return _some([term not in kept for term in larger.terms], "The two models have the same terms.")


def named_terms(pooled: Mipo, terms: Any) -> np.ndarray:
    """Return the positions of the coefficients that `terms` names; None is all but the baseline.

    A name is a coefficient or a term of the formula, and covers every level of the outcome.
    """
    if terms is None:
        baseline = set(pooled.baseline)
        slopes = [term not in baseline for term in pooled.terms]
        return _some(slopes, "The model has no coefficient but its intercept.")
    labels = list(zip(pooled.terms, last_labels(pooled.terms), strict=True))
    known: dict[Hashable, Any] = {label: [label] for pair in labels for label in pair}
    known.update(pooled.groups)
    wanted: set[Hashable] = set()
    spelt = respeller(known)
    single = not is_list_like(terms) or (isinstance(terms, tuple) and spelt(terms) in known)
    for name in [terms] if single else terms:
        if not isinstance(name, Hashable) or spelt(name) not in known:
            raise unknown_term(name, known)
        wanted.update(known[spelt(name)])
    return _some([not wanted.isdisjoint(pair) for pair in labels], "terms names no coefficient.")


def _some(chosen: list[bool], reason: str) -> np.ndarray:
    if not any(chosen):
        raise FcsValueError(f"{reason} There is nothing to test.")
    return np.flatnonzero(chosen)
