"""Run a job, chunk by chunk, into arrays on the host."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
from jax import Array

from jppv._base.interrupts import thread_pool
from jppv._base.labels import Labels
from jppv._base.limits import require_memory
from jppv._protocol import Corner, Model, substitute
from jppv_kernels.pointwise import Axes, Pointwise, Shape, box, on_axes, points_first
from . import pages
from .chunks import STEADY_PARTS, Advance, Chunk, Chunks, Kernel, bytes_per_point
from .devices import one_device
from .evaluation import batched_inputs, fail
from .job import Job, make_job

_WHOLE_BYTES = 2**25  # from this size a result no longer fits the cache, and copying it costs as much as computing it

# Takes a chunk of one output, laid out as `Pointwise` does. With no corner it is the whole output, to keep.
Writer = Callable[[Corner | None, np.ndarray], None]


def every_point(program: Pointwise, chunk: Shape, tile: Shape) -> Kernel:
    """The program's outputs over a chunk."""
    return Kernel(lambda shared, mapped, _, out: program.run(chunk, tile, shared, mapped, out), program.shapes(chunk))


def _chunk_shape(job: Job) -> Shape:
    program, shape, devices = job.compiled.program, job.varying.shape, job.devices
    per_point = max(bytes_per_point(job, [(x.size, along) for x, along in zip(program.outputs, program.out_axes)]), 1)
    most = devices.chunk_bytes() / per_point
    parts = STEADY_PARTS if job.steady else 4 * devices.threads() * len(devices)
    if devices.platform != "cpu":  # where a tile is larger than any chunk
        return box(shape, int(min(most, max(most / 64, prod(shape) / parts))))
    tile = program.tile_points()
    tiles = min(most, prod(shape) / parts) // tile
    # Rows of a few hundred bytes would make the copy to the host the slowest step.
    return box(shape, max(int(tiles) * tile, tile * min(8, int(2**24 / (tile * per_point))), tile))


def run(job: Job, writers: Sequence[Writer], advance: Advance, *, keeps: bool) -> tuple[int, ...] | None:
    """Hand each output leaf but the first to its writer. Stops at an invalid point, and returns it.

    `keeps` says that the writers can keep a whole output without copying it.
    """
    if prod(job.varying.shape) == 0:
        return None
    with job.computing():
        shared = job.share()
        if keeps and (out := _at_once(job, shared)) is not None:
            valid, *values = map(pages.take_over, out)
            for value, write in zip(values, writers):
                write(None, value)
            return _first_invalid(valid, job.compiled.program.out_axes[0], [0] * len(job.varying.shape))
        shape = job.chunk or _chunk_shape(job)
        chunks = Chunks(job, shape, shared, (every_point, shape, box(shape, job.compiled.program.tile_points())))
    return _in_chunks(chunks, writers, advance)


def collect(job: Job) -> tuple[Any, tuple[int, ...] | None]:
    """What the job's function returns after its flag, in NumPy with the grid's axes first; and any invalid point."""
    program, shape = job.compiled.program, job.varying.shape
    shapes = program.shapes(shape)[1:]
    sizes = [x.size for x in shapes]
    require_memory(sum(sizes) * job.dtype.itemsize, "This batch", "Use jppv.sweep with `output`.")
    # One allocation, since NumPy asks for huge pages only for a large one.
    block = np.empty(sum(sizes), job.dtype)
    arrays = [part.reshape(x.shape) for x, part in zip(shapes, np.split(block, np.cumsum(sizes)))]

    def write(leaf: int, corner: Corner | None, value: np.ndarray) -> None:
        if corner is None:
            arrays[leaf] = value
        else:
            arrays[leaf][(..., *on_axes(program.out_axes[leaf + 1], corner))] = value

    invalid = run(job, [partial(write, leaf) for leaf in range(len(arrays))], lambda _: None, keeps=True)
    leaves = (points_first(array, along, shape) for array, along in zip(arrays, program.out_axes[1:]))
    return program.unflatten([True, *leaves])[1], invalid


def over_batch(fn: Callable[..., Any], model: Model, key: Array | None, dtype: np.dtype, *static: Any) -> Any:
    """What a job's function of a model and a key returns at each point of the model's own concrete batch."""
    batch = batched_inputs(model)
    # The batch is cut to one point, so that it is not copied to the device whole.
    single = substitute(model, batch.at() if all(batch.shape) else {}, labels=Labels())
    found, invalid = collect(make_job(fn, (single, key), batch, dtype, static, one_device()))
    if invalid is not None:
        fail(substitute(model, batch.at(invalid)), dtype, f"At batch index {', '.join(map(str, invalid))}: ")
    return found


def _at_once(job: Job, shared: list[jax.Array]) -> list[jax.Array] | None:
    """The outputs from a single call, for a large grid of formulas that need no scratch memory to speak of."""
    program, shape = job.compiled.program, job.varying.shape
    shapes = program.shapes(shape)
    size = sum(x.size * x.dtype.itemsize for x in shapes)
    on_one_cpu = job.devices.platform == "cpu" and len(job.devices) == 1
    if not on_one_cpu or job.steady or not pages.AVAILABLE or program.scratch > 1 or size < _WHOLE_BYTES:
        return None
    whole = Chunks(job, shape, shared, (every_point, shape, shape))
    if whole.executable.memory_analysis().temp_size_in_bytes > size / 16:
        return None
    return whole.executable(whole.common, ({}, None), pages.untouched(shapes))


def _in_chunks(chunks: Chunks, writers: Sequence[Writer], advance: Advance) -> tuple[int, ...] | None:
    flag, *axes = chunks.job.compiled.program.out_axes
    leaves = [(write, tuple(a for a in range(len(chunks.shape)) if a not in own)) for write, own in zip(writers, axes)]
    invalid: list[tuple[int, ...]] = []
    stop = threading.Event()

    def deliver(chunk: Chunk, out: Sequence[np.ndarray]) -> None:
        if (point := _first_invalid(out[0], flag, chunk.starts)) is not None:
            invalid.append(point)
            return stop.set()
        corner = chunk.corner
        for value, (write, constant) in zip(out[1:], leaves):
            if not constant:
                write(corner, value)
            elif chunk.leads(constant):
                write(tuple(slice(None) if axis in constant else part for axis, part in enumerate(corner)), value)
        advance(chunk.points)

    def work(thread: int) -> None:
        # Each thread takes one stretch of the grid, so that no two of them fault on the same page of the result.
        for number in range(chunks.rounds * thread // chunks.threads, chunks.rounds * (thread + 1) // chunks.threads):
            if not stop.is_set():
                chunks.run(number, deliver)

    if chunks.threads == 1:
        work(0)
    else:
        with thread_pool(chunks.threads) as pool:
            try:
                for done in as_completed([pool.submit(work, thread) for thread in range(chunks.threads)]):
                    done.result()
            finally:
                stop.set()
    return min(invalid, default=None)


def _first_invalid(valid: Any, along: Axes, starts: Sequence[int]) -> tuple[int, ...] | None:
    if valid.all():
        return None
    where = dict(zip(along, np.unravel_index(valid.argmin(), valid.shape)))
    return tuple(start + int(where.get(axis, 0)) for axis, start in enumerate(starts))
