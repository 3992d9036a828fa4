"""Ensembles with gaps and replicates, reduced to the tables of a `Table`."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jppv._base.limits import require_memory
from jppv._base.names import Names, as_names, unknown
from jppv._protocol.domains import NON_NEGATIVE, as_numbers
from jppv_kernels.pointwise import box

_CHUNK = 2**21  # values read at a time
_REPLICATE = "replicate of its cell"


def _field(data: Any, name: str, source: Any) -> xr.DataArray:
    if isinstance(source, pd.Series):
        if source.index.names == [None]:  # its labels may tell which dimension it lies along
            fitting = [dim for dim, index in data.indexes.items() if index.isin(source.index).all()]
            if len(fitting) != 1:
                raise ValueError(f"Say which variable `{name}` lies along, as in {name}.rename_axis('scenario').")
            source = source.rename_axis(fitting)
        return source.to_xarray()
    if not isinstance(source, str):
        return source if isinstance(source, xr.DataArray) else xr.DataArray(as_numbers(name, source).reshape(()))
    known = [*getattr(data, "data_vars", ()), *data.coords]
    if source not in known:
        raise unknown(f"name for `{name}`:", source, map(str, known))
    return data[source]


def from_xarray(
    data: Any, variables: tuple[str, ...], mean: Any, variance: Any, sd: Any, weights: Any, replicates: Names
) -> tuple[xr.DataArray, ...]:
    """The weights, means and variances by batch and cell; and if replicates are pooled, their counts and scatter."""
    if variance is not None and sd is not None:
        raise ValueError("Give `sd` or `variance`, and not both.")
    spread = "variance" if sd is None else "sd"
    if mean is None:
        if isinstance(data, xr.Dataset) and len(data) != 1:
            raise ValueError(f"Say with `mean` which of {', '.join(map(str, data))} holds the values.")
        mean = data if isinstance(data, xr.DataArray) else next(iter(data.values()))
    sources = {"mean": mean, spread: next(x for x in (variance, sd, 0) if x is not None)}
    sources |= {"weights": 1 if weights is None else weights}
    fields = {name: _field(data, name, source) for name, source in sources.items()}
    values, within = fields["mean"], as_names(replicates)
    for name in (*variables, *within, *fields[spread].dims, *fields["weights"].dims):
        if name not in values.dims:
            raise unknown("dimension", name, map(str, values.dims))
    for dim, index in fields["weights"].indexes.items():
        absent = index.difference(values.indexes[dim]) if dim in variables and dim in values.indexes else index[:0]
        if len(absent) and (fields["weights"].sel({dim: absent}) > 0).any():
            raise ValueError(f"`weights` give {absent[0]!r} a positive weight, but that {dim} has no values.")
        if dim in variables and dim in values.indexes and len(lacking := values.indexes[dim].difference(index)):
            raise ValueError(f"`weights` have no entry for the {dim} {lacking[0]!r}. Give it one, or drop its values.")
    for name in (spread, "weights"):
        # By label, so that the order of a coordinate makes no difference. What is absent becomes missing.
        fields[name] = fields[name].reindex_like(values, copy=False)

    pooled = tuple(name for name in within if name not in variables)
    batch = tuple(dim for dim in values.dims if dim not in variables and dim not in pooled)
    dims = (*batch, *variables, *pooled)
    shape = tuple(values.sizes[dim] for dim in (*batch, *variables))
    require_memory(
        8 * (count := 5 if pooled else 3) * prod(shape),
        "This ensemble's table",
        "Select part of the batch, with .sel or .isel.",
    )
    tables = np.zeros((count, *shape))
    # The file's own chunks are usually whole along its last dimensions, which `box` keeps together.
    step = box(shape[: len(batch)], _CHUNK * prod(shape[: len(batch)]) // max(values.size, 1))
    for corner in np.ndindex(*(-(-size // length) for size, length in zip(shape, step))):
        part = tuple(slice(at * length, (at + 1) * length) for at, length in zip(corner, step))
        pieces = (x.variable.isel(dict(zip(batch, part)), missing_dims="ignore").compute() for x in fields.values())
        mean, variance, mass = (as_numbers(name, piece.set_dims(dims).values) for name, piece in zip(fields, pieces))
        if sd is not None:
            variance = np.where(variance < 0, np.nan, variance**2)
        beneath: tuple[int, ...] = ()
        if weights is not None:
            # Weights may speak of single members, or only of some variables, whose cells then share them.
            unnamed = [name for name in dims[len(batch) :] if name not in fields["weights"].dims]
            cells, beneath = (
                tuple(range(len(batch), len(dims))),
                tuple(dims.index(x) for x in unnamed if x not in within),
            )
            _check_weights(~np.isnan(mean), mass, tuple(map(dims.index, unnamed)), cells)
        reduced = _reduce(mean, variance, mass, tuple(map(dims.index, within)), beneath, len(pooled))
        tables[(slice(None), *part)] = reduced[:count]
    if pooled and tables[0].any() and tables[3].max() <= 1:
        raise ValueError(
            "No cell has a second replicate, so their spread cannot be told from the variables' effects. Leave out "
            "`replicates`, or drop a variable."
        )
    coords = {name: c for name, c in values.coords.items() if c.dims and set(c.dims) <= {*batch, *variables}}
    return tuple(xr.DataArray(table, coords, (*batch, *variables)) for table in tables)


def _check_weights(present: np.ndarray, weights: np.ndarray, unnamed: tuple[int, ...], cells: tuple[int, ...]) -> None:
    used = present.any(axis=cells, keepdims=True)
    if (used & ~present.any(axis=unnamed, keepdims=True) & (weights > 0)).any():
        raise ValueError("A missing value has a positive weight. For gaps, use weights.where(values.notnull(), 0).")
    if (used & ~(present & (weights != 0)).any(axis=cells, keepdims=True)).any():
        raise ValueError("`weights` are all zero where there are values. Give some cell a positive weight.")


def _reduce(
    mean: np.ndarray,
    variance: np.ndarray,
    weights: np.ndarray,
    shared: tuple[int, ...],
    beneath: tuple[int, ...],
    pooled: int,
) -> tuple[np.ndarray, ...]:
    """One chunk's tables. The cells along the axes `beneath` divide a weight, and so do a cell's entries along the
    `shared` ones. The last `pooled` axes are merged."""
    present = ~np.isnan(mean)
    count = present.sum(axis=shared, keepdims=True)
    weights = np.where(present, weights, 0) / np.maximum(count * (count > 0).sum(axis=beneath, keepdims=True), 1)
    NON_NEGATIVE.require("weights", weights)
    mean, variance = (np.where(weights > 0, x, 0).astype(np.float64, copy=False) for x in (mean, variance))
    if not (variance >= 0).all() or not np.isfinite(mean).all():
        raise ValueError("A value with weight is infinite, or its `variance` or `sd` is missing or negative.")
    axes = tuple(range(-pooled, 0))
    total = weights.sum(axis=axes, keepdims=True)
    weights /= np.where(total > 0, total, 1)
    # About the cell's greatest value, equal replicates have no scatter at all.
    top = np.max(mean, axis=axes, where=weights > 0, initial=-np.inf, keepdims=True)
    mean = mean - (top := np.where(total > 0, top, 0))
    centre, squares = (weights * mean).sum(axis=axes, keepdims=True), (weights**2).sum(axis=axes)
    counts = (1 / np.where(squares > 0, squares, 1)).round(9)  # the effective number, if their weights differ
    scatter = (weights * (mean - centre) ** 2).sum(axis=axes)
    return total.squeeze(axes), (top + centre).squeeze(axes), (weights * variance).sum(axis=axes), counts, scatter


def to_dataset(
    frame: pd.DataFrame, variables: Names, batch: Names, replicates: Names, values: Sequence[Any], weights: Any
) -> tuple[xr.Dataset, tuple[str, ...]]:
    """A long table as a Dataset with NaN in its gaps, and the dimensions of its replicates."""
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    cells, within = [*as_names(batch), *as_names(variables)], as_names(replicates)
    columns = [source for source in (*values, weights) if isinstance(source, str)]
    for name in (*cells, *within, *columns):
        if name not in frame:
            raise unknown("column", name, map(str, frame.columns))
    keys = frame[list(dict.fromkeys([*cells, *within]))]
    if keys.isna().any(axis=None):
        raise ValueError(f"The column {keys.isna().any().idxmax()!r} has an empty cell. Every row needs its labels.")
    if keys.duplicated().any():
        twice = keys[keys.duplicated()].iloc[0].to_dict()
        raise ValueError(f"Several rows have {twice}. Name what tells them apart in `replicates` or `batch`.")

    codes, coords = {}, {}
    for name in cells:
        codes[name], levels = pd.factorize(frame[name], sort=True)
        coords[name] = np.asarray(levels)
    sizes = {name: len(levels) for name, levels in coords.items()}
    if set(within) - set(cells):
        # Numbered within their cells, since members' own names need not recur from one model to the next.
        codes[_REPLICATE] = frame.groupby(cells, observed=True, sort=False).cumcount().to_numpy()
        sizes[_REPLICATE] = int(codes[_REPLICATE].max(initial=0)) + 1
    require_memory(8 * len(columns) * prod(sizes.values()), "This ensemble with its gaps", "Select part of the batch.")
    ds = xr.Dataset(coords=coords)
    for name in columns:
        # A row that is absent has no weight.
        array = np.full(tuple(sizes.values()), 0 if name is weights else np.nan, np.float64)
        array[tuple(codes.values())] = as_numbers(name, frame[name].to_numpy(na_value=np.nan))
        ds[name] = tuple(sizes), array
    return ds, tuple(name for name in (*within, _REPLICATE) if name in sizes)
