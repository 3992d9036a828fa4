"""`reduce`, against NumPy's statistics of the unreduced sweep."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given, settings, strategies as st

import jppv
from jppv._sweep.statistics import join
from jppv_kernels.extremes import by_search, in_one_pass, nothing
from tests.helpers import assert_reduces, hierarchy, lookup, shrink

AXES = ["n", "level_sd.mu", "level_sd.nu"]
AWKWARD = [0.0, 1.0, 1.0, -2.0, np.inf, -np.inf, np.nan]


@settings(max_examples=5)
@given(
    shape=st.tuples(*[st.integers(2, 45)] * 3),
    names=st.lists(st.sampled_from(AXES), min_size=1, unique=True),
    tile=st.sampled_from([32, 480]),
    chunk=st.sampled_from([2**12, 2**16]),
)
@example(shape=(37, 2, 2), names=["n"], tile=480, chunk=2**12)
def test_any_axes_of_any_shape_in_any_chunks(shape, names, tile, chunk):
    rng = np.random.default_rng(shape)
    grid = {name: rng.uniform(0.5, 9, size) for name, size in zip(AXES, shape)}
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, tile, chunk)
        found = jppv.sweep(hierarchy(), grid, reduce=names)
    assert_reduces(found, jppv.sweep(hierarchy(), grid), names)


@pytest.mark.parametrize("names", [["i"], ["j"], ["i", "j"]])
def test_ties_nans_and_infinities(names, monkeypatch):
    shrink(monkeypatch, 320, 2**12)
    grid = {"i": range(131), "j": range(37)}
    for seed, chances in enumerate([[3, 3, 3, 3, 0, 0, 0], [50, 50, 50, 50, 1, 1, 1], [0, 0, 0, 0, 1, 0, 0]]):
        table = np.random.default_rng(seed).choice(AWKWARD, (131, 37), p=np.divide(chances, sum(chances)))
        model, output = lookup(table)
        whole = xr.Dataset({"x": (("i", "j"), table)}, grid)
        assert_reduces(jppv.sweep(model, grid, output=output, reduce=names), whole, names)


@pytest.mark.parametrize("kernel", [by_search, in_one_pass])
@pytest.mark.parametrize("size", [1, 61, 192])
def test_both_kernels_on_any_device(kernel, size):
    x = np.random.default_rng(size).choice(AWKWARD, (40, size, 3), p=[0.3, 0.3, 0.3, 0.07, 0.01, 0.01, 0.01])
    x = x.astype(np.float32)
    found = kernel(nothing((40, 1, 3), x.dtype, 0), jnp.asarray(x), jnp.asarray(x), jnp.int32(0))
    with np.errstate(invalid="ignore"):
        for ours, statistic in zip(found, (np.min, np.max, np.argmin, np.argmax, np.sum)):
            np.testing.assert_array_equal(ours[:, 0], statistic(x, axis=1))


@pytest.mark.parametrize("names", [["kind"], ["site"], ["n", "site"], ["site", "kind", "n"], ["n"]])
def test_labelled_axes_and_the_models_own_batch(names):
    def build(n, kind):
        sd = xr.DataArray([3.0, 1.0, 2.0], {"site": list("xyz")})
        return hierarchy(n=n, noise_sd=sd, level_sd={"mu": {"a": 2.0, "b": 0.5, "c": 1.0}[kind], "nu": 1})

    model, grid = jppv.from_function(build, {"n": 1.0, "kind": "a"}), {"kind": list("abc"), "n": [5, 1, 9, 2]}
    assert_reduces(jppv.sweep(model, grid, reduce=names), jppv.sweep(model, grid), names)


def test_many_variables_outputs_and_tables_of_points():
    grid = {"n": [1, 2, 7], "noise_sd": [1, 3]}
    assert_reduces(jppv.sweep(hierarchy(7), grid, reduce="n"), jppv.sweep(hierarchy(7), grid), ["n"])

    def output(d):
        return {"effects": d.shapley(), "small": d.share("nu") < 1e-3}

    points = pd.DataFrame({"n": [9, 1, 400], "level_sd.nu": [2.0, 0.5, 1]}, index=["p", "q", "r"])
    found = jppv.sweep(hierarchy(), points, output=output, reduce="point")
    assert_reduces(found, jppv.sweep(hierarchy(), points, output=output), ["point"])
    assert found["effects@n"].dims == ("extreme", "effects_0")


def test_a_float32_mean_of_many_points_keeps_its_digits():
    model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=1, ybar=0)
    grid = {"n": np.linspace(1, 2, 3001), "noise_sd": np.linspace(1, 2, 7001)}
    found = jppv.sweep(model, grid, reduce=list(grid), dtype="float32").total
    exact = np.mean([np.mean(sd**2 + 1 / (1 + grid["n"] / sd**2)) for sd in grid["noise_sd"]])
    assert found.dtype == np.float32
    np.testing.assert_allclose(found.sel(statistic="mean"), exact, rtol=2e-7)


def test_sums_across_chunks_are_compensated():
    values = [1e16, *np.random.default_rng(0).random(1000), -1e16]
    found = np.zeros(6)
    for value in values:
        found = join(found, np.array([0, 0, 0, 0, value, 0]))
    assert found[-2:].sum() == pytest.approx(math.fsum(values), rel=1e-14)


def test_positions_past_32_bits():
    def build(a, b):
        return jppv.models.Normal(prior_mean=0, prior_sd=1 + (a - 69_999) ** 2, noise_sd=1 + b, n=0, ybar=0)

    # Nothing varies along both axes, so these 4.9 billion points take little work.
    grid = {"a": range(70_001), "b": range(70_001)}
    model = jppv.from_function(build, {"a": 0.0, "b": 0.0})
    ds = jppv.sweep(model, grid, reduce=list(grid), output=lambda d: {"x": d.term("mu"), "y": d.residual})
    assert ds["x@a"].values.tolist() == [69_999, 0] and ds["y@b"].values.tolist() == [0, 70_000]
    np.testing.assert_allclose(ds.y.sel(statistic="mean"), 70_002 * 140_003 / 6, rtol=1e-14)


def test_a_long_range_is_never_made_whole():
    model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=0, ybar=0)
    axis = range(2**40, 2**40 + 3 * 2_000_001, 3)
    ds = jppv.sweep(model, {"prior_mean": axis}, reduce="prior_mean")
    np.testing.assert_allclose(ds.predictive_mean, [axis[0], axis[1_000_000], axis[-1]], rtol=1e-15)
    assert ds["predictive_mean@prior_mean"].values.tolist() == [axis[0], axis[-1]]
    with pytest.raises(ValueError, match="`n` must be"):
        jppv.sweep(model, {"n": range(-1, 10**12)}, reduce="n")


def test_an_invalid_point_is_named():
    model = jppv.from_function(lambda a, b: jppv.Gaussian(jnp.array([[1, a * b], [a * b, 1]]), "v"), dict(a=0.0, b=0.0))
    a = np.zeros(5000)
    a[4321] = 0.5
    with pytest.raises(ValueError, match=r"At b = 3, a = 0.5: `covariance` is not positive semi-definite"):
        jppv.sweep(model, {"b": [1] * 40 + [3], "a": a}, reduce="a")


@pytest.mark.parametrize(
    ("names", "message"), [("N", "Did you mean 'n'"), (["n", "n"], "twice"), (True, "must name"), ([0], "Unknown axis")]
)
def test_bad_names(names, message):
    with pytest.raises(ValueError, match=message):
        jppv.sweep(hierarchy(), {"n": [1, 2]}, reduce=names)


def test_extremes_are_no_decomposition():
    with pytest.raises(ValueError, match="without `output` or `reduce`"):
        jppv.Decomposition.from_xarray(jppv.sweep(hierarchy(), {"n": [1, 2]}, reduce="n"))
