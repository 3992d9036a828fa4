import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from hypothesis import given, strategies as st
from scipy import integrate, special, stats

import jppv
from jppv import models
from tests import exact
from tests.helpers import SCHOOLS, assert_conserved, assert_same, assert_terms, hierarchy, schools

DATA = np.array([2.1, -0.3, 1.4, 3.0, 0.9])
COUNTS = np.array([2, 0, 5, 1])


def normal(centre=0.0, sd=1.0, noise=1.0, shift=0.0):
    return models.Normal.from_data(DATA + shift, prior_mean=centre + shift, prior_sd=sd, noise_sd=noise)


def normal_evidence(centre, variance, noise):
    return stats.multivariate_normal(np.full(5, centre), variance + noise**2 * np.eye(5)).pdf(DATA)


def over(prior, likelihood):
    return integrate.quad(lambda x: prior.pdf(x) * likelihood(x), *prior.support(), epsabs=0, epsrel=1e-10)[0]


@given(seed=st.integers(0, 10**6), shift=st.sampled_from([0, 1e6]))
def test_two_factors_against_a_table(seed, shift):
    rng = np.random.default_rng(seed)
    settings, prior = rng.uniform(0.5, 3, (2, 3, 3)), rng.random((2, 3))
    members = [[normal(*x, shift) for x in row] for row in settings]
    weights = prior * [[normal_evidence(c, sd**2, noise) for c, sd, noise in row] for row in settings]
    mean, own, noise = np.moveaxis(
        [[(d.mean, d.term("mu"), d.residual) for d in map(jppv.decompose, row)] for row in members], -1, 0
    )
    members[1][0], weights[1, 0] = None, 0
    d = jppv.decompose(jppv.ModelAverage(members, ("a", "b"), prior=prior))

    # Two points a standard deviation either side of each member's mean stand in for its parameters.
    spread = mean[..., None] + np.sqrt(own)[..., None] * [-1, 1]
    cells = np.eye(6).reshape(2, 3, 6).repeat(2, axis=-1) * weights[..., None]
    expected = exact.table(
        cells, *(np.broadcast_to(x.reshape(12), cells.shape) for x in (spread, noise.repeat(2))), d.variables
    )
    np.testing.assert_allclose(
        [d.mean, d.residual], [float(expected.pop("mean")), float(expected.pop("residual"))], rtol=1e-8
    )
    np.testing.assert_allclose(d.total, float(expected.pop("total")), rtol=1e-8)
    assert_terms(d, expected, atol=1e-8 * d.explained())
    assert_conserved(d)
    assert d.term("a", "parameters") == 0
    # The two-term form of Example 2.7 leaves the parameters latent.
    np.testing.assert_allclose(d.expansion([("a", "b")]).residual, np.average(own + noise, weights=weights), rtol=1e-8)


def pooled_evidence(centre, sd, scale):
    def likelihood(tau):
        return stats.multivariate_normal(
            np.full(8, centre), sd**2 + np.diag(np.square(SCHOOLS["se"]) + tau**2), allow_singular=True
        ).pdf(SCHOOLS["y"])

    return over(stats.halfnorm(0, scale), likelihood)


def regression(sd, noise):
    x = np.arange(5.0)
    model = models.LinearMixed(
        blocks="slope", design={"slope": x}, prior_sd={"slope": sd}, noise_sd=noise, y=DATA, new={"slope": 9}
    )
    return model, normal_evidence(0, sd**2 * np.outer(x, x), noise)


def poisson(shape, rate, p=1.0):
    return over(stats.gamma(shape, 0, 1 / rate), lambda x: stats.poisson(p * x).pmf(COUNTS).prod())


def two_poisson(a, b, rate):
    model = models.TwoPoisson(prior_shape1=a, prior_shape2=b, prior_rate=rate, exposure=2, y1=3, y2=0)
    return model, stats.nbinom([a, b], rate / (rate + 2)).pmf([3, 0]).prod()


def bernoulli(alpha, beta, n):
    return models.BetaBinomial(alpha=alpha, beta=beta, n=n, ybar=0.25), np.exp(
        special.betaln(alpha + n / 4, beta + 3 * n / 4) - special.betaln(alpha, beta)
    )


GAMMA, PRECISION = dict(prior_shape=3, prior_rate=2), stats.gamma(3, 0, 0.5)
# Pairs of members with their evidence, worked out from the full data.
PAIRS = {
    "hierarchy and normal-gamma": lambda: [
        (
            models.NormalHierarchy.from_data(
                DATA, levels=("a", "b"), level_sd={"a": 1, "b": 2}, prior_mean=4, noise_sd=2
            ),
            normal_evidence(4, 5, 2),
        ),
        (
            models.NormalGamma.from_data(DATA, prior_mean=0, prior_count=2, **GAMMA),
            over(PRECISION, lambda x: normal_evidence(0, 0.5 / x, x**-0.5)),
        ),
    ],
    "semi-conjugate and normal": lambda: [
        (
            models.SemiConjugateNormal.from_data(DATA, prior_mean=-1, prior_sd=2, **GAMMA),
            over(PRECISION, lambda x: normal_evidence(-1, 4, x**-0.5)),
        ),
        (normal(3, 0.5), normal_evidence(3, 0.25, 1)),
    ],
    "a mean alone": lambda: [
        (models.Normal(prior_mean=0, prior_sd=1, noise_sd=s, n=4, ybar=2), stats.norm(0, np.hypot(1, s / 2)).pdf(2))
        for s in (1, 5)
    ],
    "counts": lambda: [
        (models.PoissonGamma.from_data(COUNTS, **GAMMA), poisson(3, 2)),
        (models.BinomialPoissonGamma.from_data(COUNTS, p=0.3, prior_shape=40, prior_rate=4), poisson(40, 4, 0.3)),
    ],
    "exponential families": lambda: [
        (models.ExponentialFamily.from_data(COUNTS, log_partition=jnp.exp, prior_sum=a, prior_count=b), poisson(a, b))
        for a, b in [(3, 2), (9, 1)]
    ],
    "two counts": lambda: [two_poisson(1, 2, 1), two_poisson(5, 1, 3)],
    "few trials": lambda: [bernoulli(1, 1, 8), bernoulli(30, 50, 8)],
    "many trials": lambda: [bernoulli(0.5, 0.5, 400), bernoulli(30, 50, 400)],
    "pooling": lambda: [
        (schools(prior_mean=c, prior_sd=sd, tau_prior=dist.HalfNormal(s)), pooled_evidence(c, sd, s))
        for c, sd, s in [(0, 5, 3.0), (9, 2, 20.0)]
    ],
    "regressions": lambda: [regression(1, 1), regression(0.1, 2)],
}


@pytest.mark.parametrize("name", PAIRS)
def test_evidence(name):
    members, evidence = zip(*PAIRS[name]())
    means = [jppv.decompose(member).mean for member in members]
    weight = (jppv.decompose(jppv.ModelAverage(members, "model")).mean - means[0]) / (means[1] - means[0])
    np.testing.assert_allclose(weight / (1 - weight), evidence[1] / evidence[0], rtol=1e-7)


def test_evidence_far_below_the_range_of_a_float():
    members = [models.PoissonGamma(prior_shape=a, prior_rate=1, n=1e9, ybar=3000) for a in (1, 2, 1e6)]
    d = jppv.decompose(jppv.ModelAverage(members, "model"))
    # The first two priors' densities at 3000 stand as 1 to 3000, and their means differ by 1e-9.
    np.testing.assert_allclose(d.term("model"), 1e-18 * 3000 / 3001**2, rtol=5e-3)


def test_labels_stacking_and_nesting():
    members = {"wide": {"left": normal(0, 5), "right": normal(3, 5)}, "narrow": {"right": normal(3, 0.1)}}
    weights = {("narrow", "right"): 5, ("wide", "right"): 3, ("wide", "left"): 2}
    d = jppv.decompose(jppv.ModelAverage(members, ("width", "side"), weights=weights))
    listed = [[normal(0, 5), normal(3, 5)], [None, normal(3, 0.1)]]
    assert_same(d, jppv.decompose(jppv.ModelAverage(listed, ("width", "side"), weights=[[0.2, 0.3], [0, 0.5]])))
    nested = jppv.ModelAverage([jppv.ModelAverage(listed[0], "side"), listed[1][1]], "width", prior=[2, 1])
    np.testing.assert_allclose(
        jppv.decompose(nested).term("width"), jppv.decompose(jppv.ModelAverage(listed, ("width", "side"))).term("width")
    )


def test_sweeping_all_members_or_one():
    def average(n, sd):
        return jppv.ModelAverage([hierarchy(n=n), hierarchy(n=n, level_sd={"mu": sd, "nu": 1})], "model")

    ds = jppv.sweep(average(1, 1), {"n": [0, 7], "models.1.level_sd.mu": [0.1, 2]})
    expected = jppv.decompose(average(np.array([[0, 0], [7, 7]]), np.array([0.1, 2])))
    assert_same(jppv.Decomposition.from_xarray(ds), expected, atol=1e-30)
    with pytest.raises(ValueError, match=r"At n = -1: In the member 0: `n` must be"):
        jppv.sweep(average(1, 1), {"n": [-1]})
    slope = jax.grad(
        lambda w: jppv.decompose(jppv.ModelAverage([normal(0), normal(6)], "m", weights=[1 - w, w])).term("m")
    )
    np.testing.assert_allclose(slope(0.0), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ([normal(), models.PoissonGamma.from_data(COUNTS, **GAMMA)], {}, "cannot be compared"),
        ([normal(), normal(shift=1)], {}, "same data"),
        ([normal(), normal(sd=np.inf)], {}, "proper priors"),
        ([jppv.Gaussian(np.eye(2), "a")], {}, "supplies no evidence"),
        ([[normal()]], {}, "nested 1 deep"),
        ([normal()], dict(weights=0), "positive for some model"),
        ([normal(), 3], {}, "jppv models"),
        ([normal(), normal()], dict(weights=[1, 2, 3]), "shape of `models`"),
        ([normal(), None], dict(weights=[0, 1]), "positive for some model"),
        ([normal(), normal()], dict(prior=[1, -1]), "`prior`"),
    ],
)
def test_mistakes(members, options, message):
    with pytest.raises(ValueError, match=message):
        jppv.decompose(jppv.ModelAverage(members, "model", **options))


def test_weights_follow_their_labels_and_the_grid_as_written():
    a, b, c = (models.Normal(prior_mean=m, prior_sd=1, noise_sd=1, n=0, ybar=0) for m in (1, 10, 100))
    members = {"A": {"x": None, "y": a}, "B": {"x": b, "y": c}}
    labelled = xr.DataArray([[0.5, 0.2], [0.3, 0]], {"g": ["y", "x"], "f": ["B", "A"]})
    forms = [[[None, 0.2], [0.3, 0.5]], labelled, labelled.T.to_pandas(), labelled.T.to_series()]
    for weights in forms:
        assert jppv.decompose(jppv.ModelAverage(members, ("f", "g"), weights=weights)).mean == pytest.approx(53.2)
    average = jppv.ModelAverage(members, ("f", "g"), weights=1)
    np.testing.assert_allclose(jppv.sweep(average, {"weights": dict(enumerate(forms))}).predictive_mean, 53.2)
    with pytest.raises(ValueError, match="not both"):
        jppv.sweep(average, {"prior": {"even": np.ones((2, 2))}})
    nested = jppv.ModelAverage({"linear": {"a": a, "b": b}, "tree": {"c": c}}, ("family", "model"))
    assert jppv.structure(nested).reduce(("model", "family")) == ("model",)
    assert jppv.decompose(nested).term("family", "model") == 0
    with pytest.raises(ValueError, match="read the same"):
        jppv.ModelAverage({("1", "5.5"): a, ("1.5", "5"): b}, ("f", "g"))
