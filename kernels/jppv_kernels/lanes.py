"""Keeping a kernel's innermost loops long: over a batch, and not over its short axes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .arrays import namespace
from .platforms import assumed, target

_MANY_LANES = 2**17  # for which unrolling is worth the time that it takes to compile

_lanes = Primitive("batch_last")
_lanes.multiple_results = True


def batch_last(
    kernel: Callable[..., Any], derivative: Callable[..., Any] | None = None, unrolled: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Turn a kernel whose arrays all end in one axis of lanes into a kernel for a single point.

    Every enclosing `vmap` folds its axis into the lanes. Left alone, `vmap` would put that axis first, and the
    innermost loops would run over axes too short to vectorise. `derivative` is a kernel with the same values, to
    differentiate in its place, and `unrolled` one for an accelerator with many lanes. The platform is chosen as the
    program is lowered, so a sweep is traced alike for all. It is a primitive because `custom_vmap` has no reverse mode.
    """

    def single(*arrays: Array) -> Any:
        lanes = [x[..., None] for x in arrays]
        shapes, structure = jax.tree.flatten(jax.eval_shape(kernel, *lanes))
        outputs = tuple((x.shape[:-1], x.dtype) for x in shapes)
        found = _lanes.bind(*lanes, kernel=kernel, derivative=derivative or kernel, unrolled=unrolled, outputs=outputs)
        return jax.tree.unflatten(structure, [x[..., 0] for x in found])

    return single


def _run(accelerator: bool, *arrays: Array, kernel: Callable[..., Any], unrolled: Any = None, **_: Any) -> list[Array]:
    lanes = arrays[0].shape[-1]
    if accelerator:
        return jax.tree.leaves((unrolled if unrolled and lanes >= _MANY_LANES else kernel)(*arrays))
    return jax.tree.leaves(kernel(*(map(_stored, arrays) if lanes > 1 else arrays)))


def _folded(arrays: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[list[Array], list[int]]:
    first, at = next((x, axis) for x, axis in zip(arrays, axes) if axis is not None)
    size, lanes = first.shape[at], first.shape[-1 - (at == first.ndim - 1)]
    pairs = zip(arrays, axes)
    mapped = (jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
    found = _lanes.bind(*(jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], size * lanes) for x in mapped), **params)
    return [x.reshape(*x.shape[:-1], size, lanes) for x in found], [x.ndim - 1 for x in found]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], derivative: Callable[..., Any], **_: Any) -> Any:
    run = partial(_run, target().accelerator, kernel=derivative)
    return jax.jvp(run, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _on_cpu(*arrays: Array, **params: Any) -> list[Array]:
    return _run(assumed.value is not None and assumed.value.accelerator, *arrays, **params)


_lanes.def_impl(lambda *arrays, **params: _run(target().accelerator, *arrays, **params))
_lanes.def_abstract_eval(
    lambda first, *_, outputs, **__: [
        first.update(shape=(*shape, first.shape[-1]), dtype=dtype, weak_type=False) for shape, dtype in outputs
    ]
)
mlir.register_lowering(_lanes, mlir.lower_fun(partial(_run, True)))
mlir.register_lowering(_lanes, mlir.lower_fun(_on_cpu), platform="cpu")
batching.primitive_batchers[_lanes] = _folded
ad.primitive_jvps[_lanes] = _jvp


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
    first, *rest = namespace(values).unstack(values, axis=axis)
    return sum(rest, first)
