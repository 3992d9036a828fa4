"""A weighted average of models that sit in the cells of a table."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .ratios import average
from .subsets import squeeze
from .table import table_terms


def model_average(
    levels: tuple[int, ...],
    places: tuple[np.ndarray, ...],
    prior: Float[Array, "models"],
    log_evidence: Float[Array, "models"],
    mean: Float[Array, "models"],
    residual: Float[Array, "models"],
    explained: Float[Array, "models"],
) -> tuple[Array, ...]:
    """The log evidence, mean, total and residual; each factor's terms; and the terms of the models' own parameters."""
    peak = jax.lax.stop_gradient(jnp.where(prior > 0, log_evidence, -jnp.inf).max())
    # A model with no prior weight may have any evidence, which must not overflow.
    weights = prior * jnp.exp(jnp.minimum(log_evidence - peak, 50))
    weight_table, mean_table = (jnp.zeros(levels, x.dtype).at[places].set(x) for x in (weights, mean))
    mass, centre, between, _, *terms = table_terms(weight_table, mean_table, jnp.zeros_like(peak))

    def mixed(variance: Array) -> Array:
        # However small a weight has become, an infinite variance under it is still infinite.
        infinite = jnp.isinf(variance)
        finite = average(jnp.sum(weights * jnp.where(infinite, 0, variance)), mass)
        return jnp.where(jnp.any(infinite & (prior > 0)), jnp.inf, finite)

    # The parameters identify the model, so given S they explain what the other factors would, and then their own part.
    known, own = np.arange(2 ** len(levels)), mixed(explained)
    others = (jnp.where(known >> i & 1 == 1, 0, term[squeeze(known | (2**i - 1), i)]) for i, term in enumerate(terms))
    parameters = own + sum(others)
    noise = mixed(residual)
    return peak + jnp.log(mass / prior.sum()), centre, between + own + noise, noise, *terms, parameters
