import pytest

import fcs


@pytest.mark.parametrize(
    ("name", "shape", "n_missing", "source"),
    [
        ("nhanes", (25, 4), 27, "Schafer"),
        ("nhanes2", (25, 4), 27, "Schafer"),
        ("airquality", (153, 6), 44, "New York"),
        ("whiteside", (56, 3), 0, "Whiteside"),
    ],
)
def test_tables_are_as_published(name, shape, n_missing, source):
    table = fcs.datasets.load(name)
    assert (table.shape, table.isna().sum().sum()) == (shape, n_missing)
    assert source in fcs.datasets.credit(name)


def test_levels_keep_their_order():
    assert list(fcs.datasets.load("whiteside").Insul.cat.categories) == ["Before", "After"]


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(fcs.FcsValueError, match="Did you mean 'nhanes'"):
        fcs.datasets.load("nanes")
