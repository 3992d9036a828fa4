"""Whitening of a covariance that may be singular."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .arrays import matmul


def negligible(dtype: Any, size: int = 0) -> float:
    """The fraction of a variance below which what is left of it is rounding error, after `size` unpivoted steps."""
    return 2 * (size + 2) * float(jnp.finfo(dtype).eps)


def factorise(covariance: Float[Array, "d d"]) -> tuple[Array, Array]:
    """L and W, for which the variables are L z and z = W V, with z independent standard normals or zeros."""
    return whiten(covariance, jnp.diagonal(covariance), negligible(covariance.dtype))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def whiten(covariance: Float[Array, "d d"], variances: Float[Array, "d"], floor: float) -> tuple[Array, Array]:
    """C W' and W, where W C W' is diagonal, with a one for each independent direction of C and zeros after.

    This is Cholesky's algorithm with diagonal pivoting. A direction counts while it keeps more than `floor` of its
    entry of `variances`, so units play no part. Derivatives are right only for results that a rotation of W's rows
    leaves alone, as it does every term.
    """
    size = len(covariance)
    scale = jnp.where(variances > 0, jax.lax.rsqrt(variances), 0)
    correlation = scale[:, None] * covariance * scale[None]

    def step(row: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        factor, inverse, left = state
        pivot = jnp.argmax(left)
        chosen, loadings = jnp.arange(size) == pivot, factor[:, pivot]
        root = jnp.where(left[pivot] > floor, jax.lax.rsqrt(left[pivot]), 0)
        column = (correlation[pivot] - matmul(loadings, factor)) * root
        weights = (chosen.astype(root.dtype) - matmul(loadings, inverse)) * root
        return factor.at[row].set(column), inverse.at[row].set(weights), jnp.where(chosen, 0, left - column**2)

    empty = jnp.zeros_like(covariance)
    factor, inverse, _ = jax.lax.fori_loop(0, size, step, (empty, empty, jnp.diagonal(correlation)))
    return factor.T * jnp.sqrt(variances)[:, None], inverse * scale[None]


@whiten.defjvp
def _whiten_jvp(floor: float, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    factor, white = whiten(primals[0], primals[1], floor)
    moved = matmul(tangents[0], white.T)
    half = matmul(white, moved) / 2
    return (factor, white), (moved - matmul(factor, half.T), -matmul(half, white))
