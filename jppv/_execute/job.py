"""Trace a function of many points, once for each set of shapes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jppv._base.precision import computing_in, is_key, unshared
from jppv._protocol import Corner, Varying
from jppv_kernels.pointwise import Pointwise, Shape
from .devices import Devices
from .fingerprint import of_program
from .lazy_axis import LazyAxis


class Compiled:
    """A traced function with its compiled forms. The first output leaf says where the others are valid."""

    def __init__(self, program: Pointwise) -> None:
        self.program = program
        self.share = jax.jit(program.share)
        self.cached = lru_cache(maxsize=8)(lambda make, *arguments: make(program, *arguments))


class Job(NamedTuple):
    """A traced function with the values to run it on, and where.

    One that is `steady` may be resumed, so its chunks do not depend on the machine's size. With a `chunk`, they have
    that shape whatever the grid's.
    """

    compiled: Compiled
    fixed: Any
    varying: Varying
    dtype: np.dtype
    devices: Devices
    steady: bool = False
    chunk: Shape | None = None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """JAX's settings for this job, in this thread only."""
        with computing_in(self.dtype), jax.default_device(self.devices.members[0]):
            yield

    def share(self) -> list[jax.Array]:
        """The work that depends on no axis."""
        return self.compiled.share(self.compiled.program.constants, self.fixed)

    def cut(self, corner: Corner) -> "Job":
        """The same job over a box of its grid."""
        return self._replace(varying=self.varying.cut(corner))

    def digest(self) -> str:
        """Of its program and of the values that all points share."""
        with self.computing():
            return of_program(self.compiled.program.traced, [*jax.tree.leaves(self.fixed), *self.varying.names])


def abstract(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The shapes and types of some arrays."""
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _in_dtype(value: Any, dtype: np.dtype) -> Any:
    """An input as the device will hold it, without a copy if it already is."""
    if isinstance(value, LazyAxis):
        return value.astype(dtype)
    if is_key(value):
        return value
    value = unshared(np.asarray(value))
    return value.astype(dtype if value.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(value.dtype), copy=False)


@lru_cache(maxsize=64)
def _compiled(
    fn: Callable[..., Any], static: Any, platform: str, structure: Any, fixed: Any, *varying: Any
) -> Compiled:
    names, mapped, axes = varying

    @jax.default_matmul_precision("highest")
    def point(fixed: Any, *values: Any) -> Any:
        return fn(fixed, dict(zip(names, values)), *static)

    return Compiled(Pointwise(point, structure.unflatten(fixed), mapped, axes))


def make_job(
    fn: Callable[..., Any], fixed: Any, varying: Varying, dtype: np.dtype, static: tuple[Any, ...], devices: Devices
) -> Job:
    """Trace `fn(fixed, the varying inputs at a point, dtype, *static)`, unless that was done for the same shapes."""
    with computing_in(dtype), jax.default_device(devices.members[0]):
        varying = varying._replace(arrays=tuple(_in_dtype(x, dtype) for x in varying.arrays))
        fixed = jax.tree.map(lambda x: _in_dtype(x, dtype), fixed)
        leaves, structure = jax.tree.flatten(fixed)
        points = varying.shapes((1,) * len(varying.shape))
        shapes = (structure, abstract(leaves), varying.names, points, varying.axes)
        return Job(_compiled(fn, (dtype, *static), devices.platform, *shapes), fixed, varying, dtype, devices)
