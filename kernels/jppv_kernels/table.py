"""Every term of a table of discrete variables.

T(i | S) is the weighted sum of squared differences between the means of the margin S + i and those of the margin S, so
no two variances are subtracted. Each axis gains one more slot, which holds the sum over that axis. The resulting cube
holds every margin, each summed from the next larger one, in a program whose size does not grow like 2^K.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .arrays import matmul, namespace
from .lanes import add_up, batch_last
from .ratios import average
from .unrolled import apart, elementwise, together

_MOST_UNROLLED = 256  # entries of the cube
_average = elementwise(average)


def table_terms(weights: Float[Array, "*cells"], mean: Array, variance: Array) -> tuple[Array, ...]:
    """The total weight, Y's mean, its variance and the residual; then each variable's terms by subset.

    `variance` is a table or one number. Where a weight is zero, the mean and variance may be anything. A negative
    weight makes the total weight NaN, and a negative variance the residual.
    """
    small = prod(levels + 1 for levels in weights.shape) <= _MOST_UNROLLED
    kernel = batch_last(partial(_table, False), partial(_table, True), _unrolled if small else None)
    mass, centre, explained, *terms = kernel(weights, mean)
    if variance.ndim:
        variance = jnp.where((weights > 0) & (variance < 0), jnp.nan, _known(weights, variance))
        variance = average(matmul(weights.ravel(), variance.ravel()), mass)
    return mass, centre, explained + variance, variance, *terms


def _unrolled(weights: Array, mean: Array) -> Any:
    return together(_table(False, apart(weights), apart(mean)))


@elementwise
def _nan_if_negative(weight: Array) -> Array:
    return jnp.where(weight < 0, jnp.nan, weight)


@elementwise
def _known(weights: Array, values: Array) -> Array:
    """A missing value counts as 0 where it has no weight, and spoils the result where it has."""
    return jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)


def _at(values: Array, axis: int, index: int | slice) -> Array:
    return values[(slice(None),) * axis + (index,)]


def _along(axis: int, summand: Callable[..., Array], *arrays: Array) -> Array:
    """The sum of `summand` over one axis. A short one is taken level by level, so that XLA stores no summand."""
    levels = arrays[0].shape[axis]
    if levels > 32:
        return summand(*arrays).sum(axis)
    slices = ([_at(x, axis, i % x.shape[axis]) for x in arrays] for i in range(levels))
    first, *rest = (summand(*level) for level in slices)
    return sum(rest, first)


def _total(summand: Callable[..., Array], *arrays: Array) -> Array:
    """The sum of `summand` over every axis but the lanes."""
    values = _along(0, summand, *arrays)
    while values.ndim > 1:
        values = add_up(values)
    return values


def _cube(values: Array) -> Array:
    xp = namespace(values)
    for axis in reversed(range(values.ndim - 1)):
        values = xp.concatenate([values, xp.expand_dims(add_up(values, axis), axis)], axis)
    return values


def _apart(values: Array, axis: int) -> tuple[Array, Array]:
    """The levels of an axis, and its extra slot."""
    return _at(values, axis, slice(-1)), _at(values, axis, slice(-1, None))


def _table(one_sided: bool, weights: Any, mean: Any) -> tuple[Array, ...]:
    k, xp = weights.ndim - 1, namespace(weights)
    mass = _total(_nan_if_negative, weights)
    centre = _average(_total(lambda weight, value: weight * _known(weight, value), weights, mean), mass)
    mean = _known(weights, mean) - centre[(None,) * k]
    margins, moments = _cube(weights), _cube(weights * mean)
    means = _average(moments, margins)
    squares = _cube(weights * mean * mean) if one_sided else moments
    terms = []
    for axis in range(k):
        (weight, outer), (inner_mean, outer_mean) = _apart(margins, axis), _apart(means, axis)
        parts = _along(axis, lambda w, inner, outer: w * (inner - outer) ** 2, weight, inner_mean, outer_mean)
        if one_sided:
            # Zero in value. It supplies the derivative for weight that enters an empty margin, whose mean it sets.
            entering = _apart(squares, axis)[0] - 2 * outer_mean * _apart(moments, axis)[0]
            parts += add_up(jnp.where((weight == 0) & (outer > 0), entering, 0), axis)
        for other in range(k - 1):
            levels, slot = _apart(parts, other)
            parts = xp.concatenate([slot, xp.expand_dims(add_up(levels, other), other)], other)
        # The first variable is a mask's lowest bit.
        terms.append(_average(parts.transpose(*reversed(range(k - 1)), k - 1).reshape(-1, len(mass)), mass[None]))
    # Along the variables' own order, each is given all those before it.
    return mass, centre, add_up(xp.stack([term[2**i - 1] for i, term in enumerate(terms)])), *terms
