"""NumPyro models by sampling, in rounds of one shape, until the errors are small enough.

Every round gives a whole estimate, and the result is their average. A block is a chain, which lasts from round to round,
so the errors allow for any autocorrelation.
"""

from enum import IntEnum
from math import log, pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv_kernels import bridge, metric
from jppv_kernels.diagnostics import r_hat
from jppv_kernels.estimate import beyond_noise, stderr, weighted_mean
from jppv_kernels.ratios import average

from . import _nuts
from ._density import Point, Target, Visit
from ._flow import compiled, repeat
from ._lattice import SPREAD, SUBSETS
from ._outline import Outline, Role
from ._resampling import Inner, resample, starts
from ._reweighting import Draws, by_prediction, reweighted, visits
from ._solution import Solution, Values
from ._summary import INFINITE_TAIL, R_HAT, Tails, tails

ROUND = _nuts.CHAINS * _nuts.LENGTH
DIVERGENT = 0.005  # the share of transitions past which a run is refused
_RETUNES = 4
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

    values: Values  # by regression
    doubt: Array
    misfit: Array
    tails: Tails
    resampled: Array  # v(S) as resampling has it, for the subsets that are held
    excess: Array  # by how much that exceeds what the out-of-fold fit explains
    near: Array
    apart: Array
    stuck: Array  # the part of `excess` that comes from chains that never moved
    slopes: dict[str, Values]


class Progress(NamedTuple):
    """A run so far."""

    chains: _nuts.Chains
    leaps: Array
    count: Array
    totals: Round
    origin: Array  # of the series that R-hat watches
    moments: Array  # their sums and sums of squares, for each chain
    divergences: Array
    draws: Draws  # the latest


class Status(IntEnum):
    """Why a run stops, or that it does not."""

    RUNNING, DONE, NOT_FINITE, INFINITE, UNMIXED, DIVERGING, MISFIT, SLOW, FOREIGN = range(9)


class Verdict(NamedTuple):
    """A run's result so far."""

    solution: Solution
    status: Array
    error: Array  # the greatest standard error, as a share of the explained variance
    tail: Array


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

    return bridge.log_mass(*target.each(ratio, jnp.stack([white, noise]), axes=3), weights)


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
    return Round(
        Values(summaries, jnp.zeros_like(summaries[0, 0])),
        fit.doubt,
        fit.misfit,
        jax.vmap(tails, (2, 2, None))(visit.mean, visit.variance, weights),
        summaries[:, SPREAD, None] - fit.crossed[:, rows] + excess,
        excess,
        *(jnp.sum(share * x, axis=(2, 3)) for x in (near, apart, products * inner.stuck)),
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
    outline, held, keys = target.outline, tuple(plan.held(target.outline)), _keys(chains.key)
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
def _keys(key: Array) -> tuple[Array, ...]:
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


def round_limit(tolerance: Any) -> Array:
    """The most rounds that a run may take: enough for a kurtosis of a few hundred."""
    return jnp.maximum(1000 / tolerance**2 / ROUND, 256)


@compiled(static=("outline", "plan"))
def judge(outline: Outline, plan: Plan, progress: Progress, tolerance: Array) -> Verdict:
    """Whether to go on."""
    count, draws = progress.count, progress.count * ROUND
    found = jax.tree.map(lambda x: x / count, progress.totals)
    values, doubt, measures = conclude(outline, plan, found)
    means, squares = progress.moments / count
    agreement = r_hat(means, jnp.maximum(squares - means**2, 0)).max()
    shared = {
        "draws": draws,
        "r_hat": agreement,
        "ess": jnp.minimum(_nuts.CHAINS / (agreement**2 - 1), draws),
        "divergences": progress.divergences,
    }
    measures |= {name: jnp.broadcast_to(x, measures["lack_of_fit"].shape) for name, x in shared.items()}
    error = jnp.maximum(jax.vmap(outline.lattice.error)(values.summaries).max(), stderr(values.log_evidence))
    limit, tail = round_limit(tolerance), found.tails.k.max()
    cases = {
        Status.NOT_FINITE: ~jnp.isfinite(values.summaries).all(),
        Status.RUNNING: count < 2,
        Status.DIVERGING: progress.divergences > DIVERGENT * draws,
        Status.DONE: (error <= tolerance) & (agreement <= 1.02) & (tail <= INFINITE_TAIL),
        Status.UNMIXED: (agreement**2 - 1) * count > (R_HAT**2 - 1) * 16 * jnp.where(count < 8, jnp.inf, 1),
        Status.INFINITE: (count >= 24) & (tail > INFINITE_TAIL),
        Status.MISFIT: (count >= 8) & (doubt > tolerance) & (doubt > error / 2),
        Status.SLOW: (count >= limit) | ((count >= 32) & (count * (error / tolerance) ** 2 > 4 * limit)),
    }
    status = jnp.select(list(cases.values()), list(map(int, cases)), int(Status.RUNNING))
    return Verdict(Solution(values, found.slopes, measures, None), status, error, tail)


@compiled
def _record(progress: Progress, found: Round, visit: Visit, run: _nuts.Run) -> Progress:
    watched = jnp.concatenate([visit.mean, *visit.variables, run.log_density[..., None]], axis=-1)
    first = progress.totals is None
    origin = watched[0, 0] if first else progress.origin
    moments = jnp.stack([((watched - origin) ** power).mean(axis=1) for power in (1, 2)])
    new = (jnp.ones(()), found, moments, run.diverged.sum(dtype=float))
    old = (progress.count, progress.totals, progress.moments, progress.divergences)
    count, totals, moments, divergences = new if first else jax.tree.map(jnp.add, old, new)
    totals = totals if first else totals._replace(tails=progress.totals.tails.joined(found.tails))
    return progress._replace(count=count, totals=totals, origin=origin, moments=moments, divergences=divergences)


def draw(target: Target, chains: _nuts.Chains) -> tuple[_nuts.Chains, _nuts.Run, Visit, Draws]:
    """A round's draws."""
    chains, run = _nuts.sample(target, chains)
    key = _keys(chains.key)[2]
    visit = complete(target, run.points, chains.centring, key)
    weights = np.full(visit.log_density.shape, 1 / ROUND, visit.log_density.dtype)
    return chains, run, visit, Draws(visit.point, visit.log_density, jnp.asarray(weights), key)


def step(target: Target, plan: Plan, progress: Progress) -> Progress:
    """One more round."""
    chains, run, visit, draws = draw(target, progress.chains)
    count = 8 if len(progress.leaps) <= 4 else 4
    found = measure(target, plan, chains, progress.leaps, run.points, visit, draws, count)
    return _record(progress._replace(chains=chains, draws=draws), found, visit, run)


def retuned_leaps(found: Round, leaps: Array) -> Array:
    """Longer for inner chains that remember their start, where the regression may need them."""
    slow = (memory(found) > _MEMORY * 2 / 3) & (found.excess[..., 0] > 0)
    return jnp.where(slow.mean(axis=0) > 0.25, 2 * leaps, leaps)


@compiled
def _retuned(progress: Progress) -> tuple[_nuts.Chains, Array, Array]:
    diverging = progress.divergences > DIVERGENT * ROUND / 3
    leaps = retuned_leaps(progress.totals, progress.leaps)
    chains = progress.chains._replace(log_step=progress.chains.log_step - jnp.where(diverging, 0.5, 0))
    return chains, leaps, diverging | (leaps > progress.leaps).any()


def first_leaps(outline: Outline, plan: Plan) -> Array:
    """For each subset that is held."""
    return jnp.asarray(np.full(len(plan.held(outline)), 5, np.int32))


def begin(target: Target, plan: Plan, key: Array) -> Progress:
    """Warm up, and make the first round that calls for no shorter step and no longer inner chains."""

    def attempt(chains: _nuts.Chains, leaps: Array) -> Progress:
        return step(target, plan, Progress(chains, leaps, *[None] * 6))  # type: ignore[arg-type]

    def again(state: tuple[Any, Progress]) -> tuple[Any, Progress]:
        return state[0] + 1, attempt(*_retuned(state[1])[:2])

    first = attempt(_nuts.warm_up(target, key), first_leaps(target.outline, plan))
    return repeat(lambda state: (state[0] < _RETUNES) & _retuned(state[1])[2], again, (0, first))[1]


def with_data(target: Target, plan: Plan, verdict: Verdict, draws: Draws) -> Verdict:
    """With the observations in order, to tell whether two models' evidence is for the same data."""
    data = _observations(target, draws.points) if plan.evidence else None
    return verdict._replace(solution=verdict.solution._replace(data=data))


@compiled
def _observations(target: Target, points: Point) -> Array:
    return jnp.sort(target.visit(jax.tree.map(lambda x: x[0, 0], points)).data)


def solve(target: Target, plan: Plan, key: Array, tolerance: Any) -> Verdict:
    """A whole run."""
    outline = target.outline
    progress = repeat(
        lambda progress: judge(outline, plan, progress, tolerance).status == int(Status.RUNNING),
        lambda progress: step(target, plan, progress),
        begin(target, plan, key),
    )
    return with_data(target, plan, judge(outline, plan, progress, tolerance), progress.draws)


def explain(verdict: Verdict, tolerance: float) -> str:
    """Why a run failed."""
    worst = {name: float(np.max(x)) for name, x in verdict.solution.measures.items()}
    draws, error = f"{worst['draws']:,.0f} draws", float(verdict.error)
    return {
        Status.NOT_FINITE: "The predictive variance is infinite or undefined: the predicted site's mean or variance is "
        "not finite at some draws, as for a Cauchy or a Student's t with df <= 2.",
        Status.INFINITE: "The predictive variance is infinite or undefined, as far as the draws can tell: its tail has "
        f"a Pareto k of {float(verdict.tail):.2f}. Predict on another scale, or use priors with lighter tails.",
        Status.UNMIXED: f"The chains have not mixed: R-hat is {worst['r_hat']:.2f} after {draws}. The posterior may have "
        "several modes, or be improper. Identify the parameters, for instance by ordering them, or tighten the priors.",
        Status.DIVERGING: f"NUTS had {worst['divergences']:,.0f} divergences in {draws}, even with short steps, so it "
        "misses part of the posterior. Reparametrise the model, and express bounds through the priors' supports.",
        Status.MISFIT: f"The regression's lack of fit keeps the error at {error:.1%} of the explained variance, above "
        f"`tolerance` = {tolerance:g}. Name sampled sites as variables, which can be held fixed, or raise `tolerance`.",
        Status.SLOW: f"After {draws} the error is {error:.1%} of the explained variance, and `tolerance` = {tolerance:g} "
        "is out of reach: the variables explain little, or the tails are heavy. Raise `tolerance`.",
        Status.FOREIGN: "The draws in `mcmc` are not from this model with these inputs: its log density has a slope "
        "where they lie. Pass the inputs that the run had, or leave `mcmc` out.",
    }[Status(int(verdict.status))]
