"""A stored sweep as tasks that can be done in any order, by any process, and need be done only once."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial, reduce
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jppv._base import interrupts
from jppv._base.files import replacing
from jppv._execute import Advance
from jppv._protocol import Corner
from jppv._sweep.cases import Cases
from jppv._sweep.reduce import Reduction
from jppv._sweep.statistics import join
from jppv_kernels.pointwise import Shape, box
from .folder import Store

_BLOCK_BYTES = 2**26  # two blocks are in memory at a time
_MOST_TILES = 2**12  # in a task, which bounds the work that a kill can lose
_LEAST_TASKS = 16
_LEAST_WIDTH = 512  # kept points in a block of a reduced sweep, to fill the vector units
_WRITERS = 4


def block_lengths(work: Cases | Reduction, blank: xr.Dataset) -> dict[str, int]:
    """A task's length along each of the grid's dimensions. Along those that are kept, it is also a chunk's."""
    grid, cases = work.grid, work.cases if isinstance(work, Reduction) else work
    dims, job = grid.labels.dims, next(iter(cases.all.values())).job
    with job.computing():
        tile = min(case.job.compiled.program.tile_points() for case in cases.all.values())
    sizes = dict(zip(grid.rest(dims), grid.varying.shape))
    kept = {dim: size for dim, size in sizes.items() if dim in blank.dims}
    reduced = {dim: size for dim, size in sizes.items() if dim not in kept}
    per_point = sum(x.dtype.itemsize * prod(n for d, n in x.sizes.items() if d not in dims) for x in blank.values())
    least = min(tile, 2**16)
    points = min(_MOST_TILES * tile, max(prod(sizes.values()) // _LEAST_TASKS, least))
    width = min(max(points // prod(reduced.values()), min(_LEAST_WIDTH, least)), _BLOCK_BYTES // max(per_point, 1))
    lengths = dict(zip(kept, box(tuple(kept.values()), width)))
    lengths |= dict(zip(reduced, box(tuple(reduced.values()), max(points // prod(lengths.values()), 1))))
    # Each choice is a task of its own, unless the choices are to be reduced.
    return {dim: lengths.get(dim, 1 if dim in blank.dims else size) for dim, size in zip(dims, grid.shape)}


def _boxes(corner: Corner, lengths: Shape) -> Iterator[Corner]:
    along = ([slice(at, min(at + n, x.stop)) for at in range(x.start, x.stop, n)] for x, n in zip(corner, lengths))
    for part in product(*along):
        interrupts.check()
        yield part


def _points(corner: Corner) -> int:
    return prod(part.stop - part.start for part in corner)


class Task(NamedTuple):
    """A box of the grid. With a `file`, it is one of several slabs of a block, whose statistics wait there."""

    corner: Corner
    file: Path | None = None


class Blocks:
    """What is left to do in a store."""

    def __init__(self, work: Cases | Reduction, store: Store) -> None:
        self.work, self.store, self.dims = work, store, work.grid.labels.dims
        lengths, reduced = store.load(), work.names if isinstance(work, Reduction) else ()
        self.slab = tuple(lengths[dim] for dim in self.dims)
        self.block = tuple(size if dim in reduced else lengths[dim] for dim, size in zip(self.dims, work.grid.shape))

    def missing(self) -> Iterator[tuple[Corner, list[Task]]]:
        """Each block that is not in the store, with its tasks."""
        for number, block in enumerate(_boxes(self.work.grid.start(), self.block)):
            if not self.store.has(dict(zip(self.dims, block))):
                slabs = enumerate(_boxes(block, self.slab))
                tasks = [Task(slab, self.store.ledger / f"{number}-{i}.npz") for i, slab in slabs]
                yield block, tasks if len(tasks) > 1 else [Task(block)]

    def pending(self) -> list[Task]:
        """The tasks that no process has done."""
        return [task for _, tasks in self.missing() for task in tasks if not task.file or not _is_whole(task.file)]

    def done(self, pending: list[Task]) -> int:
        """The number of points outside these tasks."""
        return prod(self.work.grid.shape) - sum(_points(task.corner) for task in pending)

    def run(self, tasks: Iterable[Task], advance: Advance) -> None:
        """Do these tasks."""
        _overlapped(self._writes(task, advance) for task in tasks)

    def gather(self) -> None:
        """Write the blocks whose slabs are all done."""
        _overlapped(self._of_block(block, self._joined(block, tasks)) for block, tasks in self.missing())

    def _joined(self, block: Corner, tasks: list[Task]) -> xr.Dataset:
        if not isinstance(self.work, Reduction) or tasks[0].file is None:
            raise OSError(f"A chunk has vanished from {self.store.path}. Run the same sweep again to restore it.")
        return self.work.dataset(block, reduce(lambda a, b: [*map(join, a, b)], (_load(task.file) for task in tasks)))

    def _writes(self, task: Task, advance: Advance) -> list[Callable[[], None]]:
        if task.file is not None and isinstance(self.work, Reduction):
            return [partial(_save, task.file, self.work.statistics(task.corner, advance))]
        return self._of_block(task.corner, self.work.compute(task.corner, advance))

    def _of_block(self, block: Corner, ds: xr.Dataset) -> list[Callable[[], None]]:
        box = dict(zip(self.dims, block))
        return [partial(self.store.write, name, box, ds.variables[name]) for name in self.store.arrays]


def _overlapped(batches: Iterable[list[Callable[[], None]]]) -> None:
    """Carry out each batch of writes while the next is being computed. Those begun are completed, even on Ctrl-C."""
    with interrupts.thread_pool(_WRITERS) as pool:
        writing: list[Future[None]] = []
        for batch in batches:
            for write in writing:
                write.result()
            writing = [pool.submit(write) for write in batch]
        for write in writing:
            write.result()


def _save(file: Path, statistics: list[np.ndarray]) -> None:
    with replacing(file) as draft, draft.open("wb") as stream:
        np.savez(stream, *statistics)


def _load(file: Any) -> list[np.ndarray]:
    with np.load(file) as arrays:
        return list(arrays.values())


def _is_whole(file: Path) -> bool:
    interrupts.check()
    return zipfile.is_zipfile(file)  # its index comes last
