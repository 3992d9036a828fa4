"""The command line. JAX loads only once a command runs."""

import atexit
import gc
import sys
from enum import StrEnum
from math import prod
from pathlib import Path
from typing import Annotated

import typer

import jppv

app = typer.Typer(
    help="Why a prediction interval is as wide as it is: the posterior predictive variance, term by term.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file that describes the model.")]
DataFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Read this in place of the config's data file.")]

_FEW_POINTS = 2**14  # below this, optimising the machine code takes longer than it saves


class Format(StrEnum):
    """How `decompose` prints."""

    table = "table"
    json = "json"
    csv = "csv"


def _collect_rarely() -> None:
    """Importing and tracing make millions of objects and little garbage; collecting would add a fifth to a run."""
    gc.set_threshold(10**6)
    atexit.register(gc.freeze)


def _compile_quickly() -> None:
    import jax

    jax.config.update("jax_disable_most_optimizations", True)


@app.command()
def decompose(
    config: ConfigFile,
    data: DataFile = None,
    format: Annotated[Format, typer.Option(help="A table for people, or every term for programs.")] = Format.table,
) -> None:
    """Split the predictive variance at the config's inputs.

    Example: jppv decompose configs/eight_schools.toml --format json
    """
    from ._config import load
    from ._export import as_csv, as_json

    _compile_quickly()
    d = jppv.decompose(load(config, data).model)
    print({Format.table: str, Format.json: as_json, Format.csv: as_csv}[format](d))  # type: ignore[operator]


@app.command()
def sweep(
    config: ConfigFile,
    data: DataFile = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default the config's name, with .nc.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that holds something else.")] = False,
) -> None:
    """Split it at every point of the config's grid, print a summary, and write NetCDF.

    Example: jppv sweep configs/eight_schools.toml --out schools.nc
    """
    from ._config import load
    from ._export import holds_same_sweep, replacing

    model, grid, products, text, fingerprint = load(config, data)
    if not grid:
        raise ValueError(f"{config} has no [grid]. Add one, such as n = [1, 10, 100], or run `jppv decompose`.")
    out = out or Path(f"{config.stem}.nc")
    if out.is_dir():
        raise ValueError(f"{out} is a folder. Give --out the name of a file.")
    if out.exists() and not overwrite and not holds_same_sweep(out, fingerprint):
        raise ValueError(f"{out} exists and is not this sweep's result. Choose another --out, or pass --overwrite.")
    if prod(len(axis) if hasattr(axis, "__len__") else 1 for axis in grid.values()) < _FEW_POINTS:
        _compile_quickly()
    with replacing(out) as draft:
        ds = jppv.sweep(model, grid)
        for name, factors in products.items():
            ds.coords[name] = prod(ds[factor] if factor in grid else model.input(factor) for factor in factors)
        ds.attrs.update(jppv_version=jppv.__version__, jppv_config=text, jppv_fingerprint=fingerprint)
        ds.to_netcdf(draft, engine="h5netcdf")
    print(f"{jppv.Decomposition.from_xarray(ds)}\n\nEvery order's terms are in {out}.")


def main() -> None:
    """Run a command, and report a user's mistake in one line with status 1."""
    _collect_rarely()
    try:
        app()
    except (ValueError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        sys.exit(f"error: {error.filename}: {error.strerror}." if named else f"error: {error}")  # type: ignore[union-attr]
