"""Every term of a table of discrete variables.

Each axis gains one more slot, which holds the sum over that axis. The resulting cube holds every margin of the table,
each summed from the next larger one. T(i | S) is the weighted sum of squared differences between a margin's means
along axis i and their mean in that axis's extra slot, so no two variances are subtracted.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .lanes import add_up, batch_last
from .ratios import average


def table_terms(weights: Float[Array, "*cells"], mean: Array, variance: Array) -> tuple[Array, ...]:
    """The total weight, Y's mean, its variance and the residual; then for each variable its terms by subset.

    `variance` is a table or one number. Where a weight is zero, the mean and variance may be anything.
    """
    kernel = batch_last(partial(_table, False), derivative=partial(_table, True))
    return kernel(weights, mean, variance)


def _total(values: Array) -> Array:
    while values.ndim > 1:
        values = add_up(values)
    return values


def _cube(values: Array) -> Array:
    for axis in reversed(range(values.ndim - 1)):
        values = jnp.concatenate([values, jnp.expand_dims(add_up(values, axis), axis)], axis)
    return values


def _apart(values: Array, axis: int) -> tuple[Array, Array]:
    """The levels of an axis, and its extra slot."""
    return jax.lax.slice_in_dim(values, 0, -1, axis=axis), jax.lax.slice_in_dim(values, -1, None, axis=axis)


def _table(one_sided: bool, weights: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
    k = weights.ndim - 1
    # A missing value counts as 0 where it has no weight, and spoils the result where it has.
    mean = jnp.where((weights == 0) & ~jnp.isfinite(mean), 0, mean)
    mass = _total(weights)
    centre = average(_total(weights * mean), mass)
    if variance.ndim > 1:
        variance = jnp.where((weights == 0) & ~jnp.isfinite(variance), 0, variance)
        variance = average(_total(weights * jnp.where((variance < 0) & (weights > 0), jnp.nan, variance)), mass)
    mean -= jnp.expand_dims(centre, range(k))
    margins, moments = _cube(weights), _cube(weights * mean)
    means = average(moments, margins)
    squares = _cube(weights * mean * mean) if one_sided else moments

    terms = []
    for axis in range(k):
        (weight, outer), (inner_mean, outer_mean) = _apart(margins, axis), _apart(means, axis)
        parts = weight * (inner_mean - outer_mean) ** 2
        if one_sided:
            # Zero in value. It supplies the derivative for weight that enters an empty margin, whose mean it sets.
            entering = _apart(squares, axis)[0] - 2 * outer_mean * _apart(moments, axis)[0]
            parts += jnp.where((weight == 0) & (outer > 0), entering, 0)
        parts = add_up(parts, axis)
        for other in range(k - 1):
            levels, slot = _apart(parts, other)
            parts = jnp.concatenate([slot, jnp.expand_dims(add_up(levels, other), other)], other)
        # The first variable is a mask's lowest bit.
        parts = parts.transpose(*reversed(range(k - 1)), k - 1).reshape(-1, len(mass))
        terms.append(average(parts, mass[None]))
    # Along the variables' own order, each is given all those before it.
    return mass, centre, sum((term[2**i - 1] for i, term in enumerate(terms)), variance), variance, *terms
