"""The part of a result that a plot shows: one order's terms, over up to two axes, with other dimensions held."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jppv._base.labels import Labels, is_labelled, labels_of
from jppv._base.names import Names, as_names, unknown
from jppv._result import Decomposition
from ._style import GREY, PLAIN, colours, logarithmic, measured, ticks, wrapped

Result = Any  # a `Decomposition`, or a sweep's Dataset
At = Mapping[str, Any] | None
Order = str | Iterable[Names] | None
IN_TURN = "each given\nthose above"
_POINTS = "point"  # the dimension of a design, whose coordinates are the inputs
_MOST = {1: 4000, 2: 500}  # values along each axis, by the number of axes: more than a figure can show
_MOST_POINTS = 20_000
_ORDERED = "fiuM"  # the kinds of coordinate that lie on a line: numbers and dates


def _text(value: Any) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    return f"{value:.{4 if -1e3 < value < 1e3 else 7}g}" if isinstance(value, float | np.floating) else str(value)


class Axis(NamedTuple):
    """A coordinate to plot along. It is `scattered` if other inputs change from point to point too."""

    name: str
    dim: str
    values: np.ndarray
    scattered: bool

    @property
    def numeric(self) -> bool:
        """Whether its values are places on a line, and not mere labels."""
        return self.values.dtype.kind in _ORDERED and bool(np.isfinite(self.values).all())

    @property
    def places(self) -> np.ndarray:
        """Where each value is drawn."""
        if self.numeric and self.values.dtype.kind == "M":
            return dates.date2num(self.values)
        return self.values.astype(float) if self.numeric else np.arange(float(len(self.values)))

    def label(self, ax: Axes, side: Literal["x", "y"]) -> None:
        """Name and scale this side of `ax`. Values that span decades, or are spaced so, get a logarithmic scale."""
        axis, scale = (ax.xaxis, ax.set_xscale) if side == "x" else (ax.yaxis, ax.set_yscale)
        axis.set_label_text(wrapped(self.name, 40), **PLAIN)
        if not self.numeric:
            kept = np.unique(np.linspace(0, len(self.values) - 1, 12).round().astype(int))
            labels = [wrapped(_text(value), 16) for value in self.values[kept]]
            tilt: dict[str, Any] = {"rotation": 40, "ha": "right"} if side == "x" and len("".join(labels)) > 36 else {}
            axis.set_ticks(kept, labels, **tilt, **PLAIN)
        elif self.values.dtype.kind == "M":
            axis.set_major_locator(locator := dates.AutoDateLocator())
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif not self._spans_decades():
            axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=not (self.values % 1).any()))
        elif (least := self.values.min()) > 0:
            scale("log")
            logarithmic(axis, least, self.values.max())
        else:
            scale("symlog", linthresh=self.values[self.values > 0].min(), linscale=0.5)
            axis.set_major_formatter(ticks(share=False))

    def _spans_decades(self) -> bool:
        if self.values.min() < 0 or len(positive := self.values[self.values > 0]) < 3:
            return False
        span = positive.max() / positive.min()
        return bool(span >= 100 or (span >= 8 and np.median(positive) < 0.4 * positive.max()))


class Selection(NamedTuple):
    """A NumPy-backed decomposition over `axes`, where the others are held in words, and the indices that gave it."""

    d: Decomposition
    axes: list[Axis]
    caption: str
    indices: dict[str, Any]


def _batch(result: Result) -> tuple[dict[str, int], Labels]:
    if isinstance(result, Decomposition):
        return dict(zip(result.dims, np.shape(result.total))), result.labels.fit(np.shape(result.total))
    if not is_labelled(result):
        raise TypeError(f"Expected what jppv.decompose or jppv.sweep returns; got {result!r:.80}.")
    if "jppv_decomposition" not in result.attrs or "total" not in result:
        raise ValueError("This Dataset holds no decomposition to plot. Sweep without `output` or `reduce`.")
    return dict(result["total"].sizes), labels_of(result, result["total"].dims)


def _axes(sizes: dict[str, int], labels: Labels) -> dict[str, Axis]:
    """Everything that can be plotted along, with the obvious choices first."""
    along = {name: (dims[0], values) for name, (dims, values) in labels.coords.items() if len(dims) == 1}
    columns = [name for name, (dim, _) in along.items() if dim == _POINTS != name]
    along |= {dim: (dim, np.arange(size)) for dim, size in sizes.items() if dim not in along}
    first = [name for dim in sizes for name in (columns if dim == _POINTS and columns else [dim])]
    return {name: Axis(name, *along[name], name in columns and len(columns) > 1) for name in (*first, *along)}


def free_axes(result: Result, at: At) -> list[Axis]:
    """The inputs that vary in a result and that `at` does not hold."""
    axes = _axes(*_batch(result))
    held, free = {axes[name].dim for name in at or {} if name in axes}, list[Axis]()
    for axis in axes.values():
        if len(axis.values) > 1 and axis.dim not in held and (axis.scattered or all(a.dim != axis.dim for a in free)):
            free.append(axis)
    return free


def _position(axis: Axis, value: Any) -> int:
    """Of a label, or of the number nearest to a value within the axis."""
    if axis.values.dtype.kind not in _ORDERED:
        labels = list(map(_text, axis.values[:_MOST_POINTS]))
        if _text(value) not in labels:
            raise unknown(f"coordinate of {axis.name}:", value, labels)
        return labels.index(_text(value))
    low, high = axis.values.min(), axis.values.max()
    number: Any
    if axis.values.dtype.kind == "M":
        inside = low <= (number := np.datetime64(value)) <= high
    else:
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = np.nan
        inside = low - 1e-3 * abs(low) <= number <= high + 1e-3 * abs(high)
    if not inside:
        raise ValueError(f"{axis.name} runs from {_text(low)} to {_text(high)}; got {value!r}.")
    return int(np.argmax(axis.values) if number == high else np.argmin(abs(axis.values - number)))


def _rising(axis: Axis) -> np.ndarray:
    """Positions in order of value. Labels keep their own order."""
    return np.argsort(axis.values, kind="stable") if axis.values.dtype.kind in _ORDERED else np.arange(len(axis.values))


def _thinned(axis: Axis, most: int) -> np.ndarray:
    """Positions in rising order of value: evenly spread, and closer at the low end for a logarithmic scale."""
    size = len(axis.values)
    if axis.scattered:
        return np.arange(min(size, _MOST_POINTS))
    spread = np.concatenate([np.linspace(1, size, most), np.geomspace(1, size, most // 2)])
    return _rising(axis)[slice(None) if size <= most else np.unique(spread.round().astype(int)) - 1]


def take(array: Any, index: dict[str, Any]) -> np.ndarray:
    """An array's part of a `Selection`. It starts with the batch's axes."""
    for axis, chosen in reversed(list(enumerate(index.values()))):
        array = np.take(array, chosen, axis)
    return array


def select(result: Result, names: Sequence[str | None], at: At) -> Selection:
    """The result along the named coordinates, where None stands for the next one that varies."""
    sizes, labels = _batch(result)
    known = _axes(sizes, labels)
    for name in (*filter(None, names), *(at or {})):
        if name not in known:
            raise unknown("axis", name, known)
    if 0 in sizes.values():
        raise ValueError("This result is empty, so there is nothing to plot.")
    used = {known[name].dim for name in filter(None, names)}
    spare = (a for a in free_axes(result, at) if a.name not in names and (a.scattered or a.dim not in used))
    axes = [axis for name in names if (axis := known[name] if name else next(spare, None))]
    held = {known[name].dim: (known[name], _position(known[name], value)) for name, value in (at or {}).items()}
    shown = list(dict.fromkeys(axis.dim for axis in axes))
    if len({axis.name for axis in axes}) < len(names) or (len(shown) < len(axes) and not axes[0].scattered):
        raise ValueError(f"This plot needs {len(names)} swept input(s), and the result has fewer. Sweep over more.")
    if clash := held.keys() & shown:
        raise ValueError(f"{clash.pop()!r} is both plotted along and held by `at`. Choose one.")
    if len(shown) > 1:
        axes = [axis._replace(scattered=False) for axis in axes]

    others = [dim for dim in sizes if dim not in (*shown, *held)]
    held |= {dim: (known[dim], int(_rising(known[dim])[sizes[dim] // 2])) for dim in others}
    kept = {axis.dim: _thinned(axis, _MOST[len(axes)]) for axis in reversed(axes)}
    index = {dim: kept[dim] if dim in kept else held[dim][1] for dim in sizes}
    if isinstance(result, Decomposition):
        d = jax.tree.map(lambda x: take(np.asarray(x), index), result)
    else:
        d = Decomposition.from_xarray(result.isel(index))
    if shown != [dim for dim in sizes if dim in shown]:
        d = jax.tree.map(lambda x: x.swapaxes(0, 1), d)
    caption = ", ".join(f"{axis.name} = {_text(axis.values[i])}" for axis, i in held.values())
    axes = [axis._replace(values=axis.values[kept[axis.dim]]) for axis in axes]
    return Selection(dataclasses.replace(d, labels=Labels()), axes, caption and f"at {caption}", index)


class Path(NamedTuple):
    """For each step and then the residual: its name and colour, and along the last axis its values and errors."""

    names: list[str]
    colours: list[str]
    values: np.ndarray
    errors: np.ndarray


def steps(d: Decomposition, order: Order) -> tuple[tuple[Any, ...], list[str], list[str]]:
    """An order, and the names and colours of its steps and the residual. A block has its first variable's colour."""
    order = d.expansion(order).order
    blocks = [as_names(step) for step in order]
    return order, [*map(" + ".join, blocks), "residual"], [*(colours(d)[block[0]] for block in blocks), GREY]


def path(d: Decomposition, order: Order, *, share: bool) -> Path:
    """The terms of an order, by default the model's own."""
    order, names, shades = steps(d, order)

    def terms(d: Decomposition) -> np.ndarray:
        expansion = d.expansion(order)
        return np.concatenate([expansion.terms, expansion.residual[..., None]], axis=-1)

    return Path(names, shades, *measured(d, terms, share=share))
