"""Point predictions for matching methods, whose own draws are too noisy to average."""

import numpy as np

from fcs.kit import Method, Model, Recipients, Training, standardised

_PENALTIES = np.logspace(-6, 2, 17)
_MOST_QUADRATIC = 8
_MOST_ROWS = 20_000
_TAILS = 0.005, 0.995


class RidgeMean(Method):
    """Ridge regression, with squares and products of the strongest predictors where they help.

    Both penalties minimise the leave-one-out error. The products' factors are clipped at the edge
    of the training rows, and like a donor's value the prediction stays within the observed range.
    """

    def fit_mean(self, training: Training) -> Model:
        weights = training.sampling_weights
        weights = np.ones(training.n_rows) if weights is None else weights
        y = training.standard_y
        chains = [_fit(training.dense(k), y, weights) for k in range(training.n_chains)]
        lines = np.array([chain.pop("line") for chain in chains])
        return {"lines": lines, "quadratics": chains, "range": (training.y.min(), training.y.max())}

    def predict_mean(self, model: Model, recipients: Recipients) -> np.ndarray:
        means = recipients.scores(model["lines"])
        for chain, quadratic in enumerate(model["quadratics"]):
            if quadratic:
                z = _clipped(recipients.dense(chain), quadratic)
                means[chain] += (z @ quadratic["form"] * z).sum(axis=1)
        return np.clip(recipients.centre + recipients.scale * means, *model["range"])


def _clipped(x: np.ndarray, quadratic: Model) -> np.ndarray:
    inside = x[:, quadratic["columns"]].clip(*quadratic["edges"])
    return (inside - quadratic["mean"]) / quadratic["spread"]


def _fit(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Model:
    """Return one chain's intercept and slopes, with the quadratic form of any products."""
    line = _ridge(x, y, weights)[0]
    stride = slice(None, None, 1 + len(y) // _MOST_ROWS)
    x, y, weights = x[stride], y[stride], weights[stride]
    if len(y) < 2 * x.shape[1] + _MOST_QUADRATIC or not x.shape[1]:
        return {"line": line}
    mean, spread = standardised(x)
    columns = np.argsort(-np.abs(line[1:]) * spread, kind="stable")[:_MOST_QUADRATIC]
    quadratic = {"columns": columns, "mean": mean[columns], "spread": spread[columns]}
    quadratic["edges"] = np.quantile(x[:, columns], _TAILS, axis=0)
    z, (left, right) = _clipped(x, quadratic), np.triu_indices(len(columns))
    design, products = np.column_stack([np.ones(len(x)), x]), z[:, left] * z[:, right]
    # What a line can say of the products is left to the line.
    straight = np.linalg.lstsq(design, products)[0]
    curve, gains = _ridge(products - design @ straight, y - design @ line, weights, scale=False)
    if gains.mean() <= gains.std() / np.sqrt(len(gains)) / 2:
        return {"line": line}
    line -= straight @ curve[1:]
    line[0] += curve[0]
    quadratic["form"] = np.zeros((len(columns), len(columns)))
    quadratic["form"][left, right] = curve[1:]
    return quadratic | {"line": line}


def _ridge(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, scale: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the intercept and slopes, and how much less each row errs, left out, than the mean."""
    shares = weights / weights.sum()
    centre, level, roots = shares @ x, shares @ y, np.sqrt(shares)
    spread = standardised(x)[1] if scale else 1.0
    x, y = (x - centre) / spread * roots[:, None], (y - level) * roots
    values, axes = np.linalg.eigh(x.T @ x)
    rotated, shrinking = x @ axes, 1 / (np.maximum(values, 0)[:, None] + _PENALTIES)
    slopes = (y @ rotated)[:, None] * shrinking
    room = np.maximum(1 - shares, 1e-12)
    left = np.maximum(room[:, None] - rotated**2 @ shrinking, 1e-12)
    errors = ((y[:, None] - rotated @ slopes) / left) ** 2
    best = errors.sum(axis=0).argmin()
    chosen = axes @ slopes[:, best] / spread
    return np.append(level - centre @ chosen, chosen), (y / room) ** 2 - errors[:, best]
