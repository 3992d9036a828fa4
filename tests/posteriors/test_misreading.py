"""Programs that are easy to misread: each gives the right table, or an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, strategies as st
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from scipy import stats

import jppv
from jppv.posteriors._numpyro import dataflow, visitor
from tests.sampled import assert_estimates, assert_within_errors, solve

DATA, ROUGH = np.array([0.3, -0.5, 1.2, 0.8]), {"tolerance": 0.03}


def location():
    """N(0.36, 0.2), given the data."""
    mu = sample("mu", dist.Normal())
    sample("y", dist.Normal(mu, 1), obs=DATA)
    return mu


class Simulator(dist.Distribution):
    """It has no density, and its parameter is no pytree leaf."""

    support = dist.constraints.real

    def __init__(self, centre):
        self.centre = centre
        super().__init__(jnp.shape(centre))

    def sample(self, key, sample_shape=()):
        return self.centre + jax.random.normal(key, sample_shape + self.batch_shape)


class Doubled(dist.Normal):
    """It inherits moments that are not its own."""

    def sample(self, key, sample_shape=()):
        return 2 * super().sample(key, sample_shape)


class Overstated(Simulator):
    mean, variance = property(lambda self: self.centre), 1.5


def structure_of(fn, variables):
    return jppv.structure(jppv.from_numpyro(fn, predict="y_new", variables=variables))


@pytest.mark.parametrize(
    "future",
    [
        lambda mu: sample("next", Simulator(mu)),
        lambda mu: scan(lambda _, __: (sample("next", Simulator(mu)), None), 0.0, None, length=2)[0],
        lambda mu: sample("next", dist.EulerMaruyama(jnp.arange(2.0), lambda y, t: (mu, 1.0), dist.Normal()))[-1],
        lambda mu: cond(True, lambda x: sample("next", Simulator(x)), lambda x: sample("next", Simulator(0.0)), mu),
    ],
)
def test_dependence_that_no_leaf_shows(future):
    def model():
        sample("y_new", dist.Normal(future(location()) + sample("other", dist.Normal()), 1))

    proofs = structure_of(model, ("mu", "next"))
    assert not proofs.is_zero("mu") and proofs.is_zero("mu", "next")


@given(st.lists(st.lists(st.sets(st.integers(0, 4), max_size=2), min_size=3, max_size=3), min_size=1, max_size=2))
def test_dataflow_through_loops_is_that_of_the_jacobian(loops):
    """Three carried numbers, each the sum of some of them, of a constant and of the step's own input."""

    def program(*inputs):
        carry = inputs[:3]
        for reads in loops:

            def step(carry, x, reads=reads):
                return tuple(sum(((*carry, inputs[3], x)[i] for i in own), jnp.float32(0)) for own in reads), carry[0]

            carry, seen = jax.lax.scan(step, carry, jnp.broadcast_to(inputs[4], 6))
        return *carry, seen.sum()

    ones = [jnp.float32(1)] * 5
    found = dataflow.sources(jax.make_jaxpr(program)(*ones).jaxpr, [frozenset([i]) for i in range(5)])[0]
    with jax.disable_jit():
        jacobian = np.array(jax.jacfwd(program, range(5))(*ones))
    assert all(set(np.flatnonzero(row)) <= own for row, own in zip(jacobian, found))
    assert all(i < 3 or any(i in own for reads in loops for own in reads) for own in found for i in own)


def test_own_distributions_are_drawn_and_their_moments_checked():
    d = solve(lambda: sample("y_new", Doubled(location(), 1.0)), "y_new", "mu", options=ROUGH)
    assert_estimates(d, jppv.decompose(jppv.Gaussian([[0.2, 0.4], [0.4, 4.8]], "mu", mean=0.72)))
    with pytest.raises(ValueError, match=r"gives 'y_new' .* the variance 1.5, but NumPyro's draws have"):
        solve(lambda: sample("y_new", Overstated(location())), "y_new", "mu")


def test_a_log_density_that_differs_from_numpyros_is_caught(monkeypatch):
    def weighted():
        with handlers.scale(scale=3.0):
            sample("y_new", dist.Normal(location(), 1.25))

    monkeypatch.setattr(visitor, "as_written", lambda site, message: message["fn"].log_prob(message["value"]))
    with pytest.raises(ValueError, match="jppv and NumPyro's `log_density` disagree on the site 'mu'"):
        solve(weighted, "y_new", "mu")


def test_masks_and_scales_do_not_change_a_future_site():
    def model():
        mu = location()
        with handlers.scale(scale=9.0), handlers.mask(mask=False):
            step = sample("next", dist.Normal(mu, 2))
        sample("y_new", dist.Normal(step + mu, 1))

    d = solve(model, "y_new", ("mu", "next"))
    assert (d.term("mu"), d.term("next"), d.total) == pytest.approx((0.8, 4.4**2 / 4.2, 5.8))


def test_future_sites_with_atoms_far_modes_and_no_sampler():
    def model(gate):
        mu = location()
        claim = sample("claim", dist.HurdleLogNormal(gate, 0.0, 0.3))
        storm = dist.MixtureSameFamily(dist.Categorical(jnp.array([0.8, 0.2])), dist.Normal(jnp.array([0, 3.0]), 0.01))
        cost = sample("cost", dist.Normal(2 * claim + sample("storm", storm), 1))
        sample("y_new", dist.Normal(mu + cost + sample("fee", dist.TruncatedDistribution(dist.StudentT(9), low=0)), 1))

    built = jppv.from_numpyro(model, predict="y_new", variables=("mu", "claim"), inputs={"gate": 0.6}, **ROUGH)
    claim, fee = stats.lognorm(0.3), stats.t(9).expect(abs)
    between = 4 * (0.4 * claim.moment(2) - (0.4 * claim.mean()) ** 2)
    total = 0.2 + between + 1.4401 + 2 + 9 / 7 - fee**2
    covariance = [[0.2, 0, 0.2], [0, between, between], [0.2, between, total]]
    exact = jppv.Gaussian(covariance, ("mu", "claim"), mean=0.36 + 0.8 * claim.mean() + 0.6 + fee)
    assert_estimates(jppv.decompose(built), jppv.decompose(exact))
    with pytest.raises(ValueError, match="no derivative in `gate`"):
        jppv.sensitivity(built, "gate")


def test_discrete_sites_stay_in_their_support_without_validation():
    def model(prior):
        k = sample("k", prior)
        sample("y", dist.Normal(k, 3), obs=9.0)
        deterministic("y_new", k + 0.0 * sample("other", dist.Normal()))

    values = np.arange(-1, 3)
    chances = stats.norm.pdf(9, values, 3)
    d = solve(model, "y_new", "k", options=ROUGH, prior=dist.DiscreteUniform(-1, 2, validate_args=False))
    assert_within_errors(d.mean, d.stderr(lambda d: d.mean), np.average(values, weights=chances))


def subsampled():
    mu = sample("mu", dist.Normal())

    def step(_, rows):
        with plate("rows", 4, subsample_size=2) as chosen:
            sample("y", dist.Normal(mu, 1), obs=rows[chosen])
        return None, None

    scan(step, None, jnp.stack([DATA, DATA]))
    return mu


def dropout():
    mu = sample("mu", dist.Normal())
    sample("y", dist.Normal(mu * jax.random.bernoulli(numpyro.prng_key()), 1), obs=DATA)
    return mu


def lagged():
    mu = sample("mu", dist.Normal())

    def step(_, t):
        return None, sample("y", dist.Normal(mu * jnp.asarray(DATA)[t + 1], 1), obs=0.5)

    scan(step, None, jnp.arange(4))
    return mu


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (subsampled, "'y' depends on random numbers .* a plate in its `scan` subsamples"),
        (dropout, "'y' depends on random numbers .*prng_key"),
        (
            lambda: location() * numpyro.param("net", {"w": 2.0})["w"],
            "`numpyro.param` 'net', which has only its initial",
        ),
        (lagged, "the site 'y' read past the end of an array: index 4 is out of bounds .* size 4"),
        (lambda: location() + sample("b", dist.Normal().expand([2]))[2], "'y_new' read past the end"),
        (lambda: location() + jnp.take(sample("b", dist.Normal().expand([2])), 5), "'y_new' read past the end"),
    ],
)
def test_refusals(mean, message):
    with pytest.raises(ValueError, match=message):
        solve(lambda: sample("y_new", dist.Normal(mean(), 1)), "y_new", "mu")


def test_what_only_looks_like_those_is_served():
    def model():
        numpyro.param("unused", jax.random.normal(numpyro.prng_key()))
        mu, noise = sample("mu", dist.Normal()), numpyro.param("noise", 1.0)
        padded = np.array([0, 0, 0, 0, 1])
        with handlers.mask(mask=padded < 1):
            sample("y", dist.Normal(deterministic("mean", mu[None][padded]), 1), obs=np.r_[DATA, 0])
        sample("y_new", dist.Normal(jnp.take(mu[None], 3, mode="clip"), noise))

    assert solve(handlers.substitute(model, {"noise": 3.0}), "y_new", "mu").total == pytest.approx(9.2)


def test_censored_intervals_are_predicted_uncensored():
    def model(x, bounds=None):
        base = dist.Normal(sample("mu", dist.Normal()) * x, 1)
        sample("y", dist.IntervalCensoredDistribution(base, False, False), obs=bounds)

    d = solve(model, "y", "mu", {"x": np.array([1.0, 2.0])}, x=np.ones(4), bounds=DATA[:, None] + [-1e-3, 1e-3])
    np.testing.assert_allclose(d.total, [1.2, 1.8], rtol=1e-5)
