"""The wording of the plan's warnings."""

import pytest
from support.cases import base

import fcs


def test_a_truth_value_is_named_as_python_spells_it():
    table, _ = base()
    with pytest.warns(fcs.FcsWarning, match="never observed where 'lost' is True, so"):
        fcs.mice(
            table.assign(lost=table["y"].isna() & (table.x > 0)), method="norm", maxit=1, seed=1
        )
