"""Pure tasks on Dask, one a partition, and sums over them in a fixed order."""

import ctypes
import functools
import operator
import platform
from collections.abc import Callable, Sequence
from typing import Any

from distributed import Client, Future, get_worker

from fcs.engine.executors import packed, unpacked
from fcs.threads import single_threaded_blas

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_AMPLE_BYTES = 2_000_000_000
FAN_IN = 16
"""The most partitions' messages that any task, or the client, reads at once."""


def _call(job: bytes, *inputs: Any) -> Any:
    keep_freed_memory()
    with single_threaded_blas():
        return unpacked(job)(*inputs)


def each(
    client: Client, name: str, job: Callable[..., Any], *inputs: Sequence[Any]
) -> list[Future]:
    """Like `map`. The job is pickled here, so that the scheduler handles only its bytes."""
    call = functools.partial(_call, packed(job))
    return client.map(call, *inputs, key=f"fcs_{name}", pure=False)


def picked(client: Client, pairs: Sequence[Future], at: int) -> list[Future]:
    """One item of each result, so that the rest need not travel."""
    return each(client, "pick", operator.itemgetter(at), pairs)


def grouped(items: Sequence[Any], size: int = FAN_IN) -> list[list[Any]]:
    return [list(items[first : first + size]) for first in range(0, len(items), size)]


def merged(client: Client, answers: Sequence[Future], merge: Callable[[list[Any]], Any]) -> Any:
    """Merge answers up a tree whose shape follows from their number alone. None is no answer."""
    job = functools.partial(_merge_given, merge)
    while len(answers) > FAN_IN:
        answers = each(client, "merge", job, grouped(answers))
    return job(client.gather(list(answers)))


def _merge_given(merge: Callable[[list[Any]], Any], answers: list[Any]) -> Any:
    given = [answer for answer in answers if answer is not None]
    return merge(given) if given else None


@functools.cache
def keep_freed_memory() -> None:
    """Let glibc keep up to 256 MB, on a worker with room for that; see mallopt(3).

    Dask's nanny has it return every block past 128 kB at once. Faulting those pages in again makes
    a step take half as long again.
    """
    limit = get_worker().memory_manager.memory_limit
    if platform.libc_ver()[0] == "glibc" and (limit or _AMPLE_BYTES) >= _AMPLE_BYTES:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 256 << 20)
