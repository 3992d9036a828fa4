"""Real processes: killed at random moments, sharing a sweep over loopback, and with several CPU devices each."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

from tests.helpers import files
from . import worker

ROOT = Path(__file__).parents[2]


def on_cpu(case, store):
    return worker.sweep(case, store=store, devices=jax.devices("cpu")[:1]).load()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return {case: on_cpu(case, tmp_path_factory.mktemp(case) / "whole.zarr") for case in worker.OPTIONS}


@pytest.fixture
def start():
    started = []

    def start(*arguments, devices=1, **options):
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        command = arguments or ("-m", "tests.sweep.worker", json.dumps(options, default=str))
        started.append(subprocess.Popen([sys.executable, *command], cwd=ROOT, env=env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def wait_until(holds, process):
    deadline = time.monotonic() + 180
    while not holds():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def results(store):
    """When each finished chunk or slab was written."""
    found = (*store.glob("total/c/**/*"), *store.glob("*/*.npz"))
    return {file: file.stat().st_mtime_ns for file in found if file.suffix != ".partial" and file.is_file()}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    ("case", "signals"), [("whole", [signal.SIGKILL, signal.SIGINT, signal.SIGKILL]), ("reduced", [signal.SIGKILL])]
)
def test_a_killed_sweep_resumes(case, signals, start, unbroken, tmp_path):
    store, rng = tmp_path / "a.zarr", np.random.default_rng(int(os.environ.get("JPPV_SEED", 0)))
    for attempt, stop in enumerate(signals):
        # The first of several kills comes while the store is being made, and the others among the writes.
        early, before = attempt == 0 and len(signals) > 1, len(results(store))
        process = start(runs=[(case, store)], pause=0.15)
        wait_until(store.exists if early else lambda before=before: len(results(store)) > before, process)
        time.sleep(rng.uniform(0, 0.05 if early else 0.4))
        process.send_signal(stop)
        assert process.wait(60) != 0
        with pytest.raises((FileNotFoundError, ValueError)):
            xr.open_zarr(store)
    last = max(results(store).values())
    kept = {file: when for file, when in results(store).items() if file.suffix != ".npz" and when < last}
    xr.testing.assert_identical(on_cpu(case, store), unbroken[case])
    assert kept.items() <= results(store).items() and not list(store.rglob("*.partial"))


def test_a_store_that_another_process_is_writing_is_refused(start, tmp_path):
    store = tmp_path / "a.zarr"
    process = start(runs=[("whole", store)], pause=600)
    wait_until((store / "jppv-unfinished" / "running").exists, process)
    before = files(store)
    for case, overwrite in [("whole", False), ("whole", True), ("reduced", False), ("reduced", True)]:
        with pytest.raises(ValueError, match="Another run is writing"):
            worker.sweep(case, store=store, overwrite=overwrite)
    assert files(store) == before


def test_two_processes_with_three_devices_each_share_a_sweep(start, unbroken, tmp_path):
    runs, port = [(case, tmp_path / f"{case}.zarr") for case in worker.OPTIONS], free_port()
    logs = [tmp_path / f"{i}.json" for i in range(2)]
    pair = [start(runs=[*runs, runs[0]], process=i, port=port, log=logs[i], devices=3) for i in range(2)]
    assert [process.wait(240) for process in pair] == [0, 0]
    for case, store in runs:
        xr.testing.assert_identical(on_cpu(case, store), unbroken[case])
    writes = np.array([json.loads(log.read_text()) for log in logs])
    assert (writes[:, :2] > 0).all() and not writes[:, 2].any()
    assert writes[:, 0].sum() == len(results(runs[0][1])) * len(unbroken["whole"])  # each chunk once


@pytest.mark.parametrize("lost", [0, 1])
def test_losing_a_process_loses_no_finished_chunk(lost, start, unbroken, tmp_path):
    store, port = tmp_path / "a.zarr", free_port()
    options = dict(runs=[("whole", store)], port=port, pause=0.05)
    pair = [start(process=i, dies_after=12 if i == lost else -1, **options) for i in range(2)]
    assert pair[lost].wait(240) == -signal.SIGKILL
    if lost == 0:
        pair[1].kill()  # as JAX does, once it misses the coordinator
    pair[1 - lost].wait(240)
    done = results(store)
    xr.testing.assert_identical(on_cpu("whole", store), unbroken["whole"])
    # Only a block that a process was in the middle of is written again.
    assert len(done) >= 3 and len(done.items() - results(store).items()) <= 2


def test_several_devices_give_the_results_of_one(start):
    assert start("-c", "import tests.sweep.test_processes as t; t.compare_devices()", devices=3).wait(240) == 0


def compare_devices():
    import jppv
    from jppv._execute.chunks import Chunks
    from tests.helpers import covariance, hierarchy

    used, run = set(), Chunks.run
    Chunks.run = lambda self, *rest: used.add(self.devices.members) or run(self, *rest)
    line = jppv.from_function(lambda h: jppv.Gaussian(covariance(4) + h * covariance(4, 1), tuple("abc")), {"h": 0.0})
    grid = {"n": range(1009), "level_sd.mu": np.linspace(1, 2, 701)}
    for model, points, names in [
        (hierarchy(), grid, None),
        (hierarchy(), grid, "n"),
        (hierarchy(), {"n": [3]}, None),
        (line, jppv.Design({"h": (0, 1)}, 50_001), None),
    ]:
        one = jppv.sweep(model, points, reduce=names, devices=jax.devices()[1])
        xr.testing.assert_allclose(jppv.sweep(model, points, reduce=names), one, rtol=1e-14, atol=1e-15)
    assert used == {tuple(jax.devices()), (jax.devices()[1],), (jax.devices()[0],)}


def test_a_fingerprint_is_the_same_under_any_hash_seed(start, tmp_path, monkeypatch):
    """NumPyro orders a distribution's arrays by their names' hashes, and these two seeds order them differently."""
    pair = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        pair.append(
            start("-c", f"import tests.sweep.test_processes as t; t.write_fingerprints({str(tmp_path / seed)!r})")
        )
    assert [process.wait(240) for process in pair] == [0, 0]
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()
    assert len(set((tmp_path / "1").read_text().split())) == 3


def write_fingerprints(file):
    import numpyro.distributions as dist

    import jppv
    from jppv._sweep.store import resume
    from tests.helpers import schools

    resume.fill = lambda work, blank, path, attrs, *_, **__: attrs["jppv_fingerprint"]
    priors = dist.HalfCauchy(5.0), dist.Gamma(2.0, 3.0), dist.Gamma(3.0, 2.0)
    Path(file).write_text(" ".join(jppv.sweep(schools(tau_prior=x), {"n": [1, 2]}, store="unused") for x in priors))
