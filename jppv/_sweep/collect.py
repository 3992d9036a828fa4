"""The host arrays that a sweep fills, and the Dataset that they become."""

import mmap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jppv._base.labels import Labels
from jppv._base.limits import require_memory
from jppv._execute import Writer
from jppv._protocol import Corner, Model
from jppv._result import ZERO, Layout, all_columns, dataset
from jppv._result.dataset import View
from jppv_kernels.pointwise import Axes, Pointwise, Shape
from .grid import Grid, require_alike

_HUGE_PAGE = 2**21
_WIDE = 64  # numbers a point from which they, and not the points, make the longer contiguous run


class Leaf(NamedTuple):
    """One output of a traced function."""

    number: int
    shape: Shape
    dtype: np.dtype
    along: Axes


def _batch(program: Pointwise, model: Model) -> tuple[Shape, Labels]:
    """The shape and labels of the model's own batch."""
    batch = program.example[2]
    return batch.shape, Labels(batch.labels.dims, {**batch.labels.coords, **model.labels.coords}).fit(batch.shape)


def _views(program: Pointwise) -> list[View]:
    """The function's result, less its flag of validity, with a `Leaf` for each array."""
    outputs = enumerate(zip(program.outputs, program.out_axes), -1)
    leaves = (Leaf(number, x.shape, x.dtype, along) for number, (x, along) in outputs)
    return program.unflatten(leaves)[1]


class Buffer:
    """An array over (rows, grid, core) that takes memory along only the axes that its sources vary along."""

    def __init__(self, grid: Grid, sources: Sequence[Leaf], core: Shape, rows: int = 1) -> None:
        varies = {axis for leaf in sources for axis in leaf.along}
        kept = [size if axis in varies else 1 for axis, size in enumerate(grid.varying.shape)]
        self.grid, self.core, self.dtype = grid, core, np.result_type(*(leaf.dtype for leaf in sources))
        self.rows, self.kept = rows, grid.merge({axis: grid.shape[axis] for axis in grid.choices}, kept)
        self.nbytes = rows * prod(self.kept) * prod(core) * self.dtype.itemsize

    def allocate(self, *, touch: bool) -> None:
        """Make the array. `touch` says that all of it will be written, so that its pages may be faulted in now."""
        # Zeros that are never written take no memory, so a proven zero costs nothing.
        rank = len(self.core)
        if prod(self.core) >= _WIDE:
            self.array = np.zeros((self.rows, *self.kept, *self.core), self.dtype)
        else:
            array = np.zeros((self.rows, *self.core, *self.kept), self.dtype)
            self.array = np.moveaxis(array, range(1, rank + 1), range(-rank, 0))
            if touch and self.rows > 1 and self.nbytes < self.rows * _HUGE_PAGE:
                # Rows this short share huge pages, which every thread would otherwise clear at the same moment.
                array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize] = 0

    def writer(self, leaf: Leaf, picks: dict[int, int], rows: Any = 0, columns: Any = None) -> Writer:
        """Copies chunks of a leaf into these rows. Unless `columns` is None, the leaf's last axis holds them."""
        grid = len(self.grid.varying.shape)
        # Viewed as the leaf is laid out, (rows, core, grid), so that each chunk is one assignment.
        target = self.array[(slice(None), *self.grid.merge(picks, [slice(None)] * grid))]
        target = np.moveaxis(target, range(1, grid + 1), range(-grid, 0))
        spread = (..., *(slice(None) if axis in leaf.along else None for axis in range(grid)))
        last = len(self.core)

        def write(corner: Corner | None, value: np.ndarray) -> None:
            if columns is not None:
                value = (np.moveaxis(value, last, 0) if last else value)[columns]
            if corner is None:
                self.array = np.moveaxis(value[spread].reshape(target.shape), range(-grid, 0), range(1, grid + 1))
            else:
                target[(rows, ..., *corner)] = value[spread]

        return write

    def whole(self) -> np.ndarray:
        shape = (self.rows, *self.grid.shape, *self.core)
        return self.array if self.array.shape == shape else np.broadcast_to(self.array, shape)


def _as_slice(index: np.ndarray) -> Any:
    """A run of consecutive indices as a slice, which NumPy copies faster."""
    start = int(index[0])
    return slice(start, start + len(index)) if np.array_equal(index, np.arange(start, start + len(index))) else index


@lru_cache(maxsize=8)
def _places(layout: Layout, widths: tuple[int, ...]) -> list[tuple[Any, Any]]:
    """For each part, the rows of a Dataset's terms that it fills, and which of its columns fill them."""
    columns = all_columns(layout)
    rows = np.argsort(columns, kind="stable")[np.count_nonzero(columns == ZERO) :]
    columns, places = columns[rows], []
    for width, end in zip(widths, accumulate(widths)):
        mine = slice(*np.searchsorted(columns, [end - width, end]))
        places.append((_as_slice(rows[mine]), slice(None) if width == 1 else _as_slice(columns[mine] - end + width)))
    return places


class _Part(ABC):
    """Arrays for one view of a sweep's results."""

    def __init__(
        self, grid: Grid, buffers: dict[str, Buffer], more: Sequence[Buffer] = (), *, dense: bool = False
    ) -> None:
        self.grid, self.buffers, self.every, self.dense = grid, buffers, (*buffers.values(), *more), dense
        self.keeps = not grid.choices  # whether each buffer has one source, which it could simply keep
        self.nbytes = sum(buffer.nbytes for buffer in self.every)

    def _whole_writers(self, leaves: Mapping[str, Leaf], picks: dict[int, int]) -> dict[int, Writer]:
        return {x.number: self.buffers[name].writer(x, picks) for name, x in leaves.items()}

    @abstractmethod
    def writers(self, content: Any, picks: dict[int, int]) -> dict[int, Writer]:
        """One writer for each of the view's leaves, by its number."""

    @abstractmethod
    def dataset(self) -> xr.Dataset:
        """The result, once it is filled."""


class EveryTerm(_Part):
    """The default result."""

    def __init__(self, grid: Grid, views: Sequence[View], inner: Labels) -> None:
        cases = [view.content for view in views]
        require_alike(cases)
        self.example, batch = cases[0], cases[0].total.shape
        self.labels = grid.labels.then(inner).then(Labels(views[0].dims))
        self.columns = all_columns(self.example.layout)
        totals = list(map(dataset.totals, cases))
        buffers = {name: Buffer(grid, [own[name] for own in totals], batch) for name in totals[0]}
        # Where each term is a variable of its own, it can be a view of the part that the kernel computed it in.
        layouts = {(d.layout, tuple(part.shape for part in d.parts)) for d in cases}
        self.by_part = len(layouts) == 1 and dataset.is_separate(self.example.variables)
        if self.by_part:
            self.terms = [Buffer(grid, parts, batch, parts[0].shape[-1]) for parts in zip(*(d.parts for d in cases))]
        else:
            self.terms = [Buffer(grid, [part for d in cases for part in d.parts], batch, len(self.columns))]
        super().__init__(grid, buffers, self.terms, dense=ZERO not in self.columns)
        self.nbytes += len(self.columns) * dataset.LABEL_BYTES
        self.keeps &= self.by_part

    def writers(self, d: Any, picks: dict[int, int]) -> dict[int, Writer]:
        writers = self._whole_writers(dataset.totals(d), picks)
        for index, part in enumerate(d.parts):
            if self.by_part:
                writers[part.number] = self.terms[index].writer(part, picks, slice(None), slice(None))
            else:
                places = _places(d.layout, tuple(part.shape[-1] for part in d.parts))
                writers[part.number] = self.terms[0].writer(part, picks, *places[index])
        return writers

    def dataset(self) -> xr.Dataset:
        values = {name: buffer.whole()[0] for name, buffer in self.buffers.items()}
        terms: Any = self.terms[0].whole()
        if self.by_part:
            rows = [row for buffer in self.terms for row in buffer.whole()]
            rows.append(np.broadcast_to(self.terms[0].dtype.type(0), rows[0].shape))
            # Terms that are equal share memory, so writing to one must not be possible.
            shared = Counter(self.columns)
            terms = [rows[c] if shared[c] == 1 else np.broadcast_to(rows[c], rows[0].shape) for c in self.columns]
        return dataset.assemble(self.example, self.labels, values, terms)


class Output(_Part):
    """What the user's `output` returns. Its own axes are named after the batch's, or else after the variable."""

    def __init__(self, grid: Grid, views: Sequence[View], batch: Shape, inner: Labels) -> None:
        cases, self.dims = [view.content for view in views], views[0].dims
        for case in cases:
            if not isinstance(case, Mapping) or not all(isinstance(leaf, Leaf) for leaf in case.values()):
                raise ValueError('`output` must return a dict of arrays, such as {"share": d.share("mu")}.')
        if len({tuple((name, leaf.shape) for name, leaf in case.items()) for case in cases}) > 1:
            raise ValueError("`output` must return the same names and shapes for every value of a labelled axis.")
        self.batch, self.inner = batch, inner
        buffers = {name: Buffer(grid, [case[name] for case in cases], leaf.shape) for name, leaf in cases[0].items()}
        super().__init__(grid, buffers)

    def writers(self, content: Any, picks: dict[int, int]) -> dict[int, Writer]:
        return self._whole_writers(content, picks)

    def dataset(self) -> xr.Dataset:
        data, labels = {}, self.grid.labels
        for name, buffer in self.buffers.items():
            core = buffer.core[: len(buffer.core) - len(self.dims)]
            batch = self.inner.dims if core[: len(self.batch)] == self.batch else ()
            own = (f"{name}_{axis}" for axis in range(len(core) - len(batch)))
            data[name] = ((*self.grid.labels.dims, *batch, *own, *self.dims), buffer.whole()[0])
            labels = self.grid.labels.then(self.inner) if batch else labels
        return dataset.labelled(data, labels, {})


class Collector:
    """Room for these programs' results over the grid, allocated only once it is known to fit."""

    def __init__(self, grid: Grid, model: Model, programs: Sequence[Pointwise], *, default: bool) -> None:
        (batch, inner), cases = _batch(programs[0], model), [_views(program) for program in programs]
        if len({tuple(view.pattern for view in views) for views in cases}) > 1:
            raise ValueError("Some values of a labelled axis give exact results and some estimates. Sweep each alone.")
        self.patterns = [view.pattern for view in cases[0]]
        self.parts = [EveryTerm(grid, v, inner) if default else Output(grid, v, batch, inner) for v in zip(*cases)]
        self.keeps = all(part.keeps for part in self.parts)
        mend = "Use fewer points, `output`, `reduce` or `store`."
        require_memory(sum(part.nbytes for part in self.parts), f"A grid of {prod(grid.shape):,} points", mend)
        for part in self.parts:
            for buffer in part.every:
                buffer.allocate(touch=part.dense)

    def writers(self, program: Pointwise, picks: dict[int, int]) -> list[Writer]:
        """One writer for each of the program's outputs."""
        found = [part.writers(view.content, picks) for part, view in zip(self.parts, _views(program))]
        return [writer for writers in found for _, writer in sorted(writers.items())]

    def dataset(self) -> xr.Dataset:
        """The result, once it is filled."""
        return dataset.joined(self.patterns, [part.dataset() for part in self.parts])
