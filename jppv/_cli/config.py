"""TOML configs: a model, its data and inputs, and a grid."""

import dataclasses
import hashlib
import inspect
import runpy
import sys
import textwrap
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jppv
from jppv._base.names import unknown
from jppv._protocol import Model, inputs_of
from .data import FILE_KEYS, Data, as_list, read
from .datafile import Columns, read_text
from .values import only, read_axes

_SECTIONS = ("data", "inputs", "numpyro", "grid", "products", "design", "sweep")
_SUMMARIES = ("n", "ybar", "yvar")  # which `from_data` works out
Built = tuple[Model, list[bytes]]  # with what it was made from, besides the config's text


class Config(NamedTuple):
    """What a config describes, with a fingerprint of its text and data."""

    model: Model
    grid: dict[str, Any]
    products: dict[str, list[str]]
    text: str
    fingerprint: str
    design: dict[str, Any]
    sweep: dict[str, Any]


def model_classes() -> dict[str, Any]:
    """The models that a config can name."""
    classes = {name: getattr(jppv.models, name) for name in jppv.models.__all__}
    return classes | {"Gaussian": jppv.Gaussian, "LinearGaussian": jppv.LinearGaussian, "Table": jppv.Table}


def _bytes(columns: Columns) -> list[bytes]:
    return [*(x.tobytes() for x in columns.numbers.values()), *("\n".join(x).encode() for x in columns.labels.values())]


def _require_inputs(config: dict[str, Any], known: list[str], sources: list[str], required: list[str]) -> None:
    only(config["data"], "[data]", [*FILE_KEYS, *sources])
    only(config["inputs"], "[inputs]", known, [name for name in required if name not in config["data"]])


def _named(path: Path, config: dict[str, Any], file: Path | None) -> Built:
    """One of jppv's own models."""
    if not isinstance(name := config["model"], str) or name not in model_classes():
        raise unknown("model", name, [*model_classes(), "from_draws", "FILE.py:FUNCTION"])
    make = model_classes()[name]
    fields = {field.name: field for field in dataclasses.fields(make) if field.repr}
    required = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
    known, sources = list(fields), list(fields)
    if config["data"] and hasattr(make, "from_data"):
        sources = [name for name in inspect.signature(make.from_data).parameters if name != "inputs"]
        known = [name for name in dict.fromkeys(known + sources) if name not in _SUMMARIES]
        required = [name for name in required if name not in (*_SUMMARIES, "exposure")] + sources[:1]
        make = make.from_data
    _require_inputs(config, known, sources, required)
    data = Data(config, path.parent, file, indicators=True)
    return make(**data.inputs(integers=False)), _bytes(data.columns)


def _from_rows(path: Path, config: dict[str, Any], file: Path | None) -> Built:
    """A `Table` from a file with a row for each value."""
    import pandas as pd

    table, values, factors = config["data"], ("mean", "variance", "sd", "weights"), ("variables", "replicates", "batch")
    only(table, "[data]", [*FILE_KEYS, *factors, *values], ["variables", "mean"])
    only(config["inputs"], "[inputs]", [key for key in values if key not in table])
    numbers = [name for key in values if key in table for name in as_list([table[key]], f"[data] {key}")]
    labels = [name for key in factors if key in table for name in as_list(table[key], f"[data] {key}")]
    columns = read(table, path.parent, file, numbers, labels)
    frame = pd.DataFrame(columns.labels | columns.numbers)
    for name in columns.labels.keys() & (as_list(table["batch"], "[data] batch") if "batch" in table else ()):
        # Years, say, are an axis to plot along.
        if (converted := pd.to_numeric(frame[name], errors="coerce")).nunique() == frame[name].nunique():
            frame[name] = converted
    options = {key: x for key, x in table.items() if key not in FILE_KEYS}
    return jppv.Table.from_dataframe(frame, **options, **config["inputs"]), _bytes(columns)


def _from_python(path: Path, config: dict[str, Any], file: Path | None) -> Built:
    """A function in the user's file: a NumPyro model, or one that returns a jppv model."""
    source, _, name = config["model"].rpartition(":")
    code = (path.parent / source).read_bytes()
    sys.path.append(str((path.parent / source).parent.resolve()))  # for modules beside it
    defined = {key: value for key, value in runpy.run_path(str(path.parent / source)).items() if callable(value)}
    if name not in defined:
        raise unknown(f"function in {source}:", name, defined)
    arguments = inspect.signature(fn := defined[name]).parameters
    named = [key for key, x in arguments.items() if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    known = named if len(named) == len(arguments) else [*named, *config["inputs"], *config["data"]]
    _require_inputs(config, known, known, [key for key in named if arguments[key].default is inspect.Parameter.empty])
    data = Data(config, path.parent, file, indicators=False)
    inputs = data.inputs(integers=True)
    sources = [code, *_bytes(data.columns)]
    if options := config["numpyro"]:
        only(options, "[numpyro]", ["predict", "variables", "fresh", "method", "tolerance"], ["predict", "variables"])
        new = None
        if config["new"] is not None:
            from jppv.posteriors._numpyro import data_inputs

            only(config["new"], "[new]", [*FILE_KEYS, *known])
            rows = data.for_prediction(config["new"], path.parent, observed := data_inputs(fn, inputs))
            new, sources = rows.inputs(integers=True), sources + _bytes(rows.columns)
            if "file" in config["new"] and len(observed) > 1:  # every outcome is drawn, and not the predicted one alone
                new = dict.fromkeys(name for name in observed if name in inputs) | new
            for column, labels in rows.unseen().items():
                print(f"New in the column {column!r}: {textwrap.shorten(', '.join(labels), 200)}.", file=sys.stderr)
        model = jppv.from_numpyro(fn, inputs=inputs, new=new, **options)
    else:
        from numpyro.handlers import seed

        model = seed(fn, 0)(**inputs)
    if not isinstance(model, Model):
        raise ValueError(f"{name} returns no jppv model. For NumPyro, add [numpyro] with `predict` and `variables`.")
    return model, sources


def _from_draws(path: Path, config: dict[str, Any], file: Path | None) -> Built:
    only(config["data"], "[data]", ["file"], [] if file else ["file"])
    keys = ["variables", "mean", "sd", "variance", "weights", "own", "chains"]
    only(config["inputs"], "[inputs]", keys, keys[:2])
    files = [file] if file else [path.parent / str(name) for name in np.ravel(config["data"]["file"])]
    return jppv.from_draws(files, **config["inputs"]), []


def load(path: Path, file: Path | None = None, new: Path | None = None) -> Config:
    """Read a config. `file` replaces the data file that it names, and `new` that of the rows to predict at."""
    text = read_text(path)
    try:
        config = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " A data file goes with a config: see `jppv init`." if path.suffix.lower() != ".toml" else ""
        raise ValueError(f"{path} is not valid TOML: {error}.{hint}") from None
    only(config, str(path), ["model", *_SECTIONS, "new"], ["model"])
    # An empty [new] asks for replicates, which is not the same as none.
    if config.setdefault("new", None) is not None or new:
        if not isinstance(config["new"] or {}, dict) or not config.get("numpyro"):
            raise ValueError("[new] and --new go with [numpyro], and [new] must be a table.")
        config["new"] = (config["new"] or {}) | ({"file": str(new.absolute())} if new else {})
    for section in _SECTIONS:
        if not isinstance(config.setdefault(section, {}), dict):
            raise ValueError(f"`{section}` must be a table, headed [{section}].")
    name = config["model"]
    build = _from_draws if name == "from_draws" else _from_python if ".py:" in str(name) else _named
    if name == "Table" and config["data"]:
        build = _from_rows
    if config["numpyro"] and build is not _from_python:
        raise ValueError('[numpyro] goes with a model of your own, as in model = "model.py:function".')
    model, sources = build(path, config, file)
    digest = hashlib.sha256(b"".join([text.encode(), *sources]))
    grid = dict(read_axes(config["grid"]))
    for name, factors in config["products"].items():
        listed = isinstance(factors, list)
        if not listed or any(f not in grid and np.ndim(inputs_of(model)[f]) for f in map(str, factors)):
            raise ValueError(f'[products] {name} must list inputs that are single numbers, such as ["n", "ybar"].')
    only(config["sweep"], "[sweep]", ["reduce", "wrt", "dtype"])
    if design := config["design"]:
        needed = ["file", "columns"] if "file" in design else ["bounds", "points"]
        only(design, "[design]", [*needed, *(["encoding"] if "file" in design else ["method", "log", "seed"])], needed)
    return Config(model, grid, config["products"], text, digest.hexdigest(), design, config["sweep"])
