"""Pooling what is not a table of coefficients: one number, R², predictions and posterior draws."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from fcs.data.arguments import TableLike, as_floats, check_choice, check_level
from fcs.data.frames import is_table
from fcs.errors import FcsTypeError, FcsValueError, listed, names_keywords
from fcs.inference.pooling.combining import FitsOrPooled, as_mipo
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.estimates import Estimates, term_index
from fcs.inference.pooling.mira import (
    Fits,
    ImputationsLike,
    Mira,
    as_imputations,
    as_mira,
    incomplete_data,
    map_imputations,
)
from fcs.inference.pooling.rules import (
    RUBIN,
    PooledFigures,
    PoolingRule,
    check_poolable,
    check_several,
    chosen_dfcom,
    ratio,
)
from fcs.models.analysis.degrees_of_freedom import harmonic_mean

Elementwise = Callable[[np.ndarray], np.ndarray]


class Transformation(NamedTuple):
    """A transformation, its inverse and its derivative, on the open interval (low, high)."""

    forward: Elementwise
    inverse: Elementwise
    slope: Elementwise
    low: float
    high: float

    def onto(self, estimates: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Transform estimates, and their variances by the delta method."""
        outside = (estimates <= self.low) | (estimates >= self.high)
        if outside.any():
            raise FcsValueError(
                f"This scale needs estimates strictly between {self.low:g} and {self.high:g}, but "
                f"imputation {np.argwhere(outside)[0, 0] + 1} gives {estimates[outside][0]:g}. "
                "Use scale='identity'."
            )
        return self.forward(estimates), variances * self.slope(estimates) ** 2


_SCALES = {
    "identity": Transformation(np.positive, np.positive, np.ones_like, -np.inf, np.inf),
    "log": Transformation(np.log, np.exp, np.reciprocal, 0, np.inf),
    "logit": Transformation(special.logit, special.expit, lambda p: 1 / (p * (1 - p)), 0, 1),
    "fisher_z": Transformation(np.arctanh, np.tanh, lambda r: 1 / (1 - r**2), -1, 1),
}


def _scale_named(name: str) -> Transformation:
    """Return the scale "identity", "log", "logit" or "fisher_z"."""
    check_choice("scale", name, _SCALES)
    return _SCALES[name]


@dataclass(frozen=True, eq=False, repr=False)
class PooledScalar(Displayed):
    """What `pool_scalar` returns.

    `estimate`, `std_error` (by the delta method), `conf_low` and `conf_high` are in the
    quantity's own units. The rest are the figures of R's ``pool.scalar``, on the `scale` of the
    pooling; `p_value` tests 0 on that scale.
    """

    m: int
    qhat: np.ndarray
    u: np.ndarray
    qbar: float
    ubar: float
    b: float
    t: float
    df: float
    r: float
    fmi: float
    scale: str
    estimate: float
    std_error: float
    p_value: float
    conf_low: float
    conf_high: float

    def _display(self) -> tuple[str, pd.DataFrame]:
        names = ("estimate", "std_error", "df", "p_value", "conf_low", "conf_high", "fmi")
        row = {name.replace("_", "."): getattr(self, name) for name in names}
        return f"{self.m} estimates pooled on the {self.scale} scale", pd.DataFrame(row, [""])


@names_keywords
def pool_scalar(
    q: ArrayLike | Mira,
    u: ArrayLike | Mira | None = None,
    n: float = np.inf,
    k: int = 1,
    rule: str = "rubin1987",
    scale: str = "identity",
    conf_level: float = 0.95,
) -> PooledScalar:
    """Pool m estimates of one quantity.

    Parameters
    ----------
    q, u
        The estimates and their variances (not standard errors), both in the quantity's own
        units. For correlations on the scale "fisher_z", `u` may be left out if `n` is given:
        the variance of z is then 1/(n − 3), and its distribution normal.
    n, k
        The sample size and the number of parameters; dfcom is n − k.
    rule
        "rubin1987", or "reiter2003" for partially synthetic data (R's ``pool.scalar.syn``).
    scale
        "identity", "log" for positive quantities, "logit" for probabilities or "fisher_z" for
        correlations. Variances are carried there by the delta method.
    """
    if not all(isinstance(number, Real) for number in (n, k)) or not n - k >= 1:
        raise FcsValueError(f"n and k must be numbers with n - k at least 1, not {n!r} and {k!r}.")
    transform, values = _scale_named(scale), as_floats("q", q)
    if u is None and not (scale == "fisher_z" and 3 < n < np.inf):
        raise FcsValueError(
            "pool_scalar() needs the variances u. Only scale='fisher_z' with an n above 3 does not."
        )
    variances = as_floats("u", np.zeros_like(values) if u is None else u)
    if values.ndim != 1 or variances.shape != values.shape:
        raise FcsValueError(
            "q and u must each hold one number for every imputation, but their shapes are "
            f"{values.shape} and {variances.shape}."
        )
    values, variances = transform.onto(values, variances)
    dfcom = float(n - k)
    if u is None:
        variances, dfcom = np.full_like(values, 1 / (n - 3)), np.inf
    check_poolable(["q"], values[:, None], variances[:, None])
    pooled = PoolingRule(rule).combine(values[:, None], variances[:, None], dfcom)
    estimate = transform.inverse(pooled.qbar)
    with np.errstate(over="ignore"):
        low, high = map(transform.inverse, pooled.limits(conf_level))
    figures = {
        **{name: getattr(pooled, name) for name in ("qbar", "ubar", "b", "t", "df", "fmi")},
        "r": pooled.riv,
        "estimate": estimate,
        "std_error": pooled.std_error / transform.slope(estimate),
        "p_value": pooled.p_value,
        "conf_low": low,
        "conf_high": high,
    }
    numbers = {name: figure.item() for name, figure in figures.items()}
    return PooledScalar(pooled.m, values, variances, scale=scale, **numbers)


def fisher_z(correlations: np.ndarray, n: np.ndarray) -> PooledFigures:
    """Pool (m, k) correlations of `n` rows as Fisher's z, whose variance is 1/(n − 3)."""
    nearly_one = 1 - 1e-15
    return RUBIN.combine(np.arctanh(np.clip(correlations, -nearly_one, nearly_one)), 1 / (n - 3))


@names_keywords
def pool_r_squared(fits: FitsOrPooled, adjusted: bool = False) -> pd.DataFrame:
    """Pool the R² of linear models through Fisher's z of its root (Harel 2009).

    Returns one row with ``est``, ``lo 95``, ``hi 95`` and ``fmi``. mice squares a negative lower
    limit of the root; here that limit is 0, or keeps its sign for the adjusted R².
    """
    glanced = as_mipo(fits).glanced
    name = "adj.r.squared" if adjusted else "r.squared"
    if name not in glanced or not (glanced["nobs"].to_numpy() > 3).all():
        raise FcsValueError("R² is pooled for linear models of over 3 rows, such as fcs.lm() fits.")
    squares, n = (glanced[one].to_numpy()[:, None] for one in (name, "nobs"))
    pooled = fisher_z(np.sign(squares) * np.sqrt(np.abs(squares)), n)
    roots = np.tanh(pooled.qbar + np.array([0, -1.96, 1.96]) * pooled.std_error)
    signed = np.maximum(roots * np.abs(roots), -np.inf if adjusted else 0)
    columns = ["est", "lo 95", "hi 95", "fmi"]
    return pd.DataFrame([[*signed, *pooled.fmi]], ["adj R^2" if adjusted else "R^2"], columns)


@names_keywords
def predict_mi(
    fits: Fits,
    newdata: TableLike | ImputationsLike,
    pool: bool = True,
    se_fit: bool = False,
    interval: str = "none",
    level: float = 0.95,
    type: str = "link",
    scale: str = "identity",
    dfcom: float | None = None,
) -> pd.DataFrame:
    """Predict from each linear or generalised linear fit, and pool each row by Rubin's rules.

    Parameters
    ----------
    newdata
        One DataFrame, or one for each imputation: a list or a `Mids`.
    pool
        If false, return every imputation's ``fit`` and ``se.fit``, indexed by ``.imp`` first.
    se_fit
        Add ``se.fit``, the standard error of the predicted mean.
    interval, level
        "confidence" or "prediction" adds ``lwr`` and ``upr``. A prediction interval, for
        linear models, adds the residual variance to the variance within imputations.
    type
        "link" or "response".
    scale
        The scale of the pooling, as in `pool_scalar`. With "logit", the limits of predicted
        probabilities stay between 0 and 1.
    dfcom
        The complete-data degrees of freedom. By default the fits' own, and for clustered fits
        the least among their terms. mice takes them as infinite.

    Returns a DataFrame with the index of `newdata` and a column ``fit``. A row that lacks a
    predictor gives NaN.
    """
    check_choice("interval", interval, ("none", "confidence", "prediction"))
    check_choice("type", type, ("link", "response"))
    transform, estimates = _scale_named(scale), as_mira(fits).estimates()
    check_several(len(estimates))
    index, values, errors = _predictions(estimates, newdata, type)
    if not pool:
        if interval != "none":
            raise FcsValueError("Intervals are given for pooled predictions. Use pool=True.")
        each = [
            pd.DataFrame({"fit": v, "se.fit": e}, index)
            for v, e in zip(values, errors, strict=True)
        ]
        return pd.concat(dict(enumerate(each, 1)), names=[".imp"])
    dfcom = chosen_dfcom(dfcom, _least_df(estimates))
    pooled = RUBIN.combine(*transform.onto(values, errors**2), dfcom)
    table = {"fit": transform.inverse(pooled.qbar)}
    if se_fit:
        table["se.fit"] = pooled.std_error / transform.slope(table["fit"])
    if interval == "prediction":
        variances = errors**2 + _residual_variances(estimates)
        pooled = RUBIN.combine(*transform.onto(values, variances), dfcom)
    if interval != "none":
        table["lwr"], table["upr"] = map(transform.inverse, pooled.limits(level))
    return pd.DataFrame(table, index)


def _least_df(estimates: list[Estimates]) -> float:
    estimable = [one.df_by_term().values()[one.coefficients.notna()] for one in estimates]
    return float(harmonic_mean([df.min(initial=np.inf) for df in estimable]))


def _predictions(
    estimates: list[Estimates], newdata: Any, type: str
) -> tuple[pd.Index, np.ndarray, np.ndarray]:
    """Return the rows' index, and the (m, rows) predictions and standard errors."""
    m = len(estimates)
    source = as_imputations([newdata] * m if is_table(newdata) else newdata)
    if source.m != m:
        raise FcsValueError(f"There are {m} fits but {source.m} tables. Give one table, or {m}.")
    index = incomplete_data(source).index
    predictors = [one.predict for one in estimates if one.predict is not None]
    if len(predictors) < m:
        raise FcsTypeError("predict_mi() takes linear and generalised linear fits.")
    predicted = np.empty((2, m, len(index)))

    def predict(k: int) -> None:
        table = source.complete(k)
        if not table.index.equals(index):
            raise FcsValueError("Every table of newdata must have the same rows, in order.")
        predicted[:, k - 1] = predictors[k - 1](table, type)

    map_imputations(predict, m)
    return index, predicted[0], predicted[1]


def _residual_variances(estimates: list[Estimates]) -> np.ndarray:
    if any("sigma" not in one.figures for one in estimates):
        raise FcsValueError("Prediction intervals need a linear model. Use interval='confidence'.")
    return np.array([[one.figures["sigma"] ** 2] for one in estimates])


@dataclass(frozen=True, eq=False, repr=False)
class PooledDraws(Displayed):
    """The mixture: `draws` has a column for each parameter, indexed by ``.imp`` and ``draw``."""

    m: int
    draws: pd.DataFrame

    @names_keywords
    def summary(self, conf_level: float = 0.95) -> pd.DataFrame:
        """Return the posterior mean, SD, median and central interval of each parameter.

        The columns are estimate, std.error, median, conf.low, conf.high and mc.error, the Monte
        Carlo error of the estimate. A mixture of few imputations is too narrow, so the SD and
        the quantiles' distances from the median are stretched to agree with Rubin's rules.
        """
        check_level("conf_level", conf_level)
        values = self.draws.to_numpy()
        samples = values.reshape(self.m, -1, values.shape[1])
        pooled = RUBIN.combine(samples.mean(axis=1), samples.var(axis=1))
        shares = [0.5, (1 - conf_level) / 2, (1 + conf_level) / 2]
        median, low, high = np.quantile(values, shares, axis=0)
        margin = pooled.quantile(conf_level) * pooled.std_error
        stretch = ratio(margin, special.ndtri(shares[2]) * values.std(axis=0))
        low, high = (median + stretch * (limit - median) for limit in (low, high))
        table = {"estimate": pooled.qbar, "std.error": pooled.std_error}
        table |= {"median": median, "conf.low": low, "conf.high": high}
        table["mc.error"] = np.sqrt(pooled.b / self.m)
        return pd.DataFrame(table, self.draws.columns)

    def _display(self) -> tuple[str, pd.DataFrame]:
        return f"{len(self.draws)} posterior draws from {self.m} imputations", self.summary()


@names_keywords
def pool_draws(draws: Iterable[pd.DataFrame | ArrayLike | Mapping[str, ArrayLike]]) -> PooledDraws:
    """Mix the posterior draws of a Bayesian model fitted to each completed table.

    `draws` is a list, or the result of `with_`, that holds for each imputation a DataFrame or
    array of draws by parameters, a vector of draws, or a dict of such vectors. Longer samples
    are thinned evenly to the shortest, so that every imputation weighs the same.

    The mixture itself is too narrow unless m is large, about 100 (Zhou and Reiter 2010). Its
    `summary` allows for that, and keeps the posterior's skewness.
    """
    given = as_mira(draws)
    check_several(given.m)
    tables = map_imputations(lambda k: _as_table(given.getfit(k)), given.m)
    terms = tables[0].columns
    for k, table in enumerate(tables, 1):
        if odd := set(table.columns) ^ set(terms):
            raise FcsValueError(
                f"Imputation {k} of {given.m}: Not every sample has {listed(odd)}. "
                "Fit the same model."
            )
    tables = [table.reindex(columns=terms) for table in tables]
    size = min(map(len, tables))
    thinned = [table.to_numpy()[np.arange(size) * len(table) // size] for table in tables]
    index = pd.MultiIndex.from_product([range(1, given.m + 1), range(size)], names=[".imp", "draw"])
    return PooledDraws(given.m, pd.DataFrame(np.concatenate(thinned), index, terms))


def _as_table(sample: Any) -> pd.DataFrame:
    if isinstance(sample, pd.Series):
        sample = sample.to_frame()
    terms = list(sample) if isinstance(sample, pd.DataFrame | Mapping) else None
    if isinstance(sample, Mapping):
        values = as_floats("Draws, of one length for every parameter,", list(sample.values())).T
    else:
        values = as_floats("Draws", sample)
    if values.ndim == 1 and terms is None:
        values = values[:, None]
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        raise FcsValueError(
            "Draws must be finite, a row for each draw and a column for each parameter; these "
            f"have shape {values.shape}. Put several chains below one another."
        )
    return pd.DataFrame(values, columns=term_index(terms or range(values.shape[1])))
