"""Log marginal likelihoods of conjugate models. For counts, that of their sum, which keeps the numbers small."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from .ratios import prior_weight

LOG_2PI = 1.8378770664093453


def log_rising(x: Array, a: Array) -> Array:
    """log Gamma(x + a) - log Gamma(x), by Stirling's series where the two would cancel."""
    large = (x > 20) & (x + a > 20)
    z = jnp.where(large, x, 40 + abs(a))

    def correction(z: Array) -> Array:
        w = (1 / z) ** 2
        return (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w / 1680))) / z

    series = (z - 0.5) * jnp.log1p(a / z) + a * (jnp.log(z + a) - 1) + correction(z + a) - correction(z)
    return jnp.where(large, series, gammaln(x + a) - gammaln(x))


def poisson_sum(shape: Array, rate: Array, exposure: Array, total: Array) -> Array:
    """For a Poisson total with mean exposure * lambda, and a gamma prior on lambda."""
    seen = total * jnp.log1p(rate / jnp.where((total == 0) & (exposure == 0), 1, exposure))
    return log_rising(total + 1, shape - 1) - gammaln(shape) - shape * jnp.log1p(exposure / rate) - seen


def binomial_sum(alpha: Array, beta: Array, n: Array, ybar: Array) -> Array:
    """For the successes in n trials, under a beta prior."""
    counts = log_rising(n * ybar + 1, alpha - 1) + log_rising(n * (1 - ybar) + 1, beta - 1)
    return counts - log_rising(n + 1, alpha + beta - 1) + log_rising(beta, alpha) - gammaln(alpha)


def normal(mean: Array, variance: Array, noise_sd: Array, n: Array, ybar: Array, yvar: Array | None) -> Array:
    """For normal data about a normal mean. Without `yvar`, for their average alone, up to a term in n."""
    precision = n / noise_sd**2
    kept = prior_weight(variance, precision)
    located = (jnp.log(kept) - precision * kept * (ybar - mean) ** 2) / 2
    if yvar is None:
        return located - jnp.where(n > 0, jnp.log(noise_sd), 0)
    return located - n * (LOG_2PI / 2 + jnp.log(noise_sd)) - precision * yvar / 2


def gamma_precision(shape: Array, rate: Array, n: Array, squares: Array) -> Array:
    """For n normal residuals with this sum of squares, under a gamma prior on their precision."""
    spread = shape * jnp.log1p(squares / (2 * rate)) + n / 2 * (jnp.log(rate + squares / 2) + LOG_2PI)
    return log_rising(shape, n / 2) - spread


def normal_gamma(mean: Array, count: Array, shape: Array, rate: Array, n: Array, ybar: Array, yvar: Array) -> Array:
    """For normal data under the conjugate prior on mean and precision."""
    squares = n * (yvar + count / (count + n) * (ybar - mean) ** 2)
    return gamma_precision(shape, rate, n, squares) - jnp.log1p(n / count) / 2
