"""Generalised linear models, as R's ``glm``."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fcs.errors import FcsValueError, listed, names_keywords
from fcs.models.analysis.base import Fit, information_criteria
from fcs.models.analysis.families import (
    FAMILIES,
    LINKS,
    FisherScoring,
    GlmOutcome,
    ScoringResult,
    family_and_link,
)
from fcs.models.analysis.frame import (
    ModelFrame,
    RowArgument,
    are_whole,
    count_notes,
    means_no_event,
)
from fcs.models.analysis.least_squares import CentredDesign
from fcs.models.analysis.regression import Regression, linear_predictor, numeric_outcome


def _without_empty_trials(frame: ModelFrame) -> ModelFrame:
    """A row of no trials has weight 0, and leaves as other such rows do."""
    if frame.y.shape[1] != 2 or (frame.y < 0).any() or not frame.y.any():
        raise FcsValueError(f"{frame.outcome!r} must be two counts: successes, then failures.")
    used = frame.y.any(axis=1)
    if used.all():
        return frame
    arrays = {name: getattr(frame, name) for name in ("x", "y", "weights", "offset", "cluster")}
    kept = {name: array[used] for name, array in arrays.items() if array is not None}
    if "cluster" in kept:
        kept["cluster"] = np.unique(kept["cluster"], return_inverse=True)[1]
    return dataclasses.replace(frame, **kept)


def _binomial_outcome(frame: ModelFrame, weights: np.ndarray) -> GlmOutcome:
    if frame.response_kind == "cbind":
        trials = frame.y.sum(axis=1)
        return GlmOutcome(frame.y[:, 0] / trials, weights * trials, trials)
    if frame.levels is not None and len(frame.levels) < 2:
        raise FcsValueError(f"The outcome {frame.outcome!r} is always {listed(frame.levels)}.")
    return GlmOutcome(frame.y if frame.levels is None else np.minimum(frame.y, 1), weights)


def _search_notes(scored: ScoringResult) -> list[str]:
    predictors = scored.solution.predictors
    if scored.divergence is not None:
        spans = np.abs(predictors.x).max(axis=0)
        reach = np.abs(predictors.uncentring() @ scored.divergence) * spans
        names = np.array(predictors.names)[predictors.kept][reach > 1e-3 * reach.max()]
        return [
            f"The outcome is predicted perfectly in some rows (separation), so the estimates of "
            f"{listed(names.tolist())} are infinite in truth, and their figures mean nothing. "
            "Merge rare levels or drop the term."
        ]
    if not scored.converged:
        return [
            "The fit did not converge, perhaps because a fitted mean is at the edge of its range. "
            "Do not trust it; simplify the model or use the family's default link."
        ]
    return []


class GeneralizedLinearModel(Regression):
    """The model that `glm` returns."""

    name = "glm"
    specials = frozenset({"cluster", "cbind"})

    def __init__(
        self,
        formula: str,
        family: str,
        link: str | None,
        robust: str | bool | None,
        **arguments: RowArgument,
    ) -> None:
        super().__init__(formula, robust, **arguments)
        self.family, self.link = family_and_link(family, link)

    def options(self) -> dict[str, object]:
        return {"family": self.family, "link": self.link, **super().options()}

    def instead_of_random(self) -> str:
        is_linear = (self.family, self.link) == ("gaussian", "identity")
        return "(terms | group) is for fcs.lmer." if is_linear else super().instead_of_random()

    def has_sampling_weights(self, frame: ModelFrame) -> bool:
        if are_whole(frame.weights):
            return False
        if FAMILIES[self.family].estimates_dispersion:
            # The mean of a 0/1 outcome fixes its variance, so no weight is an inverse variance.
            is_binary = frame.y.ndim == 1 and bool(np.isin(frame.y, (0, 1)).all())
            return self.family.startswith("quasi") and is_binary
        # A Poisson rate may be weighted by its exposure.
        return self.family == "binomial" or not are_whole(frame.y * frame.weights)

    def _outcome(self, frame: ModelFrame) -> tuple[ModelFrame, GlmOutcome]:
        family, binomial = FAMILIES[self.family], self.family.endswith("binomial")
        if binomial and frame.response_kind == "cbind":
            frame = _without_empty_trials(frame)
        column = frame.y if frame.y.ndim == 1 else frame.y[:, 0]
        weights = np.ones_like(column) if frame.weights is None else frame.weights
        if binomial:
            data = _binomial_outcome(frame, weights)
        else:
            data = GlmOutcome(numeric_outcome(frame), weights)
        (low, high), least, most = family.bounds, data.y.min(), data.y.max()
        if least < low or most > high or (least == low and not family.discrete):
            need = "be 0 or more" if family.discrete else "be positive"
            if binomial:
                need = f"lie from 0 to 1 (for two other values write factor({frame.outcome}))"
            raise FcsValueError(
                f"The outcome {frame.outcome!r} runs from {least:g} to {most:g}, but for the "
                f"{self.family} family it must {need}."
            )
        return frame, data

    def _outcome_notes(self, frame: ModelFrame, data: GlmOutcome) -> list[str]:
        notes = []
        if frame.levels is not None and len(frame.levels) > 2:
            notes.append(
                f"The outcome {frame.outcome!r} has {len(frame.levels)} levels; all but "
                f"{frame.levels[0]!r} count as the event. To tell them apart use fcs.multinom."
            )
        elif frame.levels is not None and means_no_event(frame.levels[1]):
            notes.append(
                f"The event of {frame.outcome!r} is its second level, {frame.levels[1]!r}. Say "
                f"which you mean, as in {frame.outcome} == {frame.levels[0]!r}."
            )
        if self.family in ("binomial", "poisson") and not self._robust_type(frame):
            is_count = self.family == "poisson" and are_whole(data.y)
            counts = data.y if is_count else data.y * data.weights
            if np.abs(counts - np.rint(counts)).max() > 1e-3:
                notes.append(
                    f"The counts of {frame.outcome!r} are not whole, so {self.family} standard "
                    f"errors may be wrong. Use robust=True, or family='quasi{self.family}'."
                )
            elif self.robust is None and frame.y.ndim == 1 and are_whole(data.y):
                notes += count_notes(frame.weights)
        return notes

    def fit_frame(self, frame: ModelFrame) -> Fit:
        frame, data = self._outcome(frame)
        family = FAMILIES[self.family]
        predictors = CentredDesign(frame.x, frame.names, data.weights)
        rows, dispersion, loglik, nuisance = len(data.y), None, np.nan, {}
        with np.errstate(all="ignore"):
            scored = FisherScoring(predictors, data, frame.offset, family, LINKS[self.link]).run()
            mu, deviance = scored.point.mu, max(scored.point.deviance, 0.0)
            if family.estimates_dispersion:
                pearson = data.weights @ ((data.y - mu) ** 2 / family.variance(mu))
                dispersion = float(pearson / (rows - predictors.rank or np.nan))
            if family.loglik and family.estimates_dispersion:
                # R's logLik takes Gaussian weights as precisions, and the others' as counts.
                size = rows if self.family == "gaussian" else data.weights.sum()
                nuisance = {"dispersion": float(deviance / size)}
            if family.loglik:
                loglik = float(family.loglik(data, mu, nuisance.get("dispersion", 1.0)))
        extras = {
            "family": self.family,
            "link": self.link,
            "deviance": deviance,
            "dispersion": 1.0 if dispersion is None else dispersion,
            **information_criteria(loglik, predictors.rank + len(nuisance), rows),
            "converged": scored.converged,
        }
        notes = [*self._outcome_notes(frame, data), *_search_notes(scored)]
        return self.result(
            frame, scored.solution, dispersion, notes, extras, loglik=loglik, nuisance=nuisance
        )

    def frame_loglik(
        self, frame: ModelFrame, coefficients: np.ndarray, nuisance: Mapping[str, Any]
    ) -> float:
        family = FAMILIES[self.family]
        if family.loglik is None:
            return super().frame_loglik(frame, coefficients, nuisance)
        self.check_independent(frame)
        frame, data = self._outcome(frame)
        fixed = not family.estimates_dispersion
        dispersion = 1.0 if fixed else self.nuisance_value(nuisance, "dispersion")
        with np.errstate(all="ignore"):
            mu = LINKS[self.link].inverse(linear_predictor(frame, coefficients))
            possible = family.bounds[0] < mu.min() and mu.max() < family.bounds[1]
            return family.loglik(data, mu, dispersion) if possible else -np.inf


@names_keywords
def glm(
    formula: str,
    family: str = "gaussian",
    *,
    link: str | None = None,
    weights: RowArgument = None,
    offset: RowArgument = None,
    subset: RowArgument = None,
    robust: str | bool | None = None,
    cluster: RowArgument = None,
) -> GeneralizedLinearModel:
    """Specify a generalised linear model, for `fcs.with_` or to call on one DataFrame.

    It is fitted by Fisher scoring to full convergence; R by default stops some digits earlier.

    Parameters
    ----------
    formula
        R's formula. A binomial outcome is 0/1, true/false, a category (the first level is the
        non-event), a proportion with the trials as `weights`, or ``cbind(successes, failures)``.
    family
        gaussian, binomial, poisson, Gamma, inverse.gaussian, quasibinomial or quasipoisson;
        also as R writes it, ``"binomial(link = 'probit')"``.
    link
        logit, probit, cloglog, cauchit, log, identity, inverse, sqrt or 1/mu^2.
    weights, offset, subset, robust, cluster
        As in `fcs.lm`, but clustered errors are HC0 by default, as in R's sandwich package.
        Binomial and Poisson weights that cannot be counts are taken as sampling weights, and get
        HC1 errors unless `robust` is False. So are those of a 0/1 outcome in a quasi-family.

    Returns
    -------
    The model. Its fits also have ``family``, ``link``, ``deviance``, ``dispersion``, ``aic``,
    ``bic``, ``rank`` and ``converged``.
    """
    arguments = {"weights": weights, "offset": offset, "subset": subset, "cluster": cluster}
    return GeneralizedLinearModel(formula, family, link, robust, **arguments)
