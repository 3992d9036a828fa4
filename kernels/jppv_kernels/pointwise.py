"""Map a function of one point over a product of axes, doing each operation only along the axes that it needs."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, Literal, subjaxprs

from .platforms import target

Axes = tuple[int, ...]
Shape = tuple[int, ...]

# Numbers in a tile's largest intermediate array. On a CPU the intermediates should stay in the L2 cache; elsewhere
# they need only fit in memory, of which each number gets this many bytes.
_CPU_TILE = 2**14
_BYTES_PER_NUMBER = 1024
LAPACK = {"cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "schur", "svd", "triangular_solve"}
_MAPPED = -1  # marks what depends on a mapped array, even one with no axis
LANES = 32  # fewer points than this leave a CPU's vector units idle


def box(shape: Shape, points: int) -> Shape:
    """A block of about `points` points that is contiguous in `shape` and divides it as evenly as it can."""
    block = []
    for size in reversed(shape):
        pieces = -(-size // max(points, 1))
        length = -(-size // pieces)
        block.append(min(size, -(-length // LANES) * LANES if length > LANES else length))
        points = points // size
    return tuple(reversed(block))


def divisor(total: int, most: int) -> int:
    """The greatest batch, up to `most`, that leaves no remainder to be compiled apart."""
    return max(size for size in range(1, max(min(most, total), 1) + 1) if total % size == 0)


def on_axes(axes: Axes, values: Sequence[Any]) -> tuple[Any, ...]:
    """Of one value for each axis of the grid, those for `axes`."""
    return tuple(values[axis] for axis in axes)


def zeros(shapes: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    """Arrays with these shapes."""
    return [jnp.zeros(x.shape, x.dtype) for x in shapes]


def counts(shape: Shape, block: Shape) -> Shape:
    """How many blocks it takes to cover each axis."""
    return tuple(-(-size // length) for size, length in zip(shape, block))


def cut(mapped: Sequence[Array], axes: Sequence[Axes], starts: Sequence[Array], tile: Shape) -> list[Array]:
    """The mapped arrays' pieces for one tile. Slicing clamps, so a ragged last tile steps back."""
    pieces = []
    for x, along in zip(mapped, axes):
        core = x.shape[len(along) :]
        corner = on_axes(along, starts) + (jnp.zeros_like(starts[0]),) * len(core)
        pieces.append(jax.lax.dynamic_slice(x, corner, on_axes(along, tile) + core))
    return pieces


def in_tiles(
    compute: Callable[[Sequence[Array]], list[Array]],
    shape: Shape,
    tile: Shape,
    mapped: Sequence[Array],
    axes: Sequence[Axes],
    out_axes: Sequence[Axes],
    room: Callable[[], list[Array]],
) -> list[Array]:
    """`compute` on each tile's pieces, written over `room()`. Output j ends with the axes `out_axes[j]`."""
    tiles = counts(shape, tile)
    if prod(tiles) == 1:
        return compute(mapped)

    def step(index: Array, out: list[Array]) -> list[Array]:
        starts = [at * length for at, length in zip(jnp.unravel_index(index, tiles), tile)]
        zero = jnp.zeros_like(starts[0])
        return [
            jax.lax.dynamic_update_slice(whole, piece, (zero,) * (whole.ndim - len(along)) + on_axes(along, starts))
            for whole, piece, along in zip(out, compute(cut(mapped, axes, starts, tile)), out_axes)
        ]

    return jax.lax.fori_loop(0, prod(tiles), step, room())


def _largest(jaxpr: Jaxpr) -> int:
    sizes = (getattr(var.aval, "size", 1) for eqn in jaxpr.eqns for var in eqn.outvars)
    return max([1, *sizes, *map(_largest, subjaxprs(jaxpr))])


def uses(jaxpr: Jaxpr, primitives: set[str]) -> bool:
    """Whether a program has any of these, by name."""
    here = any(eqn.primitive.name in primitives for eqn in jaxpr.eqns)
    return here or any(uses(inner, primitives) for inner in subjaxprs(jaxpr))


def _along(variables: Sequence[Any], depends: dict[Any, frozenset[int]]) -> list[Axes]:
    return [() if isinstance(v, Literal) else tuple(sorted(depends.get(v, frozenset()) - {_MAPPED})) for v in variables]


class Pointwise:
    """`fn(fixed, *mapped)`, traced once and split into what all points share and what each must do.

    Mapped array j starts with the grid's axes `axes[j]`, in rising order. Output leaf j *ends* with the axes
    `out_axes[j]`, the only ones that it depends on. Only the shapes and dtypes of the examples matter.
    """

    def __init__(self, fn: Callable[..., Any], fixed: Any, mapped: Sequence[Any], axes: Sequence[Axes]) -> None:
        points = [jax.ShapeDtypeStruct(x.shape[len(along) :], x.dtype) for x, along in zip(mapped, axes)]
        closed, self.example = jax.make_jaxpr(fn, return_shape=True)(fixed, *points)
        jaxpr, self.constants, self.axes = closed.jaxpr, list(closed.consts), tuple(axes)
        self.traced = closed
        first = len(jaxpr.invars) - len(mapped)
        sources, varying = [*jaxpr.constvars, *jaxpr.invars[:first]], list(jaxpr.invars[first:])

        depends: dict[Any, frozenset[int]] = {var: frozenset() for var in sources}
        depends |= {var: frozenset((_MAPPED, *along)) for var, along in zip(varying, axes)}
        early, late = [], []
        for eqn in jaxpr.eqns:
            inputs = [depends[var] for var in eqn.invars if not isinstance(var, Literal) and var in depends]
            along = frozenset[int]().union(*inputs)
            if inputs:
                depends |= dict.fromkeys(eqn.outvars, along)
            # What depends on no input at all goes to both halves, where the compiler folds it.
            if not along:
                early.append(eqn)
            if along or not inputs:
                late.append(eqn)

        used = [var for eqn in late for var in eqn.invars] + list(jaxpr.outvars)
        shared = list(dict.fromkeys(v for v in used if not isinstance(v, Literal) and depends.get(v) == frozenset()))
        self._early = jaxpr.replace(constvars=[], invars=sources, outvars=shared, eqns=early)
        self._late = jaxpr.replace(constvars=[], invars=shared + varying, eqns=late)
        self._depends, self.out_axes = depends, _along(jaxpr.outvars, depends)
        self.outputs = jax.tree.leaves(self.example)
        self.scratch, self.factorises = _largest(self._late), uses(self._late, LAPACK)

    def factored(self) -> "Pointwise":
        """For a function whose first output is a flag: a copy that has flags in its place whose conjunction it is.

        They follow the other outputs. Most of them test a single input, and so vary along a single axis.
        """
        makers = {eqn.outvars[0]: eqn for eqn in self._late.eqns if eqn.primitive.name in ("and", "reduce_and")}
        flags, waiting = [], [self._late.outvars[0]]
        while waiting:
            if isinstance(flag := waiting.pop(), Literal) or flag not in makers:
                flags.append(flag)
            else:
                waiting += makers[flag].invars
        twin = copy(self)
        twin._late = self._late.replace(outvars=[*self._late.outvars[1:], *flags])
        twin.out_axes = _along(twin._late.outvars, self._depends)
        twin.outputs = [*self.outputs[1:], *(flag.aval for flag in flags)]
        return twin

    def share(self, constants: Sequence[Any], fixed: Any) -> list[Array]:
        """The work that depends on no axis."""
        return jax.core.eval_jaxpr(self._early, [], *constants, *jax.tree.leaves(fixed))

    def tile_points(self) -> int:
        """How many points to take at a time."""
        accelerator, memory = target()
        points = (memory // _BYTES_PER_NUMBER if accelerator else _CPU_TILE) // self.scratch
        return max(points // LANES * LANES, min(LANES, 2**22 // self.scratch), 1)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The function's result, with these for its arrays."""
        return jax.tree.unflatten(jax.tree.structure(self.example), leaves)

    def shapes(self, shape: Shape) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The output leaves' shapes over a grid."""
        pairs = zip(self.outputs, self.out_axes)
        return tuple(jax.ShapeDtypeStruct(x.shape + on_axes(along, shape), x.dtype) for x, along in pairs)

    def run(
        self, shape: Shape, tile: Shape, shared: list[Array], mapped: Sequence[Array], out: list[Array] | None = None
    ) -> Any:
        """The output leaves over a grid, computed tile by tile and written over `out`."""
        # Reverse mode makes a tile again, in the cache, which is quicker than keeping all of them in memory.
        compute: Callable[..., Any] = partial(self.at_once, tile, shared)
        compute = compute if tile == shape else jax.checkpoint(compute, prevent_cse=False)
        room = partial(zeros, self.shapes(shape))
        return in_tiles(compute, shape, tile, mapped, self.axes, self.out_axes, lambda: out or room())

    def at_once(self, shape: Shape, shared: list[Array], mapped: Sequence[Array]) -> list[Array]:
        """The output leaves over a grid that is a single tile."""

        def point(*values: Array) -> list[Array]:
            return [jnp.asarray(x) for x in jax.core.eval_jaxpr(self._late, [], *shared, *values)]

        # Batching a loop is slow to trace, so an axis of length 1 is indexed away instead.
        fn, long = point, [axis for axis, size in enumerate(shape) if size != 1]
        for axis in reversed(long):
            in_axes = tuple(0 if axis in along else None for along in self.axes)
            if 0 in in_axes:
                out_axes = [x.ndim if axis in along else None for x, along in zip(self.outputs, self.out_axes)]
                fn = jax.vmap(fn, in_axes, out_axes)
        out = fn(*(x[tuple(slice(None) if a in long else 0 for a in along)] for x, along in zip(mapped, self.axes)))
        return [x.reshape(like.shape) for x, like in zip(out, self.shapes(shape))]


def points_first(leaf: Any, along: Axes, shape: Shape) -> Any:
    """An output as `Pointwise.run` lays it out, with all the grid's axes in front. A view, for a NumPy array."""
    xp, core = leaf.__array_namespace__(), leaf.ndim - len(along)
    leaf = xp.permute_dims(leaf, (*range(core, leaf.ndim), *range(core)))
    leaf = xp.expand_dims(leaf, axis=tuple(axis for axis in range(len(shape)) if axis not in along))
    whole = shape + leaf.shape[len(shape) :]
    return leaf if leaf.shape == whole else xp.broadcast_to(leaf, whole)


def map_points(
    fn: Callable[..., Any],
    fixed: Any,
    mapped: Sequence[Array],
    axes: Sequence[Axes],
    shape: Shape,
    tile: int | None = None,
) -> Any:
    """`fn(fixed, *point)` over a grid, with its axes first and about `tile` points at a time. Differentiable."""
    program = Pointwise(fn, fixed, mapped, axes)
    # On an accelerator, tiles only bound the scratch memory, which is pointless if the result is larger still.
    result = sum(x.size for x in program.shapes(shape))
    whole = target().accelerator and program.scratch * prod(shape) <= result
    block = shape if whole and not tile else box(shape, tile or program.tile_points())
    leaves = program.run(shape, block, program.share(program.constants, fixed), mapped)
    return program.unflatten(points_first(x, along, shape) for x, along in zip(leaves, program.out_axes))
