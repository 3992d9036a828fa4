"""A model's decomposition as a traced computation. Every verb is built on `evaluate`."""

import dataclasses
from math import prod
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv_kernels.pointwise import map_points

from ._decomposition import Decomposition
from ._labels import Labels
from ._limits import require_memory
from ._model import ONE_POINT, Context, Model, Request, Varying, position_name
from ._precision import computing_in, is_float

Tree = TypeVar("Tree")


def batched_inputs(model: Model) -> Varying:
    """The inputs that have batch axes."""
    shape, arrays, shapes = model.batch_shape(), model.arrays(), model.batch_shapes()
    axes = tuple(
        tuple(axis for axis, size in enumerate(own, len(shape) - len(own)) if size != 1) for own in shapes.values()
    )
    values = (
        arrays[name].reshape(tuple(shape[axis] for axis in along) + arrays[name].shape[len(own) :])
        for (name, own), along in zip(shapes.items(), axes)
    )
    return Varying(tuple(shapes), tuple(values), axes, shape)


def solve(
    model: Model, key: Array | None, dtype: np.dtype, varying: Varying = ONE_POINT, wrt: tuple[str, ...] = ()
) -> tuple[Model, Varying]:
    """Do any fitting that a concrete model needs on the host, and return what to `evaluate` in its place."""
    if not model.fits:
        return model, varying
    require_memory(
        prod(varying.shape) * 2**9, f"A NumPyro model at {prod(varying.shape):,} points", "Use fewer points."
    )
    varying = varying._replace(arrays=tuple(map(np.asarray, varying.arrays)))
    with computing_in(dtype):
        model = model.solved(Request(Context(key, dtype), varying, wrt))
    axes = range(len(varying.shape))
    return model, varying._replace(
        names=(*varying.names, *map(position_name, axes)),
        arrays=(*varying.arrays, *map(np.arange, varying.shape)),
        axes=(*varying.axes, *((axis,) for axis in axes)),
    )


@jax.default_matmul_precision("highest")  # for users' functions too: TF32 would spoil the small terms
def evaluate(model: Model, key: Array | None, dtype: np.dtype, evidence: bool = False) -> tuple[Decomposition, Array]:
    """The decomposition over the model's batch, and where it is valid. Elsewhere its values mean nothing."""
    model = model.replace(
        {
            name: jnp.asarray(x, dtype if is_float(x) or model.spec(name).rank is not None else None)
            for name, x in model.arrays().items()
        }
    )
    if model.noise is None:
        return _over_batch(model, key, dtype, evidence)
    sd, shape = model.input(model.noise), model.batch_shape()
    d, valid = _over_batch(model.replace({model.noise: jnp.zeros((), dtype)}), key, dtype, evidence)
    d, valid = jax.tree.map(lambda x: jnp.broadcast_to(x, shape + x.shape[valid.ndim :]), (d, valid))
    sd = jnp.broadcast_to(sd, shape)
    d = dataclasses.replace(d, total=d.total + sd**2, residual=d.residual + sd**2, labels=model.labels)
    return d, valid & model.domains()[model.noise].holds(sd)


def _over_batch(model: Model, key: Array | None, dtype: np.dtype, evidence: bool) -> tuple[Decomposition, Array]:
    batch = batched_inputs(model)

    def point(fixed: tuple[Model, Array | None], *values: Array) -> tuple[Decomposition, Array]:
        single = fixed[0].replace(dict(zip(batch.names, values)))
        valid = single.is_valid()
        d, trusted = single.point(Context(fixed[1], dtype, evidence))
        if evidence and d.evidence is None:
            d = dataclasses.replace(d, evidence=single.evidence())
        return d, valid & trusted

    if not batch.shape:
        return point((model, key))
    d, valid = map_points(point, (model, key), batch.arrays, batch.axes, batch.shape)
    return with_labels(d, model.labels), valid


def with_labels(d: Decomposition, labels: Labels) -> Decomposition:
    """The same numbers under other labels."""
    return d if d.labels is labels else dataclasses.replace(d, labels=labels)


def nan_unless(valid: Array, d: Tree) -> Tree:
    """NaN wherever the inputs were invalid. A factor, unlike a selection, spoils the derivatives there too."""
    factor = jnp.where(valid, 1, jnp.nan).astype(jax.tree.leaves(d)[0].dtype)
    return jax.tree.map(lambda x: x * factor.reshape(factor.shape + (1,) * (x.ndim - factor.ndim)), d)
