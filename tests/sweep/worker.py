"""A sweep in a process of its own, for tests that kill it or run several: `python -m tests.sweep.worker JSON`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jppv
from jppv._sweep.store.folder import Store

GRID = {"a": np.linspace(1, 2, 331), "kind": ["low", "high"], "b": np.geomspace(0.1, 9, 401)}
DATA = np.array([0.3, 1.7, 0.4])
OPTIONS = {"whole": {}, "reduced": {"reduce": ["a", "b"]}}


def _build(a, b, kind):
    sd = jnp.abs(jnp.sin(9 * a * b)) + {"low": 1, "high": 2}[kind]
    return jppv.models.Normal(prior_mean=0, prior_sd=sd, noise_sd=1, n=b, ybar=jnp.mean(DATA))


def sweep(case, **options):
    model = jppv.from_function(_build, {"a": 1.0, "b": 1.0, "kind": "low"})
    return jppv.sweep(model, GRID, **OPTIONS[case], **options)


def main(runs, pause=0.0, process=None, port=None, dies_after=None, log=None):
    """`runs` lists (case, store). Each write takes a further `pause`, so that there is time to interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    write, save, writes = Store.write, np.savez, []

    def slowly(original):
        def wrapped(*arguments):
            time.sleep(pause)
            if len(writes) == dies_after:
                os.kill(os.getpid(), signal.SIGKILL)
            original(*arguments)
            writes.append(1)

        return wrapped

    Store.write, np.savez = slowly(write), slowly(save)
    counts = []
    for case, store in runs:
        sweep(case, store=store).load()
        counts.append(len(writes) - sum(counts))
    if log:
        Path(log).write_text(json.dumps(counts))
    if dies_after is not None:
        os._exit(0)  # JAX would wait for its lost peer


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
