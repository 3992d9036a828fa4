"""Ensembles with gaps and replicates, reduced to the three tables of a `Table`."""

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
        return source.to_xarray()
    if not isinstance(source, str):
        return source if isinstance(source, xr.DataArray) else xr.DataArray(as_numbers(name, source).reshape(()))
    known = [*getattr(data, "data_vars", ()), *data.coords]
    if source not in known:
        raise unknown(f"name for `{name}`:", source, map(str, known))
    return data[source]


def from_xarray(
    data: Any, variables: tuple[str, ...], mean: Any, variance: Any, weights: Any, replicates: Names
) -> tuple[xr.DataArray, ...]:
    """The weights, means and variances by batch and cell. See `Table.from_xarray`."""
    if mean is None:
        if isinstance(data, xr.Dataset) and len(data) != 1:
            raise ValueError(f"Say with `mean` which of {', '.join(map(str, data))} holds the values.")
        mean = data if isinstance(data, xr.DataArray) else next(iter(data.values()))
    sources = {"mean": mean, "variance": variance, "weights": 1 if weights is None else weights}
    fields = {name: _field(data, name, source) for name, source in sources.items()}
    values, within = fields["mean"], as_names(replicates)
    for name in (*variables, *within, *fields["variance"].dims, *fields["weights"].dims):
        if name not in values.dims:
            raise unknown("dimension", name, map(str, values.dims))
    for name in ("variance", "weights"):
        # By label, so that the order of a coordinate makes no difference. What is absent becomes missing.
        fields[name] = fields[name].reindex_like(values, copy=False)

    pooled = tuple(name for name in within if name not in variables)
    batch = tuple(dim for dim in values.dims if dim not in variables and dim not in pooled)
    dims = (*batch, *variables, *pooled)
    shape = tuple(values.sizes[dim] for dim in (*batch, *variables))
    require_memory(24 * prod(shape), "This ensemble's table", "Select part of the batch, with .sel or .isel.")
    tables = np.zeros((3, *shape))
    # The file's own chunks are usually whole along its last dimensions, which `box` keeps together.
    step = box(shape[: len(batch)], _CHUNK * prod(shape[: len(batch)]) // max(values.size, 1))
    for corner in np.ndindex(*(-(-size // length) for size, length in zip(shape, step))):
        part = tuple(slice(at * length, (at + 1) * length) for at, length in zip(corner, step))
        pieces = (x.variable.isel(dict(zip(batch, part)), missing_dims="ignore").compute() for x in fields.values())
        mean, variance, mass = (as_numbers(name, piece.set_dims(dims).values) for name, piece in zip(fields, pieces))
        if weights is not None:
            # Weights may speak of single members, or only of the cells that the members share.
            unnamed = tuple(dims.index(name) for name in within if name not in fields["weights"].dims)
            _check_weights(~np.isnan(mean), mass, unnamed, cells=tuple(range(len(batch), len(dims))))
        tables[(slice(None), *part)] = _reduce(mean, variance, mass, tuple(map(dims.index, within)), len(pooled))
    coords = {name: c for name, c in values.coords.items() if c.dims and set(c.dims) <= {*batch, *variables}}
    return tuple(xr.DataArray(table, coords, (*batch, *variables)) for table in tables)


def _check_weights(present: np.ndarray, weights: np.ndarray, unnamed: tuple[int, ...], cells: tuple[int, ...]) -> None:
    used = present.any(axis=cells, keepdims=True)
    if (used & ~present.any(axis=unnamed, keepdims=True) & (weights > 0)).any():
        raise ValueError("A missing value has a positive weight. For gaps, use weights.where(values.notnull(), 0).")
    if (used & ~(present & (weights != 0)).any(axis=cells, keepdims=True)).any():
        raise ValueError("`weights` are all zero where there are values. Give some cell a positive weight.")


def _reduce(
    mean: np.ndarray, variance: np.ndarray, weights: np.ndarray, shared: tuple[int, ...], pooled: int
) -> tuple[np.ndarray, ...]:
    """One chunk's tables. Entries along the `shared` axes divide a weight, and the last `pooled` axes are merged."""
    present = ~np.isnan(mean)
    count = present.sum(axis=shared, keepdims=True)
    weights = np.where(present, weights, 0) / np.maximum(count, 1)
    NON_NEGATIVE.require("weights", weights)
    mean, variance = (np.where(weights > 0, x, 0).astype(np.float64, copy=False) for x in (mean, variance))
    if not (variance >= 0).all() or not np.isfinite(mean).all():
        raise ValueError("A value with weight is infinite, or its `variance` is missing or negative.")
    axes = tuple(range(-pooled, 0))
    total = weights.sum(axis=axes, keepdims=True)
    weights /= np.where(total > 0, total, 1)
    centre = (weights * mean).sum(axis=axes, keepdims=True)
    spread = (weights * (variance + (mean - centre) ** 2)).sum(axis=axes)
    return total.squeeze(axes), centre.squeeze(axes), spread


def to_dataset(
    frame: pd.DataFrame, variables: Names, batch: Names, replicates: Names, sources: Sequence[Any]
) -> tuple[xr.Dataset, tuple[str, ...]]:
    """A long table as a Dataset with NaN in its gaps, and the dimensions of its replicates."""
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    cells, within = [*as_names(batch), *as_names(variables)], as_names(replicates)
    columns = [source for source in sources if isinstance(source, str)]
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
        array = np.full(tuple(sizes.values()), 0 if name is sources[2] else np.nan, np.float64)
        array[tuple(codes.values())] = as_numbers(name, frame[name].to_numpy(na_value=np.nan))
        ds[name] = tuple(sizes), array
    return ds, tuple(name for name in (*within, _REPLICATE) if name in sizes)
