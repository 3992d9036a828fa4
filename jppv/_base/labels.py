"""Dimension names and coordinates, carried beside the arrays as static data."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .names import unknown

Coordinates = Mapping[str, tuple[tuple[str, ...], np.ndarray]]


@dataclass(frozen=True, eq=False)
class Labels:
    """Names for the last batch axes, and coordinates along them."""

    dims: tuple[str, ...] = ()
    coords: Coordinates = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self.dims)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels) or self.dims != other.dims or self.coords.keys() != other.coords.keys():
            return False
        pairs = ((own, other.coords[name]) for name, own in self.coords.items())
        return all(ours[0] == theirs[0] and _same(ours[1], theirs[1]) for ours, theirs in pairs)

    def fit(self, shape: tuple[int, ...]) -> "Labels":
        """A name for every axis of this batch, and the coordinates that still apply to it."""
        named = self.dims[len(self.dims) - min(len(shape), len(self.dims)) :]
        spare = (name for i in range(2 * len(shape)) if (name := f"batch_{i}") not in named)
        dims = (*(next(spare) for _ in range(len(shape) - len(named))), *named)
        sizes = dict(zip(dims, shape))
        coords = {name: c for name, c in self.coords.items() if tuple(map(sizes.get, c[0])) == c[1].shape}
        return Labels(dims, coords)

    def over(self, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Each dimension's coordinate or position, and every other coordinate, broadcast to this batch."""
        fitted, found = self.fit(shape), {}
        positions = {dim: ((dim,), np.arange(size)) for dim, size in zip(fitted.dims, shape)}
        for name, (dims, values) in {**positions, **fitted.coords}.items():
            axes = [fitted.dims.index(dim) for dim in dims]
            padded = values.reshape(values.shape + (1,) * (len(shape) - len(axes)))
            found[name] = np.broadcast_to(np.moveaxis(padded, range(len(axes)), axes), shape)
        return found

    def then(self, inner: "Labels") -> "Labels":
        """These axes followed by `inner`'s."""
        if shared := {*self.dims, *self.coords} & {*inner.dims, *inner.coords}:
            raise ValueError(
                f"{shared.pop()!r} names both an axis of the grid and one of the model's own batch. Rename one."
            )
        return Labels(self.dims + inner.dims, {**self.coords, **inner.coords})


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")


def storable(name: str) -> str:
    """A name for a Dataset's variable or dimension. NetCDF and Zarr take a "/", as from a scope, for a group."""
    return name.replace("/", ".")


def is_labelled(value: Any) -> bool:
    """Whether it is an `xarray.DataArray`, without importing xarray."""
    return hasattr(value, "dims") and hasattr(value, "coords")


def from_series(value: Any, rank: int | None) -> Any:
    """A pandas Series as a DataArray, so that its index is checked against the others'; anything else as it is."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.Series):
        return value
    import xarray as xr

    dim = f"index of {len(value)}" if rank else str(value.index.name or "index")
    return xr.DataArray(value.to_numpy(), {dim: value.index.to_numpy()}, dim)


def labels_of(array: Any, dims: tuple[str, ...]) -> Labels:
    """The labels of a DataArray or Dataset along `dims`."""
    kept = {name: c for name, c in array.coords.items() if c.dims and set(c.dims) <= set(dims)}
    return Labels(dims, {name: (c.dims, c.values) for name, c in kept.items()})


def index_of(value: Any, axis: int) -> Any:
    """The pandas index along an axis, or None if it has no labels. The row numbers that pandas supplies are none."""
    if is_labelled(value):
        return value.indexes.get(value.dims[axis]) if -value.ndim <= axis < value.ndim else None
    if not hasattr(value, "iloc") or not -value.ndim <= axis < value.ndim:
        return None
    index = value.axes[axis]
    return (
        None
        if index.name is None and type(index).__name__ == "RangeIndex" and index.equals(type(index)(len(index)))
        else index
    )


def _is_permutation(index: Any, order: Any) -> bool:
    return not index.equals(order) and index.is_unique and len(index) == len(order) and index.isin(order).all()


def in_order(name: str, value: Any, axes: tuple[int, ...], order: Any, whose: str) -> Any:
    """A labelled array with these axes in the order of a pandas index, which is `whose`. Anything else as it is."""
    for axis in axes:
        if order is None or (index := index_of(value, axis)) is None or index.equals(order):
            continue
        if not _is_permutation(index, order):
            odd = [*index[~index.isin(order)], *order[~order.isin(index)], *index[index.duplicated()]]
            raise ValueError(
                f"The labels of `{name}` are not those of {whose}: look for {odd[0] if odd else 'a repeat'!r}."
            )
        places = index.get_indexer(order)
        value = value.isel({value.dims[axis]: places}) if is_labelled(value) else value.take(places, axis % value.ndim)
    return value


def by_rows(value: Any) -> Any:
    """A DataFrame whose rows have labels as a DataArray, so that those reach the result; anything else as it is."""
    if not hasattr(value, "columns") or (index := index_of(value, 0)) is None:
        return value
    import xarray as xr

    dim = str(index.name or "index")
    return xr.DataArray(value.to_numpy(), {dim: index.to_numpy()}, (dim, f"{value.shape[1]} columns"))


def positions_of(name: str, wanted: Any, index: Any) -> Any:
    """Where labels stand in a pandas index, or an error that names `name`."""
    places = index.get_indexer(flat := np.ravel(np.asarray(wanted, object))) if index.is_unique else None
    if places is None:
        raise ValueError(
            f"`{name}` is a label, but {index[index.duplicated()][0]!r} labels two groups. Give a position."
        )
    if (places < 0).any():
        raise unknown(f"label for `{name}`:", flat[places.argmin()], map(str, index))
    return places.reshape(np.shape(wanted))


def align(arrays: Mapping[str, Any], ranks: Mapping[str, int]) -> tuple[dict[str, Any], Labels]:
    """DataArrays as plain arrays that broadcast by position as they did by name. Each keeps its last `rank` axes."""
    import xarray as xr

    arrays, orders = dict(arrays), dict[Any, Any]()
    for name, array in arrays.items():
        for dim, index in array.indexes.items():
            if dim in array.dims and _is_permutation(index, order := orders.setdefault(dim, index)):
                arrays[name] = arrays[name].sel({dim: order})
    try:
        xr.align(*arrays.values(), join="exact", copy=False)
    except ValueError as error:
        raise ValueError(f"The labelled inputs {', '.join(arrays)} disagree on a dimension: {error}") from None
    batch = {name: array.dims[: max(array.ndim - ranks[name], 0)] for name, array in arrays.items()}
    dims = tuple(dict.fromkeys(dim for own in sorted(batch.values(), key=len, reverse=True) for dim in own))
    plain, coords = {}, dict[str, Any]()
    for name, array in arrays.items():
        core = array.dims[len(batch[name]) :]
        if mixed := set(core) & set(dims):
            raise ValueError(f"`{name}` uses up its last dimension {mixed.pop()!r}, but another input batches over it.")
        missing = [dim for dim in dims if dim not in batch[name]] if batch[name] else []
        plain[name] = array.expand_dims(missing).transpose(*(dims if batch[name] else ()), *core).data
        coords |= labels_of(array, dims).coords
    return plain, Labels(dims, coords)
