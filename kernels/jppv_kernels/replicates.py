"""v(S) for a table whose cells' means are estimated from a few replicates each.

Noise in the means adds to every v(S), by an amount that the pooled variance gives, as in an analysis of variance. The
errors are by the delta method. At noisy means that counts the noise's own square twice, which errs on the safe side.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .ratios import average

WAYS = 16  # deviations for the noise in the means. Further cells share them, with random signs


def _margins(values: Array) -> Array:
    """With one more slot along each axis, for the sum over it."""
    for axis in range(values.ndim):
        values = jnp.concatenate([values, values.sum(axis, keepdims=True)], axis)
    return values


def _by_subset(margins: Array) -> Array:
    """The sum over each subset's margin, by bit mask, less that of the empty one."""
    for axis in range(margins.ndim):
        levels, slot = jnp.split(margins, [margins.shape[axis] - 1], axis)
        margins = jnp.concatenate([slot, levels.sum(axis, keepdims=True)], axis)
    return (found := margins.T.ravel()) - found[0]


def monotone(v: Float[Array, "subsets"]) -> Array:
    """Not below 0, and never less than for a subset, by the least move of any entry."""
    floor = ceiling = jnp.maximum(v, 0)
    for bit in range(len(v).bit_length() - 1):
        floor = jax.lax.cummax(floor.reshape(-1, 2, 2**bit), 1).ravel()
        ceiling = jax.lax.cummin(ceiling.reshape(-1, 2, 2**bit), 1, reverse=True).ravel()
    return ((floor + ceiling) / 2).at[0].set(0)


def corrected(chances: Array, means: Array, counts: Array, scatters: Array) -> tuple[Array, Array]:
    """Y's mean, the pooled variance and then each v(S); and their deviations, shaped (ways, 2 + subsets).

    `chances` sum to 1. A cell has `counts` replicates, whose mean square about their mean is its scatter.
    """
    used = chances > 0
    means, counts, scatters = (jnp.where(used, x, fill) for x, fill in ((means, 0), (counts, 1), (scatters, 0)))
    freedom, masses = counts - 1, _margins(chances)
    pooled = jnp.sum(counts * scatters) / freedom.sum()
    own, seen = average(counts * scatters, freedom), jnp.where(freedom > 0, chances, 0)
    own = jnp.where(freedom > 0, own, average(jnp.sum(seen * own), seen.sum()))
    means -= (centre := jnp.sum(chances * means))

    def plain(means: Array) -> Array:
        v = _by_subset(average(_margins(chances * means) ** 2, masses))
        return jnp.concatenate([jnp.sum(chances * means)[None], jnp.zeros(1, v.dtype), v])

    def effect(variances: Array) -> Array:
        """Of these variances within the cells: on the residual, and on the correction."""
        bias = _by_subset(average(_margins(chances**2 * variances / counts), masses))
        return jnp.concatenate([jnp.zeros(1, bias.dtype), jnp.sum(chances * variances)[None], -bias])

    values, linear = jax.linearize(plain, means)
    unit = effect(jnp.ones_like(means))
    # A cell that is seen to vary more than the rest has a noisier mean.
    noise = jax.lax.stop_gradient(jnp.sqrt((pooled + freedom * jnp.maximum(own, pooled)) / counts**2))
    cells, ways = np.arange(means.size), min(means.size, WAYS)
    signs = np.random.default_rng(0).choice([-1, 1], means.size) * (cells % ways == np.arange(ways)[:, None])
    of_means = jax.vmap(lambda sign: linear(sign * noise))(jnp.asarray(signs.reshape(ways, *means.shape), means.dtype))
    # Where a margin has few levels, a difference that chance has hidden leaves the delta method nothing to go by.
    levels = _by_subset((masses > 0).astype(means.dtype))
    hidden = jnp.zeros_like(unit).at[2:].set(average(2**0.5 * pooled * unit[2:], levels))
    # If the cells' variances differ, the pooled one is not their mean. That shows as a gap between the two.
    gap = effect(own - pooled)
    # A cell with one replicate may be anywhere in the range of the others.
    variety = jnp.sqrt(jax.lax.stop_gradient(average(jnp.sum(seen * (own - pooled) ** 2), seen.sum())))
    unequal = [gap.at[1].set(0), jnp.zeros_like(gap).at[1].set(gap[1]), effect(jnp.where(freedom > 0, 0, variety))]
    spread = jax.lax.stop_gradient(
        jnp.sqrt(jnp.maximum(2 * pooled**2, jnp.sum(freedom * (own - pooled) ** 2) / freedom.sum()))
    )
    # From few degrees of freedom a variance may be far too small. Two errors reach the bound that it has with 95%
    # confidence, by Wilson and Hilferty's quantile of chi-squared.
    ninth = jax.lax.stop_gradient(2 / (9 * freedom.sum()))
    bound = jax.lax.stop_gradient(pooled) / jnp.maximum((1 - ninth - 1.645 * jnp.sqrt(ninth)) ** 3, 0.004)
    of_pooled = unit * jnp.maximum(spread * jax.lax.rsqrt(freedom.sum()), jax.lax.stop_gradient(bound - pooled) / 2)
    deviations = jnp.concatenate([of_means, jnp.stack([hidden, *unequal, of_pooled])])
    return (values + pooled * unit).at[0].add(centre), deviations
