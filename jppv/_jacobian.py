"""Derivatives of a pytree in a few named arrays, in whichever mode takes fewer passes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

_AT_ONCE = 16  # passes, which bounds the memory


def _over_basis(fn: Callable[[Array], Any], size: int, dtype: Any) -> Any:
    def along(index: Array) -> Any:
        return fn((jnp.arange(size) == index).astype(dtype))

    if size <= _AT_ONCE:
        return jax.vmap(along)(jnp.arange(size))
    found = jax.lax.map(along, jnp.arange(size + -size % _AT_ONCE), batch_size=_AT_ONCE)
    return jax.tree.map(lambda x: x[:size], found)


def jacobian(
    fn: Callable[[dict[str, Array]], tuple[Any, Any]], at: dict[str, Array]
) -> tuple[Any, Any, dict[str, Any]]:
    """For `fn` that returns a result and something else: both, and the result's derivative in each named array.

    A derivative has the result's axes and then the array's.
    """
    flat, unravel = ravel_pytree(at)
    value, linear, other = jax.linearize(lambda flat: fn(unravel(flat)), flat, has_aux=True)
    outputs, like_value = ravel_pytree(value)
    if len(flat) <= len(outputs):
        slopes = _over_basis(linear, len(flat), flat.dtype)
    else:
        transposed = jax.linear_transpose(linear, flat)
        rows = _over_basis(lambda row: transposed(like_value(row))[0], len(outputs), outputs.dtype)
        slopes = jax.vmap(like_value, 1)(rows)
    found, start = {}, 0
    for name in sorted(at):
        end, shape = start + at[name].size, at[name].shape
        found[name] = jax.tree.map(lambda x: jnp.moveaxis(x[start:end], 0, -1).reshape(x.shape[1:] + shape), slopes)  # noqa: B023
        start = end
    return value, other, {name: found[name] for name in at}


def along(slopes: dict[str, Any], steps: dict[str, Array]) -> Any:
    """The change that these derivatives give for these steps of the arrays."""
    changes = [
        jax.tree.map(lambda x: jnp.tensordot(x, step.astype(x.dtype), step.ndim, precision="highest"), slopes[name])  # noqa: B023
        for name, step in steps.items()
    ]
    return jax.tree.map(lambda *each: sum(each[1:], each[0]), *changes)
