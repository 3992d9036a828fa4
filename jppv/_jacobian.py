"""Derivatives of a pytree in a few named arrays, in whichever mode takes fewer passes."""

from collections.abc import Callable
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
    basis = jnp.eye(len(flat), dtype=flat.dtype)
    value, slopes, other = jax.vmap(lambda step: jax.jvp(fn, (flat,), (step,), has_aux=True), out_axes=(None, 0, None))(
        basis
    )
    return value, other, slopes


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
    if (
        forward
        and all(x.ndim == 0 for x in at.values())
        and len(at) <= _AT_ONCE
        and not uses(closed.jaxpr, {"while", "scan"})
    ):
        # One input at a time, so that whatever it does not reach has no derivative to compute. The compiler merges the
        # repeated values, which it cannot do across loops.
        passes = {
            name: jax.jvp(lambda x, name=name: fn(at | {name: x}), (x,), (jnp.ones_like(x),), has_aux=True)
            for name, x in at.items()
        }
        value, _, other = next(iter(passes.values()))
        return value, other, {name: found[1] for name, found in passes.items()}
    if forward:
        value, other, slopes = _forward(traced, flat)
    else:
        value, back, other = jax.vjp(traced, flat, has_aux=True)
        outputs, like_value = ravel_pytree(value)
        slopes = jax.vmap(like_value, 1)(_over_basis(lambda row: back(like_value(row))[0], len(outputs), outputs.dtype))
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
