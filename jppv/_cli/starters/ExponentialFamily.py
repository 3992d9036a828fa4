"""Poisson counts, whose log-partition function is exp."""

from typing import Any

import jax.numpy as jnp

import jppv


def family(y: Any, prior_sum: float, prior_count: float) -> jppv.Model:
    """Any JAX function of the natural parameter can be the `log_partition`."""
    return jppv.models.ExponentialFamily.from_data(
        y, log_partition=jnp.exp, prior_sum=prior_sum, prior_count=prior_count
    )
