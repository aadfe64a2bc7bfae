"""Tables with the same columns, one after another in a Parquet file."""

import json
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from fcs.errors import FcsValueError

# Parquet itself keeps the levels only of categories that are text.
_LEVELS = b"fcs.levels"


def write(table: Callable[[int], pd.DataFrame], count: int, path: Path) -> None:
    """Write `count` tables; table 0 may be all gaps in a column that the rest fill."""
    levels = {
        name: [dtype.categories.tolist(), bool(dtype.ordered)]
        for name, dtype in table(1).dtypes.items()
        if isinstance(dtype, pd.CategoricalDtype)
    }

    def converted(number: int, schema: pa.Schema | None = None) -> pa.Table:
        return pa.Table.from_pandas(table(number), schema, preserve_index=False)

    try:
        schemas = [converted(number).schema for number in (1, 0)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        schema = schema.with_metadata({**schema.metadata, _LEVELS: json.dumps(levels)})
        with parquet.ParquetWriter(path, schema) as writer:
            for number in range(count):
                writer.write_table(converted(number, schema))
    except pa.ArrowException as error:
        raise FcsValueError(f"The data does not fit a Parquet file: {error}") from None


def read(path: Path) -> pd.DataFrame:
    try:
        with parquet.ParquetFile(path) as file:
            table = file.read()
    except pa.ArrowException as error:
        raise FcsValueError(f"{str(path)!r} cannot be read: {error}") from None
    levels = json.loads((table.schema.metadata or {}).get(_LEVELS, "{}"))
    frame = table.to_pandas(integer_object_nulls=True)
    for name in frame.columns.intersection(list(levels)):
        frame[name] = frame[name].astype(object).astype(pd.CategoricalDtype(*levels[name]))
    return frame
