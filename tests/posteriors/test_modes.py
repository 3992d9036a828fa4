"""Posteriors with several modes, and one with a single mode that is slow to sample."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample

import jppv
from tests.sampled import assert_within_errors, solve

METHODS = ("resampling", "collapsed")


def two_widths(tilt):
    """a is near -2 or 2, with the log odds `tilt`. At 2 thirty other coordinates are wide, so the density is low."""
    a = sample("a", dist.Normal(0, 2))
    numpyro.factor("wells", tilt * jnp.tanh(5 * a) / 2 - 20 * (a**2 - 4) ** 2)
    sample("y_new", dist.Normal(a, 1))
    spread = jnp.exp(1.5 * jnp.tanh(5 * a))
    numpyro.factor(
        "rest", dist.Normal(0, spread).log_prob(sample("b", dist.ImproperUniform(dist.constraints.real, (), (30,))))
    )


@pytest.mark.parametrize("tilt", [0.0, 60.0, -60.0])
def test_a_mode_is_left_out_only_for_its_mass(tilt):
    def run(method):
        return solve(two_widths, "y_new", "a", options={"tolerance": 0.03, "method": method}, tilt=tilt)

    if tilt:
        assert [run(method).mean for method in METHODS] == pytest.approx([2 * np.sign(tilt)] * 2, abs=0.02)
    else:
        with pytest.raises(ValueError, match="more draws bring them no closer"):
            run("resampling")
        with pytest.raises(ValueError, match="did not reach `tolerance`"):
            run("collapsed")


def test_a_sweep_in_which_another_mode_takes_over():
    def model(spread):
        """The likelihood has a low peak at 0, and a far higher one at 30 that only a wide prior reaches."""
        mu = sample("mu", dist.Normal(0, spread))
        numpyro.factor("peaks", jnp.logaddexp(-8 * mu**2, 40 - 8 * (mu - 30) ** 2))
        sample("y_new", dist.Normal(mu + 0.1 * sample("b", dist.Normal().expand([4])).sum(), 1))

    options = dict(predict="y_new", variables="mu", inputs={"spread": 1.0}, tolerance=0.03)
    swept, integrated = (jppv.from_numpyro(model, **options, method=method) for method in METHODS)
    np.testing.assert_allclose(jppv.sweep(integrated, {"spread": [0.5, 30]})["predictive_mean"], [0, 30], atol=0.01)
    assert abs(jppv.sweep(swept, {"spread": [0.5, 1, 2]})["predictive_mean"]).max() < 0.02
    with pytest.raises(ValueError, match=r"At spread = 30: New chains find .* the fit at spread = 1 never visited"):
        jppv.sweep(swept, {"spread": [0.5, 30, 1, 2]})


def test_a_long_random_walk_with_unknown_spreads():
    def model(y):
        step, noise = sample("step", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(1))
        level = sample("level", dist.GaussianRandomWalk(step, len(y)))
        sample("y", dist.Normal(level, noise), obs=y)
        sample("y_new", dist.Normal(level[-1], jnp.hypot(step, noise)))

    random = np.random.default_rng(0)
    y = np.cumsum(random.normal(0, 0.05, 100)) + random.normal(size=100)
    # A Kalman filter at each node of a grid over the two spreads.
    step, noise = np.meshgrid(np.arange(0.001, 0.8, 0.002), np.arange(0.5, 1.6, 0.01))
    log, mean, variance = -(step**2 + noise**2) / 2, 0, step**2
    for value in y:
        total = variance + noise**2
        log -= (np.log(total) + (value - mean) ** 2 / total) / 2
        mean, variance = mean + variance / total * (value - mean), variance * noise**2 / total + step**2
    weights = np.exp(log - log.max())
    total = np.average(variance + noise**2 + (mean - np.average(mean, weights=weights)) ** 2, weights=weights)
    for method in METHODS:
        d = solve(model, "y_new", "level", options={"tolerance": 0.03, "method": method}, y=y)
        assert_within_errors(d.total, d.stderr(lambda d: d.total), total)
