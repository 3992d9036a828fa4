import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings, strategies as st

import jppv
from jppv._execute import pages
from tests.helpers import assert_same, compiles, covariance, hierarchy, schools, shrink

read = jppv.Decomposition.from_xarray


def at(d, *index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], d)


def by_hand(n, inner, outer):
    """T(mu), T(mu | nu) for `hierarchy`."""
    n, inner, outer = np.ix_(n, inner, outer)
    return 1 / (n / 2.25 + 1 / (inner**2 + outer**2)), 1 / (n / 2.25 + 1 / inner**2) + 0 * outer


@settings(max_examples=12)
@given(
    shape=st.tuples(*[st.integers(1, 70)] * 3), tile=st.sampled_from([32, 96]), chunk=st.sampled_from([2**12, 2**16])
)
def test_any_shape_in_any_chunks(shape, tile, chunk):
    axes = [np.linspace(1, 3 + i, size) for i, size in enumerate(shape)]
    grid = dict(zip(["n", "level_sd.mu", "level_sd.nu"], axes))
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, tile, chunk)
        ds, d = jppv.sweep(hierarchy(), grid), jppv.over_grid(hierarchy(), grid)
    assert ds.total.dims == d.dims == tuple(grid)
    np.testing.assert_allclose([ds["mu|"], ds["mu|nu"]], by_hand(*axes), rtol=1e-13)
    assert_same(d, read(ds))


@pytest.mark.parametrize("huge_pages", [False, pages.AVAILABLE])
def test_a_large_grid_is_written_in_place_and_constant_terms_take_no_memory(huge_pages, monkeypatch):
    monkeypatch.setattr(pages, "AVAILABLE", huge_pages)
    axes = [np.arange(200.0), np.linspace(1, 2, 100), np.linspace(1, 2, 100)]
    ds = jppv.sweep(hierarchy(), dict(zip(["n", "level_sd.mu", "level_sd.nu"], axes)))
    np.testing.assert_allclose([ds["mu|"], ds["mu|nu"]], by_hand(*axes), rtol=1e-13)
    assert ds.residual.values.strides == ds["nu|mu"].values.strides == (0, 0, 0) and ds["mu|nu"].values.strides[2] == 0
    ds["total"] -= 2.25
    np.testing.assert_allclose(ds.total, ds["mu|"], rtol=1e-12)


@pytest.mark.parametrize("k", [1, 4, 7])
def test_gaussians_over_two_axes(k):
    names = [f"v{i}" for i in range(k)]
    base, slope = covariance(k + 1), covariance(k + 1, 1)
    model = jppv.from_function(lambda a, b: jppv.Gaussian(a * base + b * slope, names), {"a": 1.0, "b": 0.0})
    ds = jppv.sweep(model, {"b": np.linspace(0, 1, 300), "a": [1, 2, 3]})
    expected = jppv.decompose(jppv.Gaussian(2 * base + slope, names))
    assert model.variables == expected.variables
    assert_same(at(read(ds), -1, 1), expected, atol=1e-13)
    first = ds["v0|"] if k <= 6 else ds.terms.sel(term="v0|")
    np.testing.assert_allclose(first.sel(a=2, b=1), expected.term("v0"))


@pytest.mark.parametrize(("depth", "batch"), [(2, 3), (7, 3), (2, 70), (7, 70)])
def test_a_models_own_batch_follows_the_grid(depth, batch):
    noise = np.linspace(1, 2, batch)
    d = read(jppv.sweep(hierarchy(depth, noise_sd=noise), {"n": [0, 4]}))
    assert d.dims == ("n", "batch_0")
    assert_same(at(d, 1), jppv.decompose(hierarchy(depth, noise_sd=noise, n=4)))


def test_compiles_once_for_all_chunks_and_values():
    def build(h, base):
        return jppv.Gaussian(base * h, ("a", "b"))

    def run(seed):
        return jppv.sweep(
            jppv.from_function(build, {"h": 1.0, "base": covariance(3, seed)}), {"h": np.arange(1.0, 300_007) + seed}
        )

    run(0)
    with compiles() as compiled:
        ds = run(1)
    assert not compiled
    np.testing.assert_allclose(ds.total, ds.h * covariance(3, 1)[2, 2])


def test_output():
    def output(d):
        return {"share": d.share("nu"), "effects": d.shapley(), "small": d.share("nu") < 1e-3}

    model = hierarchy(ybar=xr.DataArray([1, 2, 3], {"site": list("xyz")}))
    ds, d = jppv.sweep(model, {"n": [1, 100]}, output=output), read(jppv.sweep(model, {"n": [1, 100]}))
    assert set(ds) == {"share", "effects", "small"} and ds.effects.dims == ("n", "site", "effects_0")
    for name, value in output(d).items():
        np.testing.assert_allclose(ds[name], value)
    assert ds.small.dtype == bool


def test_labelled_axes_of_prior_families_and_groups():
    families = {"cauchy": dist.HalfCauchy(1.0), "normal": dist.HalfNormal(1.0)}
    grid = {"tau_prior": families, "tau_prior.scale": {"low": 2, "high": 9}, "group": {"B": 1, "new": None}}
    ds = jppv.sweep(schools(), grid)
    for label, group in grid["group"].items():
        point = ds.sel({"tau_prior": "normal", "tau_prior.scale": "high", "group": label})
        assert_same(read(point), jppv.decompose(schools(tau_prior=dist.HalfNormal(9.0), group=group)), rtol=1e-9)
    assert_same(jppv.over_grid(schools(), grid), read(ds), rtol=1e-9)


def test_a_dataframe_is_a_list_of_points():
    ds = jppv.sweep(hierarchy(), pd.DataFrame({"n": [1, 5], "level_sd.nu": [2.0, 0.5]}, index=["p", "q"]))
    assert ds.total.dims == ("point",) and ds.n.sel(point="q") == 5
    assert_same(read(ds.sel(point="q")), jppv.decompose(hierarchy(n=5, level_sd={"mu": 2, "nu": 0.5})))


def test_a_functions_inputs_may_be_nested_integer_or_text():
    def build(prior, y, index, kind):
        sd = prior["sd"] * {"narrow": 1, "wide": 10}[kind]
        return jppv.models.Normal(prior_mean=0, prior_sd=sd, noise_sd=1, n=1, ybar=y[index])

    model = jppv.from_function(build, {"prior": {"sd": 1}, "y": [4, 6], "index": np.int64(0), "kind": "narrow"})
    ds = jppv.sweep(model, {"index": range(2), "kind": ["narrow", "wide"], "prior.sd": [0.1, 1]})
    np.testing.assert_allclose(ds.predictive_mean.sel({"kind": "wide", "prior.sd": 0.1}), [2, 3])
    assert jppv.decompose(model).mean == 2


def test_float32_on_request():
    ds = jppv.sweep(hierarchy(), {"n": [1, 2]}, dtype="float32")
    assert ds.total.dtype == ds["nu|mu"].dtype == np.float32
    assert_same(read(ds), jppv.decompose(hierarchy(n=[1, 2])), rtol=1e-5)


def test_over_grid_stays_on_the_device_and_differentiates():
    d = jppv.over_grid(hierarchy(), {"n": [1, 2]})
    assert isinstance(d.total, jax.Array) and d.shapley().dtype == np.float64

    def mean_term(n, sd):
        return (
            jppv.over_grid(hierarchy(noise_sd=sd), {"n": n, "level_sd.nu": np.linspace(1, 2, 5000)}).term("mu").mean()
        )

    n = jnp.arange(1.0, 8.0)
    by_n, by_sd = jax.jit(jax.grad(mean_term, (0, 1)))(n, 1.5)
    square = (by_hand(np.asarray(n), [2.0], np.linspace(1, 2, 5000))[0] ** 2).mean((1, 2)) / 7
    np.testing.assert_allclose(by_n, -square / 2.25, rtol=1e-4)
    np.testing.assert_allclose(by_sd, square @ np.asarray(n) * 2 / 1.5**3, rtol=1e-4)
    np.testing.assert_array_equal(
        np.isnan(jax.jit(lambda n: jppv.over_grid(hierarchy(), {"n": n}).total)(n - 2)), n < 2
    )


@pytest.mark.parametrize("verb", [jppv.sweep, jppv.over_grid])
@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"level_sd.muu": [1]}, "Did you mean 'level_sd.mu'"),
        ({"noise_sd": [1, -1]}, "`noise_sd` must be positive"),
        ({"n": [1, np.nan]}, "`n`"),
        ({"n": 3}, "sequence"),
        ({"n": []}, "one or more"),
        ({"n": [[1, 2]]}, "one-dimensional"),
        ({"level_sd": [1, 2]}, "Sweep level_sd.mu or level_sd.nu"),
        ({"n": [1, 2], "level_sd.mu": [1, np.inf]}, "At n = 1, level_sd.mu = inf: .*Only the top"),
        ({name: range(1, 10**5) for name in ("n", "noise_sd", "ybar")}, "GiB of memory.*fewer points"),
        ({"n": range(10**13)}, "GiB of memory.*fewer points"),
    ],
)
def test_bad_grids(verb, grid, message):
    with pytest.raises(ValueError, match=message):
        verb(hierarchy(), grid)


def test_an_invalid_point_deep_in_a_grid_is_named():
    model = jppv.from_function(lambda rho: jppv.Gaussian(jnp.array([[1, rho], [rho, 1]]), "a"), {"rho": 0.0})
    rho = np.zeros(10**6)
    rho[876_543] = 1.5
    with pytest.raises(ValueError, match=r"At rho = 1.5: `covariance` is not positive semi-definite"):
        jppv.sweep(model, {"rho": rho})


def test_misuse():
    with pytest.raises(ValueError, match="over_grid"):
        jax.jit(lambda: jppv.sweep(hierarchy(), {"n": [1]}))()
    with pytest.raises(ValueError, match="dict of arrays"):
        jppv.sweep(hierarchy(), {"n": [1]}, output=lambda d: d.total)
    with pytest.raises(TypeError, match="must return a jppv model"):
        jppv.decompose(jppv.from_function(lambda x: x, {"x": 1.0}))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    jppv.sweep(hierarchy(), {"n": range(1200)})
    assert ("1,200 points" in stream.getvalue()) == terminal


def test_python_integers_keep_their_meaning():
    def build(k, size):
        return jppv.models.Normal(prior_mean=0, prior_sd=10**-k, noise_sd=1, n=0, ybar=jnp.ones(size).sum())

    model = jppv.from_function(build, {"k": 2, "size": 3})
    np.testing.assert_allclose(jppv.decompose(model).term("mu"), 1e-4)
    np.testing.assert_allclose(jppv.sweep(model, {"k": range(-1, 2)})["mu|"], [100, 1, 0.01])


def test_lists_of_flags_priors_and_groups_label_themselves():
    model = jppv.from_function(
        lambda on, frame: hierarchy(n=frame["n"][int(on)]),
        {"on": True, "frame": pd.DataFrame({"n": [0, 9], "name": ["a", "b"]})},
    )
    assert_same(read(jppv.sweep(model, {"on": [False, True]})), jppv.decompose(hierarchy(n=[0, 9])))
    ds = jppv.sweep(
        schools(group=None),
        {"tau_prior": [dist.TruncatedNormal(0.0, 1.0, low=0.0), dist.HalfNormal(1.0)], "tau_prior.scale": [7]},
    )
    np.testing.assert_allclose(ds.total[0], ds.total.sel(tau_prior="HalfNormal"), rtol=1e-9)


def test_noise_is_added_after_the_terms():
    def model(sd):
        return jppv.LinearGaussian(np.arange(12.0).reshape(4, 3), covariance(3), sd, ("a", "b"), (1, 2))

    ds = jppv.sweep(model(1), {"noise_sd": [1, 2]})
    assert ds["a|"].values.strides[0] == 0
    assert_same(read(ds), jppv.decompose(model([[1], [2]])))
    np.testing.assert_allclose(ds.total[1] - ds.total[0], 3)


def test_a_sweep_too_large_for_memory_names_the_arguments_that_help():
    with pytest.raises(jppv.TooLargeError, match="`output`, `reduce` or `store`"):
        jppv.sweep(hierarchy(), {name: range(1, 10**5) for name in ("n", "noise_sd", "ybar")})
