"""`reduce`: a sweep's variables as their minimum, mean and maximum over some dimensions."""

from collections.abc import Sequence
from copy import copy
from math import prod
from typing import Any, NoReturn

import jax
import numpy as np
import xarray as xr

from jppv._base.labels import Labels
from jppv._base.names import unknown
from jppv._execute import Advance
from jppv._protocol import Corner, Varying
from jppv._result import dataset
from jppv_kernels.pointwise import LANES, Axes, Pointwise, on_axes
from .cases import Case, Cases
from .collect import Collector
from .grid import Grid
from .statistics import FIELDS, join, reduce_job

_FIELD = "field of the statistics"
_STATISTICS = {"statistic": np.array(["min", "mean", "max"]), "extreme": np.array(["min", "max"])}


class Order:
    """The order of the axes on the device. The longest runs go last, where the compiler vectorises.

    Axes of choices are not among them: like a model's own batch, they are reduced on the host.
    """

    def __init__(self, grid: Grid, names: Sequence[str]) -> None:
        dims, shape = grid.rest(grid.labels.dims), grid.varying.shape
        self.dims = [dim for dim in dims if dim in names]
        self.kept = tuple(axis for axis, dim in enumerate(dims) if dim not in names)
        # The kernel needs an axis to reduce, if only a further one of length 1.
        reduced = tuple(axis for axis, dim in enumerate(dims) if dim in names) or (len(dims),)
        self.axes = reduced + self.kept if prod(on_axes(self.kept, shape)) >= LANES else self.kept + reduced
        self.reduced = tuple(map(self.axes.index, reduced))

    def arrange(self, values: Sequence[Any], further: Any) -> tuple[Any, ...]:
        """One value for each axis, in this order."""
        return on_axes(self.axes, [*values, further])

    def varying(self, varying: Varying) -> Varying:
        """The same inputs over the axes in this order."""
        axes = tuple(tuple(map(self.axes.index, along)) for along in varying.axes)
        return varying._replace(axes=axes, shape=self.arrange(varying.shape, 1))


class Reduction:
    """A sweep that collapses the dimensions `names`. Its jobs run over the axes in `order`."""

    def __init__(self, cases: Cases, names: tuple[str, ...], order: Order) -> None:
        self.cases, self.grid, self.names, self.order = cases, cases.grid, names, order
        # Naming the statistics is the same work as naming any outputs, with their fields for a further axis.
        self.programs = {picks: self._of_statistics(case.job.compiled.program) for picks, case in cases.all.items()}
        if others := [name for name in names if name not in self.grid.labels.dims]:
            inner = self._collector(self.grid.start(1), self.programs.values()).dataset().dims
            dims = [dim for dim in dict.fromkeys(map(str, (*self.grid.labels.dims, *inner))) if dim != _FIELD]
            for name in set(others) - set(dims):
                raise unknown("axis in `reduce`:", name, dims)

    def _kept_by(self, along: Axes) -> Axes:
        return tuple(self.order.kept.index(self.order.axes[a]) for a in along if a not in self.order.reduced)

    def _of_statistics(self, program: Pointwise) -> Pointwise:
        if any(x.dtype.kind == "c" for x in program.outputs):
            raise ValueError("`reduce` cannot order complex numbers. Return their parts from `output`.")
        twin = copy(program)
        twin.outputs = [jax.ShapeDtypeStruct(x.shape, np.float64) for x in program.outputs]
        twin.out_axes = [(0, *(1 + axis for axis in self._kept_by(along))) for along in program.out_axes]
        return twin

    def _left(self) -> list[int]:
        """The grid's axes that the device leaves."""
        return [axis for axis, dim in enumerate(self.grid.labels.dims) if dim not in self.order.dims]

    def _collector(self, corner: Corner, programs: Any) -> Any:
        box, left = self.grid.cut(corner), tuple(self._left())
        grid = Grid(
            Labels((_FIELD, *on_axes(left, box.labels.dims))),
            (FIELDS, *on_axes(left, box.shape)),
            {1 + left.index(axis): choice for axis, choice in box.choices.items()},
            Varying((), (), (), (FIELDS, *on_axes(self.order.kept, box.varying.shape))),
        )
        return Collector(grid, self.cases.model, list(programs), default=self.cases.default)

    def statistics(self, corner: Corner, advance: Advance) -> list[np.ndarray]:
        """The statistics of a box, case after case. Boxes that differ only along reduced axes can be joined."""
        inner = self.order.arrange(self.grid.rest(corner), slice(0, 1))
        origin = tuple(part.start for part in inner)
        return [x for _, case in self.cases.within(corner) for x in self._statistics(case, inner, origin, advance)]

    def _statistics(self, case: Case, inner: Corner, origin: Axes, advance: Advance) -> list[np.ndarray]:
        def fail(index: list[int]) -> NoReturn:
            self.cases.fail(case, [index[self.order.axes.index(axis)] for axis in range(len(self.grid.varying.shape))])

        return reduce_job(case.job.cut(inner), self.order.reduced, origin, case.job.varying.shape, advance, fail)

    def blank(self) -> xr.Dataset:
        """As `Cases.blank`."""
        parts = zip(self.grid.labels.dims, self.grid.start(), self.grid.start(2))
        corner = tuple(whole if dim in self.names else part for dim, whole, part in parts)
        return self._finish(self._collector(corner, self.programs.values()).dataset(), {})

    def compute(self, corner: Corner | None, advance: Advance) -> xr.Dataset:
        """As `Cases.compute`, for a box that spans the reduced axes."""
        if corner is not None:
            return self.dataset(corner, self.statistics(corner, advance))
        coords = {n: (on, np.asarray(x)) for n, (on, x) in self.grid.labels.coords.items() if on[0] not in self.names}
        return self.dataset(self.grid.start(), self.statistics(self.grid.start(), advance), coords)

    def dataset(self, corner: Corner, statistics: Sequence[np.ndarray], coords: Any = ()) -> xr.Dataset:
        """The result from the `statistics` of a box that spans the reduced axes."""
        cases = [(picks, self.programs[tuple(case.picks.values())]) for picks, case in self.cases.within(corner)]
        result = self._collector(corner, (program for _, program in cases))
        waiting, left = iter(statistics), self._left()
        everywhere = None if result.keeps else (slice(None),) * (1 + len(self.order.kept))
        for picks, program in cases:
            writers = result.writers(program, {1 + left.index(axis): pick for axis, pick in picks.items()})
            for write, output in zip(writers, program.outputs[1:]):
                write(everywhere, np.moveaxis(next(waiting), 0, output.ndim))
        return self._finish(result.dataset(), dict(coords))

    def _finish(self, named: xr.Dataset, coords: dict[str, Any]) -> xr.Dataset:
        inner = {str(name): (x.dims, x.values) for name, x in named.coords.variables.items()}
        sizes = dict[Any, int](zip(self.grid.labels.dims, self.grid.shape))
        sizes |= {dim: size for dim, size in named.sizes.items() if dim not in sizes}
        known, data = {**self.grid.labels.coords, **inner}, {}
        for name in map(str, named.data_vars):
            variable = named.variables[name]
            over = [dim for dim in sizes if dim in self.names and dim in (*self.order.dims, *variable.dims)]
            kept = [dim for dim in variable.dims if dim != _FIELD and dim not in over]
            values, positions = self._collapse(variable, over, kept, sizes)
            shape = tuple(variable.sizes[dim] for dim in kept)
            found = {name: ("statistic", values)}
            for dim, at in zip(over, positions):
                along = {label: x[at] for label, (on, x) in known.items() if on == (dim,)}
                found |= {f"{name}@{label}": ("extreme", x) for label, x in ({dim: at} | along).items()}
            for label, (first, x) in found.items():
                if label in data:
                    raise ValueError(f"{label!r} names both an output and an extreme's coordinate. Rename the output.")
                data[label] = ((first, *kept), x if x.shape[1:] == shape else np.broadcast_to(x, (len(x), *shape)))
        coords |= {name: (on, x) for name, (on, x) in inner.items() if not set(on) & set(self.names)}
        return dataset.labelled(data, Labels(self.grid.labels.dims, coords), _STATISTICS)

    def _collapse(self, variable: Any, over: list[Any], kept: list[Any], sizes: dict[Any, int]) -> tuple[Any, Any]:
        """The three statistics, and the extremes' positions along each dimension in `over`."""
        here, lengths = [dim for dim in over if dim in variable.dims], [sizes[dim] for dim in over]
        x = variable.values.transpose(variable.get_axis_num([_FIELD, *here, *kept]))
        # What does not vary along an axis is worked out once.
        x = x[(..., *(slice(None if stride else 1) for stride in x.strides[1 + len(here) :]))]
        if here:
            x = x.copy()
            at = dict(zip(self.order.dims, _unravel(x[2:4], [sizes[dim] for dim in self.order.dims])))
            at |= dict(zip(here, np.indices(x.shape[1:], sparse=True)))
            x[2:4] = sum(at[dim] * prod(lengths[i + 1 :]) for i, dim in enumerate(over))
            x = x.reshape(FIELDS, -1, *x.shape[1 + len(here) :])
            while (half := x.shape[1] // 2) > 0:
                x = np.concatenate([join(x[:, :half], x[:, half : 2 * half]), x[:, 2 * half :]], axis=1)
            x = x[:, 0]
        low, high, _, _, total, dropped = x
        found = np.empty((3, *x.shape[1:]))
        found[0], found[1], found[2], mean = low, total, high, found[1, ...]
        np.add(mean, dropped, out=mean, where=(finite := np.isfinite(total)))
        mean /= prod(lengths)
        # Rounding must not take a mean past an extreme, or away from a constant.
        np.clip(mean, low, high, out=mean, where=finite)
        dtype = next(iter(self.cases.all.values())).job.dtype
        return found.astype(dtype, copy=False), _unravel(x[2:4], lengths)


def _unravel(flat: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
    rest, found = flat.astype(np.int64), []
    for length in lengths[:0:-1]:
        rest, last = np.divmod(rest, length)
        found.append(last)
    return [rest, *found[::-1]][: len(lengths)]
