"""NumPyro models with known answers, and the check of an estimate against one."""

import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, plate, sample

import jppv
from .helpers import SCHOOLS, assert_conserved, edges


def eight_schools(y, se, prior_sd, scale, centred=False, new=False):
    mu, tau = sample("mu", dist.Normal(0, prior_sd)), sample("tau", dist.HalfCauchy(scale))

    def effect(name):
        if centred:
            return sample(name, dist.Normal(mu, tau))
        return deterministic(name, mu + tau * sample(f"raw_{name}", dist.Normal()))

    with plate("schools", len(y)):
        effects = effect("effects" if new else "theta")
        sample("y", dist.Normal(effects, se), obs=y)
    sample("y_new", dist.Normal(effect("theta") if new else effects[0], 15))


def sampled_schools(variables=("mu", "tau", "theta"), tolerance=0.01, **changes):
    inputs = dict(y=np.array(SCHOOLS["y"], float), se=np.array(SCHOOLS["se"], float), prior_sd=5.0, scale=5.0) | changes
    options = dict(predict="y_new", variables=variables, tolerance=tolerance, method="resampling")
    return jppv.from_numpyro(eight_schools, inputs=inputs, **options)


def semi_conjugate(y, prior_sd=1.0, prior_rate=2.0):
    mu, precision = sample("mu", dist.Normal(0, prior_sd)), sample("precision", dist.Gamma(3, prior_rate))
    sample("y", dist.Normal(mu, precision**-0.5), obs=y)
    sample("y_new", dist.Normal(mu, precision**-0.5))


def solve(fn, predict, variables, new=None, fresh=(), options=(), **inputs):
    options = dict(predict=predict, variables=variables, inputs=inputs, new=new, fresh=fresh, **dict(options))
    return jppv.decompose(jppv.from_numpyro(fn, **options))


def gaussian(rows, y, noise_sd, variables, prediction, own_sd=0.0):
    """The exact result where all is linear in standard normals: the data's means, each variable, and Y's mean."""
    rows, blocks = np.asarray(rows, float), [np.atleast_2d(x) for x in variables.values()]
    covariance = np.linalg.inv(np.eye(rows.shape[1]) + rows.T @ rows / noise_sd**2)
    maps = np.concatenate([*blocks, [prediction]])
    joint = maps @ covariance @ maps.T
    joint[-1, -1] += own_sd**2
    mean = prediction @ covariance @ rows.T @ y / noise_sd**2
    return jppv.decompose(jppv.Gaussian(joint, tuple(variables), [len(x) for x in blocks], mean))


def all_terms(d, variables=None):
    return np.stack([d.term(*edge) for edge in edges(variables or d.variables)], axis=-1)


def assert_within_errors(found, errors, expected, count=3.5):
    np.testing.assert_array_less(
        abs(np.asarray(found) - np.asarray(expected)),
        count * np.asarray(errors) + 1e-9 * (1 + abs(np.asarray(expected))),
    )


def assert_estimates(d, exact, count=3.5):
    """Every term, the mean and the total, to so many of their own standard errors."""
    for member in (lambda x: all_terms(x, d.variables), lambda x: x.mean, lambda x: x.total):
        assert_within_errors(member(d), d.stderr(member), member(exact), count)
    assert_conserved(d)
