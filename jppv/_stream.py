"""Run a function of a model over many points, chunk by chunk, into arrays on the host."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jppv_kernels.pointwise import Axes, Pointwise, Shape, box, window

from ._evaluate import Varying
from ._precision import computing_in

# A CPU's chunk should still be in the cache when it is copied out. An accelerator's must hide the launch latency.
_CHUNK_BYTES = {"cpu": 2**22}
_LARGE_CHUNK_BYTES = 2**28
_MOST_THREADS = 16

Corner = tuple[slice, ...]
Writer = Callable[[Corner, np.ndarray], None]


class Plan:
    """A traced function with its compiled forms. The first output leaf says where the others are valid."""

    def __init__(self, program: Pointwise) -> None:
        self.program = program
        self.share = jax.jit(program.share)
        self.compiled = lru_cache(maxsize=8)(self._compile)

    def _compile(self, chunk: Shape, alone: bool, shared: tuple[Any, ...], mapped: tuple[Any, ...]) -> Any:
        options: dict[str, Any] = {}
        if jax.default_backend() == "cpu":
            options["xla_cpu_prefer_vector_width"] = 512
            if not alone:  # the chunks already fill every core
                options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        # The outputs go back in to be written over: fresh ones would cost a page fault every 4 kB.
        run = jax.jit(partial(self.program.run, chunk), donate_argnums=2, keep_unused=True, compiler_options=options)
        return run.lower(list(shared), list(mapped), jax.eval_shape(partial(self.program.empty, chunk))).compile()


def _abstract(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def in_dtype(value: Any, dtype: np.dtype) -> Any:
    """An input as the device will hold it, without a copy if it already is."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    value = np.asarray(value)
    return value.astype(dtype if value.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(value.dtype), copy=False)


@lru_cache(maxsize=64)
def _plan(fn: Callable[..., Any], options: Any, dtype: np.dtype, structure: Any, fixed: Any, *varying: Any) -> Plan:
    names, mapped, axes = varying

    def point(fixed: Any, *values: Any) -> Any:
        model, key = fixed
        return fn(model.replace(dict(zip(names, values))), key, dtype, options)

    return Plan(Pointwise(point, structure.unflatten(fixed), mapped, axes))


class Job(NamedTuple):
    """A plan with the values to run it on."""

    plan: Plan
    fixed: Any
    varying: Varying
    dtype: np.dtype


def prepare(fn: Callable[..., Any], options: Any, model: Any, key: Any, varying: Varying, dtype: np.dtype) -> Job:
    """Trace `fn(model at a point, key, dtype, options)`, unless that was done for the same shapes before."""
    with computing_in(dtype):
        varying = varying._replace(arrays=tuple(in_dtype(x, dtype) for x in varying.arrays))
        # What the points replace is left out, so that it is neither copied to the device nor part of the cache's key.
        fixed = jax.tree.map(lambda x: in_dtype(x, dtype), (model.replace(dict.fromkeys(varying.names, 0.0)), key))
        leaves, structure = jax.tree.flatten(fixed)
        points = tuple(
            jax.ShapeDtypeStruct((1,) * len(along) + x.shape[len(along) :], x.dtype)
            for x, along in zip(varying.arrays, varying.axes)
        )
        plan = _plan(fn, options, dtype, structure, tuple(map(_abstract, leaves)), varying.names, points, varying.axes)
    return Job(plan, fixed, varying, dtype)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _chunking(job: Job) -> tuple[Shape, int]:
    """The shape of a chunk, and the number of threads."""
    program, shape, backend = job.plan.program, job.varying.shape, jax.default_backend()
    threads = min(_cores(), _MOST_THREADS) if backend == "cpu" else 2  # one computes while the other copies
    moved = [(x.size, along) for x, along in zip(program.outputs, program.out_axes)]
    moved += [(prod(x.shape[len(along) :]), along) for x, along in zip(job.varying.arrays, job.varying.axes)]
    per_point = (
        job.dtype.itemsize * sum(size * prod(window(along, shape)) for size, along in moved if along) / prod(shape)
    )
    tile = program.tile_points()
    tiles = min(_CHUNK_BYTES.get(backend, _LARGE_CHUNK_BYTES) / max(per_point, 1), prod(shape) / (4 * threads)) // tile
    # Rows of a few hundred bytes would make the copy to the host the slowest step.
    return box(shape, max(int(tiles) * tile, tile * min(8, int(2**24 / (tile * max(per_point, 1)))), tile)), threads


def run(job: Job, writers: Sequence[Writer], advance: Callable[[int], None]) -> tuple[int, ...] | None:
    """Hand each output leaf but the first to its writer, chunk by chunk. Stops at an invalid point and returns it."""
    program, varying = job.plan.program, job.varying
    if prod(varying.shape) == 0:
        return None
    chunk, threads = _chunking(job)
    counts = [-(-size // length) for size, length in zip(varying.shape, chunk)]
    chunks = prod(counts)
    threads = min(threads, chunks)

    def corners(number: int) -> tuple[list[slice], list[slice]]:
        """Where a chunk lies, stepping back at a ragged edge, and the part of it that no other chunk covers."""
        whole, new = [], []
        for at, length, size in zip(np.unravel_index(number, counts), chunk, varying.shape):
            start = min(int(at) * length, size - length)
            whole.append(slice(start, start + length))
            new.append(slice(int(at) * length, start + length))
        return whole, new

    def pieces(corner: Sequence[slice]) -> list[np.ndarray]:
        return [x[window(along, corner)] for x, along in zip(varying.arrays, varying.axes)]

    with computing_in(job.dtype):
        shared = job.plan.share(program.constants, job.fixed)
        examples = (tuple(map(_abstract, arrays)) for arrays in (shared, pieces(corners(0)[0])))
        compiled = job.plan.compiled(chunk, threads == 1, *examples)
    invalid: list[tuple[int, ...]] = []
    stop = threading.Event()

    def work(thread: int) -> None:
        # Each thread takes one stretch of the grid, so that no two of them fault on the same page of the result.
        with computing_in(job.dtype):
            shapes = [(x.shape + window(along, chunk), x.dtype) for x, along in zip(program.outputs, program.out_axes)]
            out = _buffers(tuple(shapes))
            for number in range(chunks * thread // threads, chunks * (thread + 1) // threads):
                if stop.is_set():
                    return
                whole, new = corners(number)
                out = compiled(shared, pieces(whole), out)
                if (point := _deliver(out, program.out_axes, whole, writers)) is not None:
                    invalid.append(point)
                    stop.set()
                advance(prod(part.stop - part.start for part in new))

    if threads == 1:
        work(0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            try:
                for done in as_completed([pool.submit(work, thread) for thread in range(threads)]):
                    done.result()
            finally:
                stop.set()
    return min(invalid, default=None)


@partial(jax.jit, static_argnums=0)
def _buffers(shapes: tuple[tuple[Shape, np.dtype], ...]) -> list[jax.Array]:
    return [jax.numpy.zeros(*shape) for shape in shapes]


def _deliver(out: list[Any], axes: list[Axes], corner: list[slice], writers: Sequence[Writer]) -> Any:
    # The NumPy views must be gone before the buffers are donated again, which is why this is a function.
    valid, *values = map(np.asarray, out)
    if not valid.all():
        where = dict(zip(axes[0], np.unravel_index(valid.argmin(), valid.shape)))
        return tuple(part.start + int(where.get(axis, 0)) for axis, part in enumerate(corner))
    for value, along, write in zip(values, axes[1:], writers):
        # What does not vary along an axis is written by that axis's first chunk alone.
        if all(part.start == 0 for axis, part in enumerate(corner) if axis not in along):
            write(tuple(part if axis in along else slice(None) for axis, part in enumerate(corner)), value)
    return None


@contextmanager
def progress(points: int) -> Iterator[Callable[[int], None]]:
    """A function to call with each number of points done. On a terminal, it draws a bar."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(f"{points:,} points", total=points)
    with bar:
        yield partial(bar.advance, task)
