import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import jppv
from jppv._cli.catalogue import STARTERS
from jppv._cli.config import load, model_classes
from tests.helpers import assert_same, schools

CONFIGS = Path(__file__).parents[2] / "configs"
RUN_ELSEWHERE = {"pumps", "challenger", "from_draws", "from_numpyro"}  # with the tests of their engines, or the README
NORMAL = 'model = "Normal"\n[data]\nfile = "y.csv"\ny = "score"\n[inputs]\nprior_mean = 0\nprior_sd = 1\nnoise_sd = 1\n'
POOLING = 'model = "PartialPooling"\n[inputs]\ny = [1, 2]\nse = 1\nprior_mean = 0\nprior_sd = 1\ntau_prior = '


@pytest.fixture
def run(command):
    """Run a verb on a config with this text."""
    Path("y.csv").write_text("score\n1\n2\n3\n")

    def run(verb, text, *options):
        Path("model.toml").write_text(text)
        return command(verb, "model.toml", *options)

    return run


def test_the_readmes_sweep(tmp_path):
    command = [sys.executable, "-m", "jppv", "sweep", CONFIGS / "eight_schools.toml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "1,089 decompositions" in done.stdout and "Traceback" not in done.stderr
    with xr.open_dataset(tmp_path / "eight_schools.nc") as ds:
        centre = ds.sel({"prior_sd": 5, "tau_prior.scale": 5}, method="nearest")
        assert_same(jppv.Decomposition.from_xarray(centre), jppv.decompose(schools()), rtol=1e-8)


@pytest.mark.parametrize("name", sorted({path.stem for path in CONFIGS.glob("*.toml")} - RUN_ELSEWHERE))
def test_every_config_sweeps_to_a_figure(command, name):
    assert "The figure is figure.pdf" in command("sweep", CONFIGS / f"{name}.toml", "--plot", "figure.pdf")
    assert (xr.load_dataset(f"{name}.nc").total > 0).all()


@pytest.mark.parametrize("name", sorted({path.stem for path in STARTERS.glob("*.toml")} - RUN_ELSEWHERE))
def test_every_starter_runs_as_it_says(command, name):
    advice = command("init", name.lower(), "work").splitlines()[-1].split()
    assert "Where the variance comes from" in command(*advice[1:]) and Path("figure.png").stat().st_size
    assert name in command("models").splitlines() and f"jppv init {name}" in command("models", name)


def test_finding_ones_way(command):
    assert {path.stem for path in STARTERS.glob("*.toml")} >= model_classes().keys()
    assert re.search(r"prior_shape +required +positive", command("models", "NormalGamma"))
    assert "Did you mean 'NormalGamma'" in command("init", "NormalGama")
    assert command("sweeep") == command("sweep", "a.toml", "--plto", "a.png") == command("plot") == 2
    assert command("init", "Normal") == command("init", "Normal")
    Path("measurements.csv").write_text("mine")
    assert "--overwrite" in command("init", "NormalGamma") and not Path("NormalGamma.toml").exists()
    assert Path("measurements.csv").read_text() == "mine"
    assert "jppv init" in command("decompose", "measurements.csv")


def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "jppv", "models", "from_draws"], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_figures_replace_only_figures(run, command):
    text = NORMAL + "[grid]\nn = [1, 2, 3]\nprior_sd = [1, 2]"
    assert "must end in" in run("sweep", text, "--plot", "a.doc") and not Path("model.nc").exists()
    assert "no decomposition" in run("sweep", text, "--plot", "a.png", "--reduce", "n")
    for name in ("a.png", "a.pdf", "a.svg", "a.eps"):
        assert run("decompose", text, "--plot", name, "--format", "json").startswith("{")
        assert "Elasticities" in run("sensitivity", text, "--plot", name)
    Path("photo.png").write_text("mine")
    assert "--overwrite" in run("decompose", text, "--plot", "photo.png") and Path("photo.png").read_text() == "mine"

    run("sweep", text, "--out", "a.zarr")
    options = ["--kind", "curves", "--x", "prior_sd", "--at", "n=3", "--variance", "--order", "mu", "--out", "a.svg"]
    assert command("plot", "a.zarr", *options) == "Wrote a.svg.\n" and "at n = 3" in Path("a.svg").read_text()
    assert "--term does not apply" in command("plot", "a.zarr", "--term", "mu")
    assert "Unknown axis 'm'" in command("plot", "a.zarr", "--at", "m=1")
    assert "not a result" in command("plot", "model.toml") and "No such file" in command("plot", "b.nc")
    assert not list(Path().glob(".*"))


def test_columns_of_labels(run):
    Path("y.csv").write_text("Site;x;Y;se\nB;1;1,5;1\nA;2;2;2\nB;4;3;1\n")
    mixed = (
        'model = "LinearMixed"\n[data]\nfile = "y.csv"\ny = "y"\ndesign.x = ["x"]\ndesign.site.labels = "site"\n'
        '[inputs]\nblocks = ["x", "site"]\nprior_sd = { x = 1, site = 2 }\nnoise_sd = 1\n'
        'new = { x = [3], site = { column = "site", label = "a" } }'
    )
    Path("model.toml").write_text(mixed)
    inputs = load(Path("model.toml")).model.inputs()
    assert inputs["design.site"].tolist() == [[1, 0], [0, 1], [1, 0]] and inputs["new.site"].tolist() == [0, 1]
    assert "Unknown label" in run("decompose", mixed.replace('"a"', '"c"'))
    assert "takes numbers" in run("decompose", mixed.replace('y = "y"', 'y.labels = "site"'))

    Path("own.py").write_text(
        "import jppv\ndef f(site, count, new):\n    print('noise')\n"
        "    return jppv.Gaussian([[1, 0], [0, 1]], 'a', mean=site @ [1, 10, 100] + 1000 * count + 10000 * new)"
    )
    own = 'model = "own.py:f"\n[data]\nfile = "y.csv"\nsite.labels = "site"\ncount.count = "site"\n'
    own += '[inputs]\nnew = { column = "site", label = "A" }'
    assert json.loads(run("decompose", own, "--format", "json"))["mean"] == 12010

    pooling = POOLING.replace("y = [1, 2]\n", "") + '{ family = "HalfCauchy", scale = 1 }\n'
    pooling += 'group = { column = "site", label = "A" }\n[data]\nfile = "y.csv"\ny = "y"'
    assert "repeats a label" in run("decompose", pooling)
    Path("y.csv").write_text("site,y\nC,1\nB,2\nA,3\n")
    assert load(Path("model.toml")).model.group == 2


def test_a_table_from_rows_keeps_its_labels_as_text(run):
    Path("y.csv").write_text("place,a,v\n=1+1,p,0\n=1+1,q,2\nthere,p,0\nthere,q,6\n")
    text = 'model = "Table"\n[data]\nfile = "y.csv"\nvariables = "a"\nmean = "v"\nbatch = "place"'
    assert json.loads(run("decompose", text, "--format", "json"))["coords"] == {"place": ["=1+1", "there"]}
    assert {"'=1+1,a|,1.0", "there,a|,9.0"} < set(run("decompose", text, "--format", "csv").splitlines())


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
        (NORMAL + '[grid]\nn = [1, 2]\n[products]\ntotal = ["n"]', "would replace the result"),
        (NORMAL + "[grid]\nn = [1, 2]\n[sweep]\nwrt = true", "Expected a name"),
        (NORMAL.replace("noise_sd = 1", 'noise_sd = { family = "HalfNormal" }'), "not a prior"),
        (POOLING + '{ familly = "HalfCauchy" }', "Did you mean 'family'"),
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
