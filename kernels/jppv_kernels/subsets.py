"""Subsets of the variables as bit masks. Everything here takes Python, NumPy or JAX integers."""

from typing import Any


def squeeze(mask: Any, bit: Any) -> Any:
    """Number a subset among those that lack `bit`, by closing the gap that the bit leaves."""
    return (mask >> (bit + 1) << bit) | (mask & ((1 << bit) - 1))


def spread(index: Any, bit: Any) -> Any:
    """The inverse of `squeeze`: the `index`-th subset that lacks `bit`."""
    return (index >> bit << (bit + 1)) | (index & ((1 << bit) - 1))
