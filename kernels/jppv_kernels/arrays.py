"""The few operations that NumPy and JAX spell differently, for kernels whose one source serves both.

Given NumPy arrays such a kernel runs at once, with nothing to compile. Given JAX's it can be traced and differentiated.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any array in them is JAX's, and otherwise NumPy."""
    if all(type(x) is np.ndarray for x in trees):
        return np
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(trees)) else np


def held[Tree](tree: Tree) -> Tree:
    """`stop_gradient`."""
    return tree if namespace(tree) is np else jax.lax.stop_gradient(tree)


def matmul(a: Any, b: Any) -> Any:
    """At full precision. TF32 and bfloat16, the accelerators' defaults, would spoil the small terms."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def each(fn: Callable[[Any], Any], rows: Any, xp: Any = None) -> Any:
    """`lax.map`. `xp` says which kind of arrays `fn` closes over, if `rows` do not show it."""
    if (xp or namespace(rows)) is jnp:
        return jax.lax.map(fn, rows)
    leaves, structure = jax.tree.flatten(rows)
    found = [fn(jax.tree.unflatten(structure, row)) for row in zip(*leaves)]
    return jax.tree.map(lambda *x: np.stack(x) if len(x) > 1 else np.asarray(x[0])[None], *found)


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, rows: Any) -> tuple[Any, Any]:
    """`lax.scan`."""
    if namespace(state, rows) is jnp:
        return jax.lax.scan(step, state, rows)

    def advance(row: Any) -> Any:
        nonlocal state
        state, out = step(state, row)
        return out

    found = each(advance, rows)
    return state, found


def summed(fn: Callable[[Any], Any], rows: Any) -> Any:
    """The sum of `fn` over the rows."""
    if namespace(rows) is np:
        return each(fn, rows)[0] if len(jax.tree.leaves(rows)[0]) == 1 else scan(_adding(fn), 0, rows)[0]
    like = jax.eval_shape(fn, jax.tree.map(lambda x: x[0], rows))
    return scan(_adding(fn), jnp.zeros(like.shape, like.dtype), rows)[0]


def _adding(fn: Callable[[Any], Any]) -> Callable[[Any, Any], tuple[Any, None]]:
    return lambda total, row: (total + fn(row), None)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`lax.switch`."""
    return branches[index](*operands) if namespace(index) is np else jax.lax.switch(index, branches, *operands)


def segment_sums(values: Any, places: Any, count: int) -> Any:
    """The sums by place along the last axis. All rows share `places`."""
    if namespace(values, places) is jnp:
        return jnp.zeros((*values.shape[:-1], count), values.dtype).at[..., places].add(values)
    rows = values.reshape(prod(values.shape[:-1]), -1)
    return np.array([np.bincount(places, row, count) for row in rows], values.dtype).reshape(*values.shape[:-1], count)


def unsorted(values: Any, order: Any) -> Any:
    """Values that are in this order along their last axis, back in their places."""
    if namespace(values, order) is jnp:
        return jnp.put_along_axis(values, order, values, -1, inplace=False)
    np.put_along_axis(found := np.empty_like(values), order, values, -1)
    return found


def running(ufunc: str, values: Any) -> Any:
    """The "maximum" or "minimum" so far along the last axis."""
    if namespace(values) is np:
        return getattr(np, ufunc).accumulate(values, axis=-1)
    return {"maximum": jax.lax.cummax, "minimum": jax.lax.cummin}[ufunc](values, values.ndim - 1)


def top(values: Any, count: int) -> Any:
    """The greatest of some non-negative values along the last axis, falling."""
    if namespace(values) is np:
        return np.sort(np.partition(values, -count)[..., -count:])[..., ::-1]
    # XLA has a fast selection for float32 only.
    peak = values.max(axis=-1, keepdims=True)
    return jax.lax.top_k((values / jnp.where(peak > 0, peak, 1)).astype("float32"), count)[0].astype(peak.dtype) * peak
