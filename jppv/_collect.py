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

from jppv_kernels.pointwise import Axes, Pointwise, Shape

from . import _dataset
from ._chunks import Corner
from ._grid import Grid, require_alike
from ._labels import Labels
from ._layout import ZERO, Layout, all_columns
from ._limits import require_memory
from ._model import Model
from ._stream import Writer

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


def _leaves(program: Pointwise) -> Any:
    """The function's result, less its flag of validity, with a `Leaf` for each array."""
    leaves = (
        Leaf(i - 1, x.shape, x.dtype, along) for i, (x, along) in enumerate(zip(program.outputs, program.out_axes))
    )
    return program.unflatten(leaves)[1]


class Store:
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


class Collector(ABC):
    """Arrays for a sweep's results, allocated only once they are known to fit."""

    def __init__(
        self,
        grid: Grid,
        stores: dict[str, Store],
        more: Sequence[Store] = (),
        overhead: int = 0,
        *,
        dense: bool = False,
    ) -> None:
        self.grid, self.stores = grid, stores
        self.keeps = not grid.choices  # whether each store has one source, which it could simply keep
        size = overhead + sum(store.nbytes for store in (*stores.values(), *more))
        require_memory(
            size, f"A grid of {prod(grid.shape):,} points", "Use fewer points, `output`, `reduce` or `store`."
        )
        for store in (*stores.values(), *more):
            store.allocate(touch=dense)

    def _whole_writers(self, leaves: Mapping[str, Leaf], picks: dict[int, int]) -> dict[int, Writer]:
        return {x.number: self.stores[name].writer(x, picks) for name, x in leaves.items()}

    @abstractmethod
    def writers(self, program: Pointwise, picks: dict[int, int]) -> list[Writer]:
        """One writer for each of the program's outputs."""

    @abstractmethod
    def dataset(self) -> xr.Dataset:
        """The result, once it is filled."""


class EveryTerm(Collector):
    """The default result."""

    def __init__(self, grid: Grid, model: Model, programs: Sequence[Pointwise]) -> None:
        cases = [_leaves(program) for program in programs]
        require_alike(cases)
        self.example, (batch, inner) = cases[0], _batch(programs[0], model)
        self.labels = grid.labels.then(inner)
        self.columns = all_columns(self.example.layout)
        stores = {
            name: Store(grid, [_dataset.summaries(d)[name] for d in cases], batch)
            for name in _dataset.summaries(self.example)
        }
        # Where each term is a variable of its own, it can be a view of the part that the kernel computed it in.
        layouts = {(d.layout, tuple(part.shape for part in d.parts)) for d in cases}
        self.by_part = len(layouts) == 1 and _dataset.is_separate(self.example.variables)
        if self.by_part:
            self.terms = [Store(grid, parts, batch, parts[0].shape[-1]) for parts in zip(*(d.parts for d in cases))]
        else:
            self.terms = [Store(grid, [part for d in cases for part in d.parts], batch, len(self.columns))]
        super().__init__(
            grid, stores, self.terms, len(self.columns) * _dataset.LABEL_BYTES, dense=ZERO not in self.columns
        )
        self.keeps &= self.by_part

    def writers(self, program: Pointwise, picks: dict[int, int]) -> list[Writer]:
        d = _leaves(program)
        writers = self._whole_writers(_dataset.summaries(d), picks)
        for index, part in enumerate(d.parts):
            if self.by_part:
                writers[part.number] = self.terms[index].writer(part, picks, slice(None), slice(None))
            else:
                places = _places(d.layout, tuple(part.shape[-1] for part in d.parts))
                writers[part.number] = self.terms[0].writer(part, picks, *places[index])
        return [writers[number] for number in sorted(writers)]

    def dataset(self) -> xr.Dataset:
        values = {name: store.whole()[0] for name, store in self.stores.items()}
        terms: Any = self.terms[0].whole()
        if self.by_part:
            rows = [row for store in self.terms for row in store.whole()]
            rows.append(np.broadcast_to(self.terms[0].dtype.type(0), rows[0].shape))
            # Terms that are equal share memory, so writing to one must not be possible.
            shared = Counter(self.columns)
            terms = [rows[c] if shared[c] == 1 else np.broadcast_to(rows[c], rows[0].shape) for c in self.columns]
        return _dataset.assemble(self.example, self.labels, values, terms)


class Output(Collector):
    """What the user's `output` returns. Its own axes are named after the batch's, or else after the variable."""

    def __init__(self, grid: Grid, model: Model, programs: Sequence[Pointwise]) -> None:
        cases = [_leaves(program) for program in programs]
        for case in cases:
            if not isinstance(case, Mapping) or not all(isinstance(leaf, Leaf) for leaf in case.values()):
                raise ValueError('`output` must return a dict of arrays, such as {"share": d.share("mu")}.')
        if len({tuple((name, leaf.shape) for name, leaf in case.items()) for case in cases}) > 1:
            raise ValueError("`output` must return the same names and shapes for every value of a labelled axis.")
        self.batch, self.inner = _batch(programs[0], model)
        stores = {name: Store(grid, [case[name] for case in cases], leaf.shape) for name, leaf in cases[0].items()}
        super().__init__(grid, stores)

    def writers(self, program: Pointwise, picks: dict[int, int]) -> list[Writer]:
        writers = self._whole_writers(_leaves(program), picks)
        return [writers[number] for number in sorted(writers)]

    def dataset(self) -> xr.Dataset:
        data, labels = {}, self.grid.labels
        for name, store in self.stores.items():
            batch = self.inner.dims if store.core[: len(self.batch)] == self.batch else ()
            own = (f"{name}_{axis}" for axis in range(len(store.core) - len(batch)))
            data[name] = ((*self.grid.labels.dims, *batch, *own), store.whole()[0])
            labels = self.grid.labels.then(self.inner) if batch else labels
        return _dataset.labelled(data, labels, {})


def collector(grid: Grid, model: Model, programs: Sequence[Pointwise], *, default: bool) -> Collector:
    """Room for these programs' results over the grid."""
    return (EveryTerm if default else Output)(grid, model, programs)
