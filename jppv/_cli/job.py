"""The sweep that a config describes, from its grid or design to a file and a report."""

from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import h5netcdf
import pandas as pd
import xarray as xr

import jppv
from jppv._base.files import replacing
from jppv._execute import of_values
from jppv._protocol import inputs_of
from jppv._verbs.sweep import Annotated
from .config import Config
from .data import as_list, leaves, read

_OTHER_FORMATS = (".csv", ".tsv", ".txt", ".json", ".xlsx", ".png", ".pdf", ".svg", ".eps")
_SUMMARISED_BYTES = 2**27  # of a store, beyond which it is not read back for the report


def _holds_same_sweep(path: Path, fingerprint: str) -> bool:
    """Whether this file is the result of the same config and data, so that writing it again loses nothing."""
    with suppress(OSError), h5netcdf.File(path, "r") as file:
        return bool(file.attrs.get("jppv_fingerprint") == fingerprint)
    return False


def _design(table: dict[str, Any], folder: Path) -> Any:
    if "file" not in table:
        options = dict(table)
        if isinstance(table["bounds"], dict):
            options["bounds"] = dict(leaves(table["bounds"]))
        return jppv.Design(**options)
    return pd.DataFrame(read(table, folder, None, as_list(table["columns"], "[design] columns"), []).numbers)


class ConfiguredSweep:
    """A config's sweep. `reduce` and `dtype` take the place of those under its [sweep]."""

    def __init__(self, path: Path, config: Config, reduce: list[str] | None, dtype: str | None) -> None:
        if not config.grid and not config.design:
            raise ValueError(f"{path} has no [grid]. Add one, such as n = [1, 10, 100], or run `jppv decompose`.")
        if config.design and (config.grid or config.products):
            raise ValueError(f"{path} has a [design], which takes the place of [grid] and [products]. Remove those.")
        self.config, self.grid = config, config.grid or _design(config.design, path.parent)
        self.reduce, self.dtype = reduce or config.sweep.get("reduce"), dtype or config.sweep.get("dtype")
        self.points = prod(len(axis) if hasattr(axis, "__len__") else 1 for axis in config.grid.values())
        if config.design:
            self.points = self.grid.points if isinstance(self.grid, jppv.Design) else len(self.grid)

    def _annotate(self, ds: xr.Dataset) -> xr.Dataset:
        model, grid = self.config.model, self.config.grid
        for name, factors in self.config.products.items():
            if name in ds.variables:
                raise ValueError(f"[products] {name} would replace the result or axis of that name. Rename it.")
            if all(factor in ds.coords for factor in factors if factor in grid):  # none is reduced
                ds.coords[name] = prod(ds[factor] if factor in grid else inputs_of(model)[factor] for factor in factors)
        return ds.assign_attrs(jppv_version=jppv.__version__, jppv_config=self.config.text)

    def _sweep(self, store: Path | None, overwrite: bool) -> xr.Dataset:
        options: Any = {"reduce": self.reduce, "wrt": self.config.sweep.get("wrt"), "dtype": self.dtype}
        grid = Annotated(self.grid, self._annotate)
        return jppv.sweep(self.config.model, grid, store=store, overwrite=overwrite, **options)

    def run(self, out: Path, *, overwrite: bool) -> xr.Dataset:
        """Write the result, and return it."""
        if out.suffix == ".zarr":
            return self._sweep(out, overwrite)
        table = self.grid.to_numpy() if isinstance(self.grid, pd.DataFrame) else None
        fingerprint = of_values(self.config.fingerprint, self.reduce, self.dtype, table)
        if out.is_dir():
            raise ValueError(f"{out} is a folder. Give --out the name of a file, or one that ends in .zarr.")
        if out.exists() and not overwrite and not _holds_same_sweep(out, fingerprint):
            raise ValueError(f"{out} exists and is not this sweep's result. Choose another --out, or pass --overwrite.")
        if out.suffix.lower() in _OTHER_FORMATS:
            raise ValueError(f"--out writes NetCDF or Zarr, not {out.suffix}. End it in .nc or .zarr.")
        with replacing(out) as draft:
            ds = self._sweep(None, overwrite).assign_attrs(jppv_fingerprint=fingerprint)
            ds.to_netcdf(draft, engine="h5netcdf")
        return ds

    def report(self, ds: xr.Dataset, out: Path) -> str:
        """What the result holds."""
        loaded = out.suffix != ".zarr" or ds.nbytes < _SUMMARISED_BYTES
        if "jppv_decomposition" in ds.attrs:
            summary = str(jppv.Decomposition.from_xarray(ds)) if loaded else f"{self.points:,} points."
            return f"{summary}\n\nEvery order's terms are in {out}."
        table = ds[[name for name, x in ds.items() if x.dims == ("statistic",)]]
        summary = f"\n\n{table.reset_coords(drop=True).to_pandas().T.rename_axis(columns=None)}" if table else ""
        return f"{self.points:,} points.{summary}\n\nEach term's statistics, and where its extremes lie, are in {out}."
