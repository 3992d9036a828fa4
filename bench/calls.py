"""`jppv.decompose` on batches of tables, and one call at a time."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import jppv
from . import baselines, sweeps
from .timing import Row, compare

TABLES = [
    ((3, 3, 3), 50_000),
    ((4, 4, 4), 50_000),
    ((3, 20, 5), 20_000),
    ((3, 4, 5, 2), 40_000),
    ((3,) * 5, 20_000),
    ((3,) * 6, 20_000),
]


def _tables(weights: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> jppv.Decomposition:
    return jppv.decompose(jppv.Table(weights, mean, variance, tuple("abcdef"[: weights.ndim - 1])))


def tables() -> Iterator[Row]:
    for levels, count in TABLES:
        arrays = np.random.default_rng(0).random((3, count, *levels))
        last = [np.ascontiguousarray(np.moveaxis(x, 0, -1)) for x in arrays[:2]]
        ours, case = partial(_tables, *arrays), f"Table, {count:,} of {' x '.join(map(str, levels))}"
        yield compare(case, ours, "NumPy margins", partial(baselines.table_by_margins, *last), at_least=1.2)
        np.testing.assert_allclose(ours().explained(), baselines.table_by_margins(*last)[-1], rtol=1e-9)
        if len(levels) == 3:
            by_ordering = partial(baselines.table_by_ordering, *last)
            yield compare(case, ours, "xarray per ordering", by_ordering, at_least=20)._replace(first=None)


def single() -> Iterator[Row]:
    model, jitted = sweeps.hierarchy_model(), jax.jit(jppv.decompose)
    eager, compiled = partial(jppv.decompose, model), lambda: jax.block_until_ready(jitted(model))
    yield compare("NormalHierarchy, one call", eager, "the same call under jit", compiled, at_most=3)

    rng = np.random.default_rng(0)
    root, rows = rng.normal(size=(512, 512)), rng.normal(size=(4000, 512))
    covariance = root @ root.T / 512 + np.eye(512)

    def linear(features: np.ndarray) -> jppv.Decomposition:
        return jppv.decompose(jppv.LinearGaussian(features, covariance, 1, tuple("abcd"), [128] * 4))

    row = compare(
        "LinearGaussian, 4,000 rows of 512", partial(linear, rows), "one row", partial(linear, rows[0]), at_most=10
    )
    yield row
