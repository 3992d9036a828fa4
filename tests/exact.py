"""Independent answers, from the definitions and in high precision. Nothing here uses jppv."""

from collections import defaultdict
from fractions import Fraction
from functools import cache

import mpmath as mp
import numpy as np

from .helpers import differences

mp.mp.dps = 120


def gaussian_terms(covariance, variables, sizes=None):
    """v(S) = c' C^-1 c, for a definite covariance of the variables and then Y."""
    covariance, sizes = mp.matrix(covariance), sizes or [1] * len(variables)
    owner = [name for name, size in zip(variables, sizes) for _ in range(size)]
    known = {}

    def explained(subset):
        index = tuple(i for i, name in enumerate(owner) if name in subset)
        if index and index not in known:
            cross = mp.matrix([covariance[i, len(owner)] for i in index])
            known[index] = (
                cross.T * mp.lu_solve(mp.matrix([[covariance[i, j] for j in index] for i in index]), cross)
            )[0]
        return known.get(index, mp.mpf(0))

    return differences(variables, explained)


def _result(mean, residual, explained, terms):
    return {"mean": mean, "total": residual + explained, "residual": residual, **terms}


def normal_hierarchy(levels, spreads, prior_mean, noise_sd, n, ybar):
    """By inverting the joint precision of all the levels."""
    k = len(levels)
    precision, shift = mp.zeros(k), mp.zeros(k, 1)
    for i, sd in enumerate(spreads):
        link = mp.matrix([(j == i) - (j == i + 1) for j in range(k)])
        precision += link * link.T / sd**2
    precision[0, 0] += n / noise_sd**2
    shift[0] += n * ybar / noise_sd**2
    shift[k - 1] += prior_mean / spreads[-1] ** 2
    posterior = precision**-1
    joint = [[posterior[i % k, j % k] for j in range(k + 1)] for i in range(k + 1)]
    terms = {edge: mp.chop(value, 1e-90) for edge, value in gaussian_terms(joint, levels).items()}
    return _result((posterior * shift)[0], noise_sd**2, posterior[0, 0], terms)


def normal(prior_mean, prior_sd, noise_sd, n, ybar):
    return normal_hierarchy(["mu"], [prior_sd], prior_mean, noise_sd, n, ybar)


def beta_binomial(alpha, beta, n, ybar, trials):
    a, b = alpha + n * ybar, beta + n * (1 - ybar)
    first, second = a / (a + b), a * (a + 1) / ((a + b) * (a + b + 1))
    term = trials**2 * (second - first**2)
    return _result(trials * first, trials * (first - second), term, {("p", ()): term})


def poisson_gamma(prior_shape, prior_rate, n, ybar):
    a, b = prior_shape + n * ybar, prior_rate + n
    return _result(a / b, a / b, a / b**2, {("rate", ()): a / b**2})


def normal_gamma(prior_mean, prior_count, prior_shape, prior_rate, n, ybar, yvar):
    count = prior_count + n
    mean = (prior_count * prior_mean + n * ybar) / count
    rate = prior_rate + (n * (yvar + ybar**2) + prior_count * prior_mean**2 - count * mean**2) / 2
    noise = rate / (prior_shape + n / 2 - 1)
    return _result(mean, noise, noise / count, differences(("mu", "precision"), lambda s: ("mu" in s) * noise / count))


def binomial_poisson_gamma(p, prior_shape, prior_rate, n, ybar):
    a, b = prior_shape + n * ybar, prior_rate + p * n
    count_variance = a / b + a / b**2

    def explained(subset):
        return p**2 * (count_variance if "count" in subset else a / b**2 if subset else 0)

    return _result(p * a / b, p * (1 - p) * a / b, p**2 * count_variance, differences(("rate", "count"), explained))


def two_poisson(prior_shape1, prior_shape2, prior_rate, exposure, y1, y2):
    shapes, scale = {"rate1": prior_shape1 + y1, "rate2": prior_shape2 + y2}, exposure / (prior_rate + exposure)
    mean = sum(shapes.values()) * scale
    return _result(mean, mean, mean * scale, differences(list(shapes), lambda s: sum(shapes[v] for v in s) * scale**2))


def table(weights, mean, variance, variables):
    """In exact fractions, by grouping the cells. The arguments are NumPy arrays of one shape."""
    cells = [
        (at, *(Fraction(x[at]) for x in (weights, mean, variance))) for at in np.ndindex(weights.shape) if weights[at]
    ]
    mass = sum(w for _, w, _, _ in cells)
    centre = sum(w * m for _, w, m, _ in cells) / mass

    @cache
    def explained(kept):
        groups = defaultdict(lambda: [0, 0])
        for at, w, m, _ in cells:
            group = groups[tuple(i for i, name in zip(at, variables) if name in kept)]
            group[0] += w
            group[1] += w * (m - centre)
        return sum(moment**2 / weight for weight, moment in groups.values()) / mass

    residual = sum(w * v for _, w, _, v in cells) / mass
    return _result(
        centre, residual, explained(frozenset(variables)), differences(variables, lambda s: explained(frozenset(s)))
    )
