from types import SimpleNamespace

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy import stats

import jppv
from tests.helpers import SCHOOLS, assert_conserved, assert_same, assert_terms, differences, schools


def panels(breaks, order=12):
    x, w = np.polynomial.legendre.leggauss(order)
    half = np.diff(breaks)[:, None] / 2
    return (breaks[:-1, None] + half * (1 + x)).ravel(), (half * w).ravel()


def brute_force(y, se, prior_mean, prior_sd, prior, group, n=1):
    """The mean and every term, by Gauss-Legendre on fixed fine panels. `prior` is a SciPy distribution."""
    y, s2 = np.asarray(y, float), np.asarray(se, float) ** 2 / n
    low, high = prior.support()
    ends = np.log(max(low, 1e-14)), np.log(min(high, 1e22))
    breaks = np.linspace(*ends, 1500)
    breaks = np.unique(np.r_[breaks, ends[1] - np.geomspace(1e-12, 0.1, 60), ends[0] + np.geomspace(1e-12, 0.1, 60)])
    u, du = panels(breaks, 8)
    tau = np.r_[0, np.exp(u)]  # the first node holds the mass below the panels
    with np.errstate(all="ignore"):
        log = np.r_[prior.logcdf(np.exp(ends[0])), prior.logpdf(tau[1:]) + u + np.log(du)]
    w = 1 / (s2 + tau[:, None] ** 2)
    variance = 1 / (w.sum(1) + prior_sd**-2.0)
    centre = (w @ y + prior_mean / prior_sd**2) * variance
    misfit = (w * (y - centre[:, None]) ** 2).sum(1) + ((centre - prior_mean) / prior_sd) ** 2
    log += (np.log(w).sum(1) + np.log(variance) - misfit) / 2
    p = np.exp(log - log.max())
    p /= p.sum()
    pull, own = (np.ones_like(tau), 0) if group is None else (s2[group] * w[:, group], y[group])
    by_tau = own + pull * (centre - own)
    mean = p @ by_tau
    v = {(): 0, ("tau",): p @ (by_tau - mean) ** 2}
    v["mu", "tau"] = v["tau",] + p @ (pull**2 * variance)
    whole = v["mu", "tau"] + p @ (pull * tau**2)
    v["mu",] = v["mu", "tau"]
    if group is not None:
        keep = p * (1 + pull * tau**2 / whole) > 1e-16
        p, pull, centre, sd = p[keep], pull[keep], centre[keep], np.sqrt(variance[keep])
        some = np.unique(np.r_[np.linspace(0, len(p) - 1, 50).astype(int), p.argmax()])
        mu, dmu = panels(np.unique(centre[some, None] + sd[some, None] * np.linspace(-9, 9, 13)), 6)
        joint = stats.norm.pdf(mu[:, None], centre, sd) * p
        mass = joint.sum(1)
        v["mu",] = (mass * dmu) @ (own + (joint @ pull) / np.maximum(mass, 1e-300) * (mu - own) - mean) ** 2
    return mean, differences(("mu", "tau", "theta"), lambda s: whole if "theta" in s else v[tuple(sorted(s))])


def check(prior, twin, **inputs):
    inputs = SCHOOLS | inputs
    d = jppv.decompose(jppv.models.PartialPooling(**inputs, tau_prior=prior))
    mean, terms = brute_force(**inputs, prior=twin)
    assert_terms(d, terms, atol=2e-7 * d.explained())
    np.testing.assert_allclose(d.mean, mean, atol=2e-7 * np.sqrt(d.explained()), rtol=1e-12)
    assert_conserved(d)
    assert d.diagnostics["error"] <= 1e-6


def half_cauchy(scale):
    return dist.HalfCauchy(scale), stats.halfcauchy(0, scale)


def groups(count, spread, seed=0):
    rng = np.random.default_rng(seed)
    se = np.exp(rng.uniform(-1, 1, count))
    return dict(y=rng.normal(0, np.hypot(se, spread)), se=se)


PRIORS = {
    "half-normal": (dist.HalfNormal(5.0), stats.halfnorm(0, 5)),
    "narrow half-normal": (dist.HalfNormal(1e-5), stats.halfnorm(0, 1e-5)),
    "log-normal": (dist.LogNormal(1.0, 1.0), stats.lognorm(1, 0, np.e)),
    "tight log-normal": (dist.LogNormal(7.0, 0.03), stats.lognorm(0.03, 0, np.exp(7))),
    "uniform": (dist.Uniform(0, 20), stats.uniform(0, 20)),
    "vague uniform": (dist.Uniform(0, 1e7), stats.uniform(0, 1e7)),
    "uniform away from 0": (dist.Uniform(30, 31), stats.uniform(30, 1)),
    "vague gamma": (dist.Gamma(0.001, 0.001), stats.gamma(0.001, 0, 1000)),
    "inverse gamma": (dist.InverseGamma(0.5, 2.0), stats.invgamma(0.5, 0, 2)),
    "Weibull": (dist.Weibull(4.0, 9.0), stats.weibull_min(9, 0, 4)),
    "folded normal": (dist.FoldedDistribution(dist.Normal(4.0, 2.0)), stats.foldnorm(2, 0, 2)),
    "Pareto": (dist.Pareto(2.0, 1.5), stats.pareto(1.5, 0, 2)),
    "truncated normal": (dist.TruncatedNormal(3.0, 2.0, low=0.0), stats.truncnorm(-1.5, np.inf, 3, 2)),
    "root of a uniform": (
        dist.TransformedDistribution(dist.Uniform(0.0, 100.0), dist.transforms.PowerTransform(0.5)),
        stats.powerlaw(2, 0, 10),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_priors(name):
    check(*PRIORS[name], group=2)


HARD = {
    "vague": (1e6, dict(prior_sd=1e6)),
    "flat": (5.0, dict(prior_sd=np.inf)),
    "tau near 0": (1e-7, {}),
    "both tight": (1e-4, dict(prior_sd=1e-4)),
    "conflict": (0.1, dict(prior_mean=500, prior_sd=1)),
    "two modes": (1.0, dict(prior_mean=100, prior_sd=15.5, n=30)),
    "large n": (5.0, dict(n=1e9)),
    "small n": (5.0, dict(n=1e-6)),
    "far from 0": (5.0, dict(y=np.add(SCHOOLS["y"], 1e6), prior_mean=1e6)),
    "uneven errors": (5.0, dict(se=np.geomspace(1e-3, 1e3, 8))),
    "three groups": (1e4, groups(3, 1) | dict(prior_sd=np.inf)),
    "a thousand groups": (1.0, groups(1000, 2)),
    "a thousand alike": (1.0, groups(1000, 0)),
    "a thousand with two modes": (1.0, groups(1000, 2) | dict(prior_mean=60, prior_sd=0.735)),
}


@pytest.mark.parametrize("group", [1, None])
@pytest.mark.parametrize("name", HARD)
def test_hard_cases(name, group):
    check(*half_cauchy(HARD[name][0]), **HARD[name][1], group=group)


@given(seed=st.integers(0, 10**6), logs=st.lists(st.integers(-12, 12), min_size=4, max_size=4), new=st.booleans())
def test_random_cases(seed, logs, new):
    spread, scale, prior_sd, prior_mean = 10 ** (np.array(logs) / 4)
    check(
        *half_cauchy(scale),
        **groups(8, spread, seed),
        prior_mean=prior_mean,
        prior_sd=prior_sd,
        group=None if new else 0,
    )


@pytest.mark.parametrize("group", [0, None])
def test_without_data(group):
    heavy = jppv.decompose(schools(n=0, group=group))
    assert heavy.total == heavy.term("theta", ("mu", "tau")) == np.inf
    assert_terms(heavy, {("mu", ()): 25, ("tau", ()): 0, ("tau", "mu"): 0, ("mu", "theta"): 0}, atol=1e-9)
    # A mean of tau^2 that only just exists: most of it lies beyond the range of a float.
    barely = jppv.decompose(schools(n=0, group=group, tau_prior=dist.Pareto(1.0, 2.002)))
    np.testing.assert_allclose(barely.term("theta", ("mu", "tau")), 1001, rtol=1e-6)


def test_too_few_groups_for_a_finite_variance():
    few = dict(y=[1, 3], se=[1, 1], prior_sd=np.inf)
    d = jppv.decompose(schools(**few, group=None))
    assert d.total == d.term("mu") == np.inf and d.term("tau", "mu") == 0 and d.mean == pytest.approx(2)
    check(*half_cauchy(5.0), **few, group=0)


def test_an_improper_prior():
    flat = dist.ImproperUniform(dist.constraints.positive, (), ())
    wide = jppv.decompose(schools(tau_prior=dist.Uniform(0, 1e9), prior_sd=np.inf))
    assert_same(jppv.decompose(schools(tau_prior=flat, prior_sd=np.inf)), wide, rtol=1e-7)
    with pytest.raises(ValueError, match="improper"):
        jppv.decompose(schools(y=[1, 3], se=[1, 1], tau_prior=flat, prior_sd=np.inf))


@pytest.mark.parametrize(
    ("family", "x64", "rtol"), [("half-Cauchy", True, 1e-6), ("uniform", True, 1e-6), ("half-Cauchy", False, 2e-3)]
)
def test_gradients(family, x64, rtol):
    def terms(x):
        prior = dist.HalfCauchy(x[0]) if family == "half-Cauchy" else dist.Uniform(0.0, x[0])
        y = x[4] * np.array(SCHOOLS["y"], float)
        return jppv.decompose(schools(tau_prior=prior, prior_sd=x[1], n=x[2], prior_mean=x[3], y=y)).shapley()

    at = np.array([5.0, 4, 1, 2, 1])
    expected = np.transpose([(terms(at + step) - terms(at - step)) / 2e-5 for step in 1e-5 * np.eye(5)])
    with jax.enable_x64(x64):
        np.testing.assert_allclose(jax.jit(jax.jacrev(terms))(at), expected, rtol=rtol, atol=rtol)


@pytest.mark.parametrize("name", ["vague", "tau near 0", "conflict", "large n", "a thousand groups"])
def test_float32(name):
    model = schools(tau_prior=dist.HalfCauchy(HARD[name][0]), **HARD[name][1], se_new=0)
    expected = jppv.decompose(model)
    np.testing.assert_allclose(jax.jit(jppv.decompose)(model).shapley(), expected.shapley(), atol=1e-3 * expected.total)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(y=[1, np.nan] * 4), "`y`"),
        (dict(se=[1, 2]), "8 groups but `se` has 2"),
        (dict(se=[0] * 8), "`se` must be positive"),
        (dict(group=8), "`group` must be an index from 0 to 7"),
        (dict(group=0.5), "`group`"),
        (dict(tau_prior=5.0), "NumPyro distribution"),
        (dict(tau_prior=dist.Normal(0, 1)), "no mass below zero"),
        (dict(tau_prior=dist.Poisson(1.0)), "continuous"),
        (dict(tau_prior=dist.Exponential(-1.0, validate_args=False)), "`tau_prior.rate`"),
        (dict(n=0, prior_sd=np.inf), "improper"),
    ],
)
def test_bad_inputs(changes, message):
    with pytest.raises(ValueError, match=message):
        schools(**changes)


@pytest.mark.parametrize("group", [0, None])
def test_a_mixture_with_a_narrow_component(group):
    parts = [stats.lognorm(0.02, 0, np.exp(-3)), stats.lognorm(0.5, 0, np.exp(2))]
    twin = SimpleNamespace(
        support=parts[0].support,
        logcdf=lambda x: -np.inf,
        logpdf=lambda x: np.logaddexp(*(part.logpdf(x) for part in parts)),
    )
    with jax.numpy_rank_promotion("allow"):
        prior = dist.MixtureSameFamily(
            dist.Categorical(np.array([0.5, 0.5])), dist.LogNormal(np.array([-3.0, 2]), np.array([0.02, 0.5]))
        )
    check(prior, twin, group=group)


def test_series_are_matched_by_their_index():
    y, se = (pd.Series(SCHOOLS[name], list("abcdefgh")) for name in ("y", "se"))
    for errors in (se, se[::-1]):
        assert_same(jppv.decompose(schools(y=y, se=errors)), jppv.decompose(schools()))
    with pytest.raises(ValueError, match="disagree"):
        schools(y=y, se=se.rename({"a": "z"}))
