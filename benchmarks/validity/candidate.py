"""A trial of how well matching can cover while it returns only observed values."""

from dataclasses import dataclass

import numpy as np

from fcs.kit import Method, Model, Recipients, Training, draw_regression, least_squares


def _nearest(ordered: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Return where each value's window of the `size` nearest in `ordered` starts."""
    return np.searchsorted((ordered[:-size] + ordered[size:]) / 2, values)


@dataclass(frozen=True)
class ResampledPmm(Method):
    """Type 1 matching among a bootstrap sample of the donors, corrected for the match's gap.

    The donor's value moves by the difference of the two predictions, and then to the nearest
    observed value.
    """

    kinds = ("numeric",)
    donors: int = 5

    def fit(self, training: Training) -> Model:
        fit = least_squares(training)
        drawn = draw_regression(training, fit)[0]
        return {"y": training.y, "scores": training.scores(fit.coefficients), "drawn": drawn}

    def impute(self, model: Model, recipients: Recipients) -> np.ndarray:
        y, observed = model["y"], np.sort(model["y"])
        wanted, imputed = recipients.scores(model["drawn"]), []
        for scores, own, rng in zip(model["scores"], wanted, recipients.rngs, strict=True):
            pool = rng.integers(len(y), size=len(y))
            pool = pool[np.argsort(scores[pool])]
            places = _nearest(scores[pool], own, self.donors)
            chosen = pool[places + rng.integers(self.donors, size=len(own))]
            moved = y[chosen] + recipients.scale * (own - scores[chosen])
            imputed.append(observed[_nearest(observed, moved, 1)])
        return np.array(imputed)
