"""Draws as samplers hand them over, and errors that cover what a regression cannot fit."""

import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from arviz_base import extract
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import jppv
from jppv._protocol.priors import lenient
from jppv_kernels.diagnostics import split_r_hat
from tests.helpers import assert_same
from tests.sampled import assert_estimates

HOW = {"variables": ("a", "b"), "mean": lambda draw: draw["a"] + 2 * draw["b"][0], "sd": 1}
EXACT = jppv.Gaussian([[1, 0, 1], [0, 1, 2], [1, 2, 6]], ("a", "b"))


def model():
    numpyro.sample("a", dist.Normal())
    numpyro.sample("b", dist.Normal().expand([3]))


def decompose(draws, **options):
    return jppv.decompose(jppv.from_draws(draws, **HOW | options))


def test_every_form_of_one_run(tmp_path):
    mcmc = MCMC(
        NUTS(model), num_warmup=200, num_samples=2000, num_chains=2, chain_method="vectorized", progress_bar=False
    )
    with lenient():
        mcmc.warmup(jax.random.key(0), collect_warmup=True)
        with pytest.raises(ValueError, match="only warmed up"):
            decompose(mcmc)
        mcmc.run(jax.random.key(1))
    assert_estimates(expected := decompose(mcmc), jppv.decompose(EXACT))
    grouped, flat = (jax.tree.map(np.asarray, mcmc.get_samples(by_chain)) for by_chain in (True, False))
    ds = xr.Dataset({"a": (("chain", "draw"), grouped["a"]), "b": (("chain", "draw", "i"), grouped["b"])})
    tree = xr.DataTree.from_dict({"posterior": ds.assign_coords(chain=[0, 1], draw=np.arange(2000))})
    tree.to_zarr(tmp_path / "fit.zarr", consolidated=False)
    for draws, options in [
        (flat, {"chains": 2}),
        (flat, {"chains": 2, "weights": np.ones(4000), "sd": np.ones(4000)}),
        (extract(tree), {}),
        (tmp_path / "fit.zarr", {}),
    ]:
        assert_same(decompose(draws, **options), expected)
    assert_same(decompose(flat), expected, 1e-9)
    assert_estimates(decompose(extract(tree).isel(sample=np.random.default_rng(0).permutation(4000)[:3000])), expected)


def test_a_guides_draws():
    with lenient():
        guide = AutoNormal(model, init_scale=1.0, init_loc_fn=numpyro.infer.init_to_mean)
        fit = SVI(model, guide, numpyro.optim.Adam(1e-6), Trace_ELBO()).run(jax.random.key(0), 2, progress_bar=False)
        draws = guide.sample_posterior(jax.random.key(1), fit.params, sample_shape=(1000,))
    assert_estimates(decompose(draws), jppv.decompose(EXACT))


def test_r_hat_is_arvizs():
    random = np.random.default_rng(0)
    shifted = np.array([0, 0, 0, 1])[:, None]
    for draws in (
        random.standard_cauchy((4, 501)) + 5 * shifted,
        random.normal(size=(4, 501)) * (1 + shifted),
        random.poisson(1 + shifted, (4, 501)).astype(float),
    ):
        with jax.enable_x64(True):
            assert jax.jit(split_r_hat)(draws) == pytest.approx(arviz_stats.rhat(draws), rel=1e-10)


def test_short_chains_of_independent_draws_pass():
    for seed in range(30):
        random = np.random.default_rng(seed)
        assert decompose({"a": random.normal(size=(8, 14)), "b": random.normal(size=(8, 14, 3))}).total > 0


def network(random):
    draws = {name: random.normal(size=12) + 0.5 * random.normal(size=(4, 500, 12)) for name in ("w", "b", "u")}
    mean = (np.tanh(2 * draws["w"] + draws["b"]) * draws["u"]).sum(-1)
    return {"x": np.concatenate(list(draws.values()), -1)}, mean


def matrices(random):
    a, b = random.normal(size=(2, 4, 500, 3, 3))
    return {"x": np.stack([a, b], -1)}, np.trace(a @ b @ a, axis1=-2, axis2=-1)


def threshold(random):
    x = random.normal(size=(4, 500, 20))
    return {"x": x}, (x.max(-1) > 1.8) * 1.0


def half_space(random):
    x = random.normal(size=(4, 1000, 20))
    return {"x": x}, (x.sum(-1) > 1) * 1.0


@pytest.mark.parametrize("make", [network, matrices, threshold, half_space])
def test_errors_span_what_the_regression_cannot_fit(make):
    """The variable fixes the mean, so only the noise is left."""
    covered = []
    for seed in range(20):
        draws, mean = make(np.random.default_rng(seed))
        d = jppv.decompose(jppv.from_draws(draws, variables="x", mean=mean, sd=0.2))
        covered.append(abs(d.residual - 0.04) <= 2 * d.stderr(lambda d: d.residual))
    assert np.mean(covered) >= 0.9 and d.diagnostics["own_variance"] == pytest.approx(0.04)
    assert make is half_space or "only 0.04000 is surely Y's own variance" in str(d)


def test_noise_that_is_noise_keeps_a_small_error():
    for seed in range(10):
        x = np.random.default_rng(seed).normal(size=(4, 500, 21))
        d = jppv.decompose(jppv.from_draws({"x": x[..., 1:]}, variables="x", mean=x[..., 0] + x[..., 1], sd=0.2))
        assert abs(d.residual - 1.04) < 3.5 * (error := d.stderr(lambda d: d.residual)) and error < 0.07


@pytest.mark.parametrize("origin", [2e3, 7.4e5])
def test_the_origin_of_a_predictor_makes_no_difference(origin):
    level, slope, other = np.random.default_rng(0).normal(size=(3, 4, 500)) * np.array([0.2, 0.04, 1])[:, None, None]
    draws, mean = {"a": level - origin * slope, "b": slope, "c": other}, level + 4 * slope + other / 5
    d = jppv.decompose(jppv.from_draws(draws, variables=("a", "b", "c"), mean=mean, sd=0))
    assert d.explained(("a", "b")) == pytest.approx(0.2**2 + 0.16**2, rel=0.08)
    assert d.residual < 1e-3 * d.total
