"""Draws of parameters from several chains, and their summary."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fcs.data.checks import check_level
from fcs.inference.pooling.display import Displayed, Table
from fcs.models.mixing import effective_size, rhat
from fcs.signatures import names_keywords


class Posterior(Displayed):
    """The (chains, draws, parameters) `values` that a sampler kept."""

    def __init__(self, title: str, values: np.ndarray, names: Sequence[str]) -> None:
        self._title, self._values, self._names = title, values, pd.Index(names, name="term")

    @property
    def draws(self) -> pd.DataFrame:
        """A row for each chain and draw, and a column for each parameter."""
        numbers = [range(1, size + 1) for size in self._values.shape[:2]]
        index = pd.MultiIndex.from_product(numbers, names=["chain", "draw"])
        return pd.DataFrame(self._values.reshape(len(index), -1), index, self._names, copy=True)

    @names_keywords
    def summary(self, conf_int: bool = True, conf_level: float = 0.95) -> pd.DataFrame:
        """Return the posterior mean as estimate, the SD as std.error, quantiles, rhat and ess.

        conf.low and conf.high are the equal-tailed credible limits.
        """
        check_level("conf_level", conf_level)
        draws = self.draws
        table = {"estimate": draws.mean(), "std.error": draws.std()}
        shares = {
            "conf.low": 0.5 - conf_level / 2,
            "median": 0.5,
            "conf.high": 0.5 + conf_level / 2,
        }
        for name in shares if conf_int else ["median"]:
            table[name] = np.quantile(draws.to_numpy(), shares[name], axis=0)
        table |= {"rhat": rhat(self._values), "ess": effective_size(self._values)}
        return Table(table, self._names)

    def _display(self) -> tuple[str, pd.DataFrame]:
        chains, draws = self._values.shape[:2]
        return f"{self._title}: {chains} chains of {draws:,} draws", self.summary()
