"""The host arrays that a sweep fills, and the Dataset that they become."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jppv_kernels.pointwise import Axes, Pointwise, Shape, points_first

from . import _dataset
from ._grid import Grid, require_alike
from ._labels import Labels
from ._layout import ZERO
from ._limits import require_memory
from ._model import Model
from ._stream import Corner, Writer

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
    return program.structure.unflatten(leaves)[1]


class Store:
    """An array over (rows, grid, core) that takes memory along only the axes that its sources vary along."""

    def __init__(self, grid: Grid, sources: Sequence[Leaf], core: Shape, rows: int = 1) -> None:
        varies = {axis for leaf in sources for axis in leaf.along}
        kept = [size if axis in varies else 1 for axis, size in enumerate(grid.varying.shape)]
        self.grid, self.core, self.dtype = grid, core, np.result_type(*(leaf.dtype for leaf in sources))
        self.rows, self.kept = rows, grid.merge({axis: grid.shape[axis] for axis in grid.choices}, kept)
        self.nbytes = rows * prod(self.kept) * prod(core) * self.dtype.itemsize

    def allocate(self) -> None:
        # Zeros that are never written take no memory, so a proven zero costs nothing.
        rank = len(self.core)
        if prod(self.core) >= _WIDE:
            self.array = np.zeros((self.rows, *self.kept, *self.core), self.dtype)
        else:
            array = np.zeros((self.rows, *self.core, *self.kept), self.dtype)
            self.array = np.moveaxis(array, range(1, rank + 1), range(-rank, 0))

    def write(
        self, leaf: Leaf, picks: dict[int, int], rows: Any, columns: Any, corner: Corner, value: np.ndarray
    ) -> None:
        """Copy one chunk of a leaf. Unless `columns` is None, the leaf's last axis holds columns, for these rows."""
        sizes = iter(value.shape[len(leaf.shape) :])
        value = points_first(
            value, leaf.along, tuple(next(sizes) if a in leaf.along else 1 for a in range(len(corner)))
        )
        value = value[None] if columns is None else np.moveaxis(value, -1, 0)[columns]
        self.array[(slice(None), *self.grid.merge(picks, corner))][rows] = value

    def whole(self) -> np.ndarray:
        shape = (self.rows, *self.grid.shape, *self.core)
        return self.array if self.array.shape == shape else np.broadcast_to(self.array, shape)


def _as_slice(index: np.ndarray) -> Any:
    """A run of consecutive indices as a slice, which NumPy copies faster."""
    start = int(index[0])
    return slice(start, start + len(index)) if np.array_equal(index, np.arange(start, start + len(index))) else index


class Collector(ABC):
    """Arrays for a sweep's results, allocated only once they are known to fit."""

    def __init__(self, grid: Grid, stores: dict[str, Store], overhead: int = 0) -> None:
        self.grid, self.stores, self.points = grid, stores, prod(grid.shape)
        size = overhead + sum(store.nbytes for store in stores.values())
        require_memory(size, f"A grid of {self.points:,} points", "Use fewer points, or keep less with `output`.")
        for store in stores.values():
            store.allocate()

    def _whole_writers(self, leaves: Mapping[str, Leaf], picks: dict[int, int]) -> dict[int, Writer]:
        return {x.number: partial(self.stores[name].write, x, picks, slice(None), None) for name, x in leaves.items()}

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
        rows = len(_dataset.all_columns(self.example))
        stores = {
            name: Store(grid, [_dataset.summaries(d)[name] for d in cases], batch)
            for name in _dataset.summaries(self.example)
        }
        stores["terms"] = Store(grid, [part for d in cases for part in d.parts], batch, rows)
        super().__init__(grid, stores, rows * _dataset.LABEL_BYTES)

    def writers(self, program: Pointwise, picks: dict[int, int]) -> list[Writer]:
        d = _leaves(program)
        writers, columns = self._whole_writers(_dataset.summaries(d), picks), _dataset.all_columns(d)
        rows = np.argsort(columns, kind="stable")[np.count_nonzero(columns == ZERO) :]
        columns, start = columns[rows], 0
        for part in d.parts:
            width = part.shape[-1]
            mine = slice(*np.searchsorted(columns, [start, start + width]))
            source = slice(None) if width == 1 else _as_slice(columns[mine] - start)
            writers[part.number] = partial(self.stores["terms"].write, part, picks, _as_slice(rows[mine]), source)
            start += width
        return [writers[number] for number in sorted(writers)]

    def dataset(self) -> xr.Dataset:
        values = {name: store.whole()[0] for name, store in self.stores.items() if name != "terms"}
        return _dataset.assemble(self.example, self.labels, values, self.stores["terms"].whole())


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
