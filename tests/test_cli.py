import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import jppv
from jppv import _cli
from jppv._cli.config import load
from jppv._cli.datafile import read_columns

from .helpers import assert_same, schools

CONFIGS = Path(__file__).parent.parent / "configs"
NORMAL = 'model = "Normal"\n[data]\nfile = "y.csv"\ny = "score"\n[inputs]\nprior_mean = 0\nprior_sd = 1\nnoise_sd = 1\n'
POOLING = 'model = "PartialPooling"\n[inputs]\ny = [1, 2]\nse = 1\nprior_mean = 0\nprior_sd = 1\ntau_prior = '


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command on a config in this process, and return what it printed, or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_cli, "_compile_quickly", lambda _: None)
    monkeypatch.setattr(_cli, "_collect_rarely", lambda: None)
    Path("y.csv").write_text("score\n1\n2\n3\n")

    def run(command, text, *options):
        Path("model.toml").write_text(text)
        monkeypatch.setattr(sys, "argv", ["jppv", command, "model.toml", *options])
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        return stop.value.code or capsys.readouterr().out

    return run


def test_the_readmes_sweep(tmp_path):
    command = [sys.executable, "-m", "jppv", "sweep", CONFIGS / "eight_schools.toml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "1,089 decompositions" in done.stdout and "Traceback" not in done.stderr
    with xr.open_dataset(tmp_path / "eight_schools.nc") as ds:
        centre = ds.sel({"prior_sd": 5, "tau_prior.scale": 5}, method="nearest")
        assert_same(jppv.Decomposition.from_xarray(centre), jppv.decompose(schools()), rtol=1e-8)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_every_config_loads(path):
    config = load(path)
    for name in config.grid:
        config.model.input(name)
    assert config.grid and np.all(jppv.decompose(config.model).total > 0)


def test_the_thinned_counts_sweep_runs_over_the_sum(run):
    run("sweep", (CONFIGS / "thinned_counts.toml").read_text())
    with xr.open_dataset("model.nc") as ds:
        np.testing.assert_array_equal(ds["sum"], np.arange(101))
        np.testing.assert_allclose(ds["rate|"], (ds["sum"] + 2) * ds.p**2 / (0.5 + 4 * ds.p) ** 2)


def test_formats_and_other_data(run):
    assert "not knowing the mean" in run("decompose", NORMAL)
    found = json.loads(run("decompose", NORMAL, "--format", "json"))
    assert (found["mean"], found["total"], found["residual"], found["terms"]) == (1.5, 1.25, 1, {"mu|": 0.25})
    Path("other.csv").write_text("score\n4\n")
    rows = dict(csv.reader(run("decompose", NORMAL, "--format", "csv", "--data", "other.csv").splitlines()))
    assert (rows["mean"], rows["mu|"]) == ("2.0", "0.5")


def test_names_stay_text_and_infinity_is_valid_json(run):
    text = 'model = "Gaussian"\n[inputs]\ncovariance = [[1, 1], [1, 2]]\nvariables = ["=1+1"]'
    assert "'=1+1|,1.0" in run("decompose", text, "--format", "csv")
    text = 'model = "Normal"\n[inputs]\nprior_mean = 0\nprior_sd = inf\nnoise_sd = 1\nn = 0\nybar = 0'
    assert json.loads(run("decompose", text, "--format", "json"))["total"] == "inf"


def test_a_sweep_replaces_only_its_own_result(run):
    text = NORMAL + "[grid]\nn = [1, 2]\nprior_sd.labels = { low = 1, high = 9 }\n"
    assert "4 decompositions" in run("sweep", text) and "4 decompositions" in run("sweep", text)
    before = Path("model.nc").read_bytes()
    assert "--overwrite" in run("sweep", text.replace("[1, 2]", "[3]")) and "--overwrite" in run(
        "sweep", text, "--out", "y.csv"
    )
    assert "`n` must be" in run("sweep", text.replace("[1, 2]", "[-3]"), "--overwrite")
    assert Path("model.nc").read_bytes() == before
    assert "2 decompositions" in run("sweep", text.replace("[1, 2]", "[3]"), "--overwrite")
    assert sorted(path.name for path in Path().iterdir()) == ["model.nc", "model.toml", "y.csv"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NORMAL.replace("Normal", "Nromal"), "Did you mean 'Normal'"),
        (NORMAL.replace("prior_sd", "prior_std"), "Did you mean 'prior_sd'"),
        (NORMAL.replace("[inputs]", "[input]"), "Did you mean 'inputs'"),
        (NORMAL.replace("noise_sd = 1", ""), "Add 'noise_sd' to [inputs]"),
        (NORMAL.replace("noise_sd = 1", "noise_sd = -1"), "`noise_sd` must be positive"),
        (NORMAL.replace("noise_sd = 1", "noise_sd = "), "not valid TOML"),
        (NORMAL.replace('"score"', '"scores"'), "Did you mean 'score'"),
        (NORMAL.replace("y.csv", "z.csv"), "z.csv: No such file"),
        (NORMAL, "has no [grid]"),
        (NORMAL + "[grid]\nm = [1]", "Unknown input 'm'"),
        (NORMAL + "[grid]\nn = { start = 1, stop = 2, point = 3 }", "Did you mean 'points'"),
        (NORMAL + '[grid]\nn = { start = 0, stop = 2, points = 3, spacing = "log" }', "must be positive"),
        (NORMAL + "[grid]\nn = { start = 0, stop = 2, points = 10_000_000_000_000 }", "GiB"),
        (POOLING + '{ family = "FoldedDistribution", base_dist = 5 }', "bad parameter"),
        (NORMAL.replace("noise_sd = 1", "noise_sd = true"), "`noise_sd` must be a number"),
        (NORMAL.replace("Normal", "NormalHierarchy").replace("prior_sd", "levels = 2\nlevel_sd"), "`levels` must be"),
        (POOLING + '{ family = "Halfcauchy", scale = 1 }', "Did you mean 'HalfCauchy'"),
        (POOLING + '{ family = "HalfCauchy", scael = 1 }', "Did you mean 'scale'"),
        (POOLING + '{ family = "HalfCauchy", scale = -1 }', "tau_prior"),
        (POOLING + '{ family = "HalfCauchy", scale = "wide" }', "tau_prior"),
    ],
)
def test_mistakes_get_one_line(run, text, message):
    error = run("sweep", text)
    assert error.startswith("error: ") and message in error and "\n" not in error


@pytest.mark.parametrize(
    "content",
    [
        b"y,se\n1.5,2\n-1200,0.25\n",
        b"\xef\xbb\xbfY, SE \r\n1.5, 2\r\n\r\n-1200,.25\r\n,\r\n",
        b"Results for y and se\n\nname;y;se\nJos\xe9;1,5;2\nB;-1.200,0;0,25\n",
        b'se\tnote\ty\n2\t"a, b"\t1.5\n2.5E-1\t\t-1,200\n',
        b'y,se\n"1,5",2\n-1200,"0,25"\n',
        b"  y    se\n  1.5  2\n  \xe2\x88\x921200 0.25\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "data.csv").write_bytes(content)
    found = read_columns(tmp_path / "data.csv", ["y", "se"])
    np.testing.assert_array_equal([found["y"], found["se"]], [[1.5, -1200], [2, 0.25]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y,se\n1,\n", "line 2, column 'se': the cell is empty"),
        ("y,se\n1,2\nNaN,2\n", "line 3, column 'y': 'nan' is not a number"),
        ("y;se\n1.234;2\n", "decimal mark or a thousands mark"),
        ('y,se\n"1,234",2\n', "decimal mark or a thousands mark"),
        ("y;se\n1.5;2,5\n", "another decimal mark"),
        ("y,se\n1,5,2\n", "3 cells stand under 2"),
        ("y,se,y\n1,2,3\n", "more than one column 'y'"),
        ("name,y,se\nA,1,2\nTotal,1,2\n", "line 3: the row 'total' looks like a summary"),
        ("y,se\n", "no rows"),
        ("", "empty"),
    ],
)
def test_files_that_cannot_be_read_safely(tmp_path, content, message):
    (tmp_path / "data.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_columns(tmp_path / "data.csv", ["y", "se"])


def test_a_zarr_store_is_resumed_or_refused(run):
    text = (CONFIGS / "thinned_counts.toml").read_text()
    assert run("sweep", text, "--out", "a.zarr").replace("a.zarr", "model.nc") == run("sweep", text)
    with xr.open_dataset("model.nc") as expected:
        xr.testing.assert_allclose(xr.open_zarr("a.zarr"), expected, rtol=1e-13)
        assert xr.open_zarr("a.zarr").attrs["jppv_config"] == text and "jppv_versions" in expected.attrs
    assert "a.zarr" in run("sweep", text, "--out", "a.zarr")
    assert "--overwrite" in run("sweep", text, "--out", "a.zarr", "--dtype", "float32")
    assert "--overwrite" in run("sweep", text, "--dtype", "float32")


def test_designs_and_reduce_from_a_config(run):
    text = NORMAL + '[design]\npoints = 64\nlog = ["n"]\nbounds.n = [1, 100]\n[sweep]\nreduce = "point"'
    assert "mean" in run("sweep", text)
    n = jppv.Design({"n": (1, 100)}, 64, log="n").to_frame().n
    with xr.open_dataset("model.nc") as ds:
        np.testing.assert_allclose(ds["mu|"], (1 / (1 + n)).agg(["min", "mean", "max"]))
    Path("points.csv").write_text("n,note\n3,a\n1,b\n")
    run("sweep", NORMAL + '[design]\nfile = "points.csv"\ncolumns = ["n"]', "--reduce", "point", "--out", "p.zarr")
    assert xr.open_zarr("p.zarr")["mu|@n"].values.tolist() == [3, 1]
    assert "Add 'points' to [design]" in run("sweep", NORMAL + "[design]\nbounds.n = [1, 2]")


def test_processes_are_joined_only_when_asked(run, monkeypatch):
    calls, text = [], NORMAL + "[grid]\nn = [1, 2]"
    monkeypatch.setattr(
        "jax.distributed.initialize", lambda *given, **options: calls.append((*given, *options.values()))
    )
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    run("sweep", text, "--out", "a.zarr")
    assert "NAME.zarr" in run("sweep", text, "--distributed")
    assert "Give all of" in run("sweep", text, "--out", "a.zarr", "--processes", "2") and not calls
    run("sweep", text, "--out", "a.zarr", "--distributed")
    run("sweep", text, "--out", "a.zarr", "--coordinator", "127.0.0.1:1", "--processes", "2", "--process-id", "0")
    assert calls == [(None, None, None, None), ("127.0.0.1:1", 2, 0, "deactivate")]
