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

from jppv_kernels.pointwise import Axes, Pointwise, Shape, box, window, zeros

from . import _pages
from ._evaluate import Varying
from ._precision import computing_in, unshared

# A CPU's chunk should still be in the cache when it is copied out. An accelerator's must hide the launch latency.
_CHUNK_BYTES = {"cpu": 2**22}
_LARGE_CHUNK_BYTES = 2**28
_MOST_THREADS = 16

_WHOLE_BYTES = 2**25  # from this size a result no longer fits the cache, and copying it costs as much as computing it

Corner = tuple[slice, ...]
# Takes a chunk of one output, laid out as `Pointwise` does. With no corner it is the whole output, to keep.
Writer = Callable[[Corner | None, np.ndarray], None]


class Plan:
    """A traced function with its compiled forms. The first output leaf says where the others are valid."""

    def __init__(self, program: Pointwise) -> None:
        self.program = program
        self.share = jax.jit(program.share)
        self.compiled = lru_cache(maxsize=8)(self._compile)

    def _compile(self, chunk: Shape, tiled: bool, alone: bool, shared: Sequence[Any], mapped: Sequence[Any]) -> Any:
        options: dict[str, Any] = {}
        if jax.default_backend() == "cpu":
            options["xla_cpu_prefer_vector_width"] = 512
            if not alone:  # the chunks already fill every core
                options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"

        compute = partial(self.program.run, chunk, box(chunk, self.program.tile_points()) if tiled else chunk)
        # The outputs go in to be written over: fresh ones would cost a page fault every 4 kB.
        jitted = jax.jit(compute, donate_argnums=2, keep_unused=True, compiler_options=options)
        return jitted.lower(list(shared), list(mapped), list(self.program.shapes(chunk))).compile()


def _abstract(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def in_dtype(value: Any, dtype: np.dtype) -> Any:
    """An input as the device will hold it, without a copy if it already is."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    value = unshared(np.asarray(value))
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
        # A batch that the points replace is cut to one point, so that it is not copied to the device whole.
        batched = model.batch_shapes() if prod(varying.shape) else {}
        first = (
            {name: x for name, x in varying.at((0,) * len(varying.shape)).items() if name in batched} if batched else {}
        )
        fixed = jax.tree.map(lambda x: in_dtype(x, dtype), (model.replace(first), key))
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


def run(job: Job, writers: Sequence[Writer], advance: Callable[[int], None], *, keeps: bool) -> tuple[int, ...] | None:
    """Hand each output leaf but the first to its writer. Stops at an invalid point, and returns it.

    `keeps` says that the writers can keep a whole output without copying it.
    """
    if prod(job.varying.shape) == 0:
        return None
    with computing_in(job.dtype):
        shared = job.plan.share(job.plan.program.constants, job.fixed)
        if keeps and (out := _at_once(job, shared)) is not None:
            valid, *values = map(_pages.take_over, out)
            for value, write in zip(values, writers):
                write(None, value)
            return _first_invalid(valid, job.plan.program.out_axes[0], [0] * len(job.varying.shape))
        return _in_chunks(job, shared, writers, advance)


def _at_once(job: Job, shared: list[jax.Array]) -> list[jax.Array] | None:
    """The outputs from a single call, for a large grid of formulas that need no scratch memory to speak of."""
    program, (_, mapped, _, shape) = job.plan.program, job.varying
    shapes = program.shapes(shape)
    size = sum(x.size * x.dtype.itemsize for x in shapes)
    if jax.default_backend() != "cpu" or not _pages.AVAILABLE or program.scratch > 1 or size < _WHOLE_BYTES:
        return None
    compiled = job.plan.compiled(shape, False, True, tuple(map(_abstract, shared)), tuple(map(_abstract, mapped)))
    if compiled.memory_analysis().temp_size_in_bytes > size / 16:
        return None
    return compiled(shared, list(mapped), _pages.untouched(shapes))


def _in_chunks(
    job: Job, shared: list[jax.Array], writers: Sequence[Writer], advance: Callable[[int], None]
) -> tuple[int, ...] | None:
    program, varying = job.plan.program, job.varying
    chunk, threads = _chunking(job)
    counts = [-(-size // length) for size, length in zip(varying.shape, chunk)]
    chunks, threads = prod(counts), min(threads, prod(counts))
    # An axis that no chunk cuts goes to the device once.
    uncut = {i: jax.device_put(x) for i, x in enumerate(varying.arrays) if prod(window(varying.axes[i], counts)) == 1}

    shapes = [window(along, chunk) + x.shape[len(along) :] for x, along in zip(varying.arrays, varying.axes)]

    def pieces(corner: Corner, staging: dict[int, np.ndarray]) -> list[Any]:
        for i, buffer in staging.items():
            buffer[...] = varying.arrays[i][window(varying.axes[i], corner)]
        return [staging[i] if i in staging else uncut[i] for i in range(len(shapes))]

    mapped = tuple(jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, varying.arrays))
    compiled = job.plan.compiled(chunk, True, threads == 1, tuple(map(_abstract, shared)), mapped)
    leaves = [
        (write, [axis in along for axis in range(len(chunk))]) for write, along in zip(writers, program.out_axes[1:])
    ]
    invalid: list[tuple[int, ...]] = []
    stop, spare = threading.Event(), _spare(compiled, tuple(uncut))

    def deliver(out: list[jax.Array], starts: list[int], corner: Corner) -> None:
        # The NumPy views must be gone before the buffers are donated again, which is why this is a function.
        if (point := _first_invalid(np.asarray(out[0]), program.out_axes[0], starts)) is not None:
            invalid.append(point)
            return stop.set()
        for value, (write, varies) in zip(out[1:], leaves):
            if all(varies):
                write(corner, np.asarray(value))
            elif not any(start for start, along in zip(starts, varies) if not along):
                # What does not vary along an axis is written by that axis's first chunk alone.
                write(tuple(part if along else slice(None) for part, along in zip(corner, varies)), np.asarray(value))

    def work(thread: int) -> None:
        # Each thread takes one stretch of the grid, so that no two of them fault on the same page of the result.
        with computing_in(job.dtype):
            try:
                out, staging = spare.pop()
            except IndexError:
                out = _zeros(program.shapes(chunk))
                staging = {i: _pages.aligned(x) for i, x in enumerate(mapped) if i not in uncut}
            for number in range(chunks * thread // threads, chunks * (thread + 1) // threads):
                if stop.is_set():
                    return
                # A chunk at a ragged edge steps back, so that all have one shape.
                due = [int(at) * length for at, length in zip(np.unravel_index(number, counts), chunk)]
                starts = [min(at, size - length) for at, size, length in zip(due, varying.shape, chunk)]
                corner = tuple(slice(start, start + length) for start, length in zip(starts, chunk))
                out = compiled(shared, pieces(corner, staging), out)
                deliver(out, starts, corner)
                advance(prod(part.stop - at for part, at in zip(corner, due)))
            if jax.default_backend() == "cpu":
                spare.append((out, staging))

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


@lru_cache(maxsize=1)
def _spare(compiled: Any, uncut: tuple[int, ...]) -> list[Any]:
    """The latest program's buffers, kept for its next run: fresh ones would take a small job as long as its work."""
    return []


_zeros = jax.jit(zeros, static_argnums=0)


def _first_invalid(valid: np.ndarray, along: Axes, starts: Sequence[int]) -> tuple[int, ...] | None:
    if valid.all():
        return None
    where = dict(zip(along, np.unravel_index(valid.argmin(), valid.shape)))
    return tuple(start + int(where.get(axis, 0)) for axis, start in enumerate(starts))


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
