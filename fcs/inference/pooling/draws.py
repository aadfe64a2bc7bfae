"""`pool_draws`: posterior draws from each completed table, mixed into one posterior."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fcs.data.checks import as_floats, check_level
from fcs.errors import FcsValueError, listed
from fcs.inference.pooling.checks import check_several
from fcs.inference.pooling.display import Displayed
from fcs.inference.pooling.estimates import term_index
from fcs.inference.pooling.mira import as_mira
from fcs.inference.pooling.reporting import Report
from fcs.inference.pooling.rules import RUBIN, ratio
from fcs.signatures import names_keywords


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
def pool_draws(draws: Any) -> PooledDraws:
    """Mix the posterior draws of a Bayesian model fitted to each completed table.

    `draws` is a list, or the result of `with_`, that holds for each imputation a DataFrame or
    array of draws by parameters, a vector of draws, or a dict of such vectors. Longer samples
    are thinned evenly to the shortest, so that every imputation weighs the same.

    The mixture itself is too narrow unless m is large, about 100 (Zhou and Reiter 2010). Its
    `summary` allows for that, and keeps the posterior's skewness.
    """
    given = as_mira(draws)
    check_several(given.m)
    report, tables = Report(given.m), list[pd.DataFrame]()
    for k, sample in enumerate(given, 1):
        with report.imputation(k):
            table = _as_table(sample)
            terms = (tables[0] if tables else table).columns
            if odd := set(table.columns) ^ set(terms):
                raise FcsValueError(f"Not every sample has {listed(odd)}. Fit the same model.")
            tables.append(table.reindex(columns=terms))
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
