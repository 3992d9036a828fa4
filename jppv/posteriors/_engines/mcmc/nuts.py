"""Many NUTS chains in step, which learn their coordinates from each other."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from jppv.posteriors._numpyro import Point, Program, Role, Target, candidates, compiled, recentred, repeat
from jppv_kernels import metric
from jppv_kernels.estimate import BLOCKS
from .gibbs import gibbs

CHAINS = BLOCKS
LENGTH = 256  # the draws of each chain in one round
_WINDOW = 24  # warm-up steps between changes of coordinates
_WINDOWS = 10
_HELD_WINDOWS = 2  # before those, in which some chains hold some sites at their starts
_ACCEPTANCE = 0.86
_DEPTH = 10
_NEGLIGIBLE = 10  # the log ratio of masses past which a mode is left out
# Chains in step all wait for the deepest tree. So trees stop at a depth that is enough for this share of them,
_DEEP_ENOUGH = 0.85
_UNCUT = 16  # except once in so many transitions.


class Chains(NamedTuple):
    """Their state, without the future sites."""

    points: Point
    centring: Array
    centre: Array
    root: Array  # of the metric's covariance
    log_step: Array  # for each chain
    depth: Array  # that most trees needed in the warm-up
    key: Array


class Run(NamedTuple):
    """What some steps passed through, with the axes (chain, step)."""

    points: Point
    log_density: Array
    diverged: Array


@compiled
def _start(target: Target, key: Array) -> Chains:
    keys = jax.random.split(key)
    points, centring, _ = candidates(target, keys[0], CHAINS, Role.INFERRED)
    root, log_step = metric.identity(len(centring), centring.dtype), jnp.full(CHAINS, -3, centring.dtype)
    return Chains(points, centring, centring, root, log_step, jnp.zeros((), centring.dtype), keys[1])


def _free(program: Program) -> np.ndarray:
    """The coordinates that each chain moves at first.

    From a poor start every chain may be swept the same way, as towards a large noise, and so miss a mode. One that
    holds its small sites until the rest have settled about them leaves from where those started.
    """
    sizes = np.array([site.size for site in program.continuous(Role.INFERRED)], int)
    random = np.random.default_rng(0).random((CHAINS // 4, len(sizes))) < 0.5
    large = np.broadcast_to(sizes > sizes.min(initial=sizes.sum()), random.shape)
    by_site = np.concatenate([np.ones_like(random), np.ones_like(random), large, random])
    return np.repeat(by_site | ~by_site.any(axis=1, keepdims=True), sizes, axis=1)


def _transition(
    target: Target, chains: Chains, depth: Array, point: Point, log_step: Array, key: Array, free: Array
) -> tuple[Any, ...]:
    keys = jax.random.split(key, 4)
    point = gibbs(target, keys[0], point, chains.centring, {}, {})
    if not (size := len(point.position)):
        return point, target.log_density(point), jnp.zeros((), bool), jnp.full((), _ACCEPTANCE), jnp.zeros(())

    def moved(z: Array) -> Point:
        return point._replace(position=point.position + metric.stretch(chains.root, jnp.where(free, z, 0)))

    start, leap = velocity_verlet(lambda z: -target.log_density(moved(z), chains.centring), euclidean_kinetic_energy)
    state, step = start(jnp.zeros(size), jnp.where(free, jax.random.normal(keys[1], (size,)), 0)), jnp.exp(log_step)
    step *= jax.random.uniform(keys[2], minval=0.8, maxval=1.2)  # a fixed step can resonate with a normal density
    depths = (depth, _DEPTH)
    tree = build_tree(leap, euclidean_kinetic_energy, state, jnp.ones(size), step, keys[3], max_tree_depth=depths)
    acceptance = jnp.nan_to_num(tree.sum_accept_probs / tree.num_proposals)
    return moved(tree.z_proposal), -tree.z_proposal_pe, tree.diverging, acceptance, jnp.asarray(tree.depth, float)


@compiled
def advance(target: Target, chains: Chains, window: Array) -> tuple[Chains, Run]:
    """A window of the warm-up, or past the last one a round of draws."""
    warming, left = window < _WINDOWS, _WINDOWS - window
    free = _free(target.program) | (window >= 0)

    def step(number: Array, state: tuple[Chains, Run]) -> tuple[Chains, Run]:
        chains, run = state
        key, own = jax.random.split(chains.key)
        uncut = warming | (number % _UNCUT == 0)
        most = jnp.where(uncut, jnp.clip(4 + window, 4, _DEPTH), jnp.int32(chains.depth + 0.7))
        transition = jax.vmap(lambda *each: _transition(target, chains, most, *each))
        *found, acceptance, depths = transition(chains.points, chains.log_step, jax.random.split(own, CHAINS), free)
        # Each chain finds its own step while it may be far from the others. Then they share one.
        shortfall = jnp.where(left > 3, acceptance - 0.7, acceptance.mean() - _ACCEPTANCE)
        log_step = chains.log_step + jnp.where(warming, jnp.where(left > 1, 2, 0.5) * shortfall, 0)
        depth = chains.depth + jnp.where(warming, (jnp.quantile(depths, _DEEP_ENOUGH) - chains.depth) / 16, 0)
        run = jax.tree.map(lambda all_, new: all_.at[:, number].set(new), run, Run(*found))
        return chains._replace(points=found[0], log_step=jnp.minimum(log_step, 1), depth=depth, key=key), run

    like = Run(chains.points, chains.log_step, jnp.zeros(CHAINS, bool))
    empty = jax.tree.map(lambda x: jnp.zeros((CHAINS, LENGTH, *x.shape[1:]), x.dtype), like)
    return jax.lax.fori_loop(0, jnp.where(warming, _WINDOW, LENGTH), step, (chains, empty))


def gradients(target: Target, points: Point, centring: Array, live: Any = None) -> Array:
    """Of the log density, at a batch of points."""

    def gradient(point: Point) -> Array:
        return jax.grad(lambda x: target.log_density(point._replace(position=x), centring, live))(point.position)

    return target.each(gradient, points)


def _fit(
    target: Target, points: Point, centring: Array, weights: Array
) -> tuple[Point, Array, tuple[Array, Array, Array], Array]:
    """The points and their gradients under the centring that suits them; that centring, their centre and root; and
    what the change of centring adds to each one's log density."""
    traces = target.each(lambda point: target.trace(point, centring).light(), points)
    position, location, scale = (x[:, : len(centring)] for x in (traces.point.position, traces.location, traces.scale))
    sites = target.program.continuous(Role.INFERRED)
    chained = jnp.array([site.stepwise or site.family.walk for site in sites for _ in range(site.size)], bool)
    before, centring = centring, metric.fit_centring(position, location, scale, weights, chained)
    points = points._replace(position=recentred(traces, centring))
    scores = gradients(target, points, centring)
    centre = jnp.sum(jnp.where(weights[:, None] > 0, points.position, 0), axis=0) / weights.sum()
    root = metric.fit_root(points.position, scores, weights) if len(centre) else centre
    return points, scores, (centring, centre, root), jnp.sum((before - centring) * jnp.log(scale), axis=1)


def adopt(target: Target, points: Point, key: Array) -> tuple[Chains, Point, Array]:
    """The coordinates that a warm-up would have found for these centred draws, and the draws and gradients in them."""
    count, size = points.position.shape
    points, scores, frame, _ = _fit(target, points, jnp.ones(size), jnp.ones(count))
    return Chains(None, *frame, None, None, key), points, scores  # type: ignore[arg-type]


@compiled
def _retune(target: Target, chains: Chains, run: Run, window: Array) -> Chains:
    """New coordinates from the end of a window, and a fresh start for any chain that is where no mass is."""
    kept, size = 2 * _WINDOW // 3, len(chains.centring)
    run = jax.tree.map(lambda x: x[:, _WINDOW - kept : _WINDOW], run)
    heights = run.log_density.mean(axis=1)
    high = heights >= jnp.sort(heights)[-CHAINS // 4] - (12 + 4 * size**0.5)
    points = jax.tree.map(lambda x: x.reshape(CHAINS * kept, *x.shape[2:]), run.points)
    points, scores, frame, volumes = _fit(target, points, chains.centring, jnp.repeat(high, kept).astype(heights.dtype))
    # A low density is no sign of a low mass, since the mode may be wide.
    own = (points.position, scores, run.log_density.ravel() + volumes)
    places, slopes, heights = (x.reshape(CHAINS, kept, *x.shape[1:]) for x in own)
    least, most = jax.vmap(metric.log_mass_bounds, (0, 0, 0, None))(places, slopes, heights, frame[2])
    ranked = jnp.argsort(-jnp.nan_to_num(least, nan=-jnp.inf))
    stays = (most >= least[ranked[0]] - _NEGLIGIBLE) | (window < 3)
    source = jnp.where(stays, jnp.arange(CHAINS), ranked[jnp.arange(CHAINS) % jnp.maximum(stays.sum() // 2, 1)])
    last = jax.tree.map(lambda x: x[source * kept + kept - 1], points)
    log_step = jnp.where(_WINDOWS - window > 4, chains.log_step[source], jnp.median(chains.log_step))
    log_step = jnp.maximum(log_step, jnp.where(window < 2, -4, -jnp.inf))
    return jax.tree.map(
        partial(jnp.where, window < 0), chains, Chains(last, *frame, log_step, chains.depth, chains.key)
    )


def warm_up(target: Target, key: Array) -> Chains:
    """Chains that are ready for `sample`."""

    def window(state: tuple[Array, Chains]) -> tuple[Array, Chains]:
        number, chains = state
        chains, run = advance(target, chains, number)
        return number + 1, _retune(target, chains, run, number) if len(chains.centring) else chains

    state = repeat(lambda state: state[0] < _WINDOWS - 2, window, (jnp.int32(-_HELD_WINDOWS), _start(target, key)))
    return repeat(lambda s: s[0] < _WINDOWS, lambda s: (s[0] + 1, advance(target, s[1], s[0])[0]), state)[1]


def sample(target: Target, chains: Chains) -> tuple[Chains, Run]:
    """One round."""
    return advance(target, chains, jnp.int32(_WINDOWS))
