"""Every term of a Gaussian whose variables are scalars.

T(i | S) = Cov(V_i, Y | S)^2 / Var(V_i | S), which subtracts no two variances of the prediction. The variables are
taken in turn, and each step doubles the subsets: they either skip the variable or condition on it. A step keeps

    core        the covariance of the variables still to come and Y, for every subset of those passed;
    rows        each passed variable's covariance with those, for the subsets that skip it;
    variances   its own variance, for the same subsets.

So the program's size is linear in K. The last step's halves stay apart, which lets XLA fuse them into the division.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .arrays import namespace
from .lanes import batch_last
from .semidefinite import is_covariance
from .subsets import spread
from .unrolled import apart, elementwise, together
from .whiten import negligible

_MOST_UNROLLED = 7  # variables


def scalar_terms(covariance: Float[Array, "k+1 k+1"], slack: float) -> tuple[Array, Array, Array, tuple[Array, ...]]:
    """Whether this `is_covariance`, the total, the residual, and the terms.

    The terms come in three parts: those of the variables before the last, not given the last; the same, given it; and
    the last variable's own. Within a part they run by variable, and then by subset.
    """

    k = len(covariance) - 1

    def lanes(unroll: bool, matrix: Array) -> Any:
        entries = apart(matrix) if unroll else _symmetric(matrix)
        return is_covariance(matrix, slack), matrix[-1, -1], *together(_terms(entries, negligible(matrix.dtype, k)))

    return batch_last(partial(lanes, False), unrolled=partial(lanes, True) if k <= _MOST_UNROLLED else None)(covariance)


@jax.custom_jvp
def _symmetric(matrix: Array) -> Array:
    """Only the upper triangle is read, but both triangles should share the derivative."""
    return matrix


_symmetric.defjvp(lambda primals, tangents: (_symmetric(*primals), (tangents[0] + tangents[0].swapaxes(0, 1)) / 2))


@elementwise
def _over(value: Array | float, variance: Array, floor: Array) -> Array:
    """Division by a conditional variance, which gives zero for a variable that the known ones determine."""
    return value / jnp.where(variance > floor, variance, jnp.inf)


def _skipping(values: Array, passed: int) -> Array:
    """From values by subset, those of the subsets that skip each passed variable: (..., passed, subsets / 2, lanes)."""
    xp = namespace(values)
    subsets = spread(xp.arange(2 ** (passed - 1))[None], xp.arange(passed)[:, None])
    return values.at[..., subsets, :].get(mode="promise_in_bounds") if xp is jnp else values[..., subsets, :]


@elementwise
def _non_negative(value: Array) -> Array:
    return jnp.where(value < 0, 0, value)


def _terms(covariance: Float[Any, "k+1 k+1 lanes"], rounding: float) -> tuple[Array, tuple[Array, ...]]:
    k, lanes, xp = len(covariance) - 1, covariance.shape[-1], namespace(covariance)
    floors = rounding * xp.stack([covariance[i, i] for i in range(k)])[:, None]
    core, left = covariance[:k, :, None], covariance[k, k]
    halves: list[tuple[Array, Array]] = []
    variances = rows = covariance  # no variable is passed yet
    for step in range(k):
        pivot = core[0]
        inverse = _over(1, pivot[0], floors[step])
        gains = pivot[1:] * inverse[None]
        own = pivot[-1] * gains[-1]
        left = left - own[-1]
        if step == 0:
            variances, rows = pivot[:1], pivot[1:, None]
        else:
            lowered = variances - rows[0] * (rows[0] * _skipping(inverse, step))
            halves = [(variances, rows[1:]), (lowered, rows[1:] - rows[:1] * _skipping(gains, step))]
            variances, rows = (xp.concatenate(pair, axis=-2) for pair in zip(*halves))
            variances, rows = xp.concatenate([variances, pivot[:1]]), xp.concatenate([rows, pivot[1:, None]], axis=1)
        core = xp.concatenate([core[1:, 1:], core[1:, 1:] - gains[:-1, None] * pivot[None, 1:]], axis=-2)
    earlier = (rows[0] * _over(rows[0], variances, floors[:-1]) for variances, rows in halves)
    return _non_negative(left), tuple(part.reshape(-1, lanes) for part in (*earlier, own))
