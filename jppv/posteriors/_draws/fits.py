"""The objects and files in which samplers leave a fit."""

import glob
import os
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from jppv._base.labels import is_labelled


def read_fit(draws: Any) -> tuple[Any, Any]:
    """The posterior as a mapping of arrays, and the sampler's statistics."""
    paths = draws if isinstance(draws, list | tuple) and draws else [draws]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        files = [file for path in paths for file in _files(Path(path))]
        return _from_arviz(files[0]) if len(files) == 1 and not _is_csv(files[0]) else _from_cmdstan(files)
    if "numpyro" in sys.modules and isinstance(draws, sys.modules["numpyro"].infer.MCMC):
        if draws.last_state is None:
            raise ValueError("This MCMC object has no draws yet. Call its `run` first.")
        state = getattr(draws.last_state, "hmc_state", draws.last_state)
        if np.max(getattr(state, "i", np.inf)) <= draws.num_warmup:
            raise ValueError("This MCMC object has only warmed up. Call its `run` first.")
        return draws.get_samples(group_by_chain=True), draws.get_extra_fields(group_by_chain=True)
    if hasattr(draws, "stan_variables"):
        return _from_cmdstanpy(draws)
    if hasattr(draws, "groups") and hasattr(draws, "posterior"):
        return draws.posterior, getattr(draws, "sample_stats", {})
    if hasattr(draws, "columns"):  # a DataFrame, with a row for each draw
        draws = {str(name): column.to_numpy() for name, column in draws.items()}
        return draws, {"diverging": draws.get("divergent__", 0)}
    if is_labelled(draws) and getattr(draws, "name", None) and not isinstance(draws, Mapping):
        draws = draws.to_dataset()
    if not isinstance(draws, Mapping):
        raise TypeError(
            "`draws` must be a dict of arrays, NumPyro's MCMC object, a CmdStanPy fit, ArviZ's result, or the path of "
            f"its NetCDF file, its Zarr store or CmdStan's CSV files; got {draws!r:.80}."
        )
    return draws, {}


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _files(path: Path) -> list[Path]:
    """What a pattern matches, or a folder's CSV files, or else the path itself."""
    if not path.exists():
        matches = sorted(map(Path, glob.glob(str(path))))
        if not matches:
            path.stat()  # for the usual error
        return matches
    return (sorted(filter(_is_csv, path.iterdir())) if path.is_dir() else []) or [path]


def _from_arviz(path: Path) -> tuple[Any, Any]:
    import xarray as xr

    try:
        options: Any = {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "h5netcdf"}
        with xr.open_datatree(path, **options) as tree:
            found = [tree[name].to_dataset().load() for name in ("posterior", "sample_stats") if name in tree]
            return (found[0] if "posterior" in tree else tree.to_dataset().load()), found[-1] if found else {}
    except OSError:
        raise ValueError(f"{path} is neither NetCDF nor Zarr. Save the draws with ArviZ's to_netcdf.") from None


def _from_cmdstanpy(fit: Any) -> tuple[Any, Any]:
    """Its arrays hold the chains end to end."""
    chains, statistics = getattr(fit, "chains", 1), fit.method_variables() if hasattr(fit, "divergences") else {}
    arrays = {name: np.reshape(x, (chains, -1, *np.shape(x)[1:])) for name, x in fit.stan_variables().items()}
    return arrays, {"diverging": statistics.get("divergent__", 0)}


def _leading_rows(path: Path) -> int:
    """How many rows of a CmdStan file are no draws: a saved warm-up, or the mean that ADVI writes first."""
    with path.open(errors="replace") as lines:
        comments = "".join(takewhile(lambda line: line.startswith("#"), lines))
    settings = dict(re.findall(r"^#\s*(\w+)\s*=\s*(\w+)", comments, re.MULTILINE))
    if "method" not in settings:
        raise ValueError(f"{path} does not start with CmdStan's settings. Read other tables into a dict of arrays.")
    if settings.get("save_warmup") in ("1", "true") and settings.get("algorithm") != "fixed_param":
        return -(-int(settings["num_warmup"]) // int(settings["thin"]))
    return int(settings["method"] == "variational")


def _from_cmdstan(files: Sequence[Path]) -> tuple[Any, Any]:
    """One chain in each file."""
    try:
        import stanio
    except ImportError:
        raise ValueError('CmdStan\'s files are read by stanio. Install it with pip install "jppv[stan]".') from None
    if len({file.resolve() for file in files}) < len(files):
        raise ValueError("One of CmdStan's files is given twice.")
    found = []
    for file in files:
        skipped = _leading_rows(file)
        try:
            header, rows = stanio.read_csv(str(file))
        except ValueError as error:
            raise ValueError(f"{file} is cut short or damaged: {error}") from None
        found.append((header, rows := np.atleast_2d(rows[0])[skipped:]))
        if header != found[0][0]:
            raise ValueError(f"{file} and {files[0]} have different columns. Give the chains of one run.")
        if len(rows) != len(found[0][1]):
            raise ValueError(f"{file} has {len(rows):,} draws, but {files[0]} has {len(found[0][1]):,}.")
    arrays = stanio.stan_variables(stanio.parse_header(header), np.stack([rows for _, rows in found]))
    return arrays, {"diverging": arrays.get("divergent__", 0)}
