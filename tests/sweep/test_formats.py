"""What jppv 0.1 stored, with `jppv_format` 1, opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import jppv
from tests.helpers import hierarchy

FOLDER = Path(__file__).with_name("format_1")


@pytest.mark.parametrize(
    ("name", "engine", "ybar"), [("hierarchy.nc", "h5netcdf", 1), ("hierarchy.zarr", "zarr", [1, 2])]
)
def test_a_sweep(name, engine, ybar, command):
    ds = xr.load_dataset(FOLDER / name, engine=engine)
    assert ds.attrs["jppv_format"] == 1 and json.loads(ds.attrs["jppv_versions"])["jppv"] == "0.1.0"
    d = jppv.Decomposition.from_xarray(ds)
    n, sd = (x[(..., *(None,) * np.ndim(ybar))] for x in np.ix_([1, 10], [0.5, 1, 2]))
    term, inner = (np.broadcast_to(1 / (n / 2.25 + 1 / x), d.total.shape) for x in (sd**2 + 9, sd**2))
    np.testing.assert_allclose(d.mean, term * (n * np.array(ybar) / 2.25 + 0.1 / (sd**2 + 9)), rtol=1e-13)
    found = [d.total, d.residual, d.term("mu"), d.term("mu", "nu"), d.term("nu"), d.term("nu", "mu")]
    np.testing.assert_allclose(found, [term + 2.25, 0 * term + 2.25, term, inner, term - inner, 0 * term], rtol=1e-12)
    coords = {"n": [1, 10], "level_sd.mu": [0.5, 1, 2]} | ({"site": ["x", "y"]} if engine == "zarr" else {})
    assert {name: x.tolist() for name, x in d.coords.items()} == coords and "mu's spread about nu" in str(d)
    assert command("plot", FOLDER / name) == "Wrote hierarchy.png.\n"


def test_an_estimate_keeps_its_errors():
    d = jppv.Decomposition.from_xarray(xr.load_dataset(FOLDER / "draws.nc", engine="h5netcdf"))
    assert d.term("b", "a") == 3.9514979018259937 and d.diagnostics["draws"] == 2000
    assert d.stderr(lambda d: d.term("b", "a")) == pytest.approx(0.12854394811599598, rel=1e-12)


def test_replacing_a_store_leaves_only_the_users_arrays(tmp_path):
    store = Path(shutil.copytree(FOLDER / "hierarchy.zarr", tmp_path / "a.zarr"))
    xr.open_zarr(store).assign_coords(cost=("n", [3, 4]))[["cost"]].to_zarr(store, mode="a", consolidated=False)
    jppv.sweep(hierarchy(), {"ybar": [1]}, output=lambda d: {"x": d.total}, store=store, overwrite=True)
    assert {entry.name for entry in store.iterdir()} == {"cost", "x", "ybar", "zarr.json"}
