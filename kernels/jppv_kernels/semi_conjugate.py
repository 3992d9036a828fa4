"""A normal mean and precision with independent priors.

Given the precision the mean is normal, which leaves one integral. Its variable is x, the logarithm of the precision
over its posterior mean for a mean known to be ybar.
"""

import jax
import jax.numpy as jnp
from jax import Array

from .evidence import gamma_precision
from .moments import Integrand, Moments, Scaled, moments


def _excess(x: Array) -> Array:
    """exp(x) - 1 - x."""
    small = abs(x) < 0.01
    return jnp.where(small, x * x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))), jnp.expm1(x) - x)


def _at(shape: Array, odds: Array, gap: Array, finite: Array, x: Array) -> Integrand:
    """In the prior's units, where the data have precision `odds * exp(x)` and lie `gap` from the prior's mean."""
    precision = odds * jnp.exp(x)
    kept = 1 / (1 + precision)
    moved = odds / (1 + odds) * jnp.expm1(x) * kept  # the data's weight, less its value at x = 0
    log_density = -shape * _excess(x) + (jnp.log(kept * (1 + odds)) - gap**2 * moved) / 2
    zero = jnp.zeros_like(x)
    noise = Scaled(jnp.where(finite, 1, zero), jnp.where(finite, -x, 0))
    return Integrand(log_density, Scaled(gap * moved, zero), (Scaled(kept, zero), noise))


def semi_conjugate(mean: Array, sd: Array, shape: Array, rate: Array, n: Array, ybar: Array, yvar: Array) -> Moments:
    """The log evidence, the predictive mean and T(precision); the extras are T(mu | precision) and the residual."""
    posterior_shape, posterior_rate = shape + n / 2, rate + n * yvar / 2
    odds, gap, finite = n * sd**2 * posterior_shape / posterior_rate, (ybar - mean) / sd, posterior_shape > 1
    at = jax.tree_util.Partial(_at, posterior_shape, odds, gap, finite)
    found = moments(at, 4 * (posterior_shape + 1), jnp.array([1, 0], odds.dtype), jnp.zeros_like(odds))
    learnt = odds / (1 + odds)
    # The gamma density of x, at 0.
    height = posterior_shape * (jnp.log(posterior_shape) - 1) - jax.scipy.special.gammaln(posterior_shape)
    located = -(jnp.log1p(odds) + gap**2 * learnt) / 2
    noise = jnp.where(finite, found.extras[1] * posterior_rate / posterior_shape, jnp.inf)
    return found._replace(
        log_mass=found.log_mass + height + located + gamma_precision(shape, rate, n, n * yvar),
        mean=learnt * ybar + mean / (1 + odds) + sd * found.mean,
        variance=sd**2 * found.variance,
        extras=jnp.stack([sd**2 * found.extras[0], noise]),
    )
