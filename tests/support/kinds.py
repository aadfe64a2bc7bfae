"""A table with a column of every kind, and every kind of index."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

N = 40


def every_dtype():
    rng = np.random.default_rng(3)

    def numbers():
        return pd.Series(rng.permutation(N))

    def pick(*values):
        return pd.Series([values[k % len(values)] for k in numbers()], dtype=object)

    def days():
        return pd.Timestamp("2020-03-01") + pd.to_timedelta(numbers(), "D")

    def arrow(series, kind):
        return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(series.tolist(), kind)))

    gapped = {
        "float": numbers() / 7,
        1: (numbers() / 3).astype("float32"),
        ("a", 2): numbers().astype("Int8"),
        "class": (numbers() + 2**60).astype("UInt64"),
        "é `x`": (numbers() / 7).astype("Float64"),
        2.5: pick(True, False).astype("boolean"),
        "flags": pick(True, False),
        "text": pick("a", "a\0b", "é"),
        "string": pick("a", "b").astype("string"),
        "str": pick("a", "b").astype(str),
        "ordered": pick("lo", "hi", "mid").astype(
            pd.CategoricalDtype(["lo", "mid", "hi", "x"], True)
        ),
        "bins": pd.cut(numbers(), 2),
        pd.Timestamp("2020-01-01"): days().astype("M8[ms]"),
        "zoned": days().dt.tz_localize("America/New_York"),
        "offset": days().dt.tz_localize(datetime.timezone(datetime.timedelta(hours=5.5))),
        "dates": days().dt.date,
        "spans": days() - days(),
        "periods": days().dt.to_period("W"),
        "decimals": numbers().map(lambda k: Decimal(k) / 4),
        "arrow": arrow(numbers(), pa.int16()),
        "arrow text": arrow(pick("p", "q"), pa.large_string()),
        "arrow times": arrow(days(), pa.timestamp("us", "UTC")),
        "arrow flags": arrow(pick(True, False), pa.bool_()),
    }
    whole = {
        "sparse": (numbers() % 3).astype(pd.SparseDtype(int, 0)),
        "bool": pick(True, False).astype(bool),
        "complex": numbers() * 1j,
        "lists": numbers().map(lambda k: [k, {"k": (k,)}]),
        "uuid": numbers().map(lambda k: uuid.UUID(int=k)),
        "arrow lists": arrow(numbers().map(lambda k: [k]), pa.list_(pa.int8())),
        "intervals": pd.Series(pd.interval_range(0, N)),
    }
    parts = [s.mask(numbers() < 3) for s in gapped.values()] + list(whole.values())
    labels = pd.Index([*gapped, *whole], tupleize_cols=False, name="variable")
    data = pd.concat(parts, axis=1).set_axis(labels, axis=1)
    data.attrs = {"source": "simulated"}
    return data


def indexes(n):
    return {
        "range": pd.RangeIndex(5, 5 + 2 * n, 2, name="row"),
        "shuffled": pd.Index(np.random.default_rng(1).permutation(n)),
        "repeated": pd.Index(["a", "b", None, "a", "c"] * (n // 5)),
        "tuples": pd.Index([(k, "a") for k in range(n)], tupleize_cols=False),
        "multi": pd.MultiIndex.from_product([range(n // 5), list("vwxyz")], names=["a", 1]),
        "times": pd.date_range("2020", periods=n, freq="2D", tz="Asia/Tokyo"),
        "periods": pd.period_range("2020", periods=n, freq="M"),
        "categories": pd.CategoricalIndex(list("bacab") * (n // 5), list("cba"), True),
        "intervals": pd.interval_range(0.0, n),
        "nullable": pd.Index(pd.array([None, *range(n - 1)], "Int32")),
    }
