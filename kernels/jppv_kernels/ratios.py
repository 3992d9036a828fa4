"""The ratios that conjugate updates are made of, with derivatives that do not cancel.

The quotient rule subtracts two nearly equal numbers whenever the data swamp the prior or the prior the data, which
in float32 leaves no correct digit. Each rule here has that subtraction done on paper.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .arrays import namespace

Pair = tuple[Array, Array]


@jax.custom_jvp
def split(a: Array, b: Array) -> Pair:
    """`a / (a + b)` and `b / (a + b)`."""
    return a / (a + b), b / (a + b)


@split.defjvp
def _split_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Pair, Pair]:
    (a, b), (da, db) = primals, tangents
    left, right = split(a, b)
    change = right / (a + b) * da - left / (a + b) * db
    return (left, right), (change, -change)


@jax.custom_jvp
def prior_weight(variance: Array, precision: Array) -> Array:
    """The weight that a normal prior with this variance keeps against data with this precision."""
    # Without data nothing is learnt, even under a flat prior, where the product is 0 * inf.
    return 1 / (1 + jnp.where(precision == 0, 0, variance * precision))


@prior_weight.defjvp
def _prior_weight_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (variance, precision), (dvariance, dprecision) = primals, tangents
    weight = prior_weight(variance, precision)
    left = posterior_variance(variance, precision)
    return weight, -(weight * precision * weight) * dvariance - (weight * left) * dprecision


@jax.custom_jvp
def posterior_variance(variance: Array, precision: Array) -> Array:
    """`1 / (1 / variance + precision)`, for a prior variance anywhere in [0, inf]."""
    return 1 / (1 / variance + precision)


@posterior_variance.defjvp
def _posterior_variance_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (variance, precision), (dvariance, dprecision) = primals, tangents
    left = posterior_variance(variance, precision)
    return left, prior_weight(variance, precision) ** 2 * dvariance - left**2 * dprecision


@jax.custom_jvp
def posterior_mean(mean: Array, variance: Array, observed: Array, precision: Array) -> Array:
    """The mean of a normal prior after an observation with this precision."""
    # Both weights are formed directly: either one may be too small to survive as 1 minus the other.
    learnt = jnp.where(precision == 0, 0, posterior_variance(variance, precision) * precision)
    return learnt * observed + prior_weight(variance, precision) * mean


@posterior_mean.defjvp
def _posterior_mean_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (mean, variance, observed, precision), (dmean, dvariance, dobserved, dprecision) = primals, tangents
    kept, left = prior_weight(variance, precision), posterior_variance(variance, precision)
    gap = (observed - mean) * kept
    change = kept * dmean + (left * precision) * dobserved + (gap * precision * kept) * dvariance
    return posterior_mean(*primals), change + (gap * left) * dprecision


@jax.custom_jvp
def pooled(total: Array, count: Array, n: Array, ybar: Array, p: Array) -> Array:
    """`p (total + n ybar) / (count + p n)`: a prior's total and count updated by n observations, thinned by p."""
    return p * (total + n * ybar) / (count + p * n)


@pooled.defjvp
def _pooled_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (total, count, n, ybar, p), (dtotal, dcount, dn, dybar, dp) = primals, tangents
    value, size = pooled(*primals), count + p * n
    by_n = p * (ybar * count - p * total) / size / size
    by_p = (total + n * ybar) / size * (count / size)
    return value, p / size * dtotal - value / size * dcount + by_n * dn + p * n / size * dybar + by_p * dp


def average(moment: Any, weight: Any) -> Any:
    """`moment / weight`, and 0 without weight. Its derivative does not square a weight, which may be tiny."""
    return _over(moment, weight) if namespace(moment, weight) is np else _average(moment, weight)


def _over(moment: Any, weight: Any) -> Any:
    return moment / namespace(moment, weight).where(weight > 0, weight, np.inf)


_average = jax.custom_jvp(_over)


@_average.defjvp
def _average_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    value = _average(*primals)
    return value, _over(tangents[0] - value * tangents[1], primals[1])
