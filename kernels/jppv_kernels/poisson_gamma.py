"""The gamma prior for a Poisson rate."""

import jax.numpy as jnp
from jax import Array

from .ratios import pooled, posterior_variance, split


def thinned_poisson(shape: Array, rate: Array, n: Array, ybar: Array, p: Array) -> tuple[Array, Array]:
    """The posterior mean and variance of p * lambda, from n counts that each kept an event with probability p."""
    mean = pooled(shape, rate, n, ybar, p)
    return mean, mean * posterior_variance(p / rate, n)


def repeated_exposure(shape: Array, rate: Array, exposure: Array, count: Array) -> tuple[Array, Array]:
    """The posterior mean and variance of exposure * lambda, from one count over that exposure."""
    weight, _ = split(exposure, rate)
    return (shape + count) * weight, (shape + count) * jnp.square(weight)
