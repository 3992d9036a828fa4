"""The beta prior for a success probability."""

import jax
import jax.numpy as jnp
from jax import Array

from .ratios import Pair, split


@jax.custom_jvp
def _chances(alpha: Array, beta: Array, n: Array, ybar: Array) -> tuple[Array, Array]:
    size = alpha + beta + n
    return (alpha + n * ybar) / size, (beta + n * (1 - ybar)) / size


@_chances.defjvp
def _chances_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Pair, Pair]:
    # The quotient rule would cancel, as in `ratios`.
    (alpha, beta, n, ybar), (dalpha, dbeta, dn, dybar) = primals, tangents
    (p, q), size = _chances(*primals), alpha + beta + n
    by_n = (ybar * beta - (1 - ybar) * alpha) / size / size
    change = q / size * dalpha - p / size * dbeta + by_n * dn + n / size * dybar
    return (p, q), (change, -change)


def beta_binomial(alpha: Array, beta: Array, n: Array, ybar: Array, trials: Array) -> tuple[Array, ...]:
    """The mean, total, residual and T(p) for the successes in `trials` further trials."""
    p, q = _chances(alpha, beta, n, ybar)
    binomial, size = trials * p * q, alpha + beta + n
    known, unknown = split(size, jnp.ones_like(size))
    return trials * p, binomial * (1 + (trials - 1) * unknown), binomial * known, binomial * (trials * unknown)
