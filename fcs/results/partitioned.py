"""Telling Dask frames and their imputations from others, without importing Dask."""

import sys
from typing import Any


def is_dask_frame(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


def is_partitioned(given: Any) -> bool:
    """Whether `given` holds the imputations of a Dask frame."""
    module = sys.modules.get("fcs.results.partitioned_mids")
    return isinstance(given, getattr(module, "PartitionedMids", ()))


def not_on_partitions(what: str) -> str:
    return (
        f"{what} is not available on the imputations of a Dask frame, whose rows stay on the "
        "cluster. Use complete, or with_ and fcs.lm or fcs.glm."
    )
