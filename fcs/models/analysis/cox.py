"""Proportional hazards, as R's ``survival::coxph``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fcs.backends.chains import Sums
from fcs.data.arguments import check_choice
from fcs.errors import FcsTypeError, FcsValueError, names_keywords
from fcs.expressions import Expression, parse_expression
from fcs.models.analysis.base import Analysis, Fit, check_robust, information_criteria
from fcs.models.analysis.degrees_of_freedom import SandwichDf, df_without_intercept
from fcs.models.analysis.frame import ModelFrame, RowArgument, are_whole, check_status, count_notes
from fcs.models.analysis.least_squares import (
    Whitened,
    relative_weights,
    triangular_factor,
    with_aliased,
)
from fcs.models.analysis.regression import linear_predictor
from fcs.models.analysis.risk_kernels import over_rows, over_times
from fcs.models.newton import DenseRows, check_size, maximise_likelihood

_TIES = ("efron", "breslow")
_SAME_TIME = np.sqrt(np.finfo(float).eps)


def time_ranks(times: np.ndarray) -> np.ndarray:
    """Number the distinct times from 1; as in R, those that differ only by rounding are tied."""
    distinct, position = np.unique(times, return_inverse=True)
    tolerance = _SAME_TIME * min(np.abs(distinct).mean(), 1e4 * np.ptp(distinct))
    apart = np.diff(distinct, prepend=-np.inf) > tolerance
    return np.cumsum(apart)[position].reshape(times.shape)


class RiskSets:
    """Who is at risk at each stratum's event times, from (n,) ranks: start < time ≤ stop.

    Attributes
    ----------
    rows
        The positions of the rows that are ever in a risk set: the `n_events` events in order of
        time, then the others. Every other array follows this order.
    first, last, opens
        See `fcs.models.analysis.risk_kernels`.
    """

    def __init__(
        self, start: np.ndarray, stop: np.ndarray, event: np.ndarray, strata: np.ndarray | None
    ) -> None:
        shift = 0 if strata is None else strata * (stop.max() + 1)
        order = np.argsort(stop + shift, kind="stable")
        start, stop, event = (start + shift)[order], (stop + shift)[order], event[order]
        times = np.unique(stop[event])
        first, last = times.searchsorted(start, "right"), times.searchsorted(stop, "right") - 1
        used = np.append(np.flatnonzero(event), np.flatnonzero(~event & (first <= last)))
        self.rows, self.first, self.last = order[used], first[used], last[used]
        self.n_events = int(event.sum())
        joining, leaving = (np.bincount(at, minlength=len(times)) for at in (self.first, self.last))
        self.opens = np.append(True, np.cumsum(joining - leaving)[:-1] == 0)

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Return the rows' (n, p) `values` less their means among rows that are ever compared.

        That leaves the likelihood as it is, and a column that it cannot see as exact zeros.
        """
        group = np.cumsum(self.opens)[self.last] - 1
        sizes = np.bincount(group)
        member = self.rows[self.last[: self.n_events].searchsorted(np.flatnonzero(self.opens))]
        out = np.empty((values.shape[1], len(group)))
        for column, given in zip(out, values.T, strict=True):
            column[:] = given[self.rows] - given[member][group]
            column -= (np.bincount(group, column) / sizes)[group]
        return out.T


class PartialLikelihood:
    """The partial likelihood of Cox (1972), with Efron's (1977) or Breslow's ties.

    It is a family for Newton's method, over one block that holds ``sets.rows``.
    """

    def __init__(self, sets: RiskSets, weights: np.ndarray | None, efron: bool) -> None:
        self._spans = sets.first, sets.last, sets.opens
        self._events = slice(sets.n_events)
        self._weights = np.ones(len(sets.rows)) if weights is None else weights
        self._time = sets.last[self._events]
        self._counts = np.bincount(self._time)
        self._firsts = np.cumsum(self._counts) - self._counts
        self._share = self._tied_mean(self._weights[self._events])
        # By Efron's rule, the j-th of d tied events finds j/d of each of them gone.
        place = np.arange(sets.n_events) - self._firsts[self._time]
        self._gone = (place / self._counts[self._time])[:, None] if efron and place.any() else None

    def _by_time(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._firsts)

    def _tied_mean(self, values: np.ndarray) -> np.ndarray:
        return (self._by_time(values).T / self._counts).T[self._time]

    def sum_at_risk(self, risks: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Sum risks times (rows, columns) `values` over the rivals of each event."""
        sums = over_rows(risks, np.ascontiguousarray(values), *self._spans).take(self._time, 0)
        if self._gone is not None:
            tied = self._by_time(risks[self._events, None] * values[self._events])
            sums -= self._gone * tied.take(self._time, 0)
        return sums

    def sum_over_events(self, risks: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The transpose of `sum_at_risk`: (events, columns) to (rows, columns)."""
        sums = over_times(np.ascontiguousarray(self._by_time(values)), *self._spans)
        if self._gone is not None:
            sums[self._events] -= self._by_time(self._gone * values).take(self._time, 0)
        return sums * risks[:, None]

    def _expectations(self, block: Any, parameters: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the rows' scores, risks and expected events, and the events' total risks."""
        scores = block.scores(parameters)[0]
        scores -= max(scores.max() - 300, 0)
        risks = self._weights * np.exp(scores)
        totals = self.sum_at_risk(risks, np.ones((len(risks), 1)))
        expected = self.sum_over_events(risks, self._share[:, None] / totals)[:, 0]
        return scores, risks, expected, totals

    def sums(self, block: Any, parameters: np.ndarray, curved: bool) -> Sums:
        scores, risks, expected, totals = self._expectations(block, parameters)
        observed, x = self._weights[self._events], block.x
        value = observed @ scores[self._events] - self._share @ np.log(totals[:, 0])
        gradient = observed @ x[self._events] - expected @ x
        if not np.isfinite(gradient).all():
            value = -np.inf
        if not curved:
            return np.array([value]), gradient[None]
        means = self.sum_at_risk(risks, x) * (np.sqrt(self._share)[:, None] / totals)
        spread = x * np.sqrt(np.maximum(expected, 0))[:, None]
        return np.array([value]), gradient[None], (spread.T @ spread - means.T @ means)[None]

    def score_residuals(self, block: Any, parameters: np.ndarray) -> np.ndarray:
        """Return each row's weighted part in the gradient, (rows, p) (Lin and Wei 1989)."""
        _, risks, expected, totals = self._expectations(block, parameters[None])
        events, x = self._events, block.x
        means = self.sum_at_risk(risks, x) / totals
        residuals = self.sum_over_events(risks, means * (self._share[:, None] / totals))
        residuals -= expected[:, None] * x
        residuals[events] += self._weights[events, None] * (x[events] - self._tied_mean(means))
        return residuals


def _events(frame: ModelFrame) -> np.ndarray:
    status = frame.y[:, -1]
    if not ((status == 0) | (status == 1)).all():
        raise FcsValueError(
            f"The status in {frame.outcome!r} must be 0 and 1, 1 and 2, or true and false. For "
            "one of several causes write it as status == 2."
        )
    return status == 1


def _check_labels(response: Expression, table: pd.DataFrame) -> None:
    """Look at each argument of Surv(): only the status can have labels, and `type` is no status."""
    for node in response.node.args:
        if node.kind != "string":
            check_status(parse_expression(node.text, table.columns).value(table), node.text)


def risk_sets(frame: ModelFrame) -> tuple[RiskSets, int]:
    """Return the risk sets, and the number of rows that do not stop after they start."""
    ranks = time_ranks(frame.y[:, :-1])
    stop = ranks[:, -1]
    start = ranks[:, 0] if ranks.shape[1] == 2 else np.zeros_like(stop)
    event = _events(frame) & (start < stop)
    if not event.any():
        raise FcsValueError(f"{frame.outcome!r} has no event in the rows used. Check the status.")
    return RiskSets(np.minimum(start, stop), stop, event, frame.strata), int((start >= stop).sum())


def _one_block(sets: RiskSets, x: np.ndarray, offset: np.ndarray | None) -> DenseRows:
    centred = None if offset is None else sets.centred(offset[:, None])[:, 0]
    return DenseRows(x, sets.last, None, centred, whole=True)


def _sandwich(root: np.ndarray, residuals: np.ndarray, cluster: np.ndarray | None) -> np.ndarray:
    if cluster is not None:
        if np.ptp(cluster) == 0:
            raise FcsValueError("All rows at risk are in one cluster. Check the cluster variable.")
        residuals = np.column_stack([np.bincount(cluster, column) for column in residuals.T])
    return root @ (triangular_factor(residuals) @ root).T


def _term_df(frame: ModelFrame, sets: RiskSets, x: np.ndarray) -> SandwichDf | None:
    if frame.cluster is None:
        return None
    events = sets.rows[: sets.n_events]
    weights = None if frame.weights is None else frame.weights[events]
    return SandwichDf(df_without_intercept(x[: sets.n_events], frame.cluster[events], weights))


class CoxModel(Analysis):
    """The model that `coxph` returns."""

    name = "coxph"
    specials = frozenset({"Surv", "strata", "cluster"})
    implicit_intercept = True

    def __init__(
        self, formula: str, ties: str, robust: bool | None, **arguments: RowArgument
    ) -> None:
        super().__init__(formula, **arguments)
        check_choice("ties", ties, _TIES)
        check_robust(robust, self.name)
        self.ties, self.robust = ties, robust

    def options(self) -> dict[str, object]:
        return {"ties": None if self.ties == "efron" else self.ties, "robust": self.robust}

    def frame(self, table: pd.DataFrame) -> ModelFrame:
        frame, response = super().frame(table), self.builder.formula.response
        if response is None or frame.response_kind != "Surv":
            raise FcsTypeError(
                "The outcome of coxph() is Surv(time, status) or Surv(start, stop, status), not "
                f"{frame.outcome!r}."
            )
        _check_labels(response, table)
        status = frame.y[:, -1]
        if (status == 1).all():  # Only the rows left out can tell 0/1 from 1/2.
            status = response.value(table).data[:, -1]
        if np.nanmax(status) != 2 or np.nanmin(status) < 1:
            return frame
        return replace(frame, y=np.column_stack([frame.y[:, :-1], frame.y[:, -1] - 1]))

    def _is_robust(self, frame: ModelFrame) -> bool:
        if frame.cluster is not None and self.robust is False:
            raise FcsValueError("Clustered errors are robust ones. Leave out robust=False.")
        if self.robust is not None:
            return self.robust
        return not are_whole(frame.weights) or frame.cluster is not None

    def _row_notes(self, frame: ModelFrame, empty: int) -> list[str]:
        as_counts = self.robust is None and not self._is_robust(frame)
        notes = count_notes(frame.weights) if as_counts else []
        if empty:
            notes.append(f"Rows of {frame.outcome!r} that do not stop after they start are unused.")
        if self._is_robust(frame) and frame.cluster is None and frame.y.shape[1] == 3:
            notes.append(
                "The robust errors take each row for a subject. If a subject has several "
                "intervals, name the subjects in cluster=."
            )
        return notes

    def fit_frame(self, frame: ModelFrame) -> Fit:
        check_size(len(frame.names), self)
        (sets, empty), robust = risk_sets(frame), self._is_robust(frame)
        weights, unit = relative_weights(
            None if frame.weights is None else frame.weights[sets.rows]
        )
        x = sets.centred(frame.x)
        design, term_df = Whitened(x, frame.names, weights), _term_df(frame, sets, x)
        rows = _one_block(sets, design.x, frame.offset)
        family = PartialLikelihood(sets, weights, self.ties == "efron")
        optimum = maximise_likelihood(
            rows, family, np.zeros(design.rank), np.abs(design.x).max(axis=0)
        )
        root = optimum.root / np.sqrt(unit)
        if robust and design.rank:
            residuals = family.score_residuals(rows.blocks[0], optimum.parameters)
            cluster = None if frame.cluster is None else frame.cluster[sets.rows]
            root = _sandwich(optimum.root, residuals, cluster)
        events = sets.n_events if weights is None else weights[: sets.n_events].sum()
        loglik = float(unit * (optimum.loglik - events * np.log(unit)))
        names = pd.Index(frame.names, name="term", dtype=object)
        reported = optimum.transformed(design.back)
        trouble = reported.notes(names[design.kept], design.spans)
        return Fit.from_arrays(
            self,
            frame.names,
            *with_aliased(design.kept, reported.parameters, design.back @ root),
            df_resid=max(sets.n_events - design.rank, 1),
            nobs=len(frame.y) - empty,
            loglik=loglik,
            term_df=term_df,
            notes=(*self._row_notes(frame, empty), *design.notes, *trouble),
            extras={
                "n_events": sets.n_events,
                "robust": robust,
                **information_criteria(loglik, design.rank, sets.n_events),
                "converged": optimum.converged,
            },
        )

    def frame_loglik(
        self, frame: ModelFrame, coefficients: np.ndarray, nuisance: Mapping[str, Any]
    ) -> float:
        if self._is_robust(frame):
            raise FcsValueError(
                f"A likelihood ratio ignores the robust errors of {self!r}. Use D1."
            )
        sets, _ = risk_sets(frame)
        weights = None if frame.weights is None else frame.weights[sets.rows]
        family = PartialLikelihood(sets, weights, self.ties == "efron")
        rows = _one_block(
            sets, np.empty((len(sets.rows), 0)), linear_predictor(frame, coefficients)
        )
        return float(rows.sums(family, np.empty(0), curved=False)[0])


@names_keywords
def coxph(
    formula: str,
    *,
    weights: RowArgument = None,
    offset: RowArgument = None,
    subset: RowArgument = None,
    ties: str = "efron",
    robust: bool | None = None,
    cluster: RowArgument = None,
) -> CoxModel:
    """Specify a Cox regression, for `fcs.with_` or to call on one DataFrame.

    Parameters
    ----------
    formula
        R's formula, with ``Surv(time, status)`` or ``Surv(start, stop, status)`` on the left and
        any ``strata()``, ``cluster()`` and ``offset()`` terms on the right. The status is 0/1,
        1/2, true/false, or a condition such as ``status == 'dead'``. Two labels serve only if
        the second is clearly the event, as in no/yes, alive/dead or an ordered category.
    weights, offset, subset, cluster
        Each a column label, an R expression, or one value a row.
    ties
        "efron" or "breslow".
    robust
        Whether errors are those of Lin and Wei (1989). By default they are, as in R, with
        `cluster` or with weights that are not whole numbers.

    Returns
    -------
    The model. Its degrees of freedom are events less coefficients, or with `cluster` those of
    the clusters, as in `fcs.lm`. Its fits also have ``n_events``, ``robust``, ``aic``, ``bic``
    and ``converged``. Unlike in mice, `fcs.D3` takes them, and compares their partial likelihoods.
    """
    arguments = {"weights": weights, "offset": offset, "subset": subset, "cluster": cluster}
    return CoxModel(formula, ties, robust, **arguments)
