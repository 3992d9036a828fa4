"""Where a density of a few coordinates lies, by Newton's method from several starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .arrays import matmul

_STEPS = 200
_LENGTHS = (0, *(4.0**k for k in range(-6, 4)))
_REACH = 0.25  # of the differences that measure curvature, in standard deviations


class Modes(NamedTuple):
    """A normal approximation about the point that each start led to."""

    places: Float[Array, "starts d"]
    roots: Float[Array, "starts d d"]  # of their covariances
    shares: Float[Array, "starts"]  # of the whole mass; starts that met divide one mode's share
    peak: Array

    def moments(self) -> tuple[Array, Array]:
        """The mean and covariance of their mixture."""
        centre = matmul(self.shares, self.places)
        offsets = self.places - centre[None]
        each = matmul(self.roots, self.roots.mT) + offsets[:, :, None] * offsets[:, None]
        return centre, jnp.sum(self.shares[:, None, None] * each, axis=0)


def _climb(log_density: Callable[[Array], Array], start: Array) -> tuple[Array, ...]:
    size = len(start)
    stencil = jnp.asarray(np.concatenate([np.zeros((1, size)), np.eye(size), -np.eye(size)]) * _REACH, start.dtype)
    lengths = jnp.array(_LENGTHS, start.dtype)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, root, _, _ = state
        # Differences of gradients at the density's own scale see past a kink, and need no second derivative.
        gradients = matmul(jax.vmap(jax.grad(log_density))(x[None] + matmul(stencil, root.T)), root)
        curvature = (gradients[1 + size :] - gradients[1 : 1 + size]) / (2 * _REACH)
        finite = jnp.isfinite(gradients).all()
        values, vectors = jnp.linalg.eigh(jnp.where(finite, curvature, 100 * jnp.eye(size, dtype=x.dtype)))
        values = jnp.clip(abs(values), 0.02, 1e4)
        turn = vectors * jax.lax.rsqrt(values)[None]
        root, gradient = matmul(root, turn), matmul(jnp.where(jnp.isfinite(gradients[0]), gradients[0], 0), turn)
        trials = x[None] + lengths[:, None] * matmul(root, gradient)[None]
        heights = jnp.nan_to_num(jax.vmap(log_density)(trials), nan=-jnp.inf, posinf=-jnp.inf, neginf=-jnp.inf)
        best = jnp.argmax(heights)
        settled = finite & (heights[best] - heights[0] < 1e-3) & (abs(jnp.log(values)).max() < 0.7)
        return count + 1, trials[best], root, heights[best], settled | jnp.isneginf(heights[best])

    first: Any = (0, start, jnp.eye(size, dtype=start.dtype) / 4, jnp.zeros((), start.dtype), False)
    return jax.lax.while_loop(lambda state: (state[0] < _STEPS) & ~state[-1], step, first)[1:]


def find_modes(log_density: Callable[[Array], Array], starts: Float[Array, "starts d"]) -> Modes:
    """Climb from each start."""
    places, roots, heights, settled = jax.vmap(lambda start: _climb(log_density, start))(starts)
    # A start that is still climbing, or has come to rest on a far plateau, says nothing of the mass there.
    found = jnp.isfinite(heights) & (settled | (heights == heights.max())) & (heights > heights.max() - 30)
    places = jnp.where(found[:, None], places, 0)
    roots = jnp.where(found[:, None, None], roots, jnp.eye(starts.shape[1], dtype=starts.dtype)[None])
    apart = jnp.linalg.solve(roots, (places[None] - places[:, None]).mT)
    met = jnp.sum((jnp.sum(apart**2, axis=1) < 1) & found[None], axis=1).astype(starts.dtype)
    masses = jnp.where(found, heights + jnp.linalg.slogdet(roots)[1] - jnp.log(met), -jnp.inf)
    return Modes(places, roots, jax.nn.softmax(masses), heights.max())
