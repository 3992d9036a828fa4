"""The verb `over_grid`."""

import dataclasses
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.limits import require_memory
from jppv._base.precision import computing_in, eager_dtype, in_transform, traced_dtype, unshared
from jppv._execute import evaluate, for_device, nan_unless, prepare
from jppv._protocol import Model, require_model, substitute
from jppv._result import ZERO, Decomposition, Dense, all_columns
from jppv._sweep.grid import Grid, read_grid, require_alike
from jppv_kernels.platforms import current_device, target, tracing_for
from jppv_kernels.pointwise import Axes, Shape, map_points


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _map(
    model: Model, key: Any, arrays: Any, names: tuple[str, ...], axes: tuple[Axes, ...], shape: Shape, dtype: np.dtype
) -> tuple[Decomposition, Array]:
    def point(fixed: tuple[Model, Any], *values: Array) -> tuple[Decomposition, Array]:
        d, valid = evaluate(substitute(fixed[0], dict(zip(names, values))), fixed[1], dtype)
        return nan_unless(valid, for_device(d)), valid.all()

    return map_points(point, (model, key), arrays, axes, shape)


def _dense(d: Decomposition) -> Decomposition:
    columns, deviations = all_columns(d.layout), d.deviations
    if deviations is not None:
        of_terms = deviations[..., 3 + columns].at[..., columns == ZERO].set(0)
        deviations = jnp.concatenate([deviations[..., :3], of_terms], -1)
    return dataclasses.replace(d, parts=(d.take(columns),), layout=Dense(len(d.variables)), deviations=deviations)


def over_grid(model: Model, grid: Any, *, key: Array | None = None) -> Decomposition:
    """The decomposition at every point of a grid, with the grid's axes first: the sweep for JAX pipelines.

    It can be traced and differentiated, in the model's inputs and in the grid's values. Its arrays stay on the device.
    Outside a transform they are float64, and so is what the result's own methods return.
    JAX sorts the keys of a dict that is *passed through* a transform, so build the grid inside, or check `.dims`.

    >>> import jax, jppv
    >>> def worst(sd):
    ...     model = jppv.models.Normal(prior_mean=0, prior_sd=sd, noise_sd=1, n=1, ybar=0)
    ...     return jppv.over_grid(model, {"n": [0, 1, 10]}).term("mu").max()
    >>> print(jax.grad(worst)(3.0))
    6.0
    """
    require_model(model)
    traced = in_transform()
    points = read_grid(model, grid).loaded()
    varying = points.varying
    leaves = jax.tree.leaves((model, varying.arrays))
    dtype = traced_dtype(leaves) if traced else eager_dtype()
    found = []
    with tracing_for(leaves) if traced else computing_in(dtype):
        for picks, case in points.cases(model):
            ready, over = prepare(case, key, dtype, varying)
            arguments = unshared((ready, key, over.arrays))
            static = (over.names, over.axes, varying.shape, dtype)
            size = sum(x.size for x in jax.tree.leaves(_map.eval_shape(*arguments, *static)))
            if not traced or not target().accelerator:  # under a trace, an accelerator may hold only a shard
                size *= prod(points.shape) // prod(varying.shape) * dtype.itemsize
                require_memory(size, "This grid", "Use fewer points, or jppv.sweep with `output`.", current_device())
            d, valid = _map(*arguments, *static)
            if not traced and not valid.all():
                points.fail(case, picks, np.unravel_index(np.argmin(valid), varying.shape), dtype)
            found.append(d)
        d = _join(found, points) if points.choices else found[0]
    return d.with_labels(points.labels.then(d.labels.fit(d.total.shape[len(points.shape) :])))


def _join(found: list[Decomposition], points: Grid) -> Decomposition:
    """The cases as one batch, with each axis of choices where the grid has it."""
    require_alike(found)
    if len({(d.layout, tuple(part.shape for part in d.parts)) for d in found}) > 1:
        found = [_dense(d) for d in found]
    counts = tuple(points.shape[axis] for axis in points.choices)

    def join(*leaves: Array) -> Array:
        stacked = jnp.stack(leaves).reshape(counts + leaves[0].shape)
        return jnp.moveaxis(stacked, tuple(range(len(counts))), tuple(points.choices))

    return jax.tree.unflatten(jax.tree.structure(found[0]), map(join, *map(jax.tree.leaves, found)))
