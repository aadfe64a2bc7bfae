"""Columns as other programs hand them over: R's NA, far dates, and several faults at once."""

import datetime as dt
import zoneinfo

import numpy as np
import pandas as pd
import pytest

import fcs
from fcs.data.columns import read_columns

AIR = fcs.datasets.load("airquality").astype(float)


def from_r(frame):
    """The same frame, row by row in memory, with R's NA for each NaN."""
    values = np.array(frame, order="C")
    values.view("u8")[np.isnan(values)] = 0x7FF00000000007A2
    return pd.DataFrame(values, frame.index, frame.columns, copy=False)


WAYS_IN = {
    "mice": lambda data: fcs.mice(data, 2, seed=1).complete(2),
    "array": lambda data: fcs.mice(data.to_numpy(), 2, seed=1).complete(2),
    "new rows": lambda data: fcs.mice(AIR, 2, seed=1).impute(data, seed=1).complete(2),
    "rbind": lambda data: fcs.rbind(fcs.mice(AIR, 2, seed=1), data).iterate().complete(2),
    "lm": lambda data: fcs.lm("log(Ozone) ~ Solar.R * Wind")(data).coefficients,
    "predict": lambda data: fcs.lm("Temp ~ Ozone * Wind")(AIR).predict(data),
    "transformer": lambda data: fcs.MiceImputer(random_state=1).fit_transform(data.to_numpy()),
    "quickpred": fcs.quickpred,
    "little_test": lambda data: repr(fcs.little_test(data)),
    "em": lambda data: repr(fcs.em(data)),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_the_na_of_r_is_an_ordinary_missing_value(way):
    np.testing.assert_array_equal(WAYS_IN[way](from_r(AIR)), WAYS_IN[way](AIR))


def test_the_na_of_r_hides_no_extreme_of_a_long_table():
    long = pd.concat([AIR] * 300, ignore_index=True)
    found = [column.extent for column in read_columns(from_r(long))]
    assert found == list(zip(AIR.min(), AIR.max(), strict=True))


FIRST = dt.datetime(2020, 1, 1, 10, 30)
TIMES = [*(FIRST + dt.timedelta(k) for k in range(7)), None, dt.datetime(9999, 12, 31)]
FORMS = {
    "naive": lambda time: time,
    "old": lambda time: time.replace(year=1583) if time.year == 9999 else time,
    "zoned": lambda time: time.replace(tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
    "date": dt.datetime.date,
    "duration": lambda time: time - FIRST,
}


@pytest.mark.parametrize("form", FORMS)
def test_times_beyond_the_nanosecond_range(form):
    end = pd.Series([time and FORMS[form](time) for time in TIMES], dtype=object)
    data = pd.DataFrame({"x": np.random.default_rng(1).normal(size=9), "end": end})
    imp = fcs.mice(data, 2, seed=1).iterate()
    completed = imp.complete(2).end
    assert completed.drop(7).tolist() == end.drop(7).tolist()
    assert any(completed[7] == time for time in end.drop(7))


@pytest.mark.parametrize("form", FORMS)
def test_a_model_counts_far_times_in_days(form):
    end = pd.Series([FORMS[form](time) for time in TIMES if time], dtype=object)
    days = [(time - end[0]) / dt.timedelta(1) for time in end]
    fit = fcs.lm("y ~ end")(pd.DataFrame({"y": np.add(days, [1, -1] * 4), "end": end}))
    assert fit.coefficients["end"] == pytest.approx(1, abs=1e-4)


def test_all_unusable_columns_are_in_one_error():
    data = pd.DataFrame({"a": ["1", "2", "."], "fine": [1, 2, None], "b": [1, np.inf, 2]})
    with pytest.raises(fcs.FcsValueError) as caught:
        fcs.mice(data.assign(c=["<5", "6", "7"]))
    lines = str(caught.value).splitlines()
    assert sorted(line.split("'")[1] for line in lines) == ["a", "b", "c"]


@pytest.fixture(scope="module")
def runs():
    return [fcs.mice(fcs.datasets.load(n), 2, seed=k) for k, n in enumerate(["nhanes", "nhanes2"])]


def test_rbind_refuses_numbers_beside_levels(runs):
    for pair in (runs, runs[::-1], (runs[0], runs[1].data), (runs[1], runs[0].data)):
        with pytest.raises(fcs.FcsValueError, match=r"(?s)'age' holds.*'hyp' holds"):
            fcs.rbind(*pair)


@pytest.mark.parametrize("other", ["22.5", True, pd.Timestamp(2020, 1, 1)])
def test_rbind_refuses_numbers_beside_other_sorts(other, runs):
    with pytest.raises(fcs.FcsValueError, match="'bmi' holds numbers above"):
        fcs.rbind(runs[0], runs[0].data.assign(bmi=other))


def test_rbind_takes_plain_rows_of_the_same_sort(runs):
    rows = pd.DataFrame({"age": ["20-39"], "bmi": [22], "hyp": [np.nan], "chl": [None]})
    joined = fcs.rbind(runs[1], rows).complete(1)
    assert list(joined.age.cat.categories) == ["20-39", "40-59", "60-99"]
    assert joined.bmi.iloc[-1] == 22
    coded = fcs.mice(runs[0].data.astype({"age": "category"}), 2, seed=1)
    assert list(fcs.rbind(coded, runs[0].data).data.age.cat.categories) == [1, 2, 3]


def test_a_draw_past_the_year_9999_names_its_column():
    days = [dt.date(9999 if k % 2 else 2020, 12, 31) for k in range(20)] + [None] * 20
    with pytest.raises(fcs.FcsValueError, match=r"'end' got values .* give it bounds"):
        fcs.mice(pd.DataFrame({"end": days, "x": np.cos(np.arange(40))}), method="norm", seed=1)
