"""A plan over part of its own frame must see the numbers that the whole plan sees."""

import numpy as np
from support.cases import mixed

from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.build import build_plan
from fcs.engine.plan.rebasing import Rebaser
from fcs.engine.scheduler import ChainState, run_sweeps
from fcs.results.running import engine_for


def test_a_part_keeps_the_encodings_of_the_whole_and_can_be_run():
    data = mixed()
    settings = Settings(formulas=["y ~ ns(x, 3) + poly(count, 2):flag", "kind ~ x"])
    first = build_plan(data, settings, for_new_rows=True)
    rebaser, part = Rebaser(first, completed=None, m=1), data[100:250]
    plan = rebaser.over(part, {at: rebaser.read(at, part.iloc[:, at]) for at in rebaser.needed})
    assert plan.fields.keys() == first.fields.keys()
    for slot, whole in first.fields.items():
        assert np.allclose(plan.fields[slot].values, whole.values[100:250], equal_nan=True)
        assert plan.fields[slot].centre_and_scale == whole.centre_and_scale
    ((_, cells),) = run_sweeps(engine_for(1), plan, ChainState(1, [{}]), 1).cells[1]
    assert cells.shape == (1, part["y"].isna().sum())
    assert np.isin(cells, part["y"]).all()
