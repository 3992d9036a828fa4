"""A prior on a positive scale, as a density over the whole real line.

The scale is low + 1 / (exp(-u) + 1 / (high - low)), so u is its logarithm except near a bound. Priors such as
Gamma(0.001, 0.001) put most of their mass on scales that no float can hold. Beyond two knots the log density is
therefore continued as a quadratic in u, which is exact for power-law and log-normal tails.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def reach(dtype: Any) -> float:
    """The logarithm of the greatest scale, in the problem's units, that is safe to square."""
    return 100.0 if jnp.finfo(dtype).bits == 64 else 25.0


class Tails(NamedTuple):
    """The two knots, lower first, and the log density's outward slope and curvature at each."""

    knots: Float[Array, "2"]
    slope: Float[Array, "2"]
    curvature: Float[Array, "2"]


class ScalePrior(NamedTuple):
    """A log density on (low, high), to be read in multiples of `unit`. `log_prob` must be a pytree."""

    log_prob: Callable[[Array], Array]
    low: Array
    high: Array | None  # None where the support has no upper bound; it may also be infinite
    unit: Array

    def _room(self) -> Array:
        """One over the support's length."""
        return jnp.zeros_like(self.unit) if self.high is None else self.unit / (self.high - self.low)

    def _log_excess(self, u: Array) -> Array:
        """The logarithm of scale - low."""
        if self.high is None:
            return u
        room = self._room()
        return jnp.where(room > 0, -jnp.logaddexp(-u, jnp.log(jnp.where(room > 0, room, 1))), u)

    def scale(self, u: Array) -> tuple[Array, Array]:
        """The scale, capped at exp(`reach`), and the logarithm of the factor that the cap took off."""
        log, cap = self._log_excess(u), reach(u.dtype)
        return self.low / self.unit + jnp.exp(jnp.minimum(log, cap)), jnp.maximum(log - cap, 0)

    def _inside(self, u: Array) -> Array:
        log = self._log_excess(u)
        return self.log_prob(self.low + self.unit * jnp.exp(log)).astype(u.dtype) + 2 * log - u

    def features(self, means: Array, variances: Array) -> tuple[Array, Array]:
        """Where narrow distributions with these moments lie in u, and their widths there."""
        excess = (means - self.low) / self.unit
        spare = 1 - excess * self._room()
        return jnp.log(excess / spare), jnp.sqrt(variances) / (self.unit * excess * spare)

    def knots(self) -> Float[Array, "2"]:
        """The range of u over which the scale can be told from its bounds."""
        cap, margin = reach(self.unit.dtype), float(jnp.finfo(self.unit.dtype).eps) ** 0.5
        upper = jnp.minimum(-jnp.log(self._room() * margin), cap)
        return jnp.stack([jnp.minimum(jnp.maximum(jnp.log(self.low / self.unit * margin), -cap), upper - 4), upper])

    def tails(self, knots: Float[Array, "2"]) -> Tails:
        """The continuation from these knots."""
        inward = jnp.array([[0, 0], [1, -1], [2, -2]], knots.dtype)
        edge, near, far = self._inside(knots[None] + inward)
        curvature = edge - 2 * near + far
        noise = 64 * float(jnp.finfo(knots.dtype).eps) * (abs(edge) + abs(knots))
        curvature = jnp.where(curvature < -noise, curvature, 0)
        slope = edge - near + curvature / 2
        return Tails(knots, jnp.where(jnp.isfinite(slope), slope, -1), jnp.where(jnp.isfinite(slope), curvature, -1))

    def log_density(self, u: Array, tails: Tails) -> Array:
        """The log density of u, up to a constant."""
        (lower, upper), value = tails.knots, jnp.zeros_like(u)
        for side, beyond in enumerate([jnp.maximum(lower - u, 0), jnp.maximum(u - upper, 0)]):
            value += beyond * (tails.slope[side] + beyond * tails.curvature[side] / 2)
        return self._inside(jnp.where(u < lower, lower, jnp.where(u > upper, upper, u))) + value

    def diverges(self, tails: Tails, power: Array) -> Array:
        """Whether scale^power has an infinite mean."""
        slack = float(jnp.finfo(self.unit.dtype).eps) ** 0.5
        return (self._room() == 0) & (tails.curvature[1] == 0) & (tails.slope[1] + power > -slack)
