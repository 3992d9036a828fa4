"""Where a search or a chain starts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .density import Point, Target
from .program import Role


def candidates(target: Target, key: Array, count: int, role: Role) -> tuple[Point, Array, Any]:
    """Starting points with the centring 0, which spreads them as the prior is. Returns their traces too.

    A vague prior reaches where the density is not finite, so each start is the first of ever nearer ones that works.
    """
    program, tries = target.program, 6
    keys, size = jax.random.split(key), program.dimension(role)
    radii = 2 * 0.15 ** (jnp.arange(count)[:, None] % 2 + jnp.arange(tries))
    positions = radii[..., None] * jax.random.uniform(keys[0], (count, tries, size), minval=-1)

    def attempt(position: Array, key: Array) -> tuple[Point, Any]:
        drawn = target.trace(Point(position, {}), jnp.zeros(size), key).point
        point = Point(position, drawn.cut(program, role).discrete)
        return point, target.trace(point, jnp.zeros(size)).light()

    points, traces = target.each(attempt, positions, jax.random.split(keys[1], (count, tries)), axes=2)
    works = jnp.isfinite(traces.log_density)
    # A start with no luck borrows another's.
    row = jnp.where(works.any(1), jnp.arange(count), jnp.argmax(works.any(1)))
    points, traces = jax.tree.map(lambda x: x[row, jnp.argmax(works[row], axis=1)], (points, traces))
    return points, jnp.zeros(size), traces
