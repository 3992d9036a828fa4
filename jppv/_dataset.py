"""A `Decomposition` as an `xarray.Dataset`, and back."""

import json
from dataclasses import asdict
from functools import lru_cache
from math import prod
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from ._decomposition import Decomposition
from ._labels import Labels, labels_of
from ._layout import Dense, edges
from ._limits import require_listable, require_memory
from ._results import Story

FORMAT = 1
LABEL_BYTES = 150  # about what one term's label takes


@lru_cache(maxsize=4)
def term_index(variables: tuple[str, ...]) -> pd.Index:
    """Every term's label, in the order of `edges`."""
    labels = []
    for name in variables:
        subsets = [f"{name}|"]
        for other in (v for v in variables if v != name):
            subsets += [subsets[0] + other, *(f"{subset},{other}" for subset in subsets[1:])]
        labels += subsets
    index = pd.Index(labels, dtype=object, name="term")
    if any("," in name or "|" in name for name in variables) and not index.is_unique:
        raise ValueError(f"The ',' or '|' in the names {variables} give two terms one label. Rename a variable.")
    return index


def all_columns(d: Decomposition) -> np.ndarray:
    """The column of each term of the Dataset."""
    require_listable(len(d.variables), "Use shapley() or expansion(), and in a sweep pass them as `output`.")
    return d.layout.column(*edges(len(d.variables))).ravel()


def summaries(d: Decomposition) -> dict[str, Any]:
    """What the Dataset holds besides the terms."""
    return {"predictive_mean": d.mean, "total": d.total, "residual": d.residual, **d.measures}


def assemble(d: Decomposition, labels: Labels, values: dict[str, np.ndarray], terms: np.ndarray) -> xr.Dataset:
    """The Dataset for arrays over the axes of `labels`. `d` gives only its names."""
    data = {name: (labels.dims, value) for name, value in values.items()} | {"terms": (("term", *labels.dims), terms)}
    story = {"variables": d.variables, **asdict(d.story), "method": d.method, "measures": list(d.measures)}
    ds = labelled(data, labels, {"term": term_index(d.variables)})
    return ds.assign_attrs(jppv_format=FORMAT, jppv_decomposition=json.dumps(story))


def labelled(data: dict[str, Any], labels: Labels, coords: dict[str, Any]) -> xr.Dataset:
    """A Dataset with these labels, whose names must differ from the results' own."""
    if clash := {*data, *coords} & {*labels.dims, *labels.coords}:
        raise ValueError(f"{clash.pop()!r} names both an axis and a part of the result. Rename one of them.")
    return xr.Dataset(data, {**labels.coords, **coords})


def to_dataset(d: Decomposition) -> xr.Dataset:
    """See `Decomposition.to_xarray`."""
    d, shape = jax.tree.map(np.asarray, d), np.shape(d.total)
    columns = all_columns(d)
    require_memory(len(columns) * (16 * prod(shape) + LABEL_BYTES), "The Dataset", "Convert a smaller batch.")
    return assemble(d, d.labels.fit(shape), summaries(d), np.moveaxis(d.take(columns), -1, 0))


def from_dataset(ds: xr.Dataset) -> Decomposition:
    """See `Decomposition.from_xarray`."""
    if "jppv_decomposition" not in ds.attrs or not {"predictive_mean", "total", "residual", "terms"} <= set(ds):
        raise ValueError(
            "This Dataset is not a whole decomposition: it needs `predictive_mean`, `total`, `residual`, `terms` and "
            "the attribute `jppv_decomposition`. Sweep without `output`, and keep the attributes."
        )
    if ds.attrs["jppv_format"] > FORMAT:
        raise ValueError(f"This Dataset has format {ds.attrs['jppv_format']}, newer than {FORMAT}. Upgrade jppv.")
    about = json.loads(ds.attrs["jppv_decomposition"])
    variables, dims = tuple(about["variables"]), tuple(map(str, ds["total"].dims))
    index, terms = term_index(variables), ds["terms"]
    if "term" not in terms.dims or not index.isin(ds.indexes["term"]).all():
        raise ValueError("This Dataset has lost some of its terms. Select along the other dimensions only.")
    if not np.array_equal(terms["term"], index):
        terms = terms.sel(term=index)

    def read(name: str) -> np.ndarray:
        return ds[name].transpose(*dims).values[()]

    return Decomposition(
        variables,
        *map(read, ("predictive_mean", "total", "residual")),
        parts=(terms.transpose(*dims, "term").values,),  # type: ignore[misc]
        layout=Dense(len(variables)),
        story=Story(tuple(about["order"]), tuple(about["phrases"]), about["residual"]),
        method=about["method"],
        measures={name: read(name) for name in about["measures"] if name in ds},
        labels=labels_of(ds, dims),
    )
