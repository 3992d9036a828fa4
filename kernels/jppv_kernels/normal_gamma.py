"""The conjugate prior for a normal mean and precision."""

import jax.numpy as jnp
from jax import Array

from .ratios import pooled, posterior_mean, posterior_variance


def normal_gamma(
    mean: Array, count: Array, shape: Array, rate: Array, n: Array, ybar: Array, yvar: Array
) -> tuple[Array, ...]:
    """The predictive mean, total, residual and T(mu). Variances are infinite unless shape + n / 2 > 1."""
    finite = 2 * (shape - 1) + n > 0
    excess = jnp.where(finite, 2 * (shape - 1), 1)
    # E[1 / precision] = (2 rate + n yvar + conflict) / (2 shape - 2 + n)
    conflict = posterior_variance(n, 1 / count) * (ybar - mean) ** 2
    residual = pooled(2 * rate + conflict, excess, n, yvar, jnp.ones_like(n))
    term = residual / (count + n)
    variances = (jnp.where(finite, value, jnp.inf) for value in (residual + term, residual, term))
    return posterior_mean(mean, 1 / count, ybar, n), *variances
