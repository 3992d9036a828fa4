"""The command line. JAX loads only once a command runs."""

import atexit
import gc
import sys
from enum import StrEnum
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


class Precision(StrEnum):
    """What `sweep` computes in."""

    float32 = "float32"
    float64 = "float64"


def _collect_rarely() -> None:
    """Importing and tracing make millions of objects and little garbage; collecting would add a fifth to a run."""
    gc.set_threshold(10**6)
    atexit.register(gc.freeze)


def _compile_quickly(model: "jppv.Model") -> None:
    import jax

    jax.config.update("jax_disable_most_optimizations", not model.fits)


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

    model = load(config, data).model
    _compile_quickly(model)
    d = jppv.decompose(model)
    print({Format.table: str, Format.json: as_json, Format.csv: as_csv}[format](d))  # type: ignore[operator]


@app.command()
def sensitivity(
    config: ConfigFile,
    data: DataFile = None,
    wrt: Annotated[
        list[str] | None, typer.Option(metavar="INPUT", help="Repeatable. By default, every single number.")
    ] = None,
    format: Annotated[Format, typer.Option(help="A table for people, or every term for programs.")] = Format.table,
) -> None:
    """Show how much each term depends on each input: derivatives and elasticities.

    Example: jppv sensitivity configs/eight_schools.toml --wrt prior_sd --wrt tau_prior.scale
    """
    from ._config import load
    from ._export import derivatives_as_csv, derivatives_as_json, single_numbers

    model = load(config, data).model
    _compile_quickly(model)
    found = jppv.sensitivity(model, wrt or single_numbers(model))
    # The table is for one prediction. A batch comes as rows.
    table = derivatives_as_csv if found.value.total.ndim else str
    print({Format.table: table, Format.json: derivatives_as_json, Format.csv: derivatives_as_csv}[format](found))  # type: ignore[operator]


def _join_processes(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    import jax

    explicit = (coordinator, processes, process_id)
    if None in explicit and explicit != (None, None, None):
        raise ValueError("Give all of --coordinator, --processes and --process-id, or none and only --distributed.")
    jax.distributed.initialize(*explicit, cluster_detection_method=None if None in explicit else "deactivate")


@app.command()
def sweep(
    config: ConfigFile,
    data: DataFile = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="NetCDF, or NAME.zarr to stream and resume. By default CONFIG's name + .nc."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that holds something else.")] = False,
    reduce: Annotated[
        list[str] | None, typer.Option(metavar="AXIS", help="Keep only its minimum, mean and maximum. Repeatable.")
    ] = None,
    dtype: Annotated[Precision | None, typer.Option(help="By default float64, except on a TPU.")] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Share a .zarr sweep among the processes of srun or mpirun.")
    ] = False,
    coordinator: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Or: where process 0 listens,")] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="how many processes there are,")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="and which this one is.")] = None,
) -> None:
    """Split it at every point of the config's grid, print a summary, and write NetCDF or Zarr.

    Example: jppv sweep configs/eight_schools.toml --out schools.nc
    """
    from ._config import load
    from ._config_sweep import ConfiguredSweep

    out = out or Path(f"{config.stem}.nc")
    if distributed or (coordinator, processes, process_id) != (None, None, None):
        if out.suffix != ".zarr":
            raise ValueError("Several processes share a sweep through a Zarr store. Pass --out NAME.zarr.")
        _join_processes(coordinator, processes, process_id)
    job = ConfiguredSweep(config, load(config, data), reduce, dtype and dtype.value)
    if job.points < _FEW_POINTS:
        _compile_quickly(job.config.model)
    if report := job.run(out, overwrite=overwrite):
        print(report)


def main() -> None:
    """Run a command, and report a user's mistake in one line with status 1."""
    _collect_rarely()
    try:
        app()
    except (ValueError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        sys.exit(f"error: {error.filename}: {error.strerror}." if named else f"error: {error}")  # type: ignore[union-attr]
