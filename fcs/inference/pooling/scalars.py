"""Pooling one quantity, on its own scale or a transformed one."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fcs.data.checks import as_floats
from fcs.errors import FcsValueError
from fcs.inference.pooling.checks import check_poolable
from fcs.inference.pooling.combining import as_mipo
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.rules import RUBIN, Combined, Rule
from fcs.inference.pooling.scales import scale_named
from fcs.signatures import names_keywords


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
    q: Any,
    u: Any = None,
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
    transform, values = scale_named(scale), as_floats("q", q)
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
    pooled = Rule(rule).combine(values[:, None], variances[:, None], dfcom)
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


def fisher_z(correlations: np.ndarray, n: np.ndarray) -> Combined:
    """Pool (m, k) correlations of `n` rows as Fisher's z, whose variance is 1/(n − 3)."""
    nearly_one = 1 - 1e-15
    return RUBIN.combine(np.arctanh(np.clip(correlations, -nearly_one, nearly_one)), 1 / (n - 3))


@names_keywords
def pool_r_squared(fits: Any, adjusted: bool = False) -> pd.DataFrame:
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
