"""Keeping a kernel's innermost loops long: over a batch, and not over its short axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


def batch_last(kernel: Callable[..., Any], derivative: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Turn a kernel whose arrays all end in one axis of lanes into a kernel for a single point.

    Every enclosing `vmap` folds its axis into the lanes. Left alone, `vmap` would put that axis first, and the
    innermost loops would run over axes too short to vectorise. `derivative` is a kernel with the same values, to
    differentiate in its place.
    """

    def single(*arrays: Array, kernel: Callable[..., Any] = kernel) -> Any:
        return jax.tree.map(lambda x: x[..., 0], kernel(*(array[..., None] for array in arrays)))

    point, lanes = (
        custom_vmap(lambda *arrays: single(*arrays)),
        custom_vmap(lambda *arrays: kernel(*map(_stored, arrays))),
    )

    @point.def_vmap
    def _first(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        out = lanes(*(jnp.moveaxis(x, 0, -1) for x in _all_mapped(size, batched, arrays)))
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), out), jax.tree.map(lambda _: True, out)

    @lanes.def_vmap
    def _further(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        out = lanes(*(jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1) for x in _all_mapped(size, batched, arrays)))
        out = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], size, -1), -2, 0), out)
        return out, jax.tree.map(lambda _: True, out)

    # `custom_vmap` cannot be transposed, so derivatives go through the kernel as it is written.
    differentiable = jax.custom_jvp(lambda *arrays: point(*arrays))
    differentiable.defjvp(
        lambda primals, tangents: jax.jvp(partial(single, kernel=derivative or kernel), primals, tangents)
    )
    return differentiable


def _all_mapped(size: int, batched: list[bool], arrays: tuple[Array, ...]) -> list[Array]:
    return [x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in zip(arrays, batched)]


def _stored(array: Array) -> Array:
    """The same array, computed once in this layout.

    XLA would otherwise fuse whatever made it, with the transposition, into each of its many readers. It drops
    barriers before it fuses, but it does not copy a gather.
    """
    flat = array.reshape(-1, array.shape[-1])
    rows = jax.lax.optimization_barrier(jnp.arange(len(flat)))
    return flat.at[rows].get(mode="promise_in_bounds").reshape(array.shape)


@custom_vmap
def greatest(count: Array) -> Array:
    """The maximum over every enclosing `vmap`: a trip count that a whole batch can share."""
    return count


@greatest.def_vmap
def _greatest(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return greatest(count.max(0) if batched[0] else count), False


def add_up(values: Array, axis: int = 0) -> Array:
    """The sum over an axis. XLA's reductions over a short axis are slow on a CPU, so those are unrolled."""
    if values.shape[axis] > 32:
        return values.sum(axis=axis)
    first, *rest = jnp.unstack(values, axis=axis)
    return sum(rest, first)
