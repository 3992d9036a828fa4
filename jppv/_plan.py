"""Trace a function of a model over many points, once for each set of shapes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jppv_kernels.pointwise import Pointwise

from ._column import Column
from ._devices import Devices
from ._fingerprint import of_program
from ._model import Varying
from ._precision import computing_in, unshared


class Plan:
    """A traced function with its compiled forms. The first output leaf says where the others are valid."""

    def __init__(self, program: Pointwise) -> None:
        self.program = program
        self.share = jax.jit(program.share)
        self.cached = lru_cache(maxsize=8)(lambda make, *arguments: make(program, *arguments))


class Job(NamedTuple):
    """A plan with the values to run it on, and where.

    A job with a `digest` of its program and values may be resumed, so its chunks do not depend on the machine's size.
    """

    plan: Plan
    fixed: Any
    varying: Varying
    dtype: np.dtype
    devices: Devices
    digest: str | None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """JAX's settings for this job, in this thread only."""
        with computing_in(self.dtype), jax.default_device(self.devices.members[0]):
            yield

    def share(self) -> list[jax.Array]:
        """The work that depends on no axis."""
        return self.plan.share(self.plan.program.constants, self.fixed)


def abstract(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The shapes and types of some arrays."""
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _in_dtype(value: Any, dtype: np.dtype) -> Any:
    """An input as the device will hold it, without a copy if it already is."""
    if isinstance(value, Column):
        return value.astype(dtype)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    value = unshared(np.asarray(value))
    return value.astype(dtype if value.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(value.dtype), copy=False)


def _trace(fn: Callable[..., Any], options: Any, dtype: np.dtype, structure: Any, fixed: Any, *varying: Any) -> Any:
    names, mapped, axes = varying

    def point(fixed: Any, *values: Any) -> Any:
        model, key = fixed
        with jax.default_matmul_precision("highest"):
            return fn(model.replace(dict(zip(names, values))), key, dtype, options)

    return Pointwise(point, structure.unflatten(fixed), mapped, axes)


@lru_cache(maxsize=64)
def _plan(digest: str | None, platform: str, *arguments: Any) -> Plan:
    return Plan(_trace(*arguments))


def prepare(
    fn: Callable[..., Any],
    options: Any,
    model: Any,
    key: Any,
    varying: Varying,
    dtype: np.dtype,
    devices: Devices,
    *,
    digest: bool = False,
) -> Job:
    """Trace `fn(model at a point, key, dtype, options)`, unless that was done for the same shapes before.

    For a `digest` it is traced afresh, since the data that a function closes over may have changed.
    """
    with computing_in(dtype), jax.default_device(devices.members[0]):
        varying = varying._replace(arrays=tuple(_in_dtype(x, dtype) for x in varying.arrays))
        # A batch that the points replace is cut to one point, so that it is not copied to the device whole.
        batched = model.batch_shapes() if prod(varying.shape) else {}
        first = (
            {name: x for name, x in varying.at((0,) * len(varying.shape)).items() if name in batched} if batched else {}
        )
        fixed = jax.tree.map(lambda x: _in_dtype(x, dtype), (model.replace(first), key))
        leaves, structure = jax.tree.flatten(fixed)
        points = tuple(
            jax.ShapeDtypeStruct((1,) * len(along) + x.shape[len(along) :], x.dtype)
            for x, along in zip(varying.arrays, varying.axes)
        )
        arguments = (fn, options, dtype, structure, abstract(leaves), varying.names, points, varying.axes)
        found = of_program(_trace(*arguments).traced, [*leaves, *varying.names]) if digest else None
        return Job(_plan(found, devices.platform, *arguments), fixed, varying, dtype, devices, found)
