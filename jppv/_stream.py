"""Run a job, chunk by chunk, into arrays on the host."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from math import prod
from typing import Any

import jax
import numpy as np

from jppv_kernels.pointwise import Axes, Pointwise, Shape, box

from . import _pages
from ._chunks import STEADY_PARTS, Advance, Chunk, Chunks, Corner, Kernel, bytes_per_point
from ._plan import Job

_WHOLE_BYTES = 2**25  # from this size a result no longer fits the cache, and copying it costs as much as computing it

# Takes a chunk of one output, laid out as `Pointwise` does. With no corner it is the whole output, to keep.
Writer = Callable[[Corner | None, np.ndarray], None]


def every_point(program: Pointwise, chunk: Shape, tile: Shape) -> Kernel:
    """The program's outputs over a chunk."""
    return Kernel(lambda shared, mapped, _, out: program.run(chunk, tile, shared, mapped, out), program.shapes(chunk))


def _chunk_shape(job: Job) -> Shape:
    program, shape, devices = job.plan.program, job.varying.shape, job.devices
    per_point = max(bytes_per_point(job, [(x.size, along) for x, along in zip(program.outputs, program.out_axes)]), 1)
    most, parts = (
        devices.chunk_bytes() / per_point,
        STEADY_PARTS if job.digest else 4 * devices.threads() * len(devices),
    )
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
            valid, *values = map(_pages.take_over, out)
            for value, write in zip(values, writers):
                write(None, value)
            return _first_invalid(valid, job.plan.program.out_axes[0], [0] * len(job.varying.shape))
        shape = _chunk_shape(job)
        chunks = Chunks(job, shape, shared, (every_point, shape, box(shape, job.plan.program.tile_points())))
    return _in_chunks(chunks, writers, advance)


def _at_once(job: Job, shared: list[jax.Array]) -> list[jax.Array] | None:
    """The outputs from a single call, for a large grid of formulas that need no scratch memory to speak of."""
    program, shape = job.plan.program, job.varying.shape
    shapes = program.shapes(shape)
    size = sum(x.size * x.dtype.itemsize for x in shapes)
    on_one_cpu = job.devices.platform == "cpu" and len(job.devices) == 1
    if not on_one_cpu or job.digest or not _pages.AVAILABLE or program.scratch > 1 or size < _WHOLE_BYTES:
        return None
    whole = Chunks(job, shape, shared, (every_point, shape, shape))
    if whole.compiled.memory_analysis().temp_size_in_bytes > size / 16:
        return None
    return whole.compiled(whole.common, ({}, None), _pages.untouched(shapes))


def _in_chunks(chunks: Chunks, writers: Sequence[Writer], advance: Advance) -> tuple[int, ...] | None:
    flag, *axes = chunks.job.plan.program.out_axes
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
        with ThreadPoolExecutor(chunks.threads) as pool:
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
