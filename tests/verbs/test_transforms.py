"""Every model under a caller's transforms, and the rules on precision and bad values."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jppv
from tests.helpers import FAMILIES, assert_conserved, assert_same, hierarchy

POINTS = np.array([0.5, 2.0, 7.0])


@pytest.mark.parametrize("name", FAMILIES)
def test_jit_vmap_and_grad_in_float32(name):
    def one(x):
        d = jppv.decompose(FAMILIES[name](x))
        return d.explained(), d

    def eager(x):
        return one(np.float64(x))[1]

    slopes, d = jax.jit(jax.vmap(jax.grad(one, has_aux=True)))(jnp.array([*POINTS, -9.0]))
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(d))
    for i, x in enumerate(POINTS):
        assert_same(jax.tree.map(lambda leaf, i=i: leaf[i], d), eager(x), rtol=1e-4)
        difference = (eager(x + 1e-5).explained() - eager(x - 1e-5).explained()) / 2e-5
        np.testing.assert_allclose(slopes[i], difference, rtol=5e-4)
    # The invalid point spoils all of its own numbers, proven zeros and derivatives too.
    assert np.isnan(slopes[-1]) and np.isnan(d.orderings().terms[-1]).all() and np.isnan(d.residual[-1])


@pytest.mark.parametrize("name", FAMILIES)
def test_sweep_agrees_with_decompose(name):
    d = jppv.Decomposition.from_xarray(jppv.sweep(jppv.from_function(FAMILIES[name], {"x": 1.0}), {"x": POINTS}))
    assert_conserved(d)
    for i, x in enumerate(POINTS):
        assert_same(jax.tree.map(lambda leaf, i=i: leaf[i], d), jppv.decompose(FAMILIES[name](x)), rtol=1e-9)


def test_importing_and_calling_change_no_setting():
    code = (
        "import sys, jppv; assert 'jax' not in sys.modules; import jax; before = dict(jax.config.values); "
        "d = jppv.decompose(jppv.models.Normal(prior_mean=0, prior_sd=0.1, noise_sd=1, n=0, ybar=0)); "
        "assert d.term('mu') == 1 / (1 / 0.1**2) and d.total.dtype == 'float64'; "
        "assert all(jax.config.values[name] == value for name, value in before.items()); "
        "assert not {'xarray', 'pandas', 'numpyro'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_callers_dtype_is_followed():
    def total(n):
        return jppv.decompose(hierarchy(n=n)).total

    assert jax.jit(lambda: total(1))().dtype == np.float32
    with jax.enable_x64(True):
        assert [jax.jit(total)(n).dtype for n in (1.0, np.float32(1), 1)] == ["float64", "float32", "float64"]


def test_a_model_is_a_pytree():
    slope = jax.grad(lambda model: jppv.decompose(model).residual)(hierarchy())
    assert (slope.noise_sd, slope.n) == (3, 0)
    stacked = jax.tree.map(lambda *x: np.stack(x), hierarchy(n=1), hierarchy(n=2))
    assert_same(jax.vmap(jppv.decompose)(stacked), jppv.decompose(hierarchy(n=[1, 2])), rtol=1e-5)
    with pytest.raises(ValueError, match="`n` must be zero or positive"):
        jppv.decompose(eqx.tree_at(lambda model: model.n, hierarchy(), -1.0))


def test_inputs_broadcast():
    n, sd = np.array([1, 5, 20])[:, None], np.array([0.5, 2])
    d = jppv.decompose(hierarchy(n=n, noise_sd=sd))
    assert d.residual.shape == (3, 2) and d.shapley().shape == (3, 2, 2)
    assert_same(jax.tree.map(lambda x: x[2, 0], d), jppv.decompose(hierarchy(n=20, noise_sd=0.5)))
    assert_same(jppv.decompose(hierarchy(n=[[10]])), jppv.decompose(hierarchy()))
    assert jppv.decompose(hierarchy(n=np.ones((0, 1)))).total.shape == (0, 1)
    with pytest.raises(ValueError, match=r"`noise_sd` \(2,\), `n` \(3,\)"):
        hierarchy(n=[1, 2, 3], noise_sd=sd)


def test_labelled_inputs_broadcast_by_name():
    n, sd = xr.DataArray([1, 5], {"site": ["x", "y"]}), xr.DataArray([0.5, 2], {"year": [2020, 2021]})
    model = hierarchy(n=n, level_sd={"mu": sd, "nu": 3})
    expected = jppv.decompose(hierarchy(n=5, level_sd={"mu": 0.5, "nu": 3})).term("nu")
    for ds in (
        jppv.decompose(model).to_xarray(),
        jax.jit(jppv.decompose)(model).to_xarray(),
        jppv.sweep(model, {"ybar": [1]}),
    ):
        np.testing.assert_allclose(ds["nu|"].sel(site="y", year=2020), expected, rtol=1e-5)
    turned = jppv.decompose(hierarchy(n=n, ybar=n.assign_coords(site=["y", "x"])))
    np.testing.assert_allclose(turned.mean, jppv.decompose(hierarchy(n=[1, 5], ybar=[5, 1])).mean)
    with pytest.raises(ValueError, match="disagree"):
        hierarchy(n=n, ybar=n.assign_coords(site=["x", "z"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(noise_sd=-1), "`noise_sd` must be positive"),
        (dict(ybar=np.nan), "`ybar` must be a finite number"),
        (dict(ybar=np.ma.masked_equal([1, 2], 2)), "`ybar`.*missing"),
        (dict(n=[1, -2]), "`n`.*-2.0 at index 1"),
        (dict(n="ten"), "`n` must be a number"),
        (dict(n=None), "`n` must be a number"),
        (dict(n={"a": 1}), "`n` must be a number"),
        (dict(level_sd={"mu": 1, "nu": -1}), "`level_sd.nu`"),
        (dict(level_sd={"mu": 1}), "no entry for the level 'nu'"),
        (dict(level_sd={"mu": 1, "nu": 1, "nuu": 1}), "Did you mean 'nu'"),
        (dict(level_sd={"mu": np.inf, "nu": 1}), "Only the top level"),
        (dict(level_sd=[1, 2]), "`level_sd` must map"),
    ],
)
def test_concrete_bad_inputs_raise(changes, message):
    with pytest.raises(ValueError, match=message):
        hierarchy(**changes)


def test_one_array_serves_float32_traces_and_float64_calls():
    def builder():
        base = np.array([[1.1, 0.3], [0.3, 2.1]])
        return lambda h: jppv.Gaussian(base + h * base, "a")

    def both(build):
        traced = jax.jit(lambda h: jppv.decompose(build(h)).total)
        return traced, lambda h: jppv.decompose(jppv.from_function(build, {"h": h})).total

    traced, eager = both(builder())
    assert traced(0.0) == np.float32(2.1) and eager(0.0) == 2.1
    traced, eager = both(builder())
    assert eager(0.0) == 2.1 and traced(0.0) == np.float32(2.1)
    model = jppv.Gaussian(np.array([[1.1, 0.3], [0.3, 2.1]]), "a")
    traced = jax.jit(lambda: jppv.decompose(model).total)
    assert traced() == np.float32(2.1) and jppv.decompose(model).total == jppv.sweep(model, {"mean": [0]}).total == 2.1
