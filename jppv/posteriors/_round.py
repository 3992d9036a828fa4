"""Every estimate that one set of draws gives for a NumPyro model, and the choice between them."""

from math import log, pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv_kernels import bridge, metric
from jppv_kernels.estimate import beyond_noise, stderr, weighted_mean
from jppv_kernels.ratios import average

from . import _nuts
from ._density import Point, Target, Visit
from ._flow import compiled
from ._lattice import SPREAD, SUBSETS
from ._outline import Outline, Role
from ._resampling import Inner, resample, starts
from ._reweighting import Draws, by_prediction, reweighted, visits
from ._solution import Values
from ._summary import Tails, tails
from ._verdict import Verdict

_MEMORY = 0.3  # the autocorrelation of the inner chains past which they are not believed


class Plan(NamedTuple):
    """What is static in a run."""

    resamples: bool
    evidence: bool
    wrt: tuple[str, ...] = ()

    def held(self, outline: Outline) -> list[int]:
        """Which of the lattice's subsets are resampled."""
        return [i for i, subset in enumerate(outline.lattice.subsets) if self.resamples and outline.can_hold(subset)]

    def method(self, outline: Outline, source: str = "NUTS") -> str:
        """In words."""
        held, every = len(self.held(outline)), len(outline.lattice.subsets)
        steps = ["conditional resampling"] * (held > 0) + ["regression"] * (held < every or not self.resamples)
        return f"{source}, then {' and '.join(steps)}" if steps else source


class Round(NamedTuple):
    """What averages over rounds. Most arrays have the axes (prediction, subset)."""

    values: Any  # `Values`, by regression
    doubt: Array
    misfit: Array
    tails: Tails
    resampled: Array  # v(S) as resampling has it, for the subsets that are held
    excess: Array  # by how much that exceeds what the out-of-fold fit explains
    near: Array
    apart: Array
    stuck: Array  # the part of `excess` that comes from chains that never moved
    slopes: dict[str, Values]


@compiled
def complete(target: Target, points: Point, centring: Array, key: Array) -> Visit:
    """Draws in blocks, centred and with their future sites."""

    def drawn(point: Point, key: Array) -> Point:
        return target.visit(point, centring, key).point.cut(target.outline, Role.FUTURE)

    keys = jax.random.split(jax.random.fold_in(key, 2**31 - 1), points.position.shape[:2])
    return visits(target, Draws(target.each(drawn, points, keys, axes=2), None, None, key))  # type: ignore[arg-type]


@compiled
def _log_evidence(target: Target, chains: _nuts.Chains, points: Point, weights: Array, key: Array) -> Array:
    size, root = len(chains.centre), chains.root
    noise = jax.random.normal(key, points.position.shape)
    offsets = (points.position - chains.centre).reshape(weights.size, size)
    white = (jnp.linalg.solve(root, offsets.T).T if root.ndim == 2 else offsets / root).reshape(noise.shape)
    volume = (jnp.linalg.slogdet(root)[1] if root.ndim == 2 else jnp.log(root).sum()) + size * log(2 * pi) / 2

    def ratio(z: Array) -> Array:
        position = chains.centre + metric.stretch(root, z)
        return target.log_density(Point(position, {}), chains.centring) + jnp.sum(z**2) / 2 + volume

    posterior, proposed = target.each(ratio, jnp.stack([white, noise]), axes=3)
    return bridge.log_mass(posterior, proposed, weights)


@compiled(static=("subsets", "held", "count"))
def _assess(
    subsets: tuple[int, ...], visit: Visit, weights: Array, inner: Inner, held: tuple[int, ...], count: int
) -> Round:
    picks, rows = starts(weights.shape[1], count), np.array(held, int)
    summaries, fit = by_prediction(subsets, visit, weights, True, picks)
    share = weights[:, picks] / weights[:, picks].sum()
    fitted = jnp.moveaxis(visit.mean[:, picks], -1, 0)[:, None] - fit.residuals[:, rows]
    averages, near, apart = (jnp.moveaxis(x, -1, 0) for x in inner[:3])
    products = (averages[..., 0] - fitted) * (averages[..., 1] - fitted)
    excess = weighted_mean(share, products)
    near, apart, stuck = (jnp.sum(share * x, axis=(2, 3)) for x in (near, apart, products * inner.stuck))
    return Round(
        Values(summaries, jnp.zeros_like(summaries[0, 0])),
        fit.doubt,
        fit.misfit,
        jax.vmap(tails, (2, 2, None))(visit.mean, visit.variance, weights),
        summaries[:, SPREAD, None] - fit.crossed[:, rows] + excess,
        excess,
        near,
        apart,
        stuck,
        {},
    )


def measure(
    target: Target,
    plan: Plan,
    chains: _nuts.Chains,
    leaps: Array,
    points: Point,
    visit: Visit,
    draws: Draws,
    count: int,
) -> Round:
    """One round's estimates, from draws in blocks. Inner chains start from `count` draws of each."""
    outline, held, keys = target.outline, tuple(plan.held(target.outline)), round_keys(chains.key)
    if held:
        subsets = tuple(outline.lattice.subsets[i] for i in held)
        inner = resample(target, visit, chains.centring, leaps, keys[0], subsets, count)
    else:
        shape = (0, *draws.weights[:, starts(draws.weights.shape[1], count)].shape)
        none = np.zeros((*shape, visit.mean.shape[-1]), visit.mean.dtype)
        inner = Inner(np.stack([none, none], axis=3), none, none, np.zeros(shape, bool))  # type: ignore[arg-type]
    # Without the coordinates, models whose variables are alike share this program, the slowest one to compile.
    predicted = visit._replace(point=None, location=None, scale=None, limits=None)
    found = _assess(outline.lattice.subsets, predicted, draws.weights, inner, held, count)
    if plan.evidence:
        log_evidence = _log_evidence(target, chains, points, draws.weights, keys[1])
        found = found._replace(values=found.values._replace(log_evidence=log_evidence))
    return found._replace(slopes=reweighted(target, draws, plan.wrt, True)[2]) if plan.wrt else found


@compiled
def round_keys(key: Array) -> tuple[Array, ...]:
    return tuple(jax.random.split(jax.random.fold_in(key, 1), 3))


def memory(found: Round) -> Array:
    """The inner chains' autocorrelation, in m, over four transitions."""
    return jnp.where(found.apart > 0, jnp.maximum(1 - average(found.near, found.apart), 0), 0)


def conclude(outline: Outline, plan: Plan, found: Round) -> tuple[Values, Array, dict[str, Array]]:
    """The summaries with every allowance; the greatest allowance for lack of fit; and what was measured."""
    lattice, rows = outline.lattice, np.array(plan.held(outline), int)
    few = np.array([sum(site.size for site in outline.held(lattice.subsets[i])) <= 2 for i in rows], bool)

    def one(summary: Array, found: Round) -> tuple[Array, Array, dict[str, Array]]:
        excess, spread = beyond_noise(found.excess[:, 0], stderr(found.excess)), summary[SPREAD, 0]
        # Chains that are caught in one mode of a conditional look well mixed. Over one or two coordinates the
        # regression's cells see all there is, so an excess that they do not bear out is such a case.
        believed = (memory(found) < _MEMORY) & ~(few & (excess > 0.02 * spread + 2 * found.misfit[rows]))
        believed &= abs(found.stuck) < 0.01 * spread
        chosen = jnp.where(believed[:, None], found.resampled, summary[SUBSETS][rows])
        doubt = found.doubt.at[rows].set(
            jnp.where(believed, abs(found.stuck) + excess * memory(found), found.doubt[rows])
        )
        misfit = (found.misfit + found.doubt).at[rows].max(jnp.where(believed, excess, 0))
        summary = lattice.doubted(summary.at[SUBSETS.start + rows].set(chosen), doubt)
        measures = {"lack_of_fit": average(misfit.max(initial=0), spread)}
        measures |= {"inner_autocorrelation": memory(found).max()} if len(rows) else {}
        return found.tails.allowed(summary), average(doubt.max(initial=0), lattice.explained(summary)), measures

    summaries, doubt, measures = jax.vmap(one)(found.values.summaries, found._replace(values=None, slopes={}))
    return found.values._replace(summaries=summaries), doubt.max(), measures


def retuned_leaps(found: Round, leaps: Array) -> Array:
    """Longer for inner chains that remember their start, where the regression may need them."""
    slow = (memory(found) > _MEMORY * 2 / 3) & (found.excess[..., 0] > 0)
    return jnp.where(slow.mean(axis=0) > 0.25, 2 * leaps, leaps)


def first_leaps(outline: Outline, plan: Plan) -> Array:
    """For each subset that is held."""
    return jnp.asarray(np.full(len(plan.held(outline)), 5, np.int32))


def with_data(target: Target, plan: Plan, verdict: Verdict, draws: Draws) -> Verdict:
    """With the observations in order, to tell whether two models' evidence is for the same data."""
    data = _observations(target, draws.points) if plan.evidence else None
    return verdict._replace(solution=verdict.solution._replace(data=data))


@compiled
def _observations(target: Target, points: Point) -> Array:
    return jnp.sort(target.visit(jax.tree.map(lambda x: x[0, 0], points)).data)
