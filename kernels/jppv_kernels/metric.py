"""Coordinates in which a posterior is easy to sample."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .ratios import average
from .whiten import matmul

MAX_DENSE = 200  # coordinates; beyond these the metric is diagonal
_CENTRINGS = (1, 0.75, 0.5, 0.25, 0)


def stretch(root: Array, z: Array) -> Array:
    """`root @ z`, for a root that is a matrix or the vector of its diagonal."""
    return matmul(root, z) if root.ndim == 2 else root * z


def identity(size: int, dtype: jnp.dtype) -> Array:
    """The root of the unit metric."""
    return jnp.eye(size, dtype=dtype) if size <= MAX_DENSE else jnp.ones(size, dtype)


def fit_root(
    positions: Float[Array, "n d"],
    gradients: Float[Array, "n d"],
    weights: Float[Array, "n"],
    free: Array | None = None,
) -> Array:
    """A root of the geometric mean of the draws' covariance and the inverse of their gradients'.

    For a normal density that is its covariance exactly, even from draws that have not yet reached it (Seyboldt, Carlson
    and Carpenter's choice for nutpie). A coordinate that does not vary, or has no gradient, gets the scale 1.
    The root mixes the `free` coordinates with no others.
    """
    weights = jnp.where(jnp.isfinite(positions + gradients).all(axis=1), weights, 0)
    weights = average(weights, weights.sum())[:, None]
    x, g = (jnp.where(weights > 0, values, 0) for values in (positions, gradients))
    x, g = ((values - jnp.sum(weights * values, axis=0, keepdims=True)) * jnp.sqrt(weights) for values in (x, g))
    spreads = [jnp.sqrt(jnp.sum(values**2, axis=0)) for values in (x, g)]
    scale = jnp.sqrt(average(*spreads))
    # A flat density has no gradient to speak of, and then the draws alone give the scale.
    scale = jnp.where(spreads[1] > 0, scale, spreads[0])
    scale = jnp.where((scale > 0) & jnp.isfinite(scale), scale, 1)
    if len(scale) > MAX_DENSE:
        return scale

    def covariance(values: Array) -> Array:
        found = matmul(values.T, values)
        # Few draws span few directions, and in the others both matrices fall back on their diagonals.
        shrinkage = jnp.minimum((len(scale) * jnp.sum(weights**2)) ** 2 / 4, 1) + 1e-7
        return found + jnp.diag(shrinkage * jnp.diagonal(found) + 1e-12)

    values, vectors = jnp.linalg.eigh(covariance(g * scale[None]))
    half = vectors * jnp.sqrt(jnp.maximum(values, 1e-12))[None]
    inner, turn = jnp.linalg.eigh(matmul(matmul(half.T, covariance(x / scale[None])), half))
    root = matmul(half / jnp.maximum(values, 1e-12)[None], turn * jnp.maximum(inner, 1e-24)[None] ** 0.25)
    if free is not None:
        identity = jnp.eye(len(free), dtype=root.dtype)
        root = jnp.linalg.cholesky(jnp.where(free[:, None] & free[None], matmul(root, root.T), identity))
    return scale[:, None] * jnp.where(jnp.isfinite(root).all(), root, jnp.eye(len(scale), dtype=root.dtype))


def to_centred(u: Array, location: Array, scale: Array, centring: Array) -> Array:
    """A location-scale variable from its partly centred form: itself at 1, and a standard variate at 0."""
    return jnp.where(centring == 1, u, location + scale ** (1 - centring) * (u - centring * location))


def from_centred(x: Array, location: Array, scale: Array, centring: Array) -> Array:
    """The inverse of `to_centred`."""
    return jnp.where(centring == 1, x, centring * location + (x - location) * scale ** (centring - 1))


def fit_centring(x: Float[Array, "n d"], location: Array, scale: Array, weights: Float[Array, "n"]) -> Array:
    """For each coordinate, the centring under which it is nearest to an independent normal.

    The family is that of Gorinova, Moore and Hoffman (2020). The loss is the Kullback-Leibler divergence.
    """
    weights = (weights / weights.sum())[:, None]

    def mean(values: Array) -> Array:
        return jnp.sum(jnp.where(weights > 0, weights * values, 0), axis=0, keepdims=True)

    def loss(centring: Array) -> Array:
        u = from_centred(x, location, scale, centring)
        return (jnp.log(mean((u - mean(u)) ** 2)) / 2 + (1 - centring) * (mean(jnp.log(scale)) + 1e-3))[0]

    choices = jnp.array(_CENTRINGS, x.dtype)
    return choices[jnp.argmin(jnp.nan_to_num(jax.vmap(loss)(choices), nan=jnp.inf), axis=0)]
