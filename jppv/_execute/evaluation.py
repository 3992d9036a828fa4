"""A model's decomposition as a traced computation. Every verb calls `prepare`, and is built on `evaluate`."""

import dataclasses
from contextlib import nullcontext
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.closures import is_library
from jppv._base.limits import InvalidPointError
from jppv._base.precision import computing_in, in_transform, is_float, unshared
from jppv._protocol import ONE_POINT, Context, Model, Varying, inputs_of, is_valid, position_name, substitute, validate
from jppv._protocol.abilities import CallsUserCode, HasEvidence, HasFutureData, has, needs_fit
from jppv._result import Decomposition
from jppv_kernels.platforms import target
from jppv_kernels.pointwise import map_points, on_axes
from .staging import pin

_MOST_COLUMNS = 448  # the terms of seven variables


def batched_inputs(model: Model) -> Varying:
    """The inputs that have batch axes."""
    shape, arrays, axes = (inputs := inputs_of(model)).batch_shape(), inputs.arrays(), {}
    for name, own in inputs.batch_shapes().items():
        axes[name] = along = tuple(axis for axis, size in enumerate(own, len(shape) - len(own)) if size != 1)
        arrays[name] = arrays[name].reshape(on_axes(along, shape) + arrays[name].shape[len(own) :])
    return Varying(tuple(axes), tuple(map(arrays.get, axes)), tuple(axes.values()), shape)


def in_dtype[M: Model](model: M, dtype: np.dtype) -> M:
    """With JAX arrays for inputs. Only those that reach a user's function whole may stay integers."""
    arrays = (inputs := inputs_of(model)).arrays()
    types = {name: dtype if is_float(x) or inputs.spec(name).rank is not None else None for name, x in arrays.items()}
    return substitute(model, {name: jnp.asarray(unshared(x), types[name]) for name, x in arrays.items()})


@jax.default_matmul_precision("highest")  # for users' functions too: TF32 would spoil the small terms
def evaluate(model: Model, key: Array | None, dtype: np.dtype, evidence: bool = False) -> tuple[Decomposition, Array]:
    """The decomposition over the model's batch, and where it is valid. Elsewhere its values mean nothing."""
    model = in_dtype(model, dtype)
    if model.noise is None:
        return _over_batch(model, key, dtype, evidence)
    sd, shape = inputs_of(model)[model.noise], inputs_of(model).batch_shape()
    d, valid = _over_batch(substitute(model, {model.noise: jnp.zeros((), dtype)}), key, dtype, evidence)
    d, valid = jax.tree.map(lambda x: jnp.broadcast_to(x, shape + x.shape[valid.ndim :]), (d, valid))
    sd = jnp.broadcast_to(sd, shape)
    d = dataclasses.replace(d, total=d.total + sd**2, residual=d.residual + sd**2, labels=model.labels)
    return d, valid & inputs_of(model).domains()[model.noise].holds(sd)


def _over_batch(model: Model, key: Array | None, dtype: np.dtype, evidence: bool) -> tuple[Decomposition, Array]:
    batch = batched_inputs(model)

    def point(fixed: tuple[Model, Array | None], *values: Array) -> tuple[Decomposition, Array]:
        single = substitute(fixed[0], dict(zip(batch.names, values)))
        valid = is_valid(single)
        d, trusted = single.point(Context(fixed[1], dtype, evidence))
        if evidence and d.evidence is None and not isinstance(single, HasEvidence):
            raise ValueError(f"A {type(single).__name__} supplies no evidence. Give the average its `weights`.")
        if evidence != (d.evidence is not None):
            d = dataclasses.replace(d, evidence=single.evidence() if evidence else None)  # type: ignore[attr-defined]
        return d, valid & trusted

    if not batch.shape:
        return point((model, key))
    d, valid = map_points(point, (model, key), batch.arrays, batch.axes, batch.shape)
    return d.with_labels(model.labels), valid


compiled_evaluate = jax.jit(evaluate, static_argnums=2)


def example(model: Model, key: Array | None, dtype: np.dtype) -> Decomposition:
    """The model's decomposition, with shapes in place of its arrays."""
    return compiled_evaluate.eval_shape(unshared(model), key, dtype)[0]


def fail(model: Model, dtype: np.dtype, where: str = "") -> NoReturn:
    """Raise the error for a concrete model whose result came out invalid."""
    try:
        with computing_in(dtype):
            validate(model)
            message = model.explain_failure()
    except ValueError as error:
        message = str(error)
    raise InvalidPointError(where + message) from None


def nan_unless[Tree](valid: Array, d: Tree) -> Tree:
    """NaN wherever the inputs were invalid. A factor, unlike a selection, spoils the derivatives there too."""
    factor = jnp.where(valid, 1, jnp.nan).astype(jax.tree.leaves(d)[0].dtype)
    return jax.tree.map(lambda x: x * factor.reshape(factor.shape + (1,) * (x.ndim - factor.ndim)), d)


def for_device(d: Decomposition) -> Decomposition:
    """On an accelerator, with each column an array of its own, so that neighbouring threads write side by side."""
    if not target().accelerator or sum(x.shape[-1] for x in d.parts) > _MOST_COLUMNS:
        return d
    return dataclasses.replace(d, parts=tuple(x[..., i, None] for x in d.parts for i in range(x.shape[-1])))


def pinned(model: Model, dtype: np.dtype) -> Model:
    """The model as JAX's caches are to know it: by what the user's own code in it computes now."""
    if has(model, CallsUserCode):
        return model.pinned(dtype)
    if is_library(type(model).__module__):
        return model

    def methods(_: Any, model: Model) -> Any:
        single, key = substitute(model := in_dtype(model, dtype), batched_inputs(model).at()), jax.random.key(0)
        future = single.future_data(key, jnp.ones((), dtype)) if isinstance(single, HasFutureData) else None
        return evaluate(single, key, dtype), isinstance(single, HasEvidence) and single.evidence(), future

    bare = unshared(substitute(model, {}, _behaviour=None))
    return substitute(model, {}, _behaviour=pin(model._behaviour, methods, bare))


def prepare(
    model: Model, key: Array | None, dtype: np.dtype, varying: Varying = ONE_POINT, wrt: tuple[str, ...] = ()
) -> tuple[Model, Varying]:
    """What to `evaluate` at these points: the model pinned at the first, and outside a transform fitted at all."""
    if varying.names:
        model = substitute(model, varying.at())
    with nullcontext() if in_transform() else computing_in(dtype):
        model = pinned(model, dtype)
        if in_transform() or not needs_fit(model):
            return model, varying
        model = model.fit(Context(key, dtype), varying, wrt)  # type: ignore[attr-defined]
    axes = range(len(varying.shape))
    names, arrays = (*varying.names, *map(position_name, axes)), (*varying.arrays, *map(np.arange, varying.shape))
    return model, Varying(names, arrays, (*varying.axes, *zip(axes)), varying.shape)
