"""Refusing a derivative at fixed draws where it would miss a jump, as when an input is a threshold or a bound."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

_STEP = 0.01  # of the input: wide enough that some draws lie within it of a jump


def nan_if_jumps(values: Callable[[Array], Float[Array, "draws series"]], at: Array) -> Array:
    """Zero, whose derivative in `at` is NaN if a step in that makes a few draws' values leap on one side alone."""
    still = stop_gradient(at)
    step = _STEP * jnp.where(still == 0, 1, still)
    below, here, above = stop_gradient(jax.vmap(values)(jnp.stack([still - step, still, still + step])))
    down, up = (jnp.nan_to_num(abs(x - here), nan=0) for x in (below, above))
    leap, spread = jnp.maximum(down, up), jnp.nanstd(jnp.where(jnp.isfinite(here), here, jnp.nan), axis=0)
    share = jnp.mean((leap > 0.3 * spread[None]) & (jnp.minimum(down, up) < 0.01 * leap), axis=0, dtype=at.dtype)
    return _zero(at, jnp.where(jnp.any((share > 0) & (share < 0.2)), jnp.nan, 0).astype(at.dtype))


def nan_if_moved(x: Array) -> Array:
    """Zero, whose derivative is NaN in whatever `x` depends on."""
    x = jnp.nan_to_num(x)
    return 0 * jnp.sqrt(x - stop_gradient(x)).sum()


@jax.custom_jvp
def _zero(x: Array, slope: Array) -> Array:
    return jnp.zeros((), x.dtype)


@_zero.defjvp
def _zero_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    return _zero(*primals), tangents[0].sum() * primals[1]
