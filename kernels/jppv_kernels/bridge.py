"""A normalising constant from posterior draws, by Meng and Wong's (1996) optimal bridge."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp
from jaxtyping import Float

from .estimate import Estimate, weighted_mean


def log_mass(posterior: Float[Array, "BLOCKS n"], proposed: Float[Array, "BLOCKS n"], weights: Array) -> Estimate:
    """From the log ratio of the unnormalised density to a proposal's, at the draws of each."""
    proposed = jnp.where(jnp.isnan(proposed), -jnp.inf, proposed)

    def step(_: int, log: Array) -> Array:
        above = logsumexp(jax.nn.log_sigmoid(proposed - log), b=weights)
        return log + above - logsumexp(jax.nn.log_sigmoid(log - posterior), b=weights)

    log = jax.lax.fori_loop(0, 50, step, jnp.sum(weights * posterior))
    above, below = (weighted_mean(weights, jax.nn.sigmoid(x)) for x in (proposed - log, log - posterior))
    return (above / above[0] - below / below[0]).at[0].set(log)
