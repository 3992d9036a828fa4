"""The default device against its own limits, whichever it is."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jppv
from . import scale, sweeps
from .process import python
from .timing import ROUNDS, Row, compare, seconds

_ON_TWO_CORES = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
os.environ["JAX_PLATFORMS"] = "cpu"
from bench.device import seconds_a_point
print(seconds_a_point((100, 1000, 1000)))
"""


def _blocking(fn: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return lambda: jax.block_until_ready(fn(*arguments))


def bandwidth() -> Iterator[Row]:
    """The bytes of a result in a second, as a share of those that a copy reads and writes in a second."""
    on_cpu = jax.default_backend() == "cpu"
    h, model = jnp.linspace(0, 1, 2**18 if on_cpu else 2**23, dtype="float32"), sweeps.gaussian_line(6)[2]
    ours = jax.jit(lambda h: jppv.over_grid(model, {"h": h}))
    size = sum(x.size for x in jax.tree.leaves(ours.eval_shape(h)))
    copy = _blocking(jax.jit(jnp.negative), jax.random.uniform(jax.random.key(0), (size // 2,), "float32"))
    case, target = f"over_grid, float32 K = 6, {len(h):,} points", None if on_cpu else 0.5
    row = compare(case, _blocking(ours, h), "a copy", copy, at_least=target)
    yield row._replace(baseline=f"share of a copy's {4e-9 * size / (row.warm * row.ratio):,.0f} GB/s")
    last = jppv.decompose(model.replace({"h": np.float64(1)}))
    np.testing.assert_allclose(jax.tree.map(lambda x: x[-1], ours(h)).shapley(), last.shapley(), rtol=1e-3)


def seconds_a_point(shape: tuple[int, int, int]) -> float:
    """Of a warm sweep in float64, reduced over every axis."""
    run = partial(jppv.sweep, sweeps.hierarchy_model(), scale.grid(*shape), reduce=scale.AXES, dtype="float64")
    run()
    return statistics.median(seconds(run) for _ in range(ROUNDS)) / np.prod(shape)


def throughput() -> Iterator[Row]:
    on_cpu = jax.default_backend() == "cpu"
    shape = (100 if on_cpu else 10_000, 1000, 1000)
    ours, theirs = seconds_a_point(shape), float(python("-c", _ON_TWO_CORES))
    case, against = (
        f"{np.prod(shape):.0e} points reduced, {ours * 1e9:.3g} ns each",
        f"two cores, {theirs * 1e9:.3g} ns",
    )
    yield Row(case, f"speed over {against}", theirs / ours, None if on_cpu else 100, warm=ours * np.prod(shape))
