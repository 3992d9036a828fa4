"""Run a kernel on NumPy arrays of objects, each entry of which is a whole vector of lanes.

Slices, joins and transposes then happen while tracing, and only arithmetic on lanes is left. An accelerator fuses that
into one kernel, where a thread keeps its point in registers. The same source serves JAX arrays.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def _is_unrolled(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def elementwise(fn: Callable[..., Array]) -> Callable[..., Any]:
    """`fn`, which may compare and select, for unrolled arrays too. Plain arithmetic needs no such help."""

    @wraps(fn)
    def mapped(*arrays: Any) -> Any:
        return np.frompyfunc(fn, len(arrays), 1)(*arrays) if any(map(_is_unrolled, arrays)) else fn(*arrays)

    return mapped


def apart(array: Array) -> np.ndarray:
    """An array that ends in lanes, unrolled. Its last axis then has length 1."""
    entries = np.empty(array.size // array.shape[-1], object)
    for i, row in enumerate(jnp.unstack(array.reshape(len(entries), -1))):
        entries[i] = row
    return entries.reshape(*array.shape[:-1], 1)


def together(tree: Any) -> Any:
    """The inverse of `apart`, for each unrolled array in a pytree."""
    return jax.tree.map(lambda x: jnp.stack(list(x.flat)).reshape(*x.shape[:-1], -1) if _is_unrolled(x) else x, tree)
