"""Many NUTS chains in step, which learn their coordinates from each other."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from jppv.posteriors._numpyro import Point, Role, Target, candidates, compiled, recentred, repeat
from jppv_kernels import metric
from jppv_kernels.estimate import BLOCKS
from .gibbs import gibbs

CHAINS = BLOCKS
LENGTH = 256  # the draws of each chain in one round
_WINDOW = 24  # warm-up steps between changes of coordinates
_WINDOWS = 10
_ACCEPTANCE = 0.86
_DEPTH = 10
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


def _transition(
    target: Target, chains: Chains, depth: Array, point: Point, log_step: Array, key: Array
) -> tuple[Any, ...]:
    keys = jax.random.split(key, 4)
    point = gibbs(target, keys[0], point, chains.centring, {}, {})
    if not (size := len(point.position)):
        return point, target.log_density(point), jnp.zeros((), bool), jnp.full((), _ACCEPTANCE), jnp.zeros(())

    def moved(z: Array) -> Point:
        return point._replace(position=point.position + metric.stretch(chains.root, z))

    start, leap = velocity_verlet(lambda z: -target.log_density(moved(z), chains.centring), euclidean_kinetic_energy)
    state, step = start(jnp.zeros(size), jax.random.normal(keys[1], (size,))), jnp.exp(log_step)
    step *= jax.random.uniform(keys[2], minval=0.8, maxval=1.2)  # a fixed step can resonate with a normal density
    depths = (depth, _DEPTH)
    tree = build_tree(leap, euclidean_kinetic_energy, state, jnp.ones(size), step, keys[3], max_tree_depth=depths)
    acceptance = jnp.nan_to_num(tree.sum_accept_probs / tree.num_proposals)
    return moved(tree.z_proposal), -tree.z_proposal_pe, tree.diverging, acceptance, jnp.asarray(tree.depth, float)


@compiled
def advance(target: Target, chains: Chains, window: Array) -> tuple[Chains, Run]:
    """A window of the warm-up, or past the last one a round of draws."""
    warming, left = window < _WINDOWS, _WINDOWS - window

    def step(number: Array, state: tuple[Chains, Run]) -> tuple[Chains, Run]:
        chains, run = state
        key, own = jax.random.split(chains.key)
        uncut = warming | (number % _UNCUT == 0)
        most = jnp.where(uncut, jnp.minimum(4 + window, _DEPTH), jnp.int32(chains.depth + 0.7))
        transition = jax.vmap(lambda *each: _transition(target, chains, most, *each))
        *found, acceptance, depths = transition(chains.points, chains.log_step, jax.random.split(own, CHAINS))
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
) -> tuple[Point, Array, tuple[Array, Array, Array]]:
    """The points and their gradients under the centring that suits them; and that centring, their centre and root."""
    traces = target.each(lambda point: target.trace(point, centring).light(), points)
    position, location, scale = (x[:, : len(centring)] for x in (traces.point.position, traces.location, traces.scale))
    centring = metric.fit_centring(position, location, scale, weights)
    points = points._replace(position=recentred(traces, centring))
    scores = gradients(target, points, centring)
    centre = jnp.sum(jnp.where(weights[:, None] > 0, points.position, 0), axis=0) / weights.sum()
    root = metric.fit_root(points.position, scores, weights) if len(centre) else centre
    return points, scores, (centring, centre, root)


def adopt(target: Target, points: Point, key: Array) -> tuple[Chains, Point, Array]:
    """The coordinates that a warm-up would have found for these centred draws, and the draws and gradients in them."""
    count, size = points.position.shape
    points, scores, frame = _fit(target, points, jnp.ones(size), jnp.ones(count))
    return Chains(None, *frame, None, None, key), points, scores  # type: ignore[arg-type]


@compiled
def _retune(target: Target, chains: Chains, run: Run, window: Array) -> Chains:
    """New coordinates from the end of a window, and a fresh start for any chain that is left far behind."""
    kept, size = 2 * _WINDOW // 3, len(chains.centring)
    run = jax.tree.map(lambda x: x[:, _WINDOW - kept : _WINDOW], run)
    heights = run.log_density[:, kept // 2 :].mean(axis=1)
    ranked = jnp.argsort(-heights)
    good = heights >= heights[ranked[CHAINS // 4]] - (12 + 4 * size**0.5)
    points = jax.tree.map(lambda x: x.reshape(CHAINS * kept, *x.shape[2:]), run.points)
    weights = jnp.repeat(good, kept).astype(heights.dtype)

    points, _, frame = _fit(target, points, chains.centring, weights)
    source = jnp.where(good | (window < 3), jnp.arange(CHAINS), ranked[jnp.arange(CHAINS) % (CHAINS // 4)])
    last = jax.tree.map(lambda x: x[source * kept + kept - 1], points)
    log_step = jnp.where(_WINDOWS - window > 4, chains.log_step[source], jnp.median(chains.log_step))
    return Chains(last, *frame, jnp.maximum(log_step, jnp.where(window < 2, -4, -jnp.inf)), chains.depth, chains.key)


def warm_up(target: Target, key: Array) -> Chains:
    """Chains that are ready for `sample`."""

    def window(state: tuple[Array, Chains]) -> tuple[Array, Chains]:
        number, chains = state
        chains, run = advance(target, chains, number)
        return number + 1, _retune(target, chains, run, number) if len(chains.centring) else chains

    state = repeat(lambda state: state[0] < _WINDOWS - 2, window, (jnp.int32(0), _start(target, key)))
    return repeat(lambda s: s[0] < _WINDOWS, lambda s: (s[0] + 1, advance(target, s[1], s[0])[0]), state)[1]


def sample(target: Target, chains: Chains) -> tuple[Chains, Run]:
    """One round."""
    return advance(target, chains, jnp.int32(_WINDOWS))
