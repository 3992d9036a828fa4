"""Coordinates for samplers and optimisers to start from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .density import Target
from .program import Role
from .visitor import Point


def candidates(target: Target, key: Array, count: int, role: Role) -> tuple[Point, Array, Any]:
    """Starting points with the centring 0, which spreads them as the prior is. Returns their traces too.

    A mixture has no location and scale to spread them by, so it is drawn from, and each component gets its share.
    A vague prior reaches where the density is not finite, so each start is the first of ever nearer ones that works.
    """
    program, tries, sites = target.program, 6, target.program.continuous(role)
    keys, size = jax.random.split(key), program.dimension(role)
    radii = 2 * 0.15 ** (jnp.arange(count)[:, None] % 2 + jnp.arange(tries))
    positions = radii[..., None] * jax.random.uniform(keys[0], (count, tries, size), minval=-1)

    def attempt(position: Array, key: Array) -> tuple[Point, Any]:
        live = {site.name: jnp.array(False) for site in sites if site.family.mixture and site.family.drawable}
        drawn = target.trace(Point(position, {}), jnp.zeros(size), key, live).point.cut(program, role)
        redrawn = np.array([site.name in live for site in sites for _ in range(site.size)], bool)
        point = Point(jnp.where(redrawn, drawn.position, position) if live else position, drawn.discrete)
        return point, target.trace(point, jnp.zeros(size)).light()

    points, traces = target.each(attempt, positions, jax.random.split(keys[1], (count, tries)), axes=2)
    works = jnp.isfinite(traces.log_density)
    # A start with no luck borrows another's.
    row = jnp.where(works.any(1), jnp.arange(count), jnp.argmax(works.any(1)))
    points, traces = jax.tree.map(lambda x: x[row, jnp.argmax(works[row], axis=1)], (points, traces))
    return points, jnp.zeros(size), traces
