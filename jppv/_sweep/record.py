"""What a sweep's result records of how it was made."""

import dataclasses
import json
import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from typing import Any

import numpy as np

from jppv._base import VERSION
from jppv._execute import LazyAxis, plain
from jppv._protocol import Model, inputs_of
from jppv._protocol.priors import is_distribution, parameters
from jppv._result.dataset import FORMAT
from .grid import Grid

_LISTED = 100  # numbers, beyond which an array is recorded by its shape and ends


def _describe(value: Any) -> Any:
    """A value, as JSON can hold it."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, LazyAxis):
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
    installed = {name: found.version for name in libraries for found in distributions(name=name)}
    return json.dumps({"jppv": VERSION, "python": platform.python_version()} | installed)


def record(
    model: Model, grid: Grid, dtype: np.dtype, key: Any, reduced: tuple[str, ...], device: Any
) -> dict[str, Any]:
    """The attributes of the result. All are text or numbers, which both NetCDF and Zarr keep."""
    inputs = inputs_of(model).roots()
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
    texts = {name: json.dumps(_describe(value), default=str) for name, value in entries.items()}
    machine = {"jppv_dtype": dtype.name, "jppv_device": device.device_kind, "jppv_versions": _versions()}
    return {"jppv_format": FORMAT} | texts | machine
