"""Moments of a density with one peak on an interval, however far into a tail that lies.

Each side of the peak has a double exponential rule in the distance from it. The weights are normalised among
themselves, so no distribution function is needed, and none can underflow.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .scale_prior import reach

_NODES = 72  # on each side
_KNEE = 2.5  # the logarithm of the distance, in scales, at which the spacing starts to grow
_UNSEEN = 1e-4  # the share of the variance at the outermost nodes past which it counts as infinite

Rule = tuple[Array, Array]  # nodes and log weights, along the first axis


def side(log_density: Callable[[Array], Array], peak: Any, scale: Any, end: Any, sign: int) -> Rule:
    """From a peak to an end that lies above it (1) or below (-1), if it does. The arguments broadcast."""
    peak, scale, end = jnp.broadcast_arrays(*(jnp.asarray(x, float) for x in (peak, scale, end)))
    t, step = np.linspace(np.arcsinh(-20 / _KNEE), np.arcsinh(reach(peak.dtype) / _KNEE), _NODES, retstep=True)
    u, du = (jnp.asarray(x * _KNEE, peak.dtype).reshape(-1, *(1,) * peak.ndim) for x in (np.sinh(t), np.cosh(t) * step))
    bounded = jnp.isfinite(end)
    length = sign * (jnp.where(bounded, end, peak) - peak)
    empty = bounded & (length <= 0)
    inverse = jnp.where(bounded, 1 / jnp.where(bounded & ~empty, length, 1), 0)
    scale = jax.lax.stop_gradient(1 / (1 / scale + inverse))
    distance = 1 / (jnp.exp(-u) + scale * inverse)
    x = peak + sign * scale * jnp.where(empty, 0, distance)
    log_weights = log_density(x) + jnp.log(scale * du) + 2 * jnp.log(distance) - u
    return x, jnp.where(empty, -jnp.inf, log_weights)


def rule(log_density: Callable[[Array], Array], peak: Any, scale: Any, low: Any, high: Any) -> Rule:
    """For a density on (low, high) that falls away from `peak` over about `scale`."""
    peak = jnp.clip(peak, low, high)
    return joined(side(log_density, peak, scale, low, -1), side(log_density, peak, scale, high, 1))


def joined(*rules: Rule) -> Rule:
    """The rule for the sum of their densities."""
    nodes, log_weights = zip(*rules)
    return jnp.concatenate(nodes), jnp.concatenate(log_weights)


def moments(nodes: Array, log_weights: Array) -> tuple[Array, Array]:
    """The mean and the variance."""
    roots = jnp.exp(jax.nn.log_softmax(log_weights, axis=0) / 2)
    mean = jnp.sum(roots * (roots * nodes), axis=0)
    parts = (roots * (nodes - mean)) ** 2
    variance = parts.sum(axis=0)
    return mean, jnp.where(parts[_NODES - 1 :: _NODES].sum(axis=0) > _UNSEEN * variance, jnp.inf, variance)
