"""`predict_mi`: predictions pooled over the imputations."""

from typing import Any

import numpy as np
import pandas as pd

from fcs.data.checks import check_choice
from fcs.data.foreign import is_table
from fcs.errors import FcsTypeError, FcsValueError
from fcs.inference.pooling.checks import check_several, chosen_dfcom
from fcs.inference.pooling.estimates import Estimates
from fcs.inference.pooling.imputations import as_imputations, original
from fcs.inference.pooling.mira import as_mira
from fcs.inference.pooling.reporting import Report
from fcs.inference.pooling.rules import RUBIN
from fcs.inference.pooling.scales import scale_named
from fcs.models.analysis.degrees_of_freedom import harmonic_mean
from fcs.signatures import names_keywords


@names_keywords
def predict_mi(
    fits: Any,
    newdata: Any,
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
    transform, estimates = scale_named(scale), as_mira(fits).estimates()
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
    index, report = original(source).index, Report(m)
    predicted = np.empty((2, m, len(index)))
    for k, one in enumerate(estimates, 1):
        if one.predict is None:
            raise FcsTypeError("predict_mi() takes linear and generalised linear fits.")
        with report.imputation(k):
            table = source.complete(k)
            if not table.index.equals(index):
                raise FcsValueError("Every table of newdata must have the same rows, in order.")
            predicted[:, k - 1] = one.predict(table, type)
    report.warn()
    return index, predicted[0], predicted[1]


def _residual_variances(estimates: list[Estimates]) -> np.ndarray:
    if any("sigma" not in one.figures for one in estimates):
        raise FcsValueError("Prediction intervals need a linear model. Use interval='confidence'.")
    return np.array([[one.figures["sigma"] ** 2] for one in estimates])
