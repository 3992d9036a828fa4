"""The models that a config can name, and a starter config for each."""

import dataclasses
import inspect
import textwrap
import tomllib
from pathlib import Path
from typing import Any

from jppv._base.names import unknown

STARTERS = Path(__file__).with_name("starters")
_OTHERS = {
    "ModelAverage": "An average of models, which a Python function of your own builds.",
    "from_numpyro": "A NumPyro model of your own, in a Python file.",
    "from_draws": "Draws from Stan, PyMC or any other sampler, in CmdStan's CSV or ArviZ's files.",
}


def _starter(name: str) -> Path:
    starters = {path.stem.casefold(): path for path in sorted(STARTERS.glob("*.toml"))}
    if name.casefold() not in starters:
        raise unknown("model", name, (path.stem for path in starters.values()))
    return starters[name.casefold()]


def _fields(model: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(model) if field.repr]


def listing() -> str:
    """Every model, with its inputs."""
    from .config import model_classes

    about = {name: (model.__doc__.partition("\n")[0], _fields(model)) for name, model in model_classes().items()}
    lines = []
    for name, (summary, fields) in (about | {name: (text, []) for name, text in _OTHERS.items()}).items():
        inputs = f"Inputs: {', '.join(field.name for field in fields)}." if fields else ""
        lines += [name, *(line for text in (summary, inputs) for line in _indented(text))]
    return "\n".join([*lines, "", "`jppv models NAME` says more, and `jppv init NAME` writes a config to start from."])


def _indented(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="    ", subsequent_indent="    ")


def description(name: str) -> str:
    """One model, with the values that each input may take."""
    from jppv._result import Rows, as_text
    from .config import model_classes

    name = _starter(name).stem
    closing = f"`jppv init {name}` writes a config to start from."
    if name in _OTHERS:
        return f"{_OTHERS[name]}\n\n{closing}"
    rows, model = [("input", "default", "values")], model_classes()[name]
    for field in _fields(model):
        domain = getattr(field.metadata.get("input"), "domain", None)
        default = "required" if field.default is dataclasses.MISSING else str(field.default)
        rows.append((field.name, default, domain.words if domain else "see above"))
    return as_text([[inspect.cleandoc(model.__doc__).partition("\n\n>>>")[0]], [Rows(rows, 3)], [closing]])


def write_starter(name: str, folder: Path, *, overwrite: bool) -> str:
    """Copy a model's starter config and the files that it names, and say what to do next."""
    starter = _starter(name)
    config = tomllib.loads(starter.read_text())
    tables = (config.get(section, {}).get("file", "") for section in ("data", "new"))
    named = (starter.name, config["model"].partition(":")[0], *tables)
    files = {folder / file: (STARTERS / file).read_bytes() for file in named if (STARTERS / file).is_file()}
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content and not overwrite:
            raise ValueError(f"{path} exists. Name another folder, or pass --overwrite.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_bytes(content)
    verb = "sweep" if "grid" in config else "decompose"
    return (
        f"Wrote {', '.join(map(str, files))}. Put in your own data and priors, and then:\n"
        f"  jppv {verb} {folder / starter.name} --plot figure.png"
    )
