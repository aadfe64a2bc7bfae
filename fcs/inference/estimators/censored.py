"""Maximum likelihood for a censored normal or exponential outcome."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.chains import Sums
from fcs.data.arguments import check_choice
from fcs.data.columns import check_frame
from fcs.engine.plan.arguments import aligned
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords
from fcs.expressions import Formula, parse_expression
from fcs.inference.likelihood.variables import check_defined
from fcs.methods.censoring import CensoredNormal, is_exact
from fcs.models.analysis.base import Analysis, Fit
from fcs.models.analysis.frame import FrameBuilder, ModelFrame, RowArgument, RowArguments
from fcs.models.analysis.least_squares import Whitened, with_aliased
from fcs.models.newton import DenseRows, Optimum, check_size, maximise_likelihood


class _Exponential:
    """The likelihood of intervals in the coefficients of the log mean, in which it is concave."""

    def sums(self, block: Any, parameters: np.ndarray, curved: bool) -> Sums:
        lower, upper = block.y.T
        scores, exact = block.scores(parameters[:, None]), is_exact(lower, upper)
        rate = np.exp(-scores)
        waited, width = rate * lower, np.minimum(rate * (upper - lower), 700)
        share = np.where(exact, 1.0, width / np.expm1(width))
        value = (np.where(exact, -scores, np.log(-np.expm1(-width))) - waited)[:, 0].sum(axis=1)
        gradient = block.project(waited - share)[:, 0]
        if not curved:
            return value, gradient
        return value, gradient, block.crossproducts(waited + share * (width + share - 1))[:, 0]


def _limit(name: str, given: Any, table: pd.DataFrame) -> np.ndarray:
    """A limit for each row, NaN where there is none."""
    if given is None:
        return np.full(len(table), np.nan)
    if isinstance(given, str | tuple) and given in list(table.columns):
        given = table[given]
    elif isinstance(given, str):
        given = parse_expression(given, table.columns).evaluate(table)
    values = aligned(given, table.index, name) if np.ndim(given) else np.full(len(table), given)
    try:
        if values.dtype.kind in "fi" and isinstance(values, np.ndarray) and values.ndim == 1:
            return values.astype(float)
        return pd.Series(values).astype("Float64").to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError):
        raise FcsTypeError(f"{name} must be a number, or one column of numbers.") from None


def _central_values(ends: np.ndarray) -> np.ndarray:
    """The most central value in each of the (rows, 2) intervals, however far its other end is."""
    return np.asarray(np.median(ends).clip(*ends.T))


class CensoredRegression(Analysis):
    """The model that `censored_mle` fits."""

    name = "censored_mle"
    specials = frozenset({"cbind"})

    def __init__(self, formula: str, dist: str, below: RowArgument, above: RowArgument) -> None:
        super().__init__(formula)
        check_choice("dist", dist, ("normal", "gaussian", "exponential"))
        self.dist, self.below, self.above = dist, below, above

    def options(self) -> dict[str, object]:
        return {"dist": self.dist, "below": self.below, "above": self.above}

    def parse(self, labels: Iterable[Hashable]) -> Formula:
        """The formula with a constant outcome, since a missing real one must not drop a row."""
        return dataclasses.replace(super().parse(labels), response=parse_expression("0", []))

    def frame(self, table: pd.DataFrame) -> ModelFrame:
        """The rows that say anything of the outcome, with its (rows, 2) intervals as ``y``."""
        ends, labels = self._ends(table), list(table.columns)
        if not (is_known := np.isfinite(ends).any(axis=1)).any():
            raise FcsValueError(f"The outcome of {self!r} has neither a value nor a limit.")
        known = RowArguments(None, None, is_known, None)
        frame = FrameBuilder(self.parse(labels), known, labels, [table], False).build(table)
        return dataclasses.replace(frame, y=ends[frame.rows])

    def _ends(self, table: pd.DataFrame) -> np.ndarray:
        outcome = super().parse(table.columns).response
        assert outcome is not None
        value, is_limited = outcome.value(table), not (self.below is None and self.above is None)
        if value.coded or value.data.shape[1:] not in ((), (2,)):
            raise FcsTypeError(f"{outcome.text!r} must be numbers, or cbind(lower, upper).")
        if is_limited == (value.data.ndim == 2):
            raise FcsValueError(
                "Say what is censored in one way: either the outcome is cbind(lower, upper), or "
                "below= or above= gives the limit of its gaps."
            )
        ends = value.data
        if is_limited:
            check_defined(ends, outcome, table)
            limits = _limit("above", self.above, table), _limit("below", self.below, table)
            ends = np.column_stack([np.where(np.isnan(ends), side, ends) for side in limits])
        least = 0.0 if self.dist == "exponential" else -np.inf
        lower, upper = np.where(np.isnan(ends), [-np.inf, np.inf], ends).T
        empty = (np.maximum(lower, least) > upper) | np.isposinf(lower) | np.isneginf(upper)
        if (empty := empty | ((lower < least) & (upper == least))).any():
            raise FcsValueError(
                f"No {self.dist} value of {outcome.text!r} lies from {lower[empty][0]:g} to "
                f"{upper[empty][0]:g}, in row {listed(table.index[empty], 1)}. Mend its limits."
            )
        return np.column_stack([lower, upper])

    def fit_frame(self, frame: ModelFrame) -> Fit:
        check_size(len(frame.names), self)
        design, (lower, upper) = Whitened(frame.x, frame.names, None), frame.y.T
        if np.isinf(lower).all() or np.isinf(upper).all():
            raise FcsValueError("Every value is censored on one side, so nothing can be estimated.")
        is_normal = self.dist != "exponential"
        offset = np.zeros(len(lower)) if frame.offset is None else frame.offset
        optimum = (_normal if is_normal else _exponential)(design, frame.y, offset)
        names, kept, spans = pd.Index(frame.names, name="term"), design.kept, design.spans
        extras: dict[str, Any] = {}
        if is_normal:
            extras["sigma"] = sigma = float(np.exp(optimum.parameters[-1]))
            names = pd.Index([*names, "Log(scale)"], name="term")
            kept, spans = np.append(kept, True), np.append(spans / sigma, 1.0)
        extras.update(n_censored=int(np.count_nonzero(lower < upper)), converged=optimum.converged)
        return Fit.from_arrays(
            self,
            names,
            *with_aliased(kept, optimum.parameters, optimum.root),
            df_resid=len(lower) - int(kept.sum()),
            nobs=len(lower),
            loglik=optimum.loglik,
            extras=extras,
            notes=(*design.notes, *optimum.notes(names[kept], spans)),
        )


def _normal(design: Whitened, ends: np.ndarray, offset: np.ndarray) -> Optimum:
    """Fit β and log σ to what a rough least-squares fit leaves, so that units do not matter."""
    ends, x = ends - offset[:, None], design.x
    rough = _central_values(ends) @ x / len(x)
    ends -= (x @ rough)[:, None]
    # Only misses set the scale, since an end such as 1e9 often stands for no end at all.
    noise, misses = 1e-13 * np.linalg.norm(rough), np.clip(0, *ends.T)
    spreads = (np.sqrt(np.mean(one**2)) for one in (misses, ends[np.isfinite(ends)]))
    if not (scale := next((one for one in spreads if one > noise), 0.0)):
        raise FcsValueError("The values and limits do not vary, so no scale can be estimated.")
    ends /= scale
    rows, start = DenseRows(x, ends, None, None), np.append(np.zeros(design.rank), 1.0)
    spans = np.append(np.abs(x).max(axis=0), 1.0)
    optimum = maximise_likelihood(rows, CensoredNormal(lambda block: block.y.T), start, spans)
    slopes, h = optimum.parameters[:-1], optimum.parameters[-1]
    jacobian = -np.eye(len(start)) / h
    jacobian[:-1] = design.back @ np.column_stack([np.eye(design.rank), -slopes / h]) * scale / h
    return dataclasses.replace(
        optimum,
        parameters=np.append(design.back @ (rough + slopes * scale / h), np.log(scale / h)),
        root=jacobian @ optimum.root,
        loglik=optimum.loglik - np.count_nonzero(is_exact(*ends.T)) * np.log(scale),
    )


def _exponential(design: Whitened, ends: np.ndarray, offset: np.ndarray) -> Optimum:
    ends, x = np.maximum(ends, 0), design.x
    if not (scale := _central_values(ends).mean()):
        raise FcsValueError("Every value is 0, so no mean can be estimated.")
    ends, offset = ends / scale, offset - np.log(scale)
    rows, start = DenseRows(x, ends, None, offset), -offset @ x / len(x)
    optimum = maximise_likelihood(rows, _Exponential(), start, np.abs(x).max(axis=0))
    loglik = optimum.loglik - np.count_nonzero(is_exact(*ends.T)) * np.log(scale)
    return dataclasses.replace(optimum.transformed(design.back), loglik=loglik)


@names_keywords
def censored_mle(
    formula: str,
    data: pd.DataFrame,
    dist: str = "normal",
    *,
    below: RowArgument = None,
    above: RowArgument = None,
) -> Fit:
    """Regress a left-, right- or interval-censored outcome by maximum likelihood.

    Parameters
    ----------
    formula
        ``"y ~ x"``, where the missing y are censored by `below` and `above`; or
        ``"cbind(lower, upper) ~ x"``, where equal ends are an exact value and a missing or
        infinite end is open. A row that lacks a predictor, or has no value or limit, is left out.
    dist
        ``"normal"`` (or R's ``"gaussian"``) models the mean; ``"exponential"`` models its log.
    below, above
        What a missing y is known to lie below and above, on the scale of the formula's left side:
        a number, a column label, an R expression or one value a row. NaN means no limit.

    Returns
    -------
    A fit with the figures of R's ``survreg``: errors from the observed information, and for the
    normal a last term ``Log(scale)``. It also has ``sigma``, ``n_censored`` and ``converged``.
    """
    return CensoredRegression(formula, dist, below, above)(check_frame(data))
