"""Letting a worker reuse the memory that it frees."""

import ctypes
import functools
import platform

from distributed import get_worker

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_AMPLE_BYTES = 2_000_000_000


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
