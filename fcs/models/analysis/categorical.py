"""Regressions for a categorical outcome, as R's ``nnet::multinom`` and ``MASS::polr``."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special

from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords
from fcs.expressions import Formula, parse_expression
from fcs.models.analysis.base import Analysis, Fit, check_robust, information_criteria
from fcs.models.analysis.frame import ModelFrame, RowArgument, are_whole, count_notes
from fcs.models.analysis.least_squares import (
    Whitened,
    relative_weights,
    triangular_factor,
    with_aliased,
)
from fcs.models.families import Multinomial, Ordinal
from fcs.models.newton import DenseBlock, DenseRows, Optimum, check_size, maximise_likelihood


class _Parameterisation(NamedTuple):
    """How the searched parameters, with their `start` and `spans`, become the reported ones."""

    start: np.ndarray
    spans: np.ndarray
    kept: np.ndarray
    back: np.ndarray
    reported_spans: np.ndarray
    shift: np.ndarray | float = 0.0


class _Categorical(Analysis):
    """A likelihood of the sampler's, without its prior."""

    family: ClassVar[type[Multinomial] | type[Ordinal]]

    def __init__(self, formula: str, robust: bool | None, **arguments: RowArgument) -> None:
        super().__init__(formula, **arguments)
        check_robust(robust, self.name)
        self.robust = robust

    def options(self) -> dict[str, object]:
        return {"robust": self.robust}

    @abstractmethod
    def _row_scores(self, block: DenseBlock, family: Any, parameters: np.ndarray) -> np.ndarray:
        """Return each row's unweighted part in the gradient, (rows, parameters)."""

    def _sandwich(self, rows: DenseRows, family: Any, optimum: Optimum) -> np.ndarray:
        """Return a root of the robust covariance, with the factor n/(n − 1) of a survey's."""
        factors = []
        for block in rows.blocks:
            scores = self._row_scores(block, family, optimum.parameters)
            weighted = scores if block.weights is None else scores * block.weights.T
            factors.append(triangular_factor(weighted))
        root = optimum.root @ (triangular_factor(np.vstack(factors)) @ optimum.root).T
        return root * np.sqrt(rows.n_rows / (rows.n_rows - 1))

    @abstractmethod
    def _names(self, frame: ModelFrame, levels: tuple[str, ...]) -> pd.Index:
        """Label the coefficients, refusing an outcome that the model cannot take."""

    @abstractmethod
    def _parameterisation(
        self, design: Whitened, family: Any, counts: np.ndarray, offset: float
    ) -> _Parameterisation:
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
        layout = self._parameterisation(design, family, counts, centre)
        optimum = maximise_likelihood(rows, family, layout.start, layout.spans)
        reported = optimum.transformed(layout.back, layout.shift)
        loglik, size = optimum.loglik * unit, len(reported.parameters)
        robust = not are_whole(frame.weights) if self.robust is None else self.robust
        notes = self._notes(frame)
        trouble = reported.notes(names[layout.kept], layout.reported_spans)
        if robust:
            cases, root = float(len(y)), layout.back @ self._sandwich(rows, family, optimum)
        else:
            cases, root = len(y) * unit, reported.root / np.sqrt(unit)
            notes += count_notes(frame.weights) if self.robust is None else []
        return Fit.from_arrays(
            self,
            names,
            *with_aliased(layout.kept, reported.parameters, root),
            df_resid=max(cases - size, 1),
            nobs=len(y),
            loglik=loglik,
            notes=(*notes, *design.notes, *trouble),
            extras={
                "levels": levels,
                "deviance": -2 * loglik,
                "robust": robust,
                **information_criteria(loglik, size, len(y) * unit),
                "converged": optimum.converged,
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

    def _row_scores(self, block: DenseBlock, family: Any, parameters: np.ndarray) -> np.ndarray:
        probabilities = family.chances(block, parameters[None])[0].T
        residuals = ((block.y[:, None] == family.classes) - probabilities)[:, 1:]
        return (residuals[:, :, None] * block.x[:, None]).reshape(len(block.y), -1)

    def _parameterisation(
        self, design: Whitened, family: Any, counts: np.ndarray, offset: float
    ) -> _Parameterisation:
        sets, has_intercept = len(counts) - 1, self.builder.design.intercept
        return _Parameterisation(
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

    def _row_scores(self, block: DenseBlock, family: Any, parameters: np.ndarray) -> np.ndarray:
        x, y = block.x[:, 1:], block.y
        eta = x @ parameters[family.is_slope] + block.offset
        cuts = np.concatenate([[-np.inf], parameters[~family.is_slope], [np.inf]])
        above, below = special.expit(eta - cuts[y + 1]), special.expit(cuts[y] - eta)
        widening = -np.exp(-np.diff(cuts)) / np.expm1(-np.diff(cuts))
        seen = y[:, None] == family.classes
        upper, lower = (above + widening[y])[:, None], (below + widening[y])[:, None]
        return np.hstack([x * (below - above)[:, None], upper * seen[:, :-1] - lower * seen[:, 1:]])

    def _parameterisation(
        self, design: Whitened, family: Any, counts: np.ndarray, offset: float
    ) -> _Parameterisation:
        cuts, slopes = np.ones(len(counts) - 1), design.rank - 1
        back = linalg.block_diag(design.back[1:, 1:], np.diag(cuts))
        back[slopes:, :slopes] = -design.back[0, 1:]  # The thresholds absorb the centring.
        return _Parameterisation(
            family.start(counts),
            np.append(np.abs(design.x[:, 1:]).max(axis=0), cuts),
            np.append(design.kept[1:], cuts > 0),
            back,
            np.append(design.spans[1:], cuts),
            offset * ~family.is_slope,
        )


@names_keywords
def multinom(
    formula: str,
    *,
    weights: RowArgument = None,
    subset: RowArgument = None,
    robust: bool | None = None,
) -> MultinomialLogit:
    """Specify a multinomial logistic regression, for `fcs.with_` or to call on one DataFrame.

    It is fitted by Newton's method to full convergence; R by default stops some digits earlier.

    Parameters
    ----------
    formula
        R's formula. The outcome's first level is the reference; ``relevel(y, ref = 'b')``
        chooses another.
    weights, subset
        As in `fcs.lm`, but a whole weight is the number of times that a row occurred. Unlike in
        mice, the degrees of freedom count those cases and not the rows.
    robust
        Whether errors are the sandwich that sampling weights need. By default they are if the
        weights are not whole numbers, as in `fcs.coxph`.

    Returns
    -------
    The model. Its coefficients are labelled by ``y.level`` and ``term``, and its fits also have
    ``levels``, ``deviance``, ``robust``, ``aic``, ``bic`` and ``converged``.
    """
    return MultinomialLogit(formula, robust, weights=weights, subset=subset)


@names_keywords
def polr(
    formula: str,
    *,
    weights: RowArgument = None,
    offset: RowArgument = None,
    subset: RowArgument = None,
    method: str = "logistic",
    robust: bool | None = None,
) -> ProportionalOdds:
    """Specify the proportional-odds model logit P(y ≤ k) = ζₖ − xβ of McCullagh (1980).

    Parameters
    ----------
    formula
        R's formula, with an ordered category of three levels or more as its outcome.
    weights, offset, subset
        As in `fcs.lm`, but a whole weight is the number of times that a row occurred.
    method
        Only "logistic".
    robust
        As in `fcs.multinom`.

    Returns
    -------
    The model. Its coefficients are the slopes, then the thresholds, named as ``low|mid``. Its
    fits also have ``levels``, ``deviance``, ``robust``, ``aic``, ``bic`` and ``converged``.
    """
    if method != "logistic":
        raise FcsValueError(f"polr() has only method='logistic', not {method!r}.")
    return ProportionalOdds(formula, robust, weights=weights, offset=offset, subset=subset)
