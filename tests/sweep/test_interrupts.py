"""Ctrl-C during a sweep always stops it, and a store then resumes."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import jppv
from tests.helpers import hierarchy

GRID = {"n": range(256), "level_sd.mu": np.linspace(1, 2, 2048)}
OPTIONS = [{}, {"reduce": "n"}, {"reduce": list(GRID)}]


@pytest.mark.parametrize("case", ["at_random", "inside_submit", "inside_the_collector", "beside_another_thread"])
def test_in_a_process_of_its_own(case, tmp_path):
    code = f"import tests.sweep.test_interrupts as t; t.{case}(t.Path({str(tmp_path)!r}))"
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    assert (
        subprocess.run([sys.executable, "-c", start + code], cwd=Path(__file__).parents[2], timeout=600).returncode == 0
    )


def at_random(folder, presses=300):
    """Each press lands at a random moment of a sweep, which goes on from where the last one left it."""
    random, landed, slowest, number = np.random.default_rng(0), 0, 0, 0
    whole = [jppv.sweep(hierarchy(), GRID, store=folder / f"{i}", **x).load() for i, x in enumerate(OPTIONS)]
    while landed < presses:
        case, number = number % len(OPTIONS), number + 1
        store, ds, longest = folder / "a.zarr", None, 0.1
        while ds is None:
            pressed = []

            def press(pressed=pressed):
                pressed.append(time.monotonic())
                os.kill(os.getpid(), signal.SIGINT)

            timer = threading.Timer(random.uniform(0.002, longest := longest * 1.3), press)
            try:
                timer.start()
                ds = jppv.sweep(hierarchy(), GRID, store=store, overwrite=True, **OPTIONS[case])
                timer.cancel()
                time.sleep(0.02)  # for a press that is on its way
            except KeyboardInterrupt:
                landed, slowest = landed + (ds is None), max(slowest, time.monotonic() - pressed[0])
            else:
                assert not pressed, "a press was lost"
        xr.testing.assert_identical(ds, whole[case])
    assert slowest < 5 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    print(f"{landed} presses in {number} sweeps; the slowest stop took {slowest:.2f} s")


def inside_submit(folder):
    """Presses come in a burst while the pool holds a lock, which an exception there would leave held."""
    submit = ThreadPoolExecutor.submit

    def pressed(pool, *arguments):
        if threading.current_thread() is threading.main_thread():
            pool._shutdown_lock.acquire()
            signal.raise_signal(signal.SIGINT)
            pool._shutdown_lock.release()
        return submit(pool, *arguments)

    for number, options in enumerate(OPTIONS):
        for store in (folder / f"{number}", None):
            ThreadPoolExecutor.submit = pressed
            with pytest.raises(KeyboardInterrupt):
                jppv.sweep(hierarchy(), GRID, store=store, **options)
            ThreadPoolExecutor.submit = submit
            ds = jppv.sweep(hierarchy(), GRID, store=store, **options)
            np.testing.assert_allclose(ds.residual, 2.25)


def inside_the_collector(folder):
    """Python drops an exception that is raised in a hook of the garbage collector, such as JAX's."""

    def output(d):
        gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT) if gc.callbacks.pop() else None)
        gc.collect()
        return {"x": d.total}

    with pytest.raises(KeyboardInterrupt):
        jppv.sweep(hierarchy(), GRID, store=folder / "a.zarr", output=output)
    assert not (folder / "a.zarr" / "zarr.json").exists()


def beside_another_thread(folder):
    """A sweep in another thread goes on."""
    found = []

    def output(d):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        (thread := threading.Thread(target=lambda: found.append(jppv.sweep(hierarchy(), GRID)))).start()
        thread.join()
        return {"x": d.total}

    with pytest.raises(KeyboardInterrupt):
        jppv.sweep(hierarchy(), GRID, output=output)
    assert found[0].total.shape == (256, 2048)
