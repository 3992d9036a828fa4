"""Control over what `jax.vmap` does to a kernel."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


def batch_last(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a kernel whose arrays all end in one axis of lanes into a kernel for a single point.

    Every enclosing `vmap` folds its axis into the lanes. Left alone, `vmap` would put that axis first, and the
    innermost loops would run over axes too short to vectorise.
    """
    folded = custom_vmap(kernel)

    @folded.def_vmap
    def _fold(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        def fold(array: Array, mapped: bool) -> Array:
            array = jnp.moveaxis(array if mapped else jnp.broadcast_to(array, (size, *array.shape)), 0, -2)
            return array.reshape(*array.shape[:-2], -1)

        out = folded(*map(fold, arrays, batched))
        out = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], size, -1), -2, 0), out)
        return out, jax.tree.map(lambda _: True, out)

    def single(run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: jax.tree.map(lambda x: x[..., 0], run(*(array[..., None] for array in arrays)))

    # `custom_vmap` cannot be transposed, so derivatives go through the kernel as it is written.
    point = jax.custom_jvp(wraps(kernel)(single(folded)))
    point.defjvp(lambda primals, tangents: jax.jvp(single(kernel), primals, tangents))
    return point


@custom_vmap
def greatest(count: Array) -> Array:
    """The maximum over every enclosing `vmap`: a trip count that a whole batch can share."""
    return count


@greatest.def_vmap
def _greatest(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return greatest(count.max(0) if batched[0] else count), False
