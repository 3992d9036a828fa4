"""Refusal of results that cannot be had, or cannot fit."""

import os
from typing import Any

MAX_VARIABLES = 20  # for anything that lists all K 2^(K-1) terms
_SMALL = 2**28  # bytes that are not worth asking the system about


class TooLargeError(ValueError, MemoryError):
    """A result would not fit in memory. Raised before any of it is computed."""


class InvalidPointError(ValueError):
    """The model has no result at some concrete inputs."""


def require_memory(size: int, what: str, mend: str, device: Any = None) -> None:
    """Raise unless `size` bytes are free, on the host or on a device that has memory of its own."""
    if size > _SMALL:
        import psutil

        own = device and device.memory_stats()
        if size > (free := own["bytes_limit"] - own["bytes_in_use"] if own else psutil.virtual_memory().available):
            raise TooLargeError(f"{what} needs {size / 2**30:,.1f} GiB of memory; {free / 2**30:.1f} are free. {mend}")


def require_listable(k: int, mend: str) -> None:
    """Raise unless the terms of `k` variables can be listed."""
    if k > MAX_VARIABLES:
        raise TooLargeError(f"{k} variables have {k} x 2^{k - 1} terms; the limit is {MAX_VARIABLES} variables. {mend}")


def cores() -> int:
    """How many threads to spread work over: one for each core that this process may use, up to 16."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)
