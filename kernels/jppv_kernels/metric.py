"""Coordinates in which a posterior is easy to sample."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .arrays import matmul
from .ratios import average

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


def log_mass_bounds(
    positions: Float[Array, "n d"], gradients: Float[Array, "n d"], log_densities: Float[Array, "n"], root: Array
) -> tuple[Array, Array]:
    """On the mass of the mode that a chain is in, up to a constant: its mean log density plus its entropy.

    In any coordinates the entropy is at most that of independent normals with the draws' spreads, and at least that
    with the inverse spreads of the gradients. A chain that has not crossed its mode has the two the other way round,
    and then the geometric mean that `fit_root` uses is nearer.
    """
    offsets = positions - positions.mean(axis=0, keepdims=True)
    white = jnp.linalg.solve(root, offsets.T).T if root.ndim == 2 else offsets / root[None]
    scores = matmul(gradients, root) if root.ndim == 2 else gradients * root[None]
    tiny = jnp.finfo(positions.dtype).tiny
    changes = scores - scores.mean(axis=0, keepdims=True)
    spreads, slopes, bends = (jnp.log(jnp.mean(x**2, axis=0) + tiny) / 2 for x in (white, scores, changes))
    inverses = jnp.where(slopes > jnp.log(tiny) / 4, -slopes, spreads)  # along a flat density, the draws decide
    least = jnp.minimum(inverses, jnp.minimum((spreads - bends) / 2, spreads + 3))
    return log_densities.mean() + least.sum(), log_densities.mean() + jnp.maximum(spreads, inverses).sum()


def to_centred(u: Array, location: Array, scale: Array, centring: Array) -> Array:
    """A location-scale variable from its partly centred form: itself at 1, and a standard variate at 0."""
    return jnp.where(centring == 1, u, location + scale ** (1 - centring) * (u - centring * location))


def to_walk(u: Array, scale: Array, centring: Array) -> Array:
    """A random walk along the last axis, each of whose points is given as itself (1) or by its standard step (0)."""
    sums = jnp.cumsum(jnp.where(centring == 1, 0, scale * u), axis=-1)
    last = jax.lax.cummax(jnp.where(centring == 1, jnp.arange(u.shape[-1]), -1), axis=u.ndim - 1)
    return sums + jnp.where(last < 0, 0, jnp.take_along_axis(u - sums, jnp.maximum(last, 0), axis=-1))


def from_centred(x: Array, location: Array, scale: Array, centring: Array) -> Array:
    """The inverse of `to_centred`."""
    return jnp.where(centring == 1, x, centring * location + (x - location) * scale ** (centring - 1))


def fit_centring(
    x: Float[Array, "n d"], location: Array, scale: Array, weights: Float[Array, "n"], chained: Array
) -> Array:
    """For each coordinate, the centring under which it is nearest to an independent normal.

    The family is that of Gorinova, Moore and Hoffman (2020). The loss is the Kullback-Leibler divergence. A
    `chained` coordinate, whose location is its own past, gets 0 or 1: between them an error could grow at every step.
    """
    weights = (weights / weights.sum())[:, None]

    def mean(values: Array) -> Array:
        return jnp.sum(jnp.where(weights > 0, weights * values, 0), axis=0, keepdims=True)

    def loss(centring: Array) -> Array:
        u = from_centred(x, location, scale, centring)
        return (jnp.log(mean((u - mean(u)) ** 2)) / 2 + (1 - centring) * (mean(jnp.log(scale)) + 1e-3))[0]

    choices = jnp.array(_CENTRINGS, x.dtype)
    losses = jnp.where(chained[None] & (choices % 1 > 0)[:, None], jnp.inf, jax.vmap(loss)(choices))
    return choices[jnp.argmin(jnp.nan_to_num(losses, nan=jnp.inf), axis=0)]
