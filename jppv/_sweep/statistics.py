"""Run a job through the reducing kernel, and gather its chunks' statistics on the host.

There they are one float64 array, whose first axis holds the fields of `Statistics` and then what rounding has dropped
from the total. Positions are exact in it up to 2^53.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from math import prod
from typing import Any, NoReturn

import numpy as np

from jppv._base.interrupts import thread_pool
from jppv._base.limits import require_memory
from jppv._execute import STEADY_PARTS, Advance, Chunk, Chunks, Job, Kernel, bytes_per_point, stream
from jppv_kernels.extremes import Statistics, merge
from jppv_kernels.pointwise import Axes, Pointwise, Shape, box, on_axes
from jppv_kernels.reduction import Reducer

FIELDS = len(Statistics._fields) + 1
_MOST_TILES = 256  # in a chunk, which then takes long enough to hide the host's work
_MOST_POINTS = 2**29  # in a chunk, whose positions are 32-bit; `box` may round this up


def join(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The statistics of two sets of points."""
    with np.errstate(invalid="ignore", over="ignore"):
        found = merge(Statistics(*a[:-1]), Statistics(*b[:-1]), np)
        taken = found.total - a[-2]  # Knuth's two-sum
        return np.stack([*found, a[-1] + b[-1] + ((a[-2] - (found.total - taken)) + (b[-2] - taken))])


def _kernel(program: Pointwise, reduced: Axes, dtype: np.dtype, platform: str, chunk: Shape, tile: Shape) -> Kernel:
    """The statistics of the program's outputs over a chunk."""
    kernel = Reducer(program, reduced, dtype, platform)
    return Kernel(lambda shared, mapped, seen, _: kernel.run(chunk, tile, shared, mapped, seen), kernel.shapes(chunk))


def _chunk_and_tile(job: Job, kernel: Reducer) -> tuple[Shape, Shape]:
    """These depend on neither cores nor devices, and so neither does the rounding of a mean."""
    program, shape, room = job.compiled.program, job.varying.shape, job.devices.chunk_bytes()
    size = min(program.tile_points(), _MOST_POINTS)
    most = min(_MOST_TILES * size, _MOST_POINTS, int(room / max(bytes_per_point(job), 1e-9)))
    points = min(most, max(prod(shape) // STEADY_PARTS, size * (8 if kernel.on_cpu else 1)))
    inner, kept = on_axes(kernel.reduced, shape), on_axes(kernel.kept_axes(shape), shape)
    if kernel.reduced[-1] == len(shape) - 1:
        chunk = box(shape, points)
    else:
        widest = max(room // (4 * job.dtype.itemsize * sum(x.size for x in program.outputs)), 1)
        width = min(prod(kernel.tile(shape, size)[len(inner) :]), widest)
        inner = box(inner, max(points // width, 1))
        chunk = inner + box(kept, min(max(points // prod(inner), width), widest))
    return chunk, kernel.tile(chunk, size)


def reduce_job(
    job: Job, reduced: Axes, origin: Shape, whole: Shape, advance: Advance, fail: Callable[[list[int]], NoReturn]
) -> list[np.ndarray]:
    """Each output's statistics, as (fields, its own shape, the kept axes that it varies along).

    The job's grid starts at `origin` in one of shape `whole`, along whose flattened reduced axes positions count.
    """
    program, shape, platform = job.compiled.program, job.varying.shape, job.devices.platform
    kernel = Reducer(program, reduced, job.dtype, platform)
    shapes = [(FIELDS, *x.shape, *on_axes(kept, shape)) for x, kept in zip(program.outputs[1:], kernel.kept)]
    mend = "Reduce more axes, keep less with `output`, or pass `store`."
    require_memory(24 * sum(map(prod, shapes)), "What is left of this grid after `reduce`", mend)
    with job.computing():
        size, tile = _chunk_and_tile(job, kernel)
        chunks = Chunks(job, size, job.share(), (_kernel, reduced, job.dtype, platform, size, tile), reduced)
    strides = {axis: prod(on_axes(reduced[i + 1 :], whole)) for i, axis in enumerate(reduced)}
    constant = [tuple(axis for axis in kernel.kept_axes(shape) if axis not in kept) for kept in kernel.kept]
    statistics = [np.zeros(x) for x in shapes]

    def convert(chunk: Chunk, out: Sequence[np.ndarray]) -> tuple[Chunk, list[tuple[np.ndarray, np.ndarray]] | None]:
        """The first chunk along the reduced axes goes straight to its place. Any other is returned, to be joined."""
        if not out[0].all():
            return chunk, None
        fresh, found = [slice(start + seen, start + n) for start, seen, n in zip(*chunk)], []
        for leaf, (own, kept) in enumerate(zip(kernel.own, kernel.kept)):
            if not chunk.leads(constant[leaf]):
                continue
            unseen: Any = (..., *(slice(chunk.seen[axis], None) for axis in kept))
            values, at = out[2 * leaf + 1][unseen], out[2 * leaf + 2][unseen]
            part = place = statistics[leaf][(..., *on_axes(kept, fresh))]
            if not chunk.leads(reduced):
                part = np.zeros(place.shape)
                found.append((place, part))
            position = float(sum((origin[axis] + chunk.starts[axis]) * strides[axis] for axis in own))
            for axis in own[::-1]:
                at, last = np.divmod(at, size[axis]) if axis != own[0] else (at, at)
                position = position + last * float(strides[axis])
            part[:2], part[2:4], part[4] = values[:2], position, values[2]
        return chunk, found

    for chunk, found in _in_order(chunks, convert):
        if found is None:
            index = stream.run(job.cut(chunk.corner), [], lambda _: None, keeps=False) or (0,) * len(shape)
            fail([sum(parts) for parts in zip(origin, chunk.starts, index)])
        for place, part in found:
            place[...] = join(place, part)
        advance(chunk.points)
    return statistics


def _in_order(chunks: Chunks, convert: Any) -> Iterator[Any]:
    """Each chunk's result in turn, while a few of the next are computed."""
    with thread_pool(chunks.threads) as pool:
        waiting: deque[Future[list[Any]]] = deque()
        for number in range(chunks.rounds):
            waiting.append(pool.submit(chunks.run, number, convert))
            if len(waiting) > 2 * chunks.threads:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()
