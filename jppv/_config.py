"""TOML configs: a model, its data and inputs, and a grid."""

import dataclasses
import hashlib
import inspect
import runpy
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jppv

from ._datafile import read_columns
from ._domains import as_numbers
from ._limits import require_memory
from ._model import Model
from ._names import unknown
from ._priors import is_distribution

_SECTIONS = ("data", "inputs", "numpyro", "grid", "products", "design", "sweep")
_SPACINGS = {"linear": np.linspace, "log": np.geomspace}


class Config(NamedTuple):
    """What a config describes, with a fingerprint of its text and data."""

    model: Model
    grid: dict[str, Any]
    products: dict[str, list[str]]
    text: str
    fingerprint: str
    design: dict[str, Any]
    sweep: dict[str, Any]


def _only(table: Any, where: str, known: Collection[str], required: Collection[str] = ()) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table of keys and values; got {table!r}.")
    for key in table:
        if key not in known:
            raise unknown(f"key in {where}:", key, known)
    if missing := [key for key in required if key not in table]:
        raise ValueError(f"Add {', '.join(map(repr, missing))} to {where}.")


def _value(name: str, value: Any) -> Any:
    """An input. A table with a `family` is that NumPyro distribution."""
    if not isinstance(value, dict):
        return value
    entries = {key: _value(f"{name}.{key}", entry) for key, entry in value.items()}
    if (family := entries.pop("family", None)) is None:
        return entries
    from numpyro import distributions

    if family == "ImproperUniform":  # flat on the positive numbers
        _only(entries, f"{name} ({family})", [])
        return distributions.ImproperUniform(distributions.constraints.positive, (), ())
    if family not in (families := [name for name in distributions.__all__ if name[0].isupper()]):
        raise unknown(f"family for {name}:", family, families)
    arguments = inspect.signature(make := getattr(distributions, family)).parameters
    required = [key for key, argument in arguments.items() if argument.default is argument.empty]
    _only(entries, f"{name} ({family})", [key for key in arguments if key != "validate_args"], required)
    numbers = {key: x if is_distribution(x) else as_numbers(f"{name}.{key}", x) for key, x in entries.items()}
    try:
        return make(**numbers)
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"`{name}` has a bad parameter for a {family}: {error}") from None


def _axes(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, axis in table.items():
        name, where = prefix + key, f"[grid] {prefix}{key}"
        if not isinstance(axis, dict):
            yield name, [_value(name, value) for value in axis] if isinstance(axis, list) else axis
        elif "labels" in axis:
            _only(axis, where, ["labels"])
            yield name, _value(name, axis["labels"])
        elif not axis.keys() & {"start", "stop", "points"}:  # TOML reads an unquoted dotted name as nested tables
            yield from _axes(axis, f"{name}.")
        else:
            _only(axis, where, ["start", "stop", "points", "spacing"], ["start", "stop", "points"])
            start, stop, points, spacing = axis["start"], axis["stop"], axis["points"], axis.get("spacing", "linear")
            if not isinstance(spacing, str) or spacing not in _SPACINGS:
                raise unknown(f"spacing for {where}:", spacing, _SPACINGS)
            if not isinstance(points, int) or points < 1 or not all(isinstance(x, int | float) for x in (start, stop)):
                raise ValueError(f"{where} needs numbers for `start` and `stop`, and a whole number of `points`.")
            if spacing == "log" and min(start, stop) <= 0:
                raise ValueError(f"{where} has log spacing, so `start` and `stop` must be positive.")
            require_memory(16 * points, where, "Use fewer points.")
            yield name, _SPACINGS[spacing](start, stop, points)  # type: ignore[operator]


def _model_class(name: Any) -> Any:
    classes = {name: getattr(jppv.models, name) for name in jppv.models.__all__}
    classes |= {"Gaussian": jppv.Gaussian, "LinearGaussian": jppv.LinearGaussian, "Table": jppv.Table}
    if not isinstance(name, str) or name not in classes:
        raise unknown("model", name, [*classes, "from_draws", "FILE.py:FUNCTION"])
    return classes[name]


def _inputs(
    path: Path,
    config: dict[str, Any],
    data_file: Path | None,
    known: Collection[str],
    sources: Collection[str],
    required: Collection[str],
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The values under [inputs], and the columns that [data] names for the `sources`."""
    data = config["data"]
    _only(data, "[data]", ["file", *sources], ["file"] if data and data_file is None else [])
    if not all(isinstance(entry, str) for entry in data.values()):
        raise ValueError("Each entry of [data] is text: the file's name, or a column's, as in y = \"score\".")
    names = {name: column for name, column in data.items() if name != "file"}
    if (data or data_file) and not names:
        raise ValueError(f'{path} reads no column from the data. Under [data], add a line such as y = "score".')
    if both := names.keys() & config["inputs"].keys():
        raise ValueError(f"{both.pop()!r} is under both [data] and [inputs]. Remove one.")
    _only(config["inputs"], "[inputs]", known, [name for name in required if name not in names])
    columns = read_columns(data_file or path.parent / data["file"], list(names.values())) if names else {}
    inputs = {name: _value(name, value) for name, value in config["inputs"].items()}
    return inputs, {name: columns[column] for name, column in names.items()}


def _named(path: Path, config: dict[str, Any], data_file: Path | None) -> tuple[Model, list[bytes]]:
    """One of jppv's own models, and the data that it read."""
    make, data = _model_class(config["model"]), config["data"]
    fields = {field.name: field for field in dataclasses.fields(make) if field.repr}
    required = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
    known, sources = list(fields), list(fields)
    if data and hasattr(make, "from_data"):
        summaries = ("n", "ybar", "yvar")  # which `from_data` works out
        sources = [name for name in inspect.signature(make.from_data).parameters if name != "inputs"]
        known = [name for name in dict.fromkeys(known + sources) if name not in summaries]
        required, make = (
            [name for name in required if name not in (*summaries, "exposure")] + sources[:1],
            make.from_data,
        )
    inputs, columns = _inputs(path, config, data_file, known, sources, required)
    return make(**inputs, **columns), [column.tobytes() for column in columns.values()]


def _from_python(path: Path, config: dict[str, Any], data_file: Path | None) -> tuple[Model, list[bytes]]:
    """A function in the user's file: a NumPyro model, or one that returns a jppv model."""
    file, _, name = config["model"].rpartition(":")
    code = (path.parent / file).read_bytes()
    defined = {key: value for key, value in runpy.run_path(str(path.parent / file)).items() if callable(value)}
    if name not in defined:
        raise unknown(f"function in {file}:", name, defined)
    arguments = inspect.signature(fn := defined[name]).parameters
    named = [key for key, x in arguments.items() if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    known = named if len(named) == len(arguments) else [*named, *config["inputs"], *config["data"]]
    required = [key for key in named if arguments[key].default is inspect.Parameter.empty]
    inputs, columns = _inputs(path, config, data_file, known, known, required)
    # Counts and indices must arrive as integers.
    inputs |= {key: x.astype(int) if np.array_equal(x, x.clip(-1e9, 1e9).round()) else x for key, x in columns.items()}
    if options := config["numpyro"]:
        _only(options, "[numpyro]", ["predict", "variables", "method", "tolerance"], ["predict", "variables"])
        model = jppv.from_numpyro(fn, inputs=inputs, **options)
    else:
        from numpyro.handlers import seed

        model = seed(fn, 0)(**inputs)
    if not isinstance(model, Model):
        raise ValueError(
            f"{name} returns no jppv model. For a NumPyro model, add [numpyro] with `predict` and `variables`."
        )
    return model, [code, *(column.tobytes() for column in columns.values())]


def _from_draws(path: Path, config: dict[str, Any], data_file: Path | None) -> tuple[Model, list[bytes]]:
    _only(config["data"], "[data]", ["file"], [] if data_file else ["file"])
    _only(
        config["inputs"], "[inputs]", ["variables", "mean", "sd", "variance", "weights", "own"], ["variables", "mean"]
    )
    return jppv.from_draws(data_file or path.parent / str(config["data"]["file"]), **config["inputs"]), []


def load(path: Path, data_file: Path | None = None) -> Config:
    """Read a config. `data_file` replaces the file that it names."""
    text = path.read_text(encoding="utf-8-sig")
    try:
        config = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    _only(config, str(path), ["model", *_SECTIONS], ["model"])
    for section in _SECTIONS:
        if not isinstance(config.setdefault(section, {}), dict):
            raise ValueError(f"`{section}` must be a table, headed [{section}].")
    name = config["model"]
    build = _from_draws if name == "from_draws" else _from_python if ".py:" in str(name) else _named
    if config["numpyro"] and build is not _from_python:
        raise ValueError('[numpyro] goes with a model of your own, as in model = "model.py:function".')
    model, sources = build(path, config, data_file)
    digest = hashlib.sha256(b"".join([text.encode(), *sources]))
    grid = dict(_axes(config["grid"]))
    for name, factors in config["products"].items():
        if not isinstance(factors, list) or any(f not in grid and np.ndim(model.input(f)) for f in map(str, factors)):
            raise ValueError(f'[products] {name} must list inputs that are single numbers, such as ["n", "ybar"].')
    _only(config["sweep"], "[sweep]", ["reduce", "wrt", "dtype"])
    if design := config["design"]:
        needed = ["file", "columns"] if "file" in design else ["bounds", "points"]
        _only(design, "[design]", needed if "file" in design else [*needed, "method", "log", "seed"], needed)
    return Config(model, grid, config["products"], text, digest.hexdigest(), design, config["sweep"])
