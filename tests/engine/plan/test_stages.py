"""A plan for new rows screens one specification twice, so no stage may change what it is given."""

import numpy as np
from support.cases import mixed

from fcs.engine.plan import specification
from fcs.engine.plan.arguments import Settings
from fcs.engine.plan.fields import Fields
from fcs.engine.plan.predictors import screen_predictors


def contents(spec):
    models = [(one, one.codes.tolist()) for one in spec.models]
    return list(spec.columns), models, dict(spec.method), dict(spec.passives), set(spec.filled)


def test_each_stage_leaves_its_argument_as_it_was():
    data = mixed().assign(one=1.0, sign=None)
    data["high"] = np.sign(data["count"]).clip(0)
    settings = Settings(
        method={"y": "", "high": "logreg", "sign": "~ ifelse(y > 0, 'up', 'down')"},
        only_if={"count": ("flag == 'yes'", 0)},
    )
    spec = specification.read_arguments(data, settings)
    for stage in (
        specification.choose_methods,
        lambda spec: specification.add_spare_models(spec, range(4)),
        specification.read_constraints,
        screen_predictors,
        Fields,
    ):
        given, before = spec, contents(spec)
        spec = stage(given)
        assert contents(given) == before
