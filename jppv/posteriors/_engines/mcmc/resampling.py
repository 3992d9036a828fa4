"""Conditional resampling: what a regression misses, measured by chains that hold a subset fixed.

A joint draw is already a draw from its own conditional given V_S. Two short chains from it, with the momentum of S
masked, have averages a and b that are independent given V_S, so E[(a - g)(b - g)] = E[(m_S - g)^2] for any fit g.
That is small, so a few draws measure it, and an error in a or b enters only squared.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv.posteriors._numpyro import Point, Program, Role, Target, Trace, compiled, recentred
from jppv_kernels import metric
from .gibbs import gibbs
from .nuts import gradients

_SETTLE, _KEPT, _LAG = 4, 8, 4  # transitions


class Inner(NamedTuple):
    """For each subset that is held and each starting draw, with the axes (subset, block, start, ..., prediction)."""

    averages: Array  # of m along each of the two chains
    near: Array  # half the mean squared change in m within a chain, over `_LAG` transitions
    apart: Array  # the same between the chains
    stuck: Array  # whether neither moved


def starts(length: int, count: int) -> np.ndarray:
    """Which draws of each block the chains start from."""
    return np.linspace(0, length - 1, min(count, length)).astype(int)


def _masks(program: Program, subset: int) -> tuple[np.ndarray, dict[str, bool], dict[str, bool]]:
    """The coordinates that move, the discrete sites that do not, and the future sites that a held one depends on."""
    held = {site.name for site in program.held(subset)}
    reached = set(held)
    while more := {parent for name in reached for parent in program.by_name[name].parents} - reached:
        reached |= more
    sites = [site for site in program.latent if site.role <= Role.FUTURE and site.kind != "drawn"]
    live = {site.name: site.name in reached for site in sites if site.role == Role.FUTURE}
    still = {site.name: site.name in held or not live.get(site.name, True) for site in sites}
    free = [not still[site.name] for site in program.continuous(Role.FUTURE) for _ in range(site.size)]
    return np.array(free, bool), {site.name: still[site.name] for site in sites if site.kind == "discrete"}, live


def _chain(target: Target, task: Any, centring: Array, root: Array, point: Point, key: Array) -> tuple[Array, Array]:
    """m along one chain, and whether it moved. It tunes its own step, since each conditional has its own scale."""
    (free, still, live), leaps = task

    def transition(state: tuple[Point, Array], turn: tuple[Array, Array]) -> tuple[Any, Any]:
        (point, step), keys = state, jax.random.split(turn[1], 5)
        point = gibbs(target, keys[0], point, centring, live, still)

        def moved(z: Array) -> Point:
            return point._replace(position=point.position + jnp.where(free, metric.stretch(root, z), 0))

        size = step * jax.random.uniform(keys[1], minval=0.3)
        pushed = jnp.where(free, jax.random.normal(keys[2], free.shape), 0)

        def leap(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            z, momentum, first, _ = state
            z += jnp.where(number > 0, size, 0) * momentum
            height, score = jax.value_and_grad(lambda z: target.log_density(moved(z), centring, live))(z)
            momentum += jnp.where((number == 0) | (number == leaps), size / 2, size) * jnp.where(free, score, 0)
            return z, momentum, jnp.where(number == 0, height, first), height

        z, momentum, first, last = jax.lax.fori_loop(0, leaps + 1, leap, (0 * pushed, pushed, 0 * step, 0 * step))
        gain = jnp.nan_to_num(last - first + jnp.sum(pushed**2 - momentum**2) / 2, nan=-jnp.inf, neginf=-jnp.inf)
        accepted = jnp.log(jax.random.uniform(keys[3])) < gain
        point = moved(jnp.where(accepted, z, 0))
        step *= jnp.where(turn[0] < _SETTLE, jnp.where(abs(gain) < 1, 1, jnp.where(abs(gain) < 10, 0.6, 0.25)), 1)
        return (point, step), (target.predict(point, keys[4], centring, live).mean, accepted)

    step = 1.3 * jnp.maximum(free.sum(), 1.0) ** -0.2
    turns = (jnp.arange(_SETTLE + _KEPT), jax.random.split(key, _SETTLE + _KEPT))
    means, accepted = jax.lax.scan(transition, (point, step), turns)[1]
    return means[_SETTLE:], accepted[_SETTLE:].any()


@compiled(static=("subsets", "count"))
def resample(
    target: Target, draws: Trace, centring: Array, leaps: Array, key: Array, subsets: tuple[int, ...], count: int
) -> Inner:
    """From `count` draws of each block, for each subset, with `leaps` leapfrog steps in each transition."""
    blocks, length = draws.mean.shape[:2]
    begun, sample = (jax.tree.map(lambda x: x[:, starts(length, n)], draws) for n in (count, 16))  # noqa: B023
    centring = jnp.pad(centring, (0, target.program.dimension(Role.FUTURE) - len(centring)))

    def subset(task: Any) -> Inner:
        (free, _, live), _, key = task
        own = jnp.where(free, centring, 1)  # a held site's coordinates must be its value
        points = sample.point._replace(position=recentred(sample, own))
        points = jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), points)
        root = own
        if len(own):
            positions, scores = (jnp.where(free, x, 0) for x in (points.position, gradients(target, points, own, live)))
            root = metric.fit_root(positions, scores, jnp.ones(len(points.position)), free)
        twice = jax.tree.map(lambda x: jnp.stack([x, x], axis=2), begun.point._replace(position=recentred(begun, own)))
        keys = jax.random.split(key, (blocks, begun.mean.shape[1], 2))
        means, moved = target.each(lambda *each: _chain(target, task[:2], own, root, *each), twice, keys, axes=3)
        near = jnp.mean((means[:, :, :, _LAG:] - means[:, :, :, :-_LAG]) ** 2, axis=(2, 3)) / 2
        return Inner(means.mean(3), near, jnp.mean((means[:, :, 0] - means[:, :, 1]) ** 2, axis=2) / 2, ~moved.any(2))

    masks = jax.tree.map(lambda *each: np.stack(each), *(_masks(target.program, subset) for subset in subsets))
    return jax.lax.map(subset, (masks, leaps, jax.random.split(key, len(subsets))))
