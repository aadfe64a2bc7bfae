"""Imputation of values missing not at random, by an offset that is stated or estimated."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit

from fcs.kit import (
    Expression,
    FcsTypeError,
    FcsValueError,
    Method,
    Model,
    Recipients,
    RepeatedLogit,
    Training,
    check_count,
    draw_regression,
    hookimpl,
    least_squares,
    listed,
    parse_expression,
    visit_arrays,
)
from fcs.methods.categorical import Logreg
from fcs.methods.dense import draw_events, unseen_effects
from fcs.methods.normal import Norm

_ARITHMETIC = {"+", "-", "*", "/", "^"}
# Chains share their rounds, which saves calls, while their designs have this many cells in all.
_GROUP_CELLS = 1 << 19
_CAUTION = (
    "is shifted by an offset that the data hardly determine, so 'ri' may not remove the bias of "
    "values missing not at random. Try a range of stated offsets with 'mnar.norm'"
)


@dataclass(frozen=True)
class _Offset(Method):
    """The offset of NARFCS (Tompsett, Leacy, Moreno-Betancur, Heron and White 2018).

    `ums` is a number, or arithmetic such as ``"-3 + 2*bmi"`` on design columns, in the user's
    units, and on the columns of `umx`, a complete numeric table with a row for each of the data's.
    """

    trial: ClassVar[dict[str, Any]] = {"options": {"ums": 0}}
    ums: str | float | None = None
    umx: pd.DataFrame | pd.Series | dict[str, ArrayLike] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.ums, bool) or not isinstance(self.ums, str | Real | None):
            raise FcsTypeError(f"ums must be a number or text like '-3 + 2*x', not {self.ums!r}.")
        if self.umx is None:
            return
        if not isinstance(self.umx, pd.DataFrame | pd.Series | dict):
            raise FcsTypeError("umx must be a DataFrame, or a dict of columns, so it has names.")
        object.__setattr__(self, "abilities", self.abilities - {"new rows"})

    @property
    def not_at_random(self) -> bool:
        return str(self.ums).strip() not in ("0", "0.0")

    def _expression(self, names: list[str], extra: pd.DataFrame) -> Expression:
        if self.ums is None:
            raise FcsValueError("It needs the offset ums, as in blots={column: {'ums': '-2'}}.")
        if twice := [label for label in extra if str(label) in names]:
            raise FcsValueError(f"umx repeats the predictors {listed(twice)}. Leave them out.")
        expression = parse_expression(str(self.ums), [*names, *extra])
        for node in expression.node.walk():
            is_operator = node.kind in ("prefix", "infix") and set(node.value) <= _ARITHMETIC
            if not is_operator and node.kind not in ("number", "name", "group"):
                raise FcsValueError(
                    f"ums may hold only numbers, names and + - * / ^, not {node.text!r}. "
                    "Compute anything else as a column."
                )
        return expression

    def _extra(self, recipients: Recipients) -> pd.DataFrame:
        """The recipients' rows of `umx`: by label, or by position if it has no labels."""
        rows, index = recipients.positions, recipients.column.series.index
        if self.umx is None:
            return pd.DataFrame(index=range(len(rows)))
        extra = pd.DataFrame(self.umx)
        if len(extra) != len(index):
            raise FcsValueError(f"umx has {len(extra)} rows, but the data have {len(index)}.")
        is_labelled = not isinstance(self.umx, dict) or any(
            isinstance(column, pd.Series) for column in self.umx.values()
        )
        if is_labelled and not extra.index.equals(index):
            if not (index.is_unique and index.isin(extra.index).all()):
                raise FcsValueError("umx must have the index of the data, or be a dict of arrays.")
            extra = extra.loc[index]
        return extra.take(rows)

    def _offsets(self, recipients: Recipients) -> np.ndarray:
        names, extra = recipients.predictor_names, self._extra(recipients)
        expression = self._expression(names, extra)
        used = [name for name in expression.columns if name in names]
        table: dict[Any, Any] = {None: recipients.positions, **dict(extra.items())}
        offsets = np.empty((recipients.n_chains, recipients.n_rows))
        for chain, own in enumerate(offsets):
            if used:
                x = recipients.in_user_units(recipients.dense(chain))
                table.update({name: x[:, names.index(name)] for name in used})
            values = expression.evaluate(table)
            if not isinstance(values, np.ndarray) or not np.isfinite(values).all():
                raise FcsValueError(
                    f"ums = {self.ums!r} is not a finite number in every row to impute. The "
                    "columns of umx must be numeric and complete."
                )
            own[:] = values
        return offsets


@dataclass(frozen=True)
class MnarNorm(_Offset, Norm):
    """'norm', with the offset added to every imputation."""

    abilities = frozenset({"proper", "weights", "new rows"})
    draws_starts = False

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        return Norm.impute(self, model, recipients) + self._offsets(recipients)


@dataclass(frozen=True)
class MnarLogreg(_Offset, Logreg):
    """'logreg', with the offset added to the log odds of the second level.

    mice adds it to those of the label that is last in the alphabet, whatever the levels' order.
    """

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        offsets, levels = self._offsets(recipients), model["levels"]
        if len(levels) == 1:
            return Logreg.impute(self, model, recipients)
        # The fit takes the commoner level as its reference.
        sign = 1 if levels[0] == 0 else -1
        return draw_events(recipients, sign * recipients.scores(model["parameters"]) + offsets)


@dataclass(frozen=True)
class RandomIndicator(Method):
    """Shift the missing values by an offset that is estimated along the way (Jolani 2012).

    Each of `ri_maxit` rounds draws a second response indicator R* from a logistic model of the
    real one on x and the current y. The observed rows give y = xβ + δR* + noise, and the missing
    ones are taken to lie δ lower. The rounds mostly keep the offset that they start from. mice
    starts from random observed values, which biases it even where values are missing at random;
    here they start from 'norm'. δ is drawn along with β.

    The response model needs the recipients, so the rounds are run by `impute`.
    """

    kinds = ("numeric",)
    abilities = frozenset({"proper"})
    ri_maxit: int = 10

    def __post_init__(self) -> None:
        check_count("ri_maxit", self.ri_maxit)

    def fit(self, training: Training) -> Model:
        chains = range(training.n_chains)
        for chain in chains:
            training.log(chain, _CAUTION, warn=True)
        coefficients, sigma = draw_regression(training)
        x = [training.dense(chain) for chain in chains]
        y = training.standard_y
        unseen = unseen_effects(training, y.std())[:, 0]
        return {"y": y, "x": x, "coefficients": coefficients, "sigma": sigma, "unseen": unseen}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        values = recipients.scores(model["coefficients"])
        values += model["sigma"][:, None] * recipients.normal_noise()
        y, everyone = model["y"], range(recipients.n_chains)
        size = max(_GROUP_CELLS // ((len(y) + recipients.n_rows) * recipients.n_coefficients), 1)
        for first in everyone[::size]:
            chains = everyone[first : first + size]
            values[chains] = self._rounds(y, model["x"], values[chains], recipients, chains)
        values += recipients.scores(model["unseen"])
        return recipients.centre + recipients.scale * values

    def _rounds(
        self,
        y: np.ndarray,
        x: list[np.ndarray],
        start: np.ndarray,
        recipients: Recipients,
        chains: range,
    ) -> np.ndarray:
        """Return the imputations of some `chains`, from their (chains, rows) `start`."""
        n, rngs = len(y), [recipients.rngs[k] for k in chains]
        is_missing = recipients.column.missing[recipients.positions]
        completed = np.hstack([np.tile(y, (len(chains), 1)), start])
        design = np.array([np.hstack([x[k].T, recipients.dense(k).T]) for k in chains])
        outcomes = [
            _IndicatorRegression(y, own.T, rng) for own, rng in zip(design, rngs, strict=True)
        ]
        # Recipients that are observed stay out of the response model.
        responded = np.arange(completed.shape[1]) < n
        response = RepeatedLogit(responded, design, np.append(responded[:n], is_missing))
        for _ in range(self.ri_maxit):
            log_odds, converged = response.draw(completed, rngs)
            for k, probabilities in enumerate(expit(log_odds)):
                if not converged[k]:  # The standing caution is warning enough.
                    recipients.log(chains[k], "has a response model that did not converge")
                indicator = rngs[k].random(len(probabilities)) < probabilities
                values, delta = outcomes[k].draw(indicator[:n])
                completed[k, n:] = values + delta * (indicator[n:] - 1.0 * is_missing)
        return completed[:, n:]


class _IndicatorRegression:
    """The regression of `y` on the first rows of `x` and on an indicator that keeps changing."""

    def __init__(self, y: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> None:
        padded = np.vstack([x.T, np.zeros(len(x))]).T
        self._training, self._recipients = visit_arrays(y, padded[: len(y)], padded[len(y) :], rng)
        self._products = self._training.joint_crossproducts()

    def draw(self, indicator: np.ndarray) -> tuple[np.ndarray, float]:
        """Draw y for the other rows of `x` with the indicator at zero, and the indicator's δ."""
        training, recipients, products = self._training, self._recipients, self._products
        own = indicator * float(not indicator.all())
        sums = training.project(own[None, None])[0, 0, :-1]
        products[0, -2] = products[0, :, -2] = [*sums, own.sum(), own @ training.standard_y]
        fit = least_squares(training, products)
        coefficients, sigma = fit.draw(training)
        noise = sigma * training.rngs[0].standard_normal(recipients.n_rows)
        values = training.centre + training.scale * (recipients.scores(coefficients)[0] + noise)
        return values, training.scale * coefficients[0, -1] * fit.kept[0, -1]


@hookimpl
def fcs_methods() -> dict[str, Method]:
    return {"ri": RandomIndicator(), "mnar.norm": MnarNorm(), "mnar.logreg": MnarLogreg()}
