"""Monte Carlo estimates that carry their errors.

An estimate is an array whose last axis holds the value, then its deviations: the root of their summed squares is the
standard error. Every linear function of estimates is again one, so errors that are correlated stay so. The draws come
in `BLOCKS` blocks that are nearly independent of each other (whole chains, or long stretches of one), and each block
gives a deviation. The last two deviations hold allowances for bias.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .arrays import namespace

BLOCKS = 32
DEVIATIONS = BLOCKS + 2

Estimate = Float[Any, "... 1+DEVIATIONS"]


def weighted_mean(weights: Float[Any, "BLOCKS n"], values: Float[Any, "... BLOCKS n"]) -> Estimate:
    """The mean under weights that sum to 1."""
    xp = namespace(weights, values)
    sums = np.vecdot(weights, values) if xp is np else (xp.broadcast_to(weights, values.shape) * values).sum(-1)
    value = sums.sum(-1, keepdims=True)
    deviations = (sums - value * xp.broadcast_to(weights.sum(-1), sums.shape)) * (BLOCKS / (BLOCKS - 1)) ** 0.5
    return xp.concatenate([value, deviations, xp.zeros_like(sums[..., :2])], axis=-1)


def _raised(estimate: Estimate, by: Any) -> Estimate:
    return namespace(estimate).concatenate([estimate[..., :1] + by[..., None], estimate[..., 1:]], axis=-1)


def mean_of(weights: Float[Any, "BLOCKS n"], values: Float[Any, "... BLOCKS n"]) -> Estimate:
    """`weighted_mean`, and exact for a constant."""
    return _raised(weighted_mean(weights, values - values[..., :1, :1]), values[..., 0, 0])


def mean_and_variance(weights: Float[Any, "BLOCKS n"], values: Float[Any, "... BLOCKS n"]) -> tuple[Estimate, Estimate]:
    """Both of a series. Squares about its own mean fall short by that mean's variance, which is added back."""
    # Shifting first makes a constant's variance exactly 0.
    shifted = values - values[..., :1, :1]
    mean = weighted_mean(weights, shifted)
    variance = weighted_mean(weights, (shifted - mean[..., :1, None]) ** 2)
    return _raised(mean, values[..., 0, 0]), _raised(variance, (mean[..., 1:] ** 2).sum(-1))


def stderr(estimate: Estimate) -> Any:
    """The standard error."""
    return namespace(estimate).sqrt((estimate[..., 1:] ** 2).sum(-1))


def allow(estimate: Estimate, bias: Array, odd: Bool[Array, "..."] | bool = False) -> Estimate:
    """Widen the error by a possible bias. Subsets of odd and of even size use different slots, so that the allowances
    at the two ends of a term cannot cancel."""
    return estimate.at[..., -2].add(jnp.where(odd, 0, bias)).at[..., -1].add(jnp.where(odd, bias, 0))


def beyond_noise(value: Any, error: Any) -> Any:
    """The value where it is three errors above zero or more, and 0 where it is within two."""
    xp = namespace(value, error)
    return value * xp.clip(value / xp.maximum(error, float(np.finfo(value.dtype).tiny) ** 0.5) - 2, 0, 1)
