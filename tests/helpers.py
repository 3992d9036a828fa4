"""Example models, and checks that hold for every engine."""

from contextlib import contextmanager
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jppv
from jppv import models
from jppv._execute import devices
from jppv_kernels.pointwise import Pointwise

SCHOOLS = dict(y=[28, 8, -3, 7, -1, 1, 18, 12], se=[15, 10, 16, 11, 9, 11, 10, 18], prior_mean=0, prior_sd=5)


@contextmanager
def compiles():
    """A list that gains an entry for each program that XLA compiles."""
    found = []

    def listen(event, _, **details):
        found.extend([details] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def edges(variables):
    """Every (name, given)."""
    for name in variables:
        others = [v for v in variables if v != name]
        for size in range(len(variables)):
            yield from ((name, given) for given in combinations(others, size))


def terms_of(d):
    return {edge: d.term(*edge) for edge in edges(d.variables)}


def differences(variables, explained):
    """Every term, from a function that gives v(S)."""
    return {(name, given): explained({*given, name}) - explained(set(given)) for name, given in edges(variables)}


def assert_terms(d, expected, *, rtol=0.0, atol=0.0):
    for edge, value in expected.items():
        np.testing.assert_allclose(d.term(*edge), np.asarray(value, float), rtol=rtol, atol=atol, err_msg=str(edge))


def assert_result(d, expected, tolerance):
    """Against a result of `exact`, to a share of the explained variance."""
    expected = {name: float(value) for name, value in expected.items()}
    mean, total, residual = (expected.pop(name) for name in ("mean", "total", "residual"))
    scale = max(expected.values())
    np.testing.assert_allclose(d.mean, mean, rtol=1e-12, atol=tolerance * scale**0.5)
    np.testing.assert_allclose([d.total, d.residual], [total, residual], rtol=tolerance, atol=1e-18)
    assert_terms(d, expected, atol=tolerance * scale + 1e-18)
    assert_conserved(d)


def assert_same(first, second, rtol=1e-12, atol=0.0):
    assert first.variables == second.variables
    for name in ("mean", "total", "residual"):
        np.testing.assert_allclose(getattr(first, name), getattr(second, name), rtol=rtol, atol=atol, err_msg=name)
    assert_terms(first, terms_of(second), rtol=rtol, atol=atol)


def assert_conserved(d, rtol=1e-12):
    every = d.orderings()
    assert (np.asarray(every.terms) >= 0).all() and (np.asarray(d.residual) >= 0).all()
    sums = np.asarray(every.terms).sum(-1) + np.asarray(every.residual)[..., None]
    np.testing.assert_allclose(sums, np.broadcast_to(np.asarray(d.total)[..., None], sums.shape), rtol=rtol)


def assert_reduces(found, whole, names):
    """That a reduced sweep holds NumPy's statistics of the whole one, and the coordinates of NumPy's extremes."""
    expected = set()
    for name, variable in whole.data_vars.items():
        over = [dim for dim in variable.dims if dim in names]
        kept = [dim for dim in variable.dims if dim not in names]
        values = variable.transpose(*over, *kept).values.astype(float)
        flat = values.reshape(-1, *values.shape[len(over) :])
        assert found[name].dims == ("statistic", *kept)
        with np.errstate(invalid="ignore"):
            statistics = [flat.min(0), flat.mean(0), flat.max(0)]
        np.testing.assert_allclose(found[name].sel(statistic=["min", "mean", "max"]), statistics, 1e-12, 1e-15)
        positions = np.unravel_index(np.stack([flat.argmin(0), flat.argmax(0)]), values.shape[: len(over)])
        expected.add(name)
        for dim, at in zip(over, positions):
            for label in {dim, *whole[dim].coords}:
                expected.add(f"{name}@{label}")
                np.testing.assert_array_equal(found[f"{name}@{label}"], whole[label].values[at], f"{name}@{label}")
    assert set(found) == expected
    for name, coordinate in whole.coords.items():
        assert name not in found.coords if set(coordinate.dims) & set(names) else found[name].equals(coordinate)


def _pick(i, j, table):
    # A model admits no NaN or infinity, so they travel as codes.
    return models.Normal(prior_mean=table[i, j], prior_sd=1, noise_sd=1, n=0, ybar=0)


def _decode(d):
    return {"x": jnp.select([d.mean == 91, d.mean == 92, d.mean == 93], [jnp.nan, jnp.inf, -jnp.inf], d.mean)}


def lookup(table):
    """A model over the indices i and j, and an `output` whose "x" is this table's entry."""
    inputs = {"i": np.int64(0), "j": np.int64(0), "table": np.nan_to_num(table, nan=91, posinf=92, neginf=93)}
    return jppv.from_function(_pick, inputs), _decode


def files(folder):
    """The contents of every file under a folder, and when each was written. A lock's time means nothing."""
    found = (file for file in folder.rglob("*") if file.is_file())
    return {f.relative_to(folder): (f.read_bytes(), f.suffix == ".lock" or f.stat().st_mtime_ns) for f in found}


def shrink(patch, tile, chunk_bytes):
    """Make a small grid take many tiles and chunks."""
    patch.setattr(Pointwise, "tile_points", lambda _: tile)
    patch.setattr(devices.Devices, "chunk_bytes", lambda _: chunk_bytes)


def covariance(size, seed=0):
    factor = np.random.default_rng(seed).normal(size=(size, size))
    return factor @ factor.T + np.eye(size)


def hierarchy(depth=2, **changes):
    levels = ("mu", "nu", *(f"level{i}" for i in range(2, depth)))[:depth]
    spreads = {name: 2.0 + i for i, name in enumerate(levels)}
    inputs = dict(levels=levels, level_sd=spreads, prior_mean=0.1, noise_sd=1.5, n=10, ybar=0.4)
    return models.NormalHierarchy(**inputs | changes)


def schools(**changes):
    return models.PartialPooling(**SCHOOLS | dict(tau_prior=dist.HalfCauchy(5.0), group=0, se_new=15) | changes)


_GAMMA = dict(prior_shape=2.5, prior_rate=0.5)
# For each kind of model: a function that builds one from a positive number, of which every verb is then a function.
FAMILIES = {
    "Normal": lambda x: models.Normal(prior_mean=1, prior_sd=x, noise_sd=2, n=5, ybar=3),
    "BetaBinomial": lambda x: models.BetaBinomial(alpha=x, beta=1, n=20, ybar=0.35, trials=10),
    "PoissonGamma": lambda x: models.PoissonGamma(**_GAMMA, n=x, ybar=3.25),
    "NormalGamma": lambda x: models.NormalGamma(prior_mean=0, prior_count=x, **_GAMMA, n=10, ybar=1.5, yvar=0.8),
    "BinomialPoissonGamma": lambda x: models.BinomialPoissonGamma(p=0.3, **_GAMMA, n=x, ybar=3),
    "TwoPoisson": lambda x: models.TwoPoisson(prior_shape1=2, prior_shape2=3, prior_rate=1, exposure=x, y1=7, y2=1),
    "NormalHierarchy": lambda x: hierarchy(level_sd={"mu": x, "nu": 3}),
    "deep NormalHierarchy": lambda x: hierarchy(5, noise_sd=x),
    "PartialPooling": lambda x: schools(prior_sd=x),
    "new PartialPooling": lambda x: schools(prior_sd=x, group=None),
    "Gaussian": lambda x: jppv.Gaussian(covariance(4) + x * covariance(4, 1), ("a", "b", "c")),
    "vector Gaussian": lambda x: jppv.Gaussian(x * covariance(5), ("a", "b"), sizes=(3, 1)),
    "LinearGaussian": lambda x: jppv.LinearGaussian([1, 2, -1], x * covariance(3), 1, ("a", "b"), (1, 2)),
    "Table": lambda x: jppv.Table(
        x * np.eye(3)[:2] + np.array([[0, 1, 0], [1, 1, 2.0]]), covariance(3)[:2], 1, ("a", "b")
    ),
    "ModelAverage": lambda x: jppv.ModelAverage(
        [[FAMILIES["Normal"](x), FAMILIES["Normal"](2 * x)], [hierarchy(n=5, ybar=3), None]], ("shape", "width")
    ),
    "ExponentialFamily": lambda x: models.ExponentialFamily(
        log_partition=jnp.exp, prior_sum=2, prior_count=1, n=x, ybar=3
    ),
    "SemiConjugateNormal": lambda x: models.SemiConjugateNormal(
        prior_mean=0, prior_sd=x, **_GAMMA, n=6, ybar=2.5, yvar=1.2
    ),
    "TwoWayRandomEffects": lambda x: models.TwoWayRandomEffects(
        rows=4, columns=3, n=x, noise_sd=1, row_sd=2, column_sd=0.5
    ),
    "HiddenMarkov": lambda x: models.HiddenMarkov(**_chain(x), states=[1, 1, 0]),
    "estimated HiddenMarkov": lambda x: models.HiddenMarkov(**_chain(x), estimates=[0, 0, 0]),
    "LinearMixed": lambda x: models.LinearMixed(
        blocks=("slope", "site"),
        design={"slope": [1, 2, 4], "site": [[1, 0], [1, 0], [0, 1]]},
        prior_sd={"slope": x, "site": 1},
        noise_sd=1,
        y=[1, 2, 3],
        new={"slope": 3, "site": [0, 1]},
    ),
}


def _chain(x):
    stay = x / (x + 0.1)
    return dict(
        transition=[[stay, 1 - stay], [0.2, 0.8]], emission=[[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], initial=[0.5, 0.5]
    )
