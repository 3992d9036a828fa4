"""The command line. JAX loads only once a command runs."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import jppv
from jppv._base import interrupts
from . import catalogue
from .figures import draw, figure_file, open_result

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file that describes the model.")]
DataFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Read this in place of the config's data file.")]
NewFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Predict at its rows, with a NumPyro model.")]
PlotFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a figure: .png, .pdf, .svg or .eps.")]
Format = Annotated[Literal["table", "json", "csv"], typer.Option(help="A table for people, or all terms for programs.")]
Single = Literal["overview", "orderings", "lattice", "shapley"]  # the plots of one prediction
Kind = Literal[Single, "curves", "heatmap", "dominant"]
Precision = Literal["float32", "float64"]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that holds something else.")]

_BROKEN_PIPE = 141  # as a shell reports a process that SIGPIPE ended
_CACHE_BYTES = 2**28
_FEW_POINTS = 2**14  # below this, optimising the machine code takes longer than it saves


def _collect_rarely() -> None:
    """Importing and tracing make millions of objects and little garbage; collecting would add a fifth to a run."""
    gc.set_threshold(10**6)
    atexit.register(gc.freeze)


def _compile_quickly(model: "jppv.Model") -> None:
    """A small exact job skips optimising. A fitted model needs it, and keeps its programs for the next command."""
    import jax
    import platformdirs

    from jppv._protocol import needs_fit

    jax.config.update("jax_disable_most_optimizations", not (fitted := needs_fit(model)))
    if fitted and jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jppv"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _command(run: Callable[..., str | None]) -> Any:
    """Register a command. Standard output gets the text that it returns, and nothing that a user's own code prints."""

    @wraps(run)
    def printing(**options: Any) -> None:
        with redirect_stdout(sys.stderr), interrupts.noting(deferred=False):
            text = run(**options)
        try:
            if text:
                print(text, flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
            raise typer.Exit(_BROKEN_PIPE) from None

    return app.command()(printing)


def _version(asked: bool) -> None:
    if asked:
        print(f"jppv {jppv.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print it.")] = False,
) -> None:
    """Why a prediction interval is as wide as it is: the posterior predictive variance, term by term.

    \b
    From a file of your own to a figure:
      jppv models
      jppv init PartialPooling
      jppv decompose PartialPooling.toml --data mine.csv --plot figure.png

    \b
    Exit status: 0 done; 1 a request that cannot be carried out; 2 a malformed command.
    """


@_command
def models(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="Describe only this one.")] = None,
) -> str:
    """List the models and their inputs.

    \b
    Examples:
      jppv models
      jppv models NormalGamma
    """
    return catalogue.description(name) if name else catalogue.listing()


@_command
def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name from `jppv models`.")],
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where to write.")] = Path(),
    overwrite: Overwrite = False,
) -> str:
    """Write a config to start from, with sample data.

    \b
    Examples:
      jppv init PartialPooling
      jppv init from_numpyro analysis
    """
    return catalogue.write_starter(model, folder, overwrite=overwrite)


@_command
def decompose(
    config: ConfigFile,
    data: DataFile = None,
    new: NewFile = None,
    format: Format = "table",
    plot: PlotFile = None,
    kind: Annotated[Single, typer.Option(help="What --plot draws.")] = "overview",
    overwrite: Overwrite = False,
) -> str:
    """Split the predictive variance at the config's inputs.

    \b
    Examples:
      jppv decompose configs/eight_schools.toml --format json
      jppv decompose configs/eight_schools.toml --data mine.csv --plot lattice.pdf --kind lattice
    """
    if kind != "overview" and not plot:
        raise typer.BadParameter("it needs --plot FILE.", param_hint="--kind")
    with figure_file(plot, overwrite=overwrite) as save:
        from .config import load
        from .export import as_csv, as_json

        model = load(config, data, new).model
        _compile_quickly(model)
        d = jppv.decompose(model)
        save(lambda: draw(d, kind, {"structure": jppv.structure(model) if kind == "lattice" else None}))
    return {"table": str, "json": as_json, "csv": as_csv}[format](d)  # type: ignore[operator]


@_command
def sensitivity(
    config: ConfigFile,
    data: DataFile = None,
    new: NewFile = None,
    wrt: Annotated[
        list[str] | None, typer.Option(metavar="INPUT", help="Repeatable. By default, every single number.")
    ] = None,
    format: Format = "table",
    plot: PlotFile = None,
    overwrite: Overwrite = False,
) -> str:
    """Show how much each term depends on each input.

    \b
    Examples:
      jppv sensitivity configs/eight_schools.toml --plot elasticities.png
      jppv sensitivity configs/eight_schools.toml --wrt prior_sd --wrt tau_prior.scale --format csv
    """
    with figure_file(plot, overwrite=overwrite) as save:
        from .config import load
        from .export import derivatives_as_csv, derivatives_as_json, single_numbers

        model = load(config, data, new).model
        _compile_quickly(model)
        found = jppv.sensitivity(model, wrt or single_numbers(model) or None)
        save(lambda: jppv.plot.sensitivities(found))
    # The table is for one prediction. A batch comes as rows.
    table = derivatives_as_csv if found.value.total.ndim else str
    return {"table": table, "json": derivatives_as_json, "csv": derivatives_as_csv}[format](found)  # type: ignore[operator]


def _join_processes(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    import jax

    explicit = (coordinator, processes, process_id)
    if None in explicit and explicit != (None, None, None):
        raise ValueError("Give all of --coordinator, --processes and --process-id, or none and only --distributed.")
    jax.distributed.initialize(*explicit, cluster_detection_method=None if None in explicit else "deactivate")


@_command
def sweep(
    config: ConfigFile,
    data: DataFile = None,
    new: NewFile = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="NetCDF, or NAME.zarr to stream and resume. By default CONFIG's name + .nc."),
    ] = None,
    plot: PlotFile = None,
    overwrite: Overwrite = False,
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
) -> str | None:
    """Split it at every point of the config's grid, into a file.

    \b
    Examples:
      jppv sweep configs/eight_schools.toml --plot schools.png
      jppv sweep configs/two_way.toml --out layouts.zarr --reduce rows
    """
    out = out or Path(f"{config.stem}.nc")
    if distributed or (coordinator, processes, process_id) != (None, None, None):
        if out.suffix != ".zarr":
            raise ValueError("Several processes share a sweep through a Zarr store. Pass --out NAME.zarr.")
        _join_processes(coordinator, processes, process_id)
    if plot and plot.resolve() == out.resolve():
        raise ValueError("--out is for the numbers and --plot for the figure. Give each a file of its own.")
    import jax

    from .config import load
    from .job import ConfiguredSweep

    speaks = out.suffix != ".zarr" or jax.process_index() == 0
    with figure_file(plot if speaks else None, overwrite=overwrite) as save:
        job = ConfiguredSweep(config, load(config, data, new), reduce, dtype)
        if plot and job.reduce:
            raise ValueError("A reduced sweep holds no decomposition to plot. Leave out --plot or `reduce`.")
        if job.points < _FEW_POINTS:
            _compile_quickly(job.config.model)
        ds = job.run(out, overwrite=overwrite)
        save(lambda: jppv.plot.overview(ds))
    return job.report(ds, out) + (f" The figure is {plot}." if plot else "") if speaks else None


@_command
def plot(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="What `jppv sweep` wrote: NetCDF or Zarr.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help=".png, .pdf, .svg or .eps. By default RESULT's name + .png.")
    ] = None,
    kind: Annotated[Kind, typer.Option(help="The overview chooses by the number of axes.")] = "overview",
    x: Annotated[str | None, typer.Option(metavar="AXIS", help="By default the grid's first.")] = None,
    y: Annotated[str | None, typer.Option(metavar="AXIS", help="By default its next.")] = None,
    at: Annotated[
        list[str] | None, typer.Option(metavar="AXIS=VALUE", help="Hold an axis here, not at its middle. Repeatable.")
    ] = None,
    term: Annotated[str | None, typer.Option(metavar="NAME|GIVEN,...", help="The term of a heatmap.")] = None,
    order: Annotated[str | None, typer.Option(metavar="NAME,...", help="By default the model's own.")] = None,
    share: Annotated[bool | None, typer.Option("--share/--variance", help="Show shares, or variances.")] = None,
    negligible: Annotated[float | None, typer.Option(help="The share at a heatmap's contour; 0.01.")] = None,
    overwrite: Overwrite = False,
) -> str:
    """Draw a figure of a sweep's result.

    \b
    Examples:
      jppv plot eight_schools.nc
      jppv plot eight_schools.nc --kind curves --x prior_sd --at tau_prior.scale=5 --out curves.pdf
      jppv plot eight_schools.nc --kind heatmap --term "tau|mu" --negligible 0.02
    """
    out = out or Path(f"{result.stem}.png")
    options = {"x": x, "y": y, "at": at or None, "term": term, "order": order, "share": share, "negligible": negligible}
    with figure_file(out, overwrite=overwrite) as save, open_result(result) as ds:
        save(lambda: draw(ds, kind, options))
    return f"Wrote {out}."


def main() -> None:
    """Run a command, and report a user's mistake in one line with status 1."""
    _collect_rarely()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except (ValueError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        sys.exit(f"error: {error.filename}: {error.strerror}." if named else f"error: {error}")  # type: ignore[union-attr]
