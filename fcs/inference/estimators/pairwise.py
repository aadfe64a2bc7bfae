"""Linear regression from pairwise covariances."""

import numpy as np
import pandas as pd

from fcs.errors import FcsValueError
from fcs.models.analysis.base import Analysis, Fit

_LEAST_EIGENVALUE = 1e-10


def pairwise_regression(model: Analysis, data: pd.DataFrame) -> Fit:
    """Regress by the covariances of each pair's complete rows, and each column's own mean.

    No sample size is right for the errors; they take that of the pair with the fewest rows.
    """
    formula = model.parse(data.columns)
    assert formula.response is not None
    design, outcome = formula.fix([data]), formula.response.value(data)
    if formula.offsets or not formula.intercept or outcome.kind not in ("numeric", "logical"):
        raise FcsValueError("It needs a numeric outcome, an intercept and no offset.")
    columns = pd.DataFrame(np.column_stack([design.matrix(data)[:, 1:], outcome.data]))
    seen = columns.notna().to_numpy(float)
    rows, means = int((seen.T @ seen).min()), columns.mean().to_numpy()
    if (df := rows - len(design.names)) < 1:
        raise FcsValueError("Two of its columns are observed together in too few rows.")
    covariance = (columns - means).cov().to_numpy()
    spread = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(spread, spread).clip(1e-300)
    if not np.linalg.eigvalsh(correlation)[0] > _LEAST_EIGENVALUE:
        raise FcsValueError("The pairwise covariance matrix is not positive definite.")
    precision = np.linalg.inv(correlation[:-1, :-1]) / np.outer(spread[:-1], spread[:-1])
    slopes = precision @ covariance[:-1, -1]
    variance = (covariance[-1, -1] - slopes @ covariance[:-1, -1]) * (rows - 1) / df
    of_slopes = np.vstack([-means[:-1], np.eye(len(slopes))])
    errors = of_slopes @ precision @ of_slopes.T / (rows - 1)
    errors[0, 0] += 1 / rows
    estimates = np.append(means[-1] - means[:-1] @ slopes, slopes)
    return Fit.from_arrays(
        model, design.names, estimates, variance * errors, df_resid=df, nobs=rows, test_df=df
    )
