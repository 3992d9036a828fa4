"""Draws of the summaries of data still to come, from the posterior predictive distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .ratios import average, posterior_mean, posterior_variance


def pooled(n: Array, ybar: Array, more: Array, total: Array) -> Array:
    """The mean once `more` observations with this total have joined the first n."""
    return jnp.where(more > 0, average(n * ybar + total, n + more), ybar)


def normal(
    key: Array, prior: tuple[Array, Array], noise: Array, n: Array, ybar: Array, more: Array
) -> tuple[Array, Array]:
    """All the observations' mean, and the new ones'. `prior` is mu's mean and variance, and `noise` a variance."""
    z = jax.random.normal(key, (2, *ybar.shape), ybar.dtype)
    mu = posterior_mean(*prior, ybar, n / noise) + jnp.sqrt(posterior_variance(prior[1], n / noise)) * z[0]
    new = mu + jnp.sqrt(average(noise, more)) * z[1]
    return pooled(n, ybar, more, more * new), new


def normal_with_spread(
    key: Array, prior: tuple[Array, Array], noise: Array, n: Array, ybar: Array, yvar: Array, more: Array
) -> dict[str, Array]:
    """As `normal`, with all the observations' variance."""
    keys = jax.random.split(key)
    mean, new = normal(keys[0], prior, noise, n, ybar, more)
    own = jnp.where(more > 1, 2 * noise * jax.random.gamma(keys[1], jnp.maximum(more - 1, 1e-9) / 2), 0)
    squares = n * yvar + own + average(n * more, n + more) * (new - ybar) ** 2
    return {"ybar": mean, "yvar": jnp.where(more > 0, average(squares, n + more), yvar)}


def counts(key: Array, mean: Array) -> Array:
    """A Poisson draw, as a float. JAX's sampler works in float32, so a large count is drawn as a normal."""
    exact = jax.random.poisson(key, jnp.minimum(mean, 1e4)).astype(mean.dtype)
    return jnp.where(mean < 1e4, exact, mean + jnp.sqrt(mean) * jax.random.normal(key, (), mean.dtype))


def thinned_poisson(key: Array, shape: Array, rate: Array, n: Array, ybar: Array, p: Array, more: Array) -> Array:
    """All the counts' mean."""
    keys = jax.random.split(key)
    events = jax.random.gamma(keys[0], shape + n * ybar) / (rate + p * n)
    return pooled(n, ybar, more, counts(keys[1], more * p * events))


def from_log_scale(key: Array, log_density: Callable[[Array], Array], centre: Array) -> Array:
    """A draw of a positive number whose logarithm has this density, from a grid that zooms in on it twice."""
    low, high = jnp.log(centre) - 25, jnp.log(centre) + 25
    for _ in range(3):
        grid = jnp.linspace(low, high, 512)
        logs = jnp.nan_to_num(jax.vmap(log_density)(grid), nan=-jnp.inf, neginf=-jnp.inf)
        matters = jnp.where(logs > logs.max() - 20, grid, jnp.nan)
        low, high = jnp.nanmin(matters) - (grid[1] - grid[0]), jnp.nanmax(matters) + (grid[1] - grid[0])
    return jnp.exp(jax.random.choice(key, grid, p=jax.nn.softmax(logs)))
