"""Regressions for a categorical outcome, as R's ``nnet::multinom`` and ``MASS::polr``."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from fcs.analysis.base import Analysis, Fit
from fcs.analysis.frame import ModelFrame, RowArgument
from fcs.analysis.maximum_likelihood import DenseRows, check_size, climb
from fcs.analysis.whitening import Whitened, relative_weights, with_aliased
from fcs.errors import FcsTypeError, FcsValueError, listed
from fcs.expressions import Formula, parse_expression
from fcs.models.families import Multinomial, Ordinal
from fcs.signatures import names_keywords


class _Layout(NamedTuple):
    """How the searched parameters, with their `start` and `spans`, become the reported ones."""

    start: np.ndarray
    spans: np.ndarray
    kept: np.ndarray
    back: np.ndarray
    reported_spans: np.ndarray
    shift: np.ndarray | float = 0.0


class _Categorical(Analysis):
    """A likelihood of the sampler's, without its prior. Weights count repeated rows."""

    family: ClassVar[type[Multinomial] | type[Ordinal]]

    @abstractmethod
    def _names(self, frame: ModelFrame, levels: tuple[str, ...]) -> pd.Index:
        """Label the coefficients, refusing an outcome that the model cannot take."""

    @abstractmethod
    def _layout(self, design: Whitened, family: Any, counts: np.ndarray, offset: float) -> _Layout:
        """Arrange the parameters; the search runs with the mean `offset` taken off."""

    def _notes(self, frame: ModelFrame) -> list[str]:
        return []

    def _design(self, frame: ModelFrame) -> tuple[np.ndarray, tuple[str, ...]]:
        if not self.implicit_intercept:
            return frame.x, frame.names
        return np.column_stack([np.ones(len(frame.x)), frame.x]), ("(Intercept)", *frame.names)

    def fit_frame(self, frame: ModelFrame) -> Fit:
        levels, y = frame.levels or (), frame.y.astype(np.intp)
        names = self._names(frame, levels)
        weights, unit = relative_weights(frame.weights)
        counts = np.bincount(y, weights, len(levels))
        if not counts.all():
            raise FcsValueError(
                f"The outcome {frame.outcome!r} is never "
                f"{listed(itertools.compress(levels, counts == 0))} in this table, though it is "
                "in another. Merge that level with a neighbour."
            )
        design = Whitened(*self._design(frame), weights)
        family = self.family(np.arange(len(levels)), len(levels), design.rank)
        if not design.rank:
            raise FcsValueError(f"{self!r} has nothing to estimate. Add an intercept.")
        centre = 0.0 if frame.offset is None else float(frame.offset.mean())
        offset = None if frame.offset is None else frame.offset - centre
        rows = DenseRows(design.x, y, weights, offset)
        layout = self._layout(design, family, counts, centre)
        summit = climb(rows, family, layout.start, layout.spans)
        estimates, root = layout.back @ summit.parameters + layout.shift, layout.back @ summit.root
        reach = np.linalg.norm(root, axis=1) * layout.reported_spans
        loglik, size = summit.loglik * unit, len(estimates)
        return Fit.from_arrays(
            self,
            names,
            *with_aliased(layout.kept, estimates, root / np.sqrt(unit)),
            df_resid=max(len(y) * unit - size, 1),
            nobs=len(y),
            loglik=loglik,
            notes=(*self._notes(frame), *design.notes, *summit.notes(names[layout.kept], reach)),
            extras={
                "levels": levels,
                "deviance": -2 * loglik,
                "aic": 2 * (size - loglik),
                "converged": summit.converged,
            },
        )

    def frame_loglik(
        self, frame: ModelFrame, coefficients: np.ndarray, nuisance: Mapping[str, Any]
    ) -> float:
        levels, x = frame.levels or (), self._design(frame)[0]
        if len(coefficients) != len(names := self._names(frame, levels)):
            raise FcsValueError(f"Give one coefficient for each of {listed(names)}.")
        rows = DenseRows(x, frame.y.astype(np.intp), frame.weights, frame.offset)
        family = self.family(np.arange(len(levels)), len(levels), x.shape[1])
        loglik = rows.sums(family, coefficients, curved=False)[0]
        return -np.inf if np.isnan(loglik) else float(loglik)


class MultinomialLogit(_Categorical):
    """The model that `multinom` returns."""

    name = "multinom"
    family = Multinomial

    def parse(self, labels: Iterable[Hashable]) -> Formula:
        formula = super().parse(labels := list(labels))
        if formula.offsets:
            raise FcsValueError("multinom() takes no offset. Take it out of the formula.")
        assert formula.response is not None
        # Numbers are categories too, and factor() fixes their levels over all imputations.
        outcome = parse_expression(f"factor({formula.response.text})", labels)
        return dataclasses.replace(formula, response=outcome)

    def _names(self, frame: ModelFrame, levels: tuple[str, ...]) -> pd.Index:
        if len(levels) < 2:
            raise FcsValueError(f"{self!r} needs two outcomes or more, not only {listed(levels)}.")
        check_size((len(levels) - 1) * len(frame.names), self)
        return pd.MultiIndex.from_product([levels[1:], frame.names], names=["y.level", "term"])

    def _layout(self, design: Whitened, family: Any, counts: np.ndarray, offset: float) -> _Layout:
        sets, has_intercept = len(counts) - 1, self.builder.design.intercept
        return _Layout(
            family.start(counts) * has_intercept,
            np.tile(np.abs(design.x).max(axis=0), sets),
            np.tile(design.kept, sets),
            np.kron(np.eye(sets), design.back),
            np.tile(design.spans, sets),
        )


class ProportionalOdds(_Categorical):
    """The model that `polr` returns."""

    name = "polr"
    family = Ordinal
    implicit_intercept = True

    def _names(self, frame: ModelFrame, levels: tuple[str, ...]) -> pd.Index:
        if frame.levels is None:
            raise FcsTypeError(
                f"The outcome {frame.outcome!r} holds numbers, but polr() needs ordered "
                f"categories. Write ordered({frame.outcome})."
            )
        if len(levels) < 3:
            raise FcsValueError(
                f"polr() needs three levels or more, but {frame.outcome!r} has only "
                f"{listed(levels)}. Use fcs.glm with family='binomial'."
            )
        check_size(len(levels) - 1 + len(frame.names), self)
        return pd.Index([*frame.names, *map("|".join, itertools.pairwise(levels))], name="term")

    def _notes(self, frame: ModelFrame) -> list[str]:
        if frame.response_kind == "ordered":
            return []
        return [
            f"The outcome {frame.outcome!r} is not ordered, so its levels are taken to rise as "
            f"{listed(frame.levels or ())}. Make it an ordered category to be sure."
        ]

    def _layout(self, design: Whitened, family: Any, counts: np.ndarray, offset: float) -> _Layout:
        cuts, slopes = np.ones(len(counts) - 1), design.rank - 1
        back = linalg.block_diag(design.back[1:, 1:], np.diag(cuts))
        back[slopes:, :slopes] = -design.back[0, 1:]  # The thresholds absorb the centring.
        return _Layout(
            family.start(counts),
            np.append(np.abs(design.x[:, 1:]).max(axis=0), cuts),
            np.append(design.kept[1:], cuts > 0),
            back,
            np.append(design.spans[1:], cuts),
            offset * ~family.is_slope,
        )


@names_keywords
def multinom(
    formula: str, *, weights: RowArgument = None, subset: RowArgument = None
) -> MultinomialLogit:
    """Specify a multinomial logistic regression, for `fcs.with_` or to call on one DataFrame.

    It is fitted by Newton's method to full convergence; R by default stops some digits earlier.

    Parameters
    ----------
    formula
        R's formula. The outcome's first level is the reference; ``relevel(y, ref = 'b')``
        chooses another.
    weights, subset
        As in `fcs.lm`, but a weight is the number of times that a row occurred. Unlike in mice,
        the degrees of freedom count those cases and not the rows.

    Returns
    -------
    The model. Its coefficients are labelled by ``y.level`` and ``term``, and its fits also have
    ``levels``, ``deviance``, ``aic`` and ``converged``.
    """
    return MultinomialLogit(formula, weights=weights, subset=subset)


@names_keywords
def polr(
    formula: str,
    *,
    weights: RowArgument = None,
    offset: RowArgument = None,
    subset: RowArgument = None,
    method: str = "logistic",
) -> ProportionalOdds:
    """Specify the proportional-odds model logit P(y ≤ k) = ζₖ − xβ of McCullagh (1980).

    Parameters
    ----------
    formula
        R's formula, with an ordered category of three levels or more as its outcome.
    weights, offset, subset
        As in `fcs.lm`, but a weight is the number of times that a row occurred.
    method
        Only "logistic".

    Returns
    -------
    The model. Its coefficients are the slopes, then the thresholds, named as ``low|mid``. Its
    fits also have ``levels``, ``deviance``, ``aic`` and ``converged``.
    """
    if method != "logistic":
        raise FcsValueError(f"polr() has only method='logistic', not {method!r}.")
    return ProportionalOdds(formula, weights=weights, offset=offset, subset=subset)
