"""Derivatives of a pytree in a few named arrays, in whichever mode takes fewer passes."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jppv_kernels.pointwise import uses

_AT_ONCE = 16  # passes, which bounds the memory


def _over_basis(fn: Callable[[Array], Any], size: int, dtype: Any) -> Any:
    def along(index: Array) -> Any:
        return fn((jnp.arange(size) == index).astype(dtype))

    if size <= _AT_ONCE:
        return jax.vmap(along)(jnp.arange(size))
    found = jax.lax.map(along, jnp.arange(size + -size % _AT_ONCE), batch_size=_AT_ONCE)
    return jax.tree.map(lambda x: x[:size], found)


def _forward(fn: Callable[[Array], tuple[Any, Any]], flat: Array) -> tuple[Any, Any, Any]:
    if len(flat) > _AT_ONCE:
        value, linear, other = jax.linearize(fn, flat, has_aux=True)
        return value, other, _over_basis(linear, len(flat), flat.dtype)
    pushed = jax.vmap(lambda step: jax.jvp(fn, (flat,), (step,), has_aux=True), out_axes=(None, 0, None))
    value, derivatives, other = pushed(jnp.eye(len(flat), dtype=flat.dtype))
    return value, other, derivatives


def jacobian(
    fn: Callable[[dict[str, Array]], tuple[Any, Any]], at: dict[str, Array]
) -> tuple[Any, Any, dict[str, Any]]:
    """For `fn` that returns a result and something else: both, and the result's derivative in each named array.

    A derivative has the result's axes and then the array's.
    """
    flat, unravel = ravel_pytree(at)
    traced = jax.jit(lambda flat: fn(unravel(flat)), inline=True)  # once, for its shapes and for its derivatives
    closed, (like, _) = jax.make_jaxpr(traced, return_shape=True)(flat)
    forward = len(flat) <= sum(x.size for x in jax.tree.leaves(like))
    scalars = all(x.ndim == 0 for x in at.values()) and len(at) <= _AT_ONCE
    if forward and scalars and not uses(closed.jaxpr, {"while", "scan"}):
        # One input at a time, so that whatever it does not reach has no derivative to compute. The compiler merges the
        # repeated values, which it cannot do across loops.
        passes = {
            name: jax.jvp(lambda x, name=name: fn(at | {name: x}), (x,), (jnp.ones_like(x),), has_aux=True)
            for name, x in at.items()
        }
        value, _, other = next(iter(passes.values()))
        return value, other, {name: found[1] for name, found in passes.items()}
    if forward:
        value, other, derivatives = _forward(traced, flat)
    else:
        value, back, other = jax.vjp(traced, flat, has_aux=True)
        outputs, like_value = ravel_pytree(value)
        rows = _over_basis(lambda row: back(like_value(row))[0], len(outputs), outputs.dtype)
        derivatives = jax.vmap(like_value, 1)(rows)
    found, ends = {}, dict(zip(sorted(at), accumulate(at[name].size for name in sorted(at))))
    for name, x in at.items():
        found[name] = jax.tree.map(partial(_piece, slice(ends[name] - x.size, ends[name]), x.shape), derivatives)
    return value, other, found


def _piece(rows: slice, shape: tuple[int, ...], x: Array) -> Array:
    return jnp.moveaxis(x[rows], 0, -1).reshape(x.shape[1:] + shape)


def along(derivatives: dict[str, Any], steps: dict[str, Array]) -> Any:
    """The change that these derivatives give for these steps of the arrays."""

    def change(*each: Array) -> Any:
        pairs = zip(each, steps.values())
        return sum(jnp.tensordot(x, step.astype(x.dtype), step.ndim, precision="highest") for x, step in pairs)

    return jax.tree.map(change, *(derivatives[name] for name in steps))
