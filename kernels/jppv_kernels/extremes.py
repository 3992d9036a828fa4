"""The least, the greatest and the sum along the middle of three axes, and where the extremes lie.

As in NumPy, a NaN is both extremes, and of equal values the first wins. Sums are taken in a tree, so that their
rounding error grows only with the logarithm of the count.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

_ROWS = 8  # the longest reduction that a CPU's compiler unrolls, and so vectorises across its other axes
_FEW = 32  # values that are not worth another level of the tree
_FAR = 2**30  # beyond any position


class Statistics(NamedTuple):
    """The statistics of a set of values, with the extremes' positions."""

    low: Any
    high: Any
    low_at: Any
    high_at: Any
    total: Any


def _extreme(x: Any, y: Any, i: Any, j: Any, holds: Any, xp: Any = jnp) -> tuple[Any, Any]:
    keep = xp.where(i <= j, holds(x, y) | (x != x), ~(holds(y, x) | (y != y)))
    return xp.where(keep, x, y), xp.where(keep, i, j)


def merge(a: Statistics, b: Statistics, xp: Any = jnp) -> Statistics:
    """The statistics of two sets of values, in either order. `xp` is JAX's namespace or NumPy's."""
    low, low_at = _extreme(a.low, b.low, a.low_at, b.low_at, xp.less_equal, xp)
    high, high_at = _extreme(a.high, b.high, a.high_at, b.high_at, xp.greater_equal, xp)
    return Statistics(low, high, low_at, high_at, a.total + b.total)


def nothing(shape: tuple[int, ...], dtype: Any, at: int = _FAR) -> Statistics:
    """The statistics of no values."""
    position, zero = jnp.full(shape, at, "int32"), jnp.zeros(shape, dtype)
    return Statistics(zero + jnp.inf, zero - jnp.inf, position, position, zero)


def in_tree(values: Any, identity: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """`lax.reduce` along the middle axis, a few rows at a time."""
    before, size, after = jax.tree.leaves(values)[0].shape
    while size > 1:
        rows = size
        if size > _ROWS and before * size * after > _FEW:
            rows = max((rows for rows in range(3, _ROWS + 1) if size % rows == 0), default=_ROWS)
        padding, size = [(0, 0, 0), (0, -size % rows, 0), (0, 0, 0)], -(-size // rows)
        leaves, structure = jax.tree.flatten(values)
        padded = (jax.lax.pad(x, fill, padding) for x, fill in zip(leaves, jax.tree.leaves(identity)))
        folded = jax.tree.unflatten(structure, [x.reshape(before, rows, size, after) for x in padded])
        values = jax.lax.reduce(folded, identity, combine, (1,))
    return values


def in_one_pass(best: Statistics, x: Float[Array, "a n b"], summed: Float[Array, "a n b"], first: Array) -> Statistics:
    """The extremes of `best` and `x`, whose positions start at `first`, with the sum of `summed` alone.

    An accelerator fuses this with whatever computes `x`, which then never reaches memory.
    """
    at = jax.lax.broadcasted_iota("int32", x.shape, 1)
    found = jax.lax.reduce(Statistics(x, x, at, at, summed), nothing((), x.dtype), merge, (1,))
    low, high, low_at, high_at, total = (value[:, None] for value in found)
    return merge(best, Statistics(low, high, first + low_at, first + high_at, total))._replace(total=total)


def by_search(best: Statistics, x: Float[Array, "a n b"], summed: Float[Array, "a n b"], first: Array) -> Statistics:
    """The same as `in_one_pass`, for a CPU, where positions cost more than all else: only a new extreme is located."""

    def combine(a: Any, b: Any) -> Any:
        # One instruction each, where `minimum` and `maximum` take several. A NaN shows in the sum instead.
        return jnp.where(a[0] < b[0], a[0], b[0]), jnp.where(a[1] > b[1], a[1], b[1]), a[2] + b[2]

    empty = nothing((), x.dtype)
    low, high, total = in_tree((x, x, summed), (empty.low, empty.high, empty.total), combine)

    def search() -> Statistics:
        at = jax.lax.broadcasted_iota("int32", x.shape, 1)
        miss = jnp.where(x != x, at - _FAR, _FAR)  # a NaN ranks before every match
        hits = (jnp.where(x == low, at, miss), jnp.where(x == high, at, miss))
        found = in_tree(hits, (empty.low_at, empty.high_at), lambda a, b: tuple(map(jax.lax.min, a, b)))
        least, greatest = (jnp.where(found[0] < 0, jnp.nan, value) for value in (low, high))
        low_at, high_at = (first + (at & (_FAR - 1)) for at in found)
        return merge(best, Statistics(least, greatest, low_at, high_at, total))._replace(total=None)

    settled = ((best.low <= low) & (best.high >= high) & (total == total)) | (best.low != best.low)
    return jax.lax.cond(settled.all(), lambda: best._replace(total=None), search)._replace(total=total)
