"""Every term of a Gaussian whose variables are scalars.

T(i | S) = Cov(V_i, Y | S)^2 / Var(V_i | S), which subtracts no two variances of the prediction. The variables are
taken in turn, and each step doubles the subsets: they either skip the variable or condition on it. A step keeps

    core        the covariance of the variables still to come and Y, for every subset of those passed;
    rows        each passed variable's covariance with those, for the subsets that skip it;
    variances   its own variance, for the same subsets;
    leverage    for those to come and Y, about the sum of squared regression coefficients times variances, which is
                how many roundings of the covariance reach their conditional variances.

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


def scalar_terms(
    covariance: Float[Array, "k+1 k+1"], slack: float, most: float
) -> tuple[Array, Array, Array, tuple[Array, ...]]:
    """Whether this `is_covariance` and rounding moves no v(S) by more than the share `most` of the explained variance;
    the total; the residual; and the terms.

    `slack` is the root of the entries' precision.
    The terms come in three parts: those of the variables before the last, not given the last; the same, given it; and
    the last variable's own. Within a part they run by variable, and then by subset.
    """

    k = len(covariance) - 1

    def lanes(unroll: bool, matrix: Array) -> Any:
        def run() -> Any:
            return together(_terms(apart(matrix) if unroll else _symmetric(matrix), negligible(matrix.dtype, k)))

        def doubt(found: Any) -> Array:
            _, explained, leverage, *_ = found
            return 4 * slack**2 * leverage > most * explained

        residual, _, _, determinant, terms = found = run()
        # No leverage is great unless the correlations' determinant is small, so a CPU seldom has to work it out.
        clear = determinant > 400 * slack**2 / most
        doubtful = doubt(found) if unroll else jax.lax.cond(clear.all(), lambda: ~clear, lambda: doubt(run()))
        return is_covariance(matrix, slack) & ~doubtful, matrix[-1, -1], residual, terms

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
def _inverse_size(variance: Array, floor: Array) -> Array:
    """Unlike `_over`, this lets a variable that was dropped show that it should not have been."""
    return _over(1, jnp.maximum(abs(variance), floor), 0)


@elementwise
def _non_negative(value: Array) -> Array:
    return jnp.where(value < 0, 0, value)


def _greatest(values: Array) -> Array:
    """Over a first axis whose length is a power of 2. XLA's own reduction is slow across so short an axis."""
    while half := len(values) // 2:
        values = elementwise(jnp.maximum)(values[:half], values[half:])
    return values[0]


def _terms(covariance: Float[Any, "k+1 k+1 lanes"], rounding: float) -> tuple[Any, ...]:
    """The residual, the explained variance, Y's greatest leverage, the correlations' determinant, and the terms."""
    k, lanes, xp = len(covariance) - 1, covariance.shape[-1], namespace(covariance)
    diagonal = xp.stack([covariance[i, i] for i in range(k)])[:, None]
    floors, leverage = rounding * diagonal, xp.concatenate([diagonal, 0 * diagonal[:1]])
    core, explained = covariance[:k, :, None], 0 * covariance[k, k]
    determinant = 1 + explained
    halves: list[tuple[Array, Array]] = []
    variances = rows = covariance  # no variable is passed yet
    for step in range(k):
        pivot = core[0]
        inverse = _over(1, pivot[0], floors[step])
        gains = pivot[1:] * inverse[None]
        own = pivot[-1] * gains[-1]
        explained, determinant = explained + own[-1], determinant * _over(abs(pivot[0, -1]), diagonal[step, 0], 0)
        raised = leverage[1:] + (pivot[1:] * _inverse_size(pivot[0], floors[step])[None]) ** 2 * leverage[:1]
        leverage = xp.concatenate([leverage[1:], raised], axis=-2)
        if step == 0:
            variances, rows = pivot[:1], pivot[1:, None]
        else:
            lowered = variances - rows[0] * (rows[0] * _skipping(inverse, step))
            halves = [(variances, rows[1:]), (lowered, rows[1:] - rows[:1] * _skipping(gains, step))]
            variances, rows = (xp.concatenate(pair, axis=-2) for pair in zip(*halves))
            variances, rows = xp.concatenate([variances, pivot[:1]]), xp.concatenate([rows, pivot[1:, None]], axis=1)
        core = xp.concatenate([core[1:, 1:], core[1:, 1:] - gains[:-1, None] * pivot[None, 1:]], axis=-2)
    earlier = (rows[0] * _over(rows[0], variances, floors[:-1]) for variances, rows in halves)
    terms = tuple(part.reshape(-1, lanes) for part in (*earlier, own))
    return _non_negative(covariance[k, k] - explained), explained, _greatest(raised[0]), determinant, terms
