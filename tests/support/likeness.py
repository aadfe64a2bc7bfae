"""Whether two runs agree bit for bit."""

import pandas as pd


def assert_same(ours, theirs):
    assert (ours.m, ours.iteration, ours.seed) == (theirs.m, theirs.iteration, theirs.seed)
    pairs = [(ours.complete(k), theirs.complete(k)) for k in range(ours.m + 1)]
    for name in ("chain_mean", "chain_var", "logged_events", "predictor_matrix", "where"):
        pairs.append((getattr(ours, name), getattr(theirs, name)))
    for one, other in pairs:
        pd.testing.assert_frame_equal(one, other, check_exact=True)
