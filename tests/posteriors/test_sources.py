"""Draws as samplers hand them over, and errors that cover what a regression cannot fit."""

import json
from pathlib import Path
from types import SimpleNamespace

import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from arviz_base import extract
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import signal

import jppv
from jppv._protocol.priors import lenient
from jppv_kernels.diagnostics import mixing, pareto_k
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


def stan_csv(path, draws, settings="method = sample (Default)\n#     save_warmup = false (Default)", leading=0):
    """As CmdStan 2.39 lays it out: a matrix goes by columns, and comments come before, among and after the rows."""
    columns = {"lp__": draws["a"], "divergent__": draws["a"] > 2.5, "a": draws["a"]}
    columns |= {f"b.{i + 1}.{j + 1}": draws["b"][:, i, j] for j in range(3) for i in range(2)}
    rows = [",".join(map(repr, row)) for row in np.array(list(columns.values()), float).T.tolist()]
    early = [",".join(["1e3"] * len(columns))] * leading
    lines = [f"# {settings}", ",".join(columns), *early, "# Adaptation terminated", *rows, "# ", "#  Elapsed Time: 0"]
    Path(path).write_text("\n".join(lines) + "\n")


def test_stans_files_and_fits(command):
    random = np.random.default_rng(0)
    draws = {"a": random.normal(size=(2, 400)), "b": random.normal(size=(2, 400, 2, 3)) * [1, 2, 3]}
    how = {"mean": "b"}
    expected, chains = decompose(draws, **how), [{name: x[i] for name, x in draws.items()} for i in range(2)]
    Path("run").mkdir()
    stan_csv("run/out_1.csv", chains[0])
    stan_csv("run/out_2.CSV", chains[1], "method = sample\n#  num_warmup = 201\n#  save_warmup = 1\n#  thin = 2", 101)
    fit = SimpleNamespace(
        chains=2,
        divergences=None,
        stan_variables=lambda: {name: np.concatenate(x) for name, x in draws.items()},
        method_variables=lambda: {"divergent__": draws["a"].T > 2.5},
    )
    for source in ("run", "run/out_*", ["run/out_1.csv", Path("run/out_2.CSV")], fit):
        assert_same(found := decompose(source, **how), expected)
        assert (found.diagnostics["divergences"] == np.sum(draws["a"] > 2.5)).all()
    stan_csv("advi.csv", chains[0], "method = variational", 1)
    assert_same(decompose("advi.csv", **how), decompose(chains[0], **how))

    Path("fit.toml").write_text(
        'model = "from_draws"\ndata.file = "run/out_*"\ninputs = { variables = ["a", "b"], mean = "a", sd = 1 }'
    )
    assert json.loads(command("decompose", "fit.toml", "--format", "json"))["total"] == decompose(draws, mean="a").total

    text = Path("run/out_1.csv").read_text()
    for content, message in [
        (text[: len(text) // 2].rpartition(",")[0], "bad.csv is cut short"),
        ("\n".join(text.splitlines()[:200]), "bad.csv has 196 draws, but run/out_1.csv has 400"),
        (text.replace(",a,", ",c,"), "different columns"),
        ("a,b\n1,2\n", "does not start with CmdStan's settings"),
    ]:
        Path("bad.csv").write_text(content)
        with pytest.raises(ValueError, match=message):
            decompose(["run/out_1.csv", "bad.csv"])
    with pytest.raises(FileNotFoundError):
        decompose("run/other_*.csv")


def test_a_guides_draws():
    with lenient():
        guide = AutoNormal(model, init_scale=1.0, init_loc_fn=numpyro.infer.init_to_mean)
        fit = SVI(model, guide, numpyro.optim.Adam(1e-6), Trace_ELBO()).run(jax.random.key(0), 2, progress_bar=False)
        draws = guide.sample_posterior(jax.random.key(1), fit.params, sample_shape=(1000,))
    assert_estimates(decompose(draws), jppv.decompose(EXACT))


@pytest.mark.parametrize("run", [lambda fn: fn, jax.jit], ids=["NumPy", "JAX"])
def test_the_diagnostics_are_arvizs(run):
    random = np.random.default_rng(0)
    shifted = np.array([0, 0, 0, 1])[:, None]
    series = [
        random.standard_cauchy((4, 501)) + 5 * shifted,
        random.normal(size=(4, 501)) * (1 + shifted),
        random.poisson(1 + shifted, (4, 501)).astype(float),
        *(signal.lfilter([1], [1, -memory], random.normal(size=(4, 501))) for memory in (-0.6, 0, 0.7, 0.99)),
    ]
    with jax.enable_x64(True):
        for draws in (np.array(series), np.array(series)[:, :, :14], np.array(series[3:])):
            found = run(lambda x: mixing(x, 60))(draws)
            np.testing.assert_allclose(found.r_hat, [arviz_stats.rhat(x) for x in draws], 1e-10)
            np.testing.assert_allclose(found.ess, [arviz_stats.ess(x) for x in draws], 1e-10)
        for weights in (np.exp(2 * random.normal(size=4000)), random.pareto(1.2, 4000), random.random(200)):
            expected = array_stats.pareto_khat(weights, chain_axis=None, r_eff=1, tail="right")
            assert run(pareto_k)(weights) == pytest.approx(expected, abs=1e-5)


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
