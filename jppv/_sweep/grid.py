"""Grids: from what a user writes to the inputs that vary."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jppv._base.labels import Labels, from_series, is_labelled
from jppv._base.limits import require_memory
from jppv._base.precision import is_float, is_traced
from jppv._execute import LazyAxis, fail, of_range
from jppv._protocol import Concrete, Corner, Inputs, Model, Varying, inputs_of, substitute, validate
from jppv._protocol.domains import as_numbers
from jppv._protocol.priors import is_distribution
from jppv._result import Decomposition
from .design import Design

_LONG = 2**20  # values, beyond which a range is not made into an array


class Choice(NamedTuple):
    """An axis whose values differ in kind, such as prior families, so that each needs a program of its own."""

    name: str
    values: list[Any]


class Grid(NamedTuple):
    """A product of axes. The axes in `choices` are looped over; `varying` describes the others."""

    labels: Labels
    shape: tuple[int, ...]
    choices: dict[int, Choice]
    varying: Varying

    def cases(self, model: Model) -> Iterator[tuple[dict[int, int], Model]]:
        """Each combination of choices, as positions along their axes and as a checked model."""
        for picks in np.ndindex(*(len(choice.values) for choice in self.choices.values())):
            case = model
            for choice, pick in sorted(zip(self.choices.values(), picks), key=lambda pair: len(pair[0].name)):
                inputs_of(case)[choice.name]
                case = substitute(case, {choice.name: choice.values[pick]})
            if picks:
                validate(case)
            for name, values in zip(self.varying.names, self.varying.arrays):
                _check_axis(inputs_of(case), name, values)
            yield dict(zip(self.choices, picks)), case

    def merge(self, picks: dict[int, Any], rest: Sequence[Any]) -> tuple[Any, ...]:
        """An index into the whole grid, from one into the axes of choices and one into the others."""
        others = iter(rest)
        return tuple(picks[axis] if axis in picks else next(others) for axis in range(len(self.shape)))

    def rest(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Of one value for each axis, those for the axes that are not choices."""
        return tuple(value for axis, value in enumerate(values) if axis not in self.choices)

    def start(self, length: int | None = None) -> Corner:
        """The box of the first few positions along each axis; by default, of all."""
        return tuple(slice(0, min(size, length or size)) for size in self.shape)

    def cut(self, corner: Corner) -> "Grid":
        """A box of the grid, without coordinates."""
        choices = {axis: Choice(name, values[corner[axis]]) for axis, (name, values) in self.choices.items()}
        shape = tuple(part.stop - part.start for part in corner)
        return Grid(Labels(self.labels.dims), shape, choices, self.varying.cut(self.rest(corner)))

    def loaded(self) -> "Grid":
        """The same grid with every axis in memory."""
        coords = {name: (dims, np.asarray(x)) for name, (dims, x) in self.labels.coords.items()}
        arrays = tuple(np.asarray(x) if isinstance(x, LazyAxis) else x for x in self.varying.arrays)
        return self._replace(labels=Labels(self.labels.dims, coords), varying=self.varying._replace(arrays=arrays))

    def fail(self, case: Model, picks: dict[int, int], rest: Sequence[Any], dtype: np.dtype) -> NoReturn:
        """Raise the error for a point whose result came out invalid."""
        at = dict(zip(self.labels.dims, self.merge(picks, rest)))
        where = ", ".join(f"{name} = {values[at[dims[0]]]}" for name, (dims, values) in self.labels.coords.items())
        fail(substitute(case, self.varying.at(tuple(rest))), dtype, f"At {where}: " if where else "")


def require_alike(cases: Sequence[Decomposition]) -> None:
    """Raise unless the decompositions of a grid's cases fit in one batch."""
    if len({(d.variables, d.total.shape, tuple(d.measures)) for d in cases}) > 1:
        raise ValueError("The values of a labelled axis give different variables or batch shapes. Sweep each alone.")


def _check_axis(inputs: Inputs, name: str, values: Any) -> None:
    current = inputs[name]
    if inner := inputs.arrays(name):
        raise ValueError(f"`{name}` is not a number. Sweep {' or '.join(inner)}, or map labels to whole values for it.")
    if (rank := inputs.spec(name).rank) is not None and values.ndim > 1 + max(rank, np.ndim(current)):
        raise ValueError(f"The grid's axis {name!r} must be one-dimensional; got shape {values.shape}.")
    if (domain := inputs.domains().get(name, inputs.spec(name).domain)) is not None:
        for value in values.ends if isinstance(values, LazyAxis) else [values]:
            domain.require(name, value)


def _coordinate(labels: Any) -> np.ndarray:
    """Labels as a flat array, even if they are tuples or of mixed types."""
    if len({type(label) for label in labels}) == 1 and np.ndim(labels[0]) == 0:
        return np.array(labels)
    return np.array(labels if all(isinstance(label, int | float) for label in labels) else list(map(str, labels)))


def _is_named(value: Any) -> bool:
    """Whether a value of an axis is one that needs a label."""
    return value is None or isinstance(value, str | bool) or is_distribution(value)


def _axis(inputs: Inputs, name: str, axis: Any) -> tuple[Any, Any]:
    """An axis's coordinate, and its values: one array, or a list if they differ in kind."""
    # Whole numbers stay integers only for an input that is an integer array, or is needed as one.
    current = inputs.arrays().get(name)
    whole = current is not None and not is_float(current)
    stored = inputs.listed(name).get(name) if current is None else None
    static = getattr(stored, "value", None)
    if isinstance(stored, Concrete):  # the function cannot trace it, so each value needs its own program
        whole = np.asarray(static).dtype.kind != "f"
        if not isinstance(axis, Mapping):
            axis = {x: x for x in np.asarray(axis).tolist()} if np.ndim(axis) == 1 else dict(enumerate(axis))
    if type(static) is int and not inputs.accepts(name, np.array(float(static))):
        whole = True
        if not inputs.accepts(name, np.array(static)) and not isinstance(axis, Mapping | LazyAxis):
            axis = {n: n for n in np.asarray(axis).tolist()}  # it sets a shape, so each value needs its own program
    if isinstance(axis, list | tuple) and any(map(_is_named, axis)):
        names = [type(value).__name__ if is_distribution(value) else str(value) for value in axis]
        axis = dict(zip((name if names.count(name) == 1 else f"{name} {i}" for i, name in enumerate(names)), axis))
    if isinstance(axis, Mapping):
        if inputs.spec(name).rank is not None and any(is_labelled(from_series(v, 0)) and v.ndim for v in axis.values()):
            raise ValueError(
                f"The values of the grid's axis {name!r} have labels, which a grid cannot match to the model's. Pass "
                "plain arrays laid out as the input is, or give the model's own input a further dimension."
            )
        values = [inputs.convert(name, float(v) if type(v) is int and not whole else v) for v in axis.values()]
        if not values:
            raise ValueError(f"The grid's axis {name!r} is empty.")
        alike = all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values)
        return _coordinate(list(axis)), np.stack(values) if alike else values
    if isinstance(axis, range) and len(axis) > _LONG and not whole:
        axis = of_range(axis)
    if isinstance(axis, LazyAxis):
        if whole:
            raise ValueError(f"`{name}` is an integer, so a Design cannot scatter it. Use a DataFrame of points.")
        return axis, axis.astype(np.float64)
    if isinstance(axis, range):
        require_memory(24 * len(axis), f"The grid's axis {name!r}", "Use fewer points.")
        axis = np.arange(axis.start, axis.stop, axis.step)
    numbers = as_numbers(name, axis, integers=True)
    if numbers.ndim == 0 or len(numbers) == 0:
        raise ValueError(f"The grid's axis {name!r} must be a sequence of one or more values; got {axis!r:.80}.")
    coordinate = None if is_traced(numbers) else numbers if numbers.ndim == 1 else np.arange(len(numbers))
    return coordinate, inputs.convert(name, numbers if whole else as_numbers(name, numbers))


def read_grid(model: Model, grid: Any) -> Grid:
    """A mapping from inputs to axes, a DataFrame of points, or a `Design`."""
    pandas = sys.modules.get("pandas")
    index, table = None, isinstance(grid, Design)
    if table:
        grid = grid.columns()
    elif pandas is not None and isinstance(grid, pandas.DataFrame):
        if grid.columns.has_duplicates or grid.columns.empty:
            raise ValueError(f"A table of points needs one column for each input; got {list(grid.columns)}.")
        index, table, grid = grid.index.to_numpy(), True, {name: grid[name].to_numpy() for name in grid}
    if not table and not isinstance(grid, Mapping):
        raise TypeError(f"`grid` must map inputs to axes, or be a DataFrame or a Design; got {grid!r:.80}.")
    for name in grid:
        # A name may exist only inside the values of another axis; `Grid.cases` checks those.
        if not any(str(name).startswith(f"{other}.") for other in grid):
            inputs_of(model)[name]
    axes = {name: _axis(inputs_of(model), name, grid[name]) for name in grid}
    dims = ("point",) if table else tuple(axes)
    coords = {name: (dims if table else (name,), c) for name, (c, _) in axes.items() if c is not None}
    if index is not None:
        coords = {"point": (dims, index), **coords}
    shape = tuple(len(values) for _, values in axes.values())[: len(dims)]
    choices = {i: Choice(name, x) for i, (name, (_, x)) in enumerate(axes.items()) if isinstance(x, list)}
    arrays = {name: values for name, (_, values) in axes.items() if not isinstance(values, list)}
    along = tuple((0 if table else axis,) for axis in range(len(arrays)))
    rest = tuple(size for axis, size in enumerate(shape) if axis not in choices)
    return Grid(Labels(dims, coords), shape, choices, Varying(tuple(arrays), tuple(arrays.values()), along, rest))
