"""Every NumPyro family as the predicted site, as a future site and as a prior: right against simulation, or refused.

Sampling each of them through an engine would take hours. So this checks what every engine takes from a model, a
`Target`'s moments, draws and density, against the family's own sampler.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import jppv
from jppv._protocol.priors import lenient
from jppv.posteriors._numpyro import Point, Target
from jppv.posteriors._numpyro.moments import moments
from tests.helpers import schools
from .families import MEMBERS

COUNT, X = 40_000, 0.05
INFINITE = {"Cauchy", "HalfCauchy", "Levy"}
ATOM, CENSORED, TIED = "a probability on a single value", "is censored", "cannot change one at a time"
NO_PRIOR = {
    **dict.fromkeys(["Delta", "HurdleGamma", "HurdleLogNormal", "HurdleProbs", "MixtureGeneral with a spike"], ATOM),
    **{f"{side}CensoredDistribution": CENSORED for side in ("Left", "Right", "Interval")},
    **dict.fromkeys(["DirichletMultinomial", "Multinomial", "MultinomialLogits", "MultinomialProbs"], TIED),
    "ProjectedNormal": "no unconstrained coordinates",
}
random = np.random.default_rng(0)


def copula_of_betas():
    chances = special.ndtr(random.multivariate_normal([0, 0], [[1, 0.4 + X], [0.4 + X, 1]], COUNT))
    return stats.beta.ppf(chances, [2, 3], [3, 4])


# NumPyro can draw these only with TensorFlow Probability.
BY_SCIPY = {
    "GaussianCopulaBeta": copula_of_betas,
    "LeftTruncatedDistribution of a t": lambda: (t := stats.t(9, X, 2)).isf(random.random(COUNT) * t.sf(1)),
}


@pytest.fixture(autouse=True)
def as_in_an_engine():
    with jax.enable_x64(True), lenient():
        yield


def target_of(name, role):
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("seen", dist.Normal(x), obs=0.0)
        value = numpyro.sample("site", MEMBERS[name](x))
        if role == "prior":
            numpyro.factor("flat", 0.0 * jnp.sum(value))
        numpyro.deterministic("copy", value * 1.0)

    found = jppv.from_numpyro(model, predict="site" if role == "predicted" else "copy", variables="x")
    return Target(found.program, {}, None)


def assert_zero_mean(series):
    series = np.asarray(series, float).reshape(len(series), -1)
    assert np.all(abs(series.mean(axis=0)) <= 4.5 * series.std(axis=0) / len(series) ** 0.5 + 1e-9)


def assert_density(target, draws):
    """For continuous draws Stein's identity, and for discrete ones their frequencies."""
    points = jax.vmap(lambda value: target.as_point({"x": X, "site": value}))(draws)
    if not points.discrete:
        z = np.asarray(points.position[:, 1:])
        scores = jax.jit(jax.vmap(jax.jacfwd(lambda z: target.log_density(Point(jnp.append(X, z), {})))))(z)
        bent = np.tanh(z - np.median(z, axis=0))
        assert_zero_mean(np.c_[scores, scores * bent + 1 - bent**2])
        return
    values, index, counts = np.unique(draws, axis=0, return_index=True, return_counts=True)
    log_prob = jax.jit(jax.vmap(lambda point: target.trace(point).log_probs["site"].sum()))
    expected = len(draws) * np.exp(log_prob(jax.tree.map(lambda x: x[index], points)))
    assert np.all(abs(counts - expected) < 5 * np.sqrt(expected) + 3) and expected.sum() > 0.99 * len(draws)
    below = jax.tree.map(lambda x: x[:1], points)._replace(discrete={"site": values[:1] * 0 - 3})
    assert log_prob(below)[0] == -np.inf


def test_every_family_has_a_member():
    exported = {name for name in dist.__all__ if name[0].isupper()}
    assert exported - MEMBERS.keys() == {"Distribution", "Unit"}  # the parent of them all, and `factor`'s


@pytest.mark.parametrize("name", [name for name in MEMBERS if name != "ImproperUniform"])
def test_the_three_roles(name):
    make = jax.jit(lambda x: MEMBERS[name](x).sample(jax.random.key(1), (COUNT,)))
    draws = BY_SCIPY[name]() if name in BY_SCIPY else np.asarray(make(X))
    flat, at_x = draws.reshape(COUNT, -1).astype(float), Point(jnp.array([X]), {})

    predicted = target_of(name, "predicted")
    if predicted.program.by_moments:
        mean, variance = jax.jit(lambda point: predicted.trace(point)[6:8])(at_x)
        assert mean.shape == flat.shape[1:]
        if name in INFINITE:
            assert not np.isfinite(variance).any()
        else:
            assert_zero_mean(np.c_[flat - mean, (flat - mean) ** 2 - variance])
    else:  # its draws stand in, as those of a future site do
        assert predicted.program.latent[-1].name == "site"

    future = target_of(name, "future")
    if name in BY_SCIPY:  # it joins the sampler, with the density that is checked below
        assert future.program.dimension(0) > 1
    else:
        keys = jax.random.split(jax.random.key(2), COUNT // 10)
        ours = np.asarray(jax.jit(jax.vmap(lambda key: future.trace(at_x, key=key).mean))(keys))
        assert stats.ks_2samp(ours.round(9), flat.round(9), method="asymp").pvalue.min() > 1e-5

    if name in NO_PRIOR:
        with pytest.raises(ValueError, match=f"The site 'site', a .*{NO_PRIOR[name]}"):
            target_of(name, "prior")
        assert future.program.by_name["site"].kind == "drawn"
    elif name == "TruncatedPolyaGamma":  # NumPyro's sampler and density are two different truncations of a series
        point = target_of(name, "prior").as_point({"x": X, "site": 0.3})
        assert target_of(name, "prior").trace(point).log_probs["site"] == pytest.approx(MEMBERS[name](X).log_prob(0.3))
    else:
        assert_density(target_of(name, "prior"), draws[: COUNT // 4])


def test_an_improper_family_serves_only_as_a_prior():
    for role in ("predicted", "future"):
        with pytest.raises(ValueError, match="'site', a ImproperUniform, is improper, and no observation depends"):
            target_of("ImproperUniform", role)
    target = target_of("ImproperUniform", "prior")
    assert jax.grad(lambda z: target.log_density(Point(z, {})))(jnp.array([0, 0.7]))[1] == pytest.approx(1)


def by_quadrature(density, low, high, *points):
    def moment(k):
        return integrate.quad(lambda x: x**k * density(x), low, high, points=points or None)[0]

    mass, first, second = map(moment, range(3))
    return first / mass, second / mass - (first / mass) ** 2


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: dist.TruncatedNormal(1.0, 2.0, low=0.0), stats.truncnorm(-0.5, np.inf, 1, 2).stats()),
        (lambda: dist.TruncatedNormal(0.0, 1.0, high=-200.0), (-200 - 1 / 200 + 2 / 200**3, 1 / 200**2 - 6 / 200**4)),
        (lambda: dist.TruncatedNormal(5.0, 1e-3, low=-1e6, high=np.inf), (5, 1e-6)),
        (lambda: dist.TruncatedNormal(0.0, 1e4, low=1.0, high=2.0), (1.5, 1 / 12)),
        (lambda: dist.TruncatedCauchy(0.0, 1.0, low=-1e5, high=1e5), (0, 1e5 / np.arctan(1e5) - 1)),
        (lambda: dist.TruncatedCauchy(0.0, 1.0, low=0.0), (None, np.inf)),
        (lambda: dist.FoldedDistribution(dist.StudentT(2.0)), (2**0.5, np.inf)),
        (lambda: dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 2.0)), (48**0.5 / np.pi, 12 - 48 / np.pi**2)),
        (lambda: dist.FoldedDistribution(dist.Normal(-30.0, 2.0)), (30, 4)),
        (lambda: dist.TruncatedGamma(1.0, 2.0, low=500.0), (500.5, 0.25)),
        (lambda: dist.TruncatedGamma(0.05, 2.0, high=1e3), (0.025, 0.0125)),
        (lambda: dist.TruncatedGamma(1e4, 1.0, low=1.0), (1e4, 1e4)),
        (lambda: dist.VonMises(3.1, 400.0), by_quadrature(stats.vonmises(400, 3.1).pdf, -np.pi, np.pi, -3, 2.9)),
        (lambda: dist.VonMises(-8.0, 1e-3), by_quadrature(stats.vonmises(1e-3, -8).pdf, -np.pi, np.pi)),
        (
            lambda: dist.TransformedDistribution(dist.Normal(0, 2.5), dist.transforms.ExpTransform()),
            stats.lognorm(2.5).stats(),
        ),
    ],
)
def test_moments_in_hard_cases(make, expected):
    mean, variance = jax.jit(lambda: moments(make()))()
    assert variance == pytest.approx(expected[1], rel=1e-5)
    assert expected[0] is None or mean == pytest.approx(expected[0], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("name", ["TruncatedNormal", "FoldedDistribution of a t", "VonMises", "LeftTruncatedGamma"])
def test_integrated_moments_have_derivatives(name):
    found = jax.jit(lambda x: jnp.stack(moments(MEMBERS[name](x))))
    np.testing.assert_allclose(jax.jit(jax.jacrev(found))(X), (found(X + 1e-4) - found(X - 1e-4)) / 2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["Delta", "HurdleLogNormal", "RightCensoredDistribution"])
def test_partial_pooling_refuses_a_prior_with_no_density(name):
    with pytest.raises(ValueError, match=f"`tau_prior`, a {name}, .*{NO_PRIOR[name]}"):
        schools(tau_prior=MEMBERS[name](X))
