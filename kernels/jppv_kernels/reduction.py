"""Reduce a pointwise function over some of its axes, tile by tile, so that its values never leave their tile."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .extremes import Statistics, by_search, in_one_pass, in_tree, nothing
from .pointwise import LANES, Axes, Pointwise, Shape, box, counts, cut, in_tiles, on_axes, zeros

_DEPTH = 128  # positions along the reduced axes of a CPU's tile, where the kept axes fill its vector units
_SEARCHED = 128  # values, beyond which a CPU gains by looking for positions apart


def _flatten(index: Sequence[Array], along: Axes, shape: Shape) -> Array:
    return sum((index[a] * prod(on_axes(along[i + 1 :], shape)) for i, a in enumerate(along)), jnp.int32(0))


class Reducer:
    """`program` reduced over its first or its last axes. Its first output is a flag, reduced to whether all are true.

    Positions count along the flattened reduced axes that an output varies along, and must stay below 2^30.
    """

    def __init__(self, program: Pointwise, reduced: Axes, dtype: Any, platform: str) -> None:
        self.program, self.reduced, self.dtype, self.on_cpu = program.factored(), reduced, dtype, platform == "cpu"
        self.own = [tuple(a for a in along if a in reduced) for along in program.out_axes[1:]]
        self.kept = [tuple(a for a in along if a not in reduced) for along in program.out_axes[1:]]

    def tile(self, shape: Shape, points: int) -> Shape:
        """A tile of about `points` points, contiguous in the reduced axes and in the others."""
        inner = on_axes(self.reduced, shape)
        if self.reduced[-1] == len(shape) - 1:
            return box(shape, points)
        depth = min(_DEPTH, prod(inner)) if self.on_cpu else prod(inner)
        kept = box(shape[len(inner) :], max(points // depth, min(points, LANES)))
        return box(inner, max(points // prod(kept), 1)) + kept

    def kept_axes(self, shape: Shape) -> Axes:
        """The axes that are not reduced."""
        return tuple(axis for axis in range(len(shape)) if axis not in self.reduced)

    def shapes(self, shape: Shape) -> list[jax.ShapeDtypeStruct]:
        """The flag, and then for each other output its (low, high, total) and its (low_at, high_at)."""
        found = [jax.ShapeDtypeStruct(on_axes(self.kept_axes(shape), shape), bool)]
        for x, along in zip(self.program.outputs, self.kept):
            left = x.shape + on_axes(along, shape)
            found += [jax.ShapeDtypeStruct((3, *left), self.dtype), jax.ShapeDtypeStruct((2, *left), "int32")]
        return found

    def run(
        self, shape: Shape, tile: Shape, shared: list[Array], mapped: Sequence[Array], seen: Array | None
    ) -> list[Array]:
        """Arrays as in `shapes`. The first `seen[axis]` positions along a reduced axis are left out of the sums."""
        slab = tuple(shape[a] if a in self.reduced else length for a, length in enumerate(tile))
        kept = self.kept_axes(shape)
        out_axes = [kept, *(along for along in self.kept for _ in range(2))]
        steps, likes, zero = prod(counts(slab, tile)), self.shapes(slab)[1::2], jnp.zeros((), self.dtype)

        def compute(pieces: Sequence[Array]) -> list[Array]:
            def step(best: list[Statistics], index: Array) -> tuple[list[Statistics], Any]:
                valid, best = self._tile(slab, tile, shared, pieces, seen, index, best)
                return [s._replace(total=zero) for s in best], (valid, [s.total for s in best])

            # Values that are all infinite never improve on the start, whose position must therefore be the first.
            layouts = (self._layout(leaf, tile) for leaf in range(len(self.own)))
            start = [nothing((a, 1, b), self.dtype, 0)._replace(total=zero) for a, _, b in layouts]
            best, (valid, totals) = jax.lax.scan(step, start, jnp.arange(steps, dtype="int32"))
            out = [jnp.broadcast_to(valid.all(), on_axes(kept, slab))]
            for s, total, like in zip(best, totals, likes):
                total = in_tree(total.reshape(1, steps, s.low.size), zero, lambda a, b: a + b).reshape(s.low.shape)
                out.append(jnp.stack([s.low, s.high, total]).reshape(like.shape))
                out.append(jnp.stack([s.low_at, s.high_at]).reshape(2, *like.shape[1:]))
            return out

        return in_tiles(compute, shape, slab, mapped, self.program.axes, out_axes, lambda: zeros(self.shapes(shape)))

    def _tile(
        self,
        shape: Shape,
        tile: Shape,
        shared: list[Array],
        mapped: Sequence[Array],
        seen: Array | None,
        index: Array,
        best: list[Statistics],
    ) -> tuple[Array, list[Statistics]]:
        """Whether a tile is valid, and the extremes so far with the tile's own sums."""
        due = [at * length for at, length in zip(jnp.unravel_index(index, counts(shape, tile)), tile)]
        starts = [jnp.minimum(at, size - length) for at, size, length in zip(due, shape, tile)]
        fresh = due if seen is None else [jnp.maximum(at, seen[a]) for a, at in enumerate(due)]
        stale = [jnp.clip(at - start, 0, length) for at, start, length in zip(fresh, starts, tile)]

        def values() -> list[Array]:
            return self.program.at_once(tile, shared, cut(mapped, self.program.axes, starts, tile))

        # A search must meet the very bits that gave the extreme. XLA would compute a cheap output again for each
        # reader, and may round it differently each time, but it fuses nothing across a branch.
        always = jax.lax.optimization_barrier(jnp.array(True))
        out = jax.lax.cond(always, values, lambda: zeros(self.program.shapes(tile))) if self.on_cpu else values()
        flat = [x.reshape(self._layout(leaf, tile)) for leaf, x in enumerate(out[: len(self.own)])]
        valid = reduce(jnp.logical_and, (flag.all() for flag in out[len(flat) :]))
        found = []
        for x, own, old in zip(flat, self.own, best):
            # A tile is a contiguous run of the flattened axes, so what has been summed before is a prefix of it.
            x = summed = x.astype(self.dtype)
            if seen is not None or any(shape[a] % tile[a] for a in own):
                summed = jnp.where(jax.lax.broadcasted_iota("int32", x.shape, 1) >= _flatten(stale, own, tile), x, 0)
            update = by_search if self.on_cpu and x.size > _SEARCHED else in_one_pass
            s = update(old, x, summed, _flatten(starts, own, shape))
            if others := [tile[a] - stale[a] for a in self.reduced if a not in own]:
                repeats: Any = prod(others)
                s = s._replace(total=jnp.where(repeats > 0, s.total * repeats.astype(self.dtype), 0))
            found.append(s)
        return valid, found

    def _layout(self, leaf: int, tile: Shape) -> Shape:
        """An output's shape over a tile, flattened to what comes before its reduced axes, those, and the rest."""
        after = prod(tile[a] for a in self.kept[leaf] if a > self.reduced[-1])
        before = self.program.outputs[leaf].size * prod(on_axes(self.kept[leaf], tile)) // after
        return before, prod(on_axes(self.own[leaf], tile)), after
