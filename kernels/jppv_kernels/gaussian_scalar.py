"""Every term of a Gaussian whose variables are scalars.

T(i | S) = Cov(V_i, Y | S)^2 / Var(V_i | S), which subtracts no two variances of the prediction. The variables are
taken in turn, and each step doubles the subsets: they either skip the variable or condition on it. A step keeps

    core    the covariance of the variables still to come and Y, for every subset of those passed;
    rows    for each variable passed, its variance and its covariance with those, for the subsets that skip it.

The last few steps branch in Python instead of doubling an array, so that XLA fuses them into the final division and
never stores their state, which would be most of the memory traffic. The program's size is linear in K.
"""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .lanes import batch_last
from .subsets import spread
from .whiten import negligible

_VARIANCE = -1  # where a passed variable's own variance stands among its covariances


def tail_length(k: int) -> int:
    """How many of the last variables branch in Python."""
    return k if k <= 4 else 2


def _inverse(variance: Array, floor: Array) -> Array:
    """One over a conditional variance, and zero for a variable that the known ones determine."""
    return jnp.where(variance > floor, 1 / jnp.where(variance > floor, variance, 1), 0)


def _term(covariance: Array, variance: Array, floor: Array) -> Array:
    return covariance * (covariance / jnp.where(variance > floor, variance, jnp.inf))


def _skipping(values: Array, passed: int) -> Array:
    """From values by subset, those of the subsets that skip each passed variable: (..., passed, subsets / 2, lanes)."""
    subsets = spread(jnp.arange(2 ** (passed - 1))[None], jnp.arange(passed)[:, None])
    return values.at[..., subsets, :].get(mode="promise_in_bounds")


def _double(skipped: Array, change: Array) -> Array:
    return jnp.concatenate([skipped, skipped - change], axis=-2)


@batch_last
def scalar_terms(covariance: Float[Array, "k+1 k+1 lanes"]) -> tuple[Array, ...]:
    """The terms, in parts. With t = `tail_length(k)` and h = k - t, they run through

    1. the subsets of the tail; within each, the h head variables; within each, the subsets of the other head ones;
    2. the t tail variables; within each, the subsets of all the others.
    """
    k, lanes = len(covariance) - 1, covariance.shape[-1]
    head = k - tail_length(k)
    floors = [negligible(covariance.dtype, k) * covariance[i, i] for i in range(k)]

    core = covariance[:k, :, None]
    for step in range(head):
        pivot = core[0]
        inverse = _inverse(pivot[0], floors[step][None])
        gains = pivot[1:] * inverse[None]
        if step == 0:
            variances, rows = pivot[:1], pivot[1:, None]
        else:
            variances = _double(variances, rows[0] * (rows[0] * _skipping(inverse, step)))
            rows = _double(rows[1:], rows[:1] * _skipping(gains, step))
            variances, rows = jnp.concatenate([variances, pivot[:1]]), jnp.concatenate([rows, pivot[1:, None]], axis=1)
        core = _double(core[1:, 1:], gains[:-1, None] * pivot[None, 1:])

    def branch(
        given: int, core: dict[tuple[int, int], Array], rows: dict[int, Array]
    ) -> Iterator[tuple[tuple[int, int], Array]]:
        rest = [i for i in range(head, k) if not given >> i & 1]
        if head:
            yield (0, given), _term(rows[k], rows[_VARIANCE], jnp.stack(floors[:head])[:, None])
        for i in rest:
            yield (i + 1, given), _term(core[i, k], core[i, i], floors[i][None])
        for p in (i for i in rest if 1 << i > given):
            others = [i for i in (*rest, k) if i != p]
            inverse = _inverse(core[p, p], floors[p][None])
            pivot = {i: core[min(i, p), max(i, p)] for i in others}
            gains = {i: pivot[i] * inverse for i in others}
            next_core = {(a, b): core[a, b] - pivot[a] * gains[b] for a in others[:-1] for b in others if a <= b}
            next_rows = {i: rows[i] - rows[p] * _skipping(gains[i], head) for i in others if head and i > p}
            if head:
                next_rows[_VARIANCE] = rows[_VARIANCE] - rows[p] * (rows[p] * _skipping(inverse, head))
            yield from branch(given | 1 << p, next_core, next_rows)

    entries = {(a, b): core[a - head, b - head] for a in range(head, k) for b in range(a, k + 1)}
    passed = {_VARIANCE: variances, **dict(enumerate(rows, head))} if head else {}
    parts = dict(branch(0, entries, passed))
    return tuple(parts[key].reshape(-1, lanes) for key in sorted(parts))
