"""Models that are Gaussian given a few coordinates, against exact models and against sums over dense grids."""

from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, factor, plate, sample
from scipy import special, stats

import jppv
from jppv.posteriors._engines.engine import DeclinedError
from tests.helpers import SCHOOLS, schools
from tests.sampled import all_terms, assert_estimates, assert_within_errors, eight_schools

DATA = dict(y=np.array(SCHOOLS["y"], float), se=np.array(SCHOOLS["se"], float), prior_sd=5.0, scale=5.0)


def collapsed(fn, predict, variables, new=None, **inputs):
    return jppv.from_numpyro(fn, predict=predict, variables=variables, inputs=inputs, new=new, method="collapsed")


def model_of_schools(**changes):
    options = dict(predict="y_new", variables=("mu", "tau", "theta"), method="collapsed")
    return jppv.from_numpyro(eight_schools, inputs=DATA | changes, **options)


@pytest.mark.parametrize(("centred", "new"), [(False, False), (True, True)])
def test_eight_schools_over_many_keys(centred, new):
    model = jppv.from_numpyro(
        eight_schools, predict="y_new", variables=("mu", "tau", "theta"), inputs=DATA | dict(centred=centred, new=new)
    )
    exact = jppv.decompose(schools(group=None if new else 0))
    found = [jppv.decompose(model, key=jax.random.key(seed)) for seed in range(40)]
    assert found[0].method.startswith("Gaussian algebra")
    assert_estimates(found[0], exact)
    gaps, errors = (np.array(x) for x in zip(*((all_terms(d) - all_terms(exact), d.stderr(all_terms)) for d in found)))
    assert errors.max() < 0.002 * exact.explained() and (abs(gaps) <= 2 * errors + 1e-9).mean(axis=0).min() >= 0.85


def test_sweeps_and_derivatives():
    grid = {"scale": [0.2, 5, 200], "prior_sd": [0.5, 1e3]}
    found = jppv.Decomposition.from_xarray(jppv.sweep(model_of_schools(), grid))
    exact = jppv.sweep(schools(), {"tau_prior.scale": grid["scale"], "prior_sd": grid["prior_sd"]})
    assert_estimates(found, jppv.Decomposition.from_xarray(exact))

    slope = jppv.sensitivity(model_of_schools(), "scale")["scale"]
    terms = partial(all_terms, variables=("mu", "tau", "theta"))
    exact = terms(jppv.sensitivity(schools(), "tau_prior.scale")["tau_prior.scale"])
    assert_within_errors(terms(slope), slope.stderr(terms) + 1e-4, exact)
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(lambda scale: jppv.decompose(model_of_schools(scale=scale)).term("mu")))(5.0)
    assert gradient == pytest.approx(exact[0], abs=0.02)


def test_evidence():
    members = {f"{sd}": model_of_schools(prior_sd=sd) for sd in (0.5, 20.0)}
    exact = jppv.ModelAverage({f"{sd}": schools(prior_sd=sd) for sd in (0.5, 20.0)}, "model")
    found, expected = jppv.decompose(jppv.ModelAverage(members, "model")), jppv.decompose(exact)
    np.testing.assert_allclose([found.mean, found.term("model")], [expected.mean, expected.term("model")], 1e-3)


def intercepts(group, x, y=None):
    mu, slope = sample("mu", dist.Normal(1e4, 10)), sample("slope", dist.Normal(0, 2))
    tau, sigma = sample("tau", dist.HalfNormal(2)), sample("sigma", dist.Exponential(1))
    with plate("groups", 6):
        effect = sample("effect", dist.Normal(mu, tau))
    sample("y", dist.Normal(effect[group] + slope * x, sigma), obs=y)


def test_two_spreads_with_one_of_them_known():
    """The grid is over tau, sigma and mu, with the rest integrated through the covariance of the data."""
    random = np.random.default_rng(0)
    group, x = random.integers(0, 6, 20), random.normal(size=20)
    y = random.normal(size=6)[group] + x + random.normal(0, 0.8, 20)
    new = {"group": np.array([2]), "x": np.array([1.5])}
    d = jppv.decompose(collapsed(intercepts, "y", ("mu", "tau"), new, group=group, x=x, y=y + 1e4)).isel(y_0=0)

    tau, sigma = np.meshgrid(np.geomspace(1e-4, 12, 160), np.geomspace(0.2, 5, 60), indexing="ij")
    tau, sigma, mu = tau[..., None], sigma[..., None], np.linspace(-15, 15, 601)
    covariance = (
        (tau**2)[..., None] * (group[:, None] == group) + 4 * np.outer(x, x) + (sigma**2)[..., None] * np.eye(20)
    )
    inverse, cross, left = np.linalg.inv(covariance), tau**2 * (group == 2) + 4 * 1.5 * x, y[:, None] - mu
    logs = -np.sum(left * (inverse @ left), -2) / 2 - np.linalg.slogdet(covariance)[1][..., None] / 2
    weights = np.exp(logs - mu**2 / 200 - tau**2 / 8 - sigma) * tau * sigma
    weights /= weights.sum()
    gains = (inverse @ cross[..., None])[..., 0]
    m = mu + gains @ left
    m -= (mean := np.sum(weights * m))
    v = [np.sum((weights * m).sum(axes) ** 2 / (weights.sum(axes) + 1e-300)) for axes in ((0, 1), (1, 2), 1)]
    total = np.sum(weights * (m**2 + tau**2 + 9 + sigma**2 - np.sum(gains * cross, -1, keepdims=True)))

    def members(d):
        return np.stack([d.explained("mu"), d.explained("tau"), d.explained(), d.total, d.mean - 1e4])

    assert_within_errors(members(d), d.stderr(members) + 1e-5, [*v, total, mean])
    assert d.stderr(members)[:3].max() < 0.01 * v[2]


def kernel(x, length, xp=jnp):
    return xp.exp(-(((x[:, None] - x) / length) ** 2) / 2) + 1e-6 * xp.eye(len(x))


def process(x, y):
    length = sample("length", dist.LogNormal(0, 0.5))
    f = sample("f", dist.MultivariateNormal(jnp.zeros(len(x)), kernel(x, length)))
    sample("y", dist.Normal(f[: len(y)], 0.2), obs=y)
    deterministic("ahead", f[len(y) :])


def test_a_gaussian_process_with_an_unknown_length_scale():
    x = np.r_[np.linspace(0, 4, 8), np.linspace(0, 6, 20)]
    y = np.sin(2 * x[:8])
    d = jppv.decompose(collapsed(process, "ahead", ("length", "f"), x=x, y=y))
    lengths = np.geomspace(0.03, 20, 400)
    matrices = np.array([kernel(x, length, np) for length in lengths])
    seen, cross = matrices[:, :8, :8] + 0.04 * np.eye(8), matrices[:, 8:, :8]
    weights = np.array([stats.multivariate_normal.pdf(y, cov=c) for c in seen]) * stats.norm.pdf(
        np.log(lengths), 0, 0.5
    )
    weights, gains = weights / weights.sum(), cross @ np.linalg.inv(seen)
    between = weights @ (gains @ y - weights @ (gains @ y)) ** 2
    np.testing.assert_allclose(d.term("length"), between, atol=2e-5)
    np.testing.assert_allclose(d.term("f", "length"), weights @ (1 + 1e-6 - np.sum(gains * cross, -1)), atol=2e-5)


@jax.custom_jvp
def straight_through(x):
    return 2 * x


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def hierarchy(link, y):
    theta = sample("theta", dist.Normal(0, sample("tau", dist.LogNormal())).expand([6]))
    link(theta, y)
    deterministic("first", theta[0])


@pytest.mark.parametrize(
    "link",
    [
        lambda theta, y: sample("y", dist.StudentT(30, theta), obs=y),
        lambda theta, y: sample("y", dist.Normal(jnp.maximum(theta, -50)), obs=y),
        lambda theta, y: sample("y", dist.Normal(theta * theta[::-1]), obs=y),
        lambda theta, y: sample("y", dist.Normal(0, jnp.exp(theta)), obs=y),
        lambda theta, y: sample("y", dist.HalfNormal(), obs=y - theta),
        lambda theta, y: factor("bound", jnp.where(theta > 40, -jnp.inf, 0)),
    ],
)
def test_what_is_only_nearly_gaussian_is_declined(link):
    with pytest.raises(ValueError, match=r"no site is Gaussian|not Gaussian .* 7 coordinates"):
        collapsed(hierarchy, "first", "tau", link=link, y=np.ones(6))


def test_an_unknown_knot_is_declined():
    def stick(x, y):
        bend = jax.nn.relu(x - sample("knot", dist.Uniform(0, 10)))
        sample("y", dist.Normal(deterministic("mean", sample("slope", dist.Normal()) * bend)), obs=y)

    with pytest.raises(ValueError, match="kinks or jumps"):
        collapsed(stick, "mean", "knot", x=np.arange(10.0), y=np.arange(10.0))


def local_level(y):
    step, noise = sample("step", dist.HalfCauchy(1)), sample("noise", dist.HalfCauchy(1))
    level = sample("level", dist.GaussianRandomWalk(step, len(y)))
    sample("y", dist.Normal(level, noise), obs=y)
    sample("again", dist.Normal(level[-1], noise))


def test_ridges_that_bend_towards_no_noise_or_no_steps():
    """Against a Kalman filter on a dense grid."""
    step, noise = np.meshgrid(*[np.geomspace(1e-6, 20, 500)] * 2, indexing="ij")
    served = 0
    for seed in range(40):
        random = np.random.default_rng(seed)
        y = np.cumsum(random.normal(0, 0.5, 30)) + random.normal(0, 0.7, 30)
        logs, mean, variance = np.log(step * noise / (1 + step**2) / (1 + noise**2)), 0, 0
        for value in y:
            whole = (variance := variance + step**2) + noise**2
            logs -= (np.log(whole) + (value - mean) ** 2 / whole) / 2
            mean, variance = mean + variance / whole * (value - mean), variance * noise**2 / whole
        weights = special.softmax(logs)
        moved = mean - np.sum(weights * mean)
        explained = np.sum(weights * (moved**2 + variance))
        expected = [np.sum((weights * moved).sum(1) ** 2 / (weights.sum(1) + 1e-300)), explained]
        with suppress(DeclinedError):
            d, served = jppv.decompose(collapsed(local_level, "again", ("step", "level"), y=y)), served + 1

            def members(d):
                return np.stack([d.term("step"), d.explained(), d.total])

            truth = [*expected, explained + np.sum(weights * noise**2)]
            assert_within_errors(members(d), d.stderr(members), truth, 2)
    assert served >= 36


def wave(t, y):
    frequency, sizes = sample("frequency", dist.Uniform(0.5, 30)), sample("sizes", dist.Normal().expand([4]))
    waves = jnp.stack([jnp.sin(frequency * t), jnp.cos(frequency * t), t, 1 + 0 * t], 1)
    sample("y", dist.Normal(deterministic("mean", waves @ sizes), 0.1), obs=y)


def test_what_the_numbers_do_not_bear_out_is_refused():
    t = np.arange(12.0)
    for model in (
        collapsed(wave, "mean", "frequency", t=t, y=np.sin(1.3 * t)),  # whose aliases are narrow modes of equal mass
        model_of_schools(y=np.ones(1), se=np.ones(1), new=True, prior_sd=1e-3, scale=5.0),  # an infinite variance
        collapsed(
            hierarchy, "first", "tau", link=lambda x, y: sample("y", dist.Normal(straight_through(x)), obs=y), y=t[:6]
        ),
    ):
        with pytest.raises(ValueError, match="did not reach `tolerance`"):
            jppv.decompose(model)
