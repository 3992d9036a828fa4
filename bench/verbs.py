"""Every model's starter config through every verb and interface: the first call, and then a warm one."""

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

import jppv
from jppv._cli.catalogue import STARTERS, write_starter
from .process import python
from .timing import seconds

COLUMNS = ("decompose", "under `jit`", "sweep of 100", "large sweep, a point", "`over_grid`, a point", "sensitivity")
COLUMNS += ("minimize", "sample_size", "`jppv decompose`", "`jppv sensitivity`", "`jppv sweep`")
_ARRAYS = {"Gaussian": "covariance", "HiddenMarkov": "emission", "Table": "mean"}  # for the starters with no grid
_INTEGRATED = ("ExponentialFamily", "PartialPooling", "SemiConjugateNormal")


def _time(took: float) -> str:
    scale, unit = next((pair for pair in [(1, "s"), (1e-3, "ms"), (1e-6, "us")] if took >= pair[0] / 10), (1e-9, "ns"))
    return f"{took / scale:.2g} {unit}".replace("1e+02", "100")


def _both(run: Callable[[], Any], points: int = 1) -> str:
    first, warm = seconds(run), [seconds(run)]
    warm += [seconds(run) for _ in range(4 if warm[0] < 0.3 else 0)]
    return f"{_time(first)} / {_time(statistics.median(warm) / points)}"


def _jitted(fn: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    jitted, arguments = jax.jit(fn), jax.device_put(arguments)
    return lambda: jax.block_until_ready(jitted(*arguments))


def _least_n(model: jppv.Model) -> None:
    with suppress(ValueError):  # a search that finds no n is timed all the same
        jppv.sample_size(model, jppv.Decomposition.explained, below=0.01)


def _cells(path: Path) -> Iterator[str]:
    from jppv._cli.config import load  # whose libraries an accelerator's image may lack

    model, grid, *_ = load(path)
    name = next(iter(grid), _ARRAYS.get(path.stem))

    def axis(points: int) -> np.ndarray:
        if grid:
            return np.linspace(grid[name][0], grid[name][-1], points)
        return np.repeat(model.inputs()[name][None], points, axis=0)

    large, exact = 10**4 if path.stem in _INTEGRATED else 10**6, not path.stem.startswith("from_")
    yield _both(partial(jppv.decompose, model))
    yield _both(_jitted(jppv.decompose, model))
    yield _both(partial(jppv.sweep, model, {name: axis(100)})) if name else ""
    yield _both(partial(jppv.sweep, model, {name: axis(large)}), large) if exact else ""
    yield _both(_jitted(lambda x: jppv.over_grid(model, {name: x}), axis(large)), large) if exact else ""
    yield _both(partial(jppv.sensitivity, model, name)) if name else ""
    yield _both(partial(jppv.minimize, model, lambda d: d.explained().sum(), {name: tuple(axis(2))})) if grid else ""
    yield _both(partial(_least_n, model)) if exact and "n" in model.inputs() else ""
    for verb, applies in [("decompose", True), ("sensitivity", name), ("sweep", grid)]:
        run = partial(python, "-m", "jppv", verb, str(path), *["--out", f"{path}.nc"] * (verb == "sweep"))
        yield "" if not applies else _time(seconds(run)) if exact else f"{_time(seconds(run))} / {_time(seconds(run))}"


def table() -> Iterator[str]:
    yield f"| model | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|"
    jppv.sweep(jppv.Gaussian(np.eye(2), "a"), {"mean": [0, 1]})  # so that no model pays for the imports
    mu, theta = np.cumsum(np.random.default_rng(0).normal(size=(2, 4, 1000)), axis=0)
    draws = {"mu": mu, "theta": theta, "sigma": np.ones_like(mu)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        fit = xr.Dataset({name: (("chain", "draw"), x) for name, x in draws.items()})
        fit.to_netcdf(f"{folder}/fit.nc", group="posterior", engine="h5netcdf")
        for starter in sorted(STARTERS.glob("*.toml")):
            write_starter(starter.stem, Path(folder), overwrite=False)
            yield f"| `{starter.stem}` | {' | '.join(_cells(Path(folder) / starter.name))} |"
