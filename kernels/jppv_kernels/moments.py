"""Posterior moments over one real parameter, by the adaptive quadrature of `line`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from .line import Total, halves, is_converged, locate, refine, start_blocks, tolerance_at

_BLOCK = 32
_LIMITS = (128,)


class Scaled(NamedTuple):
    """`value * exp(log_scale)`, so that a quantity may overflow where its density underflows."""

    value: Array
    log_scale: Array


class Integrand(NamedTuple):
    """At some nodes: the log density, the predictive mean, and positive quantities to average."""

    log_density: Array
    mean: Scaled
    extras: tuple[Scaled, ...]


class Moments(NamedTuple):
    """The density's log integral, the mean's own mean and variance, and the extras' means."""

    log_mass: Array
    mean: Array
    variance: Array
    extras: Array
    error: Array  # the gap to the rule with half the nodes, relative to each result
    converged: Array


def _integrate(problem: Any, blocks: Array, total: Total) -> tuple[tuple[Array, ...], Array]:
    at, span, peak, centre, explained = problem
    rule = span.rule(blocks[0] * _BLOCK)

    def block_sums(block: Array) -> Array:
        u, du = rule.nodes(_BLOCK, block)
        log_density, mean, extras = at(u)
        moved = mean.value - centre * jnp.exp(-mean.log_scale)
        powers = (Scaled(moved**power, power * mean.log_scale) for power in range(3))
        terms = [x.value * jnp.exp(log_density - peak + x.log_scale) * du for x in (*powers, *extras)]
        return halves(jnp.stack(terms, axis=1))

    sums = total(block_sums, 0)
    mass = sums[0, 0] + sums[1, 0]
    _, moved, square, *extras = (sums[0] + sums[1]) / mass
    size = square + jnp.sum(jnp.stack(extras) * explained)
    sizes = jnp.stack([jnp.ones_like(mass), jnp.sqrt(size), size, *extras])
    error = jnp.max(abs(sums[0] - sums[1]) / jnp.where(sizes > 0, sizes, 1)) / mass
    return (mass, centre + moved, jnp.maximum(square - moved**2, 0), jnp.stack(extras)), error[None]


def moments(at: Callable[[Array], Integrand], sharpness: Array, explained: Array, noise: Array) -> Moments:
    """Integrate `at`, a `jax.tree_util.Partial`, whose density lies somewhere near 0 on a scale of about 1.

    `sharpness` is as for `locate`. `explained` is 1 for each extra that adds to the explained variance, and otherwise
    0. `noise` is the rounding error in the log density, if that is more than its own size implies.
    """
    fixed = stop_gradient(at)

    def profile(u: Array) -> tuple[Array, Array]:
        log_density, mean, extras = fixed(u)
        # A quantity that is 0 throughout must not widen the search, so each is given a floor.
        tiny = float(jnp.finfo(u.dtype).tiny)
        square = Scaled(mean.value**2, 2 * mean.log_scale)
        logs = [jnp.log(jnp.maximum(x.value, tiny)) + x.log_scale for x in (square, *extras)]
        return jnp.stack([log_density, *(log_density + log for log in logs)]), mean.value

    survey = locate(profile, jnp.zeros_like(sharpness), stop_gradient(sharpness))
    peak = survey.logs[0].max()
    weights = jnp.exp(survey.logs[0] - peak)
    centre = jnp.sum(jnp.where(weights > 0, weights * survey.extra, 0)) / weights.sum()
    tolerance = jnp.maximum(tolerance_at(peak), stop_gradient(noise))
    problem = (at, survey.span, peak, centre, explained)
    (mass, *found), error = refine(_integrate, _LIMITS, problem, start_blocks(survey.span, _BLOCK)[None], tolerance)
    return Moments(peak + jnp.log(mass), *found, error, is_converged(survey, error, tolerance))  # type: ignore[call-arg]
