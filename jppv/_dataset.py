"""A `Decomposition` as an `xarray.Dataset`, and back."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from ._decomposition import Decomposition
from ._labels import Labels, labels_of
from ._layout import Dense, all_columns, term_labels
from ._limits import require_memory
from ._results import Story
from ._views import DEVIATIONS, of_decomposition

FORMAT = 1
_WHOLE = ("predictive_mean", "total", "residual")
LABEL_BYTES = 150  # about what one term's label takes


def is_separate(variables: tuple[str, ...]) -> bool:
    """Whether each term is a variable of the Dataset. Thousands of variables would make xarray and NetCDF crawl."""
    return len(variables) <= 6


@lru_cache(maxsize=4)
def term_index(variables: tuple[str, ...]) -> pd.Index:
    """The coordinate `term`."""
    return pd.Index(term_labels(variables), dtype=object, name="term")


def summaries(d: Decomposition) -> dict[str, Any]:
    """What the Dataset holds besides the terms."""
    return {"predictive_mean": d.mean, "total": d.total, "residual": d.residual, **d.measures}


def assemble(d: Decomposition, labels: Labels, values: dict[str, np.ndarray], terms: Any) -> xr.Dataset:
    """The Dataset for arrays over the axes of `labels`. `d` gives only its names."""
    data = {name: (labels.dims, value) for name, value in values.items()}
    index, coords = term_index(d.variables), {}
    if is_separate(d.variables):
        data |= {label: (labels.dims, term) for label, term in zip(index, terms)}
    else:
        data["terms"], coords["term"] = (("term", *labels.dims), terms), index
    story = {"variables": d.variables, **asdict(d.story), "method": d.method, "measures": list(d.measures)}
    ds = labelled(data, labels, coords)
    ds.attrs.update(jppv_format=FORMAT, jppv_decomposition=json.dumps(story))
    return ds


def labelled(data: dict[str, Any], labels: Labels, coords: dict[str, Any]) -> xr.Dataset:
    """A Dataset with these labels, whose names must differ from the results' own."""
    if clash := {*data, *coords} & {*labels.dims, *labels.coords}:
        raise ValueError(f"{clash.pop()!r} names both an axis and a part of the result. Rename one of them.")
    return xr.Dataset(data, {**labels.coords, **coords})


def joined(patterns: Sequence[str], views: Sequence[xr.Dataset]) -> xr.Dataset:
    """The first view's Dataset, with the others' variables under their patterns of names."""
    others = {
        pattern.format(name): x.variable for pattern, ds in zip(patterns[1:], views[1:]) for name, x in ds.items()
    }
    for name in others.keys() & views[0].keys():
        raise ValueError(f"{name!r} names both an output and a derivative. Rename the output.")
    return views[0].assign(others) if others else views[0]


def to_dataset(d: Decomposition) -> xr.Dataset:
    """See `Decomposition.to_xarray`."""
    labels, columns = d.labels.fit(np.shape(d.total)), all_columns(d.layout)
    views = of_decomposition(jax.tree.map(np.asarray, d))
    size = sum(view.content.total.size for view in views)
    require_memory(len(columns) * (16 * size + LABEL_BYTES), "The Dataset", "Convert a smaller batch.")
    found = [
        assemble(x, labels.then(Labels(view.dims)), summaries(x), np.moveaxis(x.take(columns), -1, 0))
        for view in views
        for x in [view.content]
    ]
    return joined([view.pattern for view in views], found)


def from_dataset(ds: xr.Dataset) -> Decomposition:
    """See `Decomposition.from_xarray`."""
    if "jppv_decomposition" not in ds.attrs:
        raise ValueError(
            "This Dataset lacks the attribute `jppv_decomposition`. Sweep without `output` or `reduce`, and keep it."
        )
    if ds.attrs["jppv_format"] > FORMAT:
        raise ValueError(f"This Dataset has format {ds.attrs['jppv_format']}, newer than {FORMAT}. Upgrade jppv.")
    about = json.loads(ds.attrs["jppv_decomposition"])
    variables = tuple(about["variables"])
    index, separate = term_index(variables), is_separate(variables)
    needed = [*_WHOLE, *(index if separate else ["terms"])]
    needed += [DEVIATIONS.format(name) for name in needed if "draws" in about["measures"]]
    if lost := [name for name in needed if name not in ds]:
        raise ValueError(f"This Dataset has lost {lost[0]!r}. Keep every variable, and select along the grid only.")
    dims = tuple(map(str, ds["total"].dims))

    def read(name: str, *own: str) -> np.ndarray:
        return ds.variables[name].transpose(*dims, *own).values[()]

    def terms(pattern: str, *own: str) -> tuple[np.ndarray, ...]:
        if separate:
            return tuple(read(pattern.format(label), *own)[..., None] for label in index)
        found = ds[pattern.format("terms")]
        return (
            (found if np.array_equal(ds["term"], index) else found.sel(term=index))
            .transpose(*dims, *own, "term")
            .values,
        )

    if not separate and ("term" not in ds.dims or not index.isin(ds.indexes["term"]).all()):
        raise ValueError("This Dataset has lost some of its terms. Select along the grid only.")
    deviations = None
    if "draws" in about["measures"]:
        whole = [read(DEVIATIONS.format(name), "deviation")[..., None] for name in _WHOLE]
        deviations = np.concatenate([*whole, *terms(DEVIATIONS, "deviation")], axis=-1)
    return Decomposition(
        variables,
        mean=read("predictive_mean"),
        total=read("total"),
        residual=read("residual"),
        parts=terms("{}"),
        layout=Dense(len(variables)),
        story=Story(tuple(about["order"]), tuple(about["phrases"]), about["residual"]),
        method=about["method"],
        measures={name: read(name) for name in about["measures"] if name in ds},
        labels=labels_of(ds, dims),
        deviations=deviations,
    )
