"""What a sweep's result records of how it was made."""

import dataclasses
import json
import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

import jppv

from ._column import Column
from ._dataset import FORMAT
from ._fingerprint import plain
from ._grid import Grid
from ._model import Model
from ._priors import is_distribution, parameters

_LISTED = 100  # numbers, beyond which an array is recorded by its shape and ends


def _describe(value: Any) -> Any:
    """A value, as JSON can hold it."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, Column):
        return {"shape": value.shape, "values": value.about}
    if isinstance(value, Mapping):
        return {str(name): _describe(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(entry) for entry in value]
    if hasattr(value, "__array__"):
        if (array := plain(value)).size <= _LISTED:
            return array.tolist()
        return {"shape": array.shape, "first": array.item(0), "last": array.item(-1)}
    if is_distribution(value):
        return {"family": type(value).__name__, **_describe(parameters(value))}
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.repr]
        if fields == ["value"]:  # a mere wrapper
            return _describe(value.value)  # type: ignore[union-attr, attr-defined]
        return {"class": type(value).__name__} | {name: _describe(getattr(value, name)) for name in fields}
    return getattr(value, "__qualname__", type(value).__name__)


@cache
def _versions() -> str:
    libraries = ("jax", "jaxlib", "numpy", "scipy", "numpyro", "equinox", "xarray", "zarr")
    return json.dumps(
        {"jppv": jppv.__version__, "python": platform.python_version()} | {x: version(x) for x in libraries}
    )


def record(
    model: Model, grid: Grid, dtype: np.dtype, key: Any, reduced: tuple[str, ...], device: Any
) -> dict[str, Any]:
    """The attributes of the result. All are text or numbers, which both NetCDF and Zarr keep."""
    inputs = model.roots()
    fields = [field.name for field in dataclasses.fields(model) if field.repr and field.name not in inputs]
    settings = {name: value for name in fields if (value := getattr(model, name)) is not inputs}
    values = dict(zip(grid.varying.names, grid.varying.arrays)) | dict(grid.choices.values())
    labels = {name: x for name, (_, x) in grid.labels.coords.items() if x.dtype.kind not in "fiu"}
    entries = {
        "jppv_model": {"class": type(model).__name__, **settings},
        "jppv_inputs": inputs,
        "jppv_grid": {"sizes": dict(zip(grid.labels.dims, grid.shape)), "values": values, "labels": labels},
        "jppv_reduce": reduced,
        "jppv_seed": key,
    }
    return {
        "jppv_format": FORMAT,
        **{name: json.dumps(_describe(value), default=str) for name, value in entries.items()},
        "jppv_dtype": dtype.name,
        "jppv_device": device.device_kind,
        "jppv_versions": _versions(),
    }
