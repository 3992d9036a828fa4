"""Figures as files."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jppv._base.files import replacing

# Each format's field for the program that made it. A file that has this mark can be drawn again, so it may be replaced.
_MAKER = {"png": "Software", "pdf": "Creator", "svg": "Creator", "eps": "Creator"}
_MARK = "jppv figure"


@contextmanager
def figure_file(path: Path | None, *, overwrite: bool) -> Iterator[Callable[[Callable[[], Any]], None]]:
    """A function that draws a figure or axes into `path`, if there is one. The path is checked before any work."""
    if path is None:
        yield lambda _: None
        return
    if (form := path.suffix[1:].lower()) not in _MAKER:
        raise ValueError(f"A figure's name must end in one of {', '.join(f'.{x}' for x in _MAKER)}; got {path}.")
    if path.exists() and not overwrite and _MARK.encode() not in path.read_bytes():
        raise ValueError(f"{path} exists and is not one of jppv's figures. Choose another name, or pass --overwrite.")

    def save(make: Callable[[], Any]) -> None:
        from matplotlib import pyplot as plt

        plt.switch_backend("agg")
        figure = make().figure
        # Journals ask for TrueType in place of matplotlib's Type 3 fonts, and text that stays text can be edited.
        with plt.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42, "svg.fonttype": "none"}):
            figure.savefig(draft, format=form, dpi=200, metadata={_MAKER[form]: _MARK})
        plt.close(figure)

    with replacing(path) as draft:
        yield save


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def open_result(path: Path) -> Any:
    """A sweep's NetCDF file or Zarr store, read lazily."""
    import xarray as xr

    path.stat()
    if path.is_dir():
        from jppv._sweep.store.folder import UNFINISHED

        if (path / UNFINISHED).exists() and not (path / "zarr.json").exists():
            raise ValueError(f"The sweep in {path} is unfinished. Run it again to finish it.")
    try:
        return xr.open_dataset(path, engine="zarr" if path.is_dir() else "h5netcdf")
    except (OSError, ValueError):
        raise ValueError(f"{path} is not a result of `jppv sweep`. For a config, pass --plot to that.") from None


def draw(result: Any, kind: str, options: dict[str, Any]) -> Any:
    """The plot of this name, with those of the command's options that were given."""
    from jppv import plot

    fn, options = getattr(plot, kind), {name: value for name, value in options.items() if value is not None}
    arguments = inspect.signature(fn).parameters
    for name in options:
        if {"term": "given", "order": "orders"}.get(name) not in arguments and name not in arguments:
            raise ValueError(f"--{name} does not apply to --kind {kind}.")
    if "at" in options:
        if not all("=" in pair for pair in options["at"]):
            raise ValueError("Write --at as AXIS=VALUE, as in --at n=10.")
        options["at"] = {name.strip(): value.strip() for name, _, value in (x.partition("=") for x in options["at"])}
    if "term" in options:
        name, _, given = options.pop("term").partition("|")
        options |= {"name": name.strip(), "given": _names(given)}
    if "order" in options:
        order = _names(options.pop("order"))
        options |= {"orders": [order]} if "orders" in arguments else {"order": order}
    return fn(result, **options)
