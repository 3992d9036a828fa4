"""Monte Carlo estimates that carry their errors.

An estimate is an array whose last axis holds the value, then its deviations: the root of their summed squares is the
standard error. Every linear function of estimates is again one, so errors that are correlated stay so. The draws come
in `BLOCKS` blocks that are nearly independent of each other (whole chains, or long stretches of one), and each block
gives a deviation. The last two deviations hold allowances for bias.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

BLOCKS = 32
DEVIATIONS = BLOCKS + 2

Estimate = Float[Array, "... 1+DEVIATIONS"]


def weighted_mean(weights: Float[Array, "BLOCKS n"], values: Float[Array, "... BLOCKS n"]) -> Estimate:
    """The mean under weights that sum to 1."""
    sums = (jnp.broadcast_to(weights, values.shape) * values).sum(-1)
    value = sums.sum(-1, keepdims=True)
    deviations = (sums - value * jnp.broadcast_to(weights.sum(-1), sums.shape)) * (BLOCKS / (BLOCKS - 1)) ** 0.5
    return jnp.concatenate([value, deviations, jnp.zeros_like(sums[..., :2])], axis=-1)


def mean_and_variance(weights: Float[Array, "BLOCKS n"], values: Float[Array, "BLOCKS n"]) -> tuple[Estimate, Estimate]:
    """Both of a series. Squares about its own mean fall short by that mean's variance, which is added back."""
    # Shifting first makes a constant's variance exactly 0.
    shifted = values - values[0, 0]
    mean = weighted_mean(weights, shifted)
    variance = weighted_mean(weights, (shifted - mean[0]) ** 2)
    return mean.at[0].add(values[0, 0]), variance.at[0].add(jnp.sum(mean[1:] ** 2))


def stderr(estimate: Estimate) -> Array:
    """The standard error."""
    return jnp.sqrt(jnp.sum(estimate[..., 1:] ** 2, axis=-1))


def allow(estimate: Estimate, bias: Array, odd: Bool[Array, "..."] | bool = False) -> Estimate:
    """Widen the error by a possible bias. Subsets of odd and of even size use different slots, so that the allowances
    at the two ends of a term cannot cancel."""
    return estimate.at[..., -2].add(jnp.where(odd, 0, bias)).at[..., -1].add(jnp.where(odd, bias, 0))


def beyond_noise(value: Array, error: Array) -> Array:
    """The value where it is three errors above zero or more, and 0 where it is within two."""
    return value * jnp.clip(value / jnp.maximum(error, jnp.finfo(value.dtype).tiny ** 0.5) - 2, 0, 1)
