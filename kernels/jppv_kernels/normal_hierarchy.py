"""A chain of normal levels above normal data.

The posterior is a Markov chain, so of the known levels only the one nearest the data matters. With levels numbered
from the data upward, and j that level (K if none is known), T(i | S) is zero for i > j and for i < j it is

    (slope of the prediction on level i)^2 * Var(level i | level j, data).
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from .ratios import posterior_mean, posterior_variance, prior_weight

# Up to this depth each term is an array of its own, so that a sweep computes it along only the axes that it
# depends on. Deeper chains go through one vectorised formula, to keep compilation short.
SEPARATE = 4


def square(sd: Array) -> Array:
    """A variance from a spread that may be infinite, with a zero derivative there."""
    return jnp.where(jnp.isinf(sd), jnp.inf, jnp.where(jnp.isinf(sd), 0, sd) ** 2)


def level_term(below: Array, between: Array, precision: Array) -> Array:
    """The term of a level with prior variance `between`, that the data see through a further variance `below`."""
    slope = prior_weight(below, precision)
    return slope * (slope * posterior_variance(between, posterior_variance(precision, below)))


def normal_hierarchy(
    level_sd: Sequence[Array], prior_mean: Array, noise_sd: Array, n: Array, ybar: Array
) -> tuple[Array, Array, Array, tuple[Array, ...]]:
    """The predictive mean, total and residual, and the terms for i < j <= K in the order of j (j - 1) / 2 + i."""
    depth, residual = len(level_sd), noise_sd**2
    precision = n / residual
    variances = [square(sd) for sd in level_sd]
    pairs = [(i, j) for j in range(1, depth + 1) for i in range(j)]
    if depth <= SEPARATE:

        def span(i: int, j: int) -> Array:
            return sum(variances[i + 1 : j], variances[i])

        whole = span(0, depth)
        terms = [
            level_term(span(0, i), span(i, j), precision) if i else posterior_variance(span(0, j), precision)
            for i, j in pairs
        ]
        parts = tuple(term[None] for term in terms)
    else:
        # Each span is summed afresh: a difference of running sums would lose the small ones.
        level = jnp.arange(depth)
        spans = jnp.cumsum(jnp.where(level[:, None] <= level[None], jnp.stack(variances)[None], 0), axis=1)
        lower, upper = jnp.array(pairs).T
        whole = spans[0, -1]
        parts = (level_term(jnp.where(lower > 0, spans[0, lower - 1], 0), spans[lower, upper - 1], precision),)
    total = residual + posterior_variance(whole, precision)
    return posterior_mean(prior_mean, whole, ybar, precision), total, residual, parts
