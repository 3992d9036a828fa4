"""A `Decomposition` as an `xarray.Dataset`, with its errors and derivatives laid out as it is, and back."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import xarray as xr

from jppv._base.labels import Labels, labels_of, storable
from jppv._base.limits import require_memory
from jppv._base.names import distinct_names
from .layout import Dense, all_columns, term_labels
from .terms import Terms
from .values import Captions

FORMAT = 1
STDERR, DEVIATIONS = "stderr({})", "deviations({})"
_WHOLE = ("predictive_mean", "total", "residual")
LABEL_BYTES = 150  # about what one term's label takes


class View(eqx.Module):
    """A decomposition, or a dict of arrays, with a pattern for its variables' names and some further axes."""

    content: Any
    pattern: str = eqx.field(static=True, default="{}")
    dims: tuple[str, ...] = eqx.field(static=True, default=())  # after the batch's, or a dict's own


def _like(d: Terms, rows: Any) -> Terms:
    """A decomposition of these numbers, which end in the axis that a row of deviations has."""
    parts = tuple(rows[..., 3 + start : 3 + end] for start, end in d.spans())
    mean, total, residual = (rows[..., i] for i in range(3))
    return dataclasses.replace(d, mean=mean, total=total, residual=residual, parts=parts, measures={}, deviations=None)


def standard_errors(d: Terms) -> Terms:
    """Those of an estimate, laid out as it is."""
    return _like(d, (d.deviations**2).sum(axis=-2) ** 0.5)  # type: ignore[operator]


def of_decomposition(d: Terms, *, deviations: bool = True) -> list[View]:
    """The result, and for an estimate its standard errors and the deviations that those come from."""
    if d.deviations is None:
        return [View(d)]
    views = [View(dataclasses.replace(d, deviations=None)), View(standard_errors(d), STDERR)]
    return views + [View(_like(d, d.deviations), DEVIATIONS, ("deviation",))] * deviations


def is_separate(variables: tuple[str, ...]) -> bool:
    """Whether each term is a variable of the Dataset. Thousands of variables would make xarray and NetCDF crawl."""
    return len(variables) <= 6


@lru_cache(maxsize=4)
def term_index(variables: tuple[str, ...]) -> pd.Index:
    """The coordinate `term`, or the names of the terms' own variables."""
    names = distinct_names("variables", list(map(storable, variables))) if is_separate(variables) else variables
    return pd.Index(term_labels(names), dtype=object, name="term")


def totals(d: Terms) -> dict[str, Any]:
    """What the Dataset holds besides the terms."""
    return {"predictive_mean": d.mean, "total": d.total, "residual": d.residual, **d.measures}


def assemble(d: Terms, labels: Labels, values: dict[str, np.ndarray], terms: Any) -> xr.Dataset:
    """The Dataset for arrays over the axes of `labels`. `d` gives only its names."""
    data = {name: (labels.dims, value) for name, value in values.items()}
    index, coords = term_index(d.variables), {}
    if is_separate(d.variables):
        data |= {label: (labels.dims, term) for label, term in zip(index, terms)}
    else:
        data["terms"], coords["term"] = (("term", *labels.dims), terms), index
    about = {"variables": d.variables, **asdict(d.captions), "method": d.method, "measures": list(d.measures)}
    ds = labelled(data, labels, coords)
    ds.attrs.update(jppv_format=FORMAT, jppv_decomposition=json.dumps(about))
    return ds


def labelled(data: dict[str, Any], labels: Labels, coords: dict[str, Any]) -> xr.Dataset:
    """A Dataset with these labels, whose names must differ from the results' own."""
    if clash := {*data, *coords} & {*labels.dims, *labels.coords}:
        raise ValueError(f"{clash.pop()!r} names both an axis and a part of the result. Rename one of them.")
    return xr.Dataset(data, {**labels.coords, **coords})


def joined(patterns: Sequence[str], views: Sequence[xr.Dataset]) -> xr.Dataset:
    """The first view's Dataset, with the others' variables under their patterns of names."""
    others = {form.format(name): x.variable for form, ds in zip(patterns[1:], views[1:]) for name, x in ds.items()}
    for name in others.keys() & views[0].keys():
        raise ValueError(f"{name!r} names both an output and a derivative. Rename the output.")
    return views[0].assign(others) if others else views[0]


def to_dataset(d: Terms) -> xr.Dataset:
    """See `Decomposition.to_xarray`."""
    labels, columns = d.labels.fit(np.shape(d.total)), all_columns(d.layout)
    views = of_decomposition(jax.tree.map(np.asarray, d))
    size = sum(view.content.total.size for view in views)
    require_memory(len(columns) * (16 * size + LABEL_BYTES), "The Dataset", "Convert a smaller batch.")
    pairs = ((view.content, labels.then(Labels(view.dims))) for view in views)
    found = [assemble(x, own, totals(x), np.moveaxis(x.take(columns), -1, 0)) for x, own in pairs]
    return joined([view.pattern for view in views], found)


def from_dataset[Made: Terms](make: type[Made], ds: xr.Dataset) -> Made:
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
    estimated = "draws" in about["measures"] or DEVIATIONS.format("total") in ds
    needed = [*_WHOLE, *(index if separate else ["terms"])]
    needed += [DEVIATIONS.format(name) for name in needed if estimated]
    if lost := [name for name in needed if name not in ds]:
        raise ValueError(f"This Dataset has lost {lost[0]!r}. Keep every variable, and select along the grid only.")
    dims = tuple(map(str, ds["total"].dims))

    def read(name: str, *own: str) -> np.ndarray:
        return ds.variables[name].transpose(*dims, *own).values[()]

    def terms(pattern: str, *own: str) -> tuple[np.ndarray, ...]:
        if separate:
            return tuple(read(pattern.format(label), *own)[..., None] for label in index)
        found = ds[pattern.format("terms")]
        found = found if np.array_equal(ds["term"], index) else found.sel(term=index)
        return (found.transpose(*dims, *own, "term").values,)

    if not separate and ("term" not in ds.dims or not index.isin(ds.indexes["term"]).all()):
        raise ValueError("This Dataset has lost some of its terms. Select along the grid only.")
    deviations = None
    if estimated:
        whole = [read(DEVIATIONS.format(name), "deviation")[..., None] for name in _WHOLE]
        deviations = np.concatenate([*whole, *terms(DEVIATIONS, "deviation")], axis=-1)
    return make(
        variables,
        mean=read("predictive_mean"),
        total=read("total"),
        residual=read("residual"),
        parts=terms("{}"),
        layout=Dense(len(variables)),
        captions=Captions(tuple(about["order"]), tuple(about["phrases"]), about["residual"]),
        method=about["method"],
        measures={name: read(name) for name in about["measures"] if name in ds},
        labels=labels_of(ds, dims),
        deviations=deviations,
    )
