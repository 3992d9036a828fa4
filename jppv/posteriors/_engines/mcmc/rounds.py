"""Every estimate that one set of draws gives for a NumPyro model, and the choice between them."""

from math import log, pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.precision import in_transform
from jppv._protocol import priors
from jppv.posteriors._engines.solution import Values
from jppv.posteriors._estimates.lattice import SPREAD, SUBSETS
from jppv.posteriors._estimates.summary import Tails, summarise, tails, with_tails
from jppv.posteriors._numpyro import Point, Program, Role, Target, Trace, compiled
from jppv_kernels import bridge, metric
from jppv_kernels.estimate import beyond_noise, stderr, weighted_mean
from jppv_kernels.ratios import average
from jppv_kernels.regression import Fit
from . import nuts
from .resampling import Inner, resample, starts
from .reweighting import Draws, by_prediction, reweighted, traces
from .verdict import Verdict

_MOST_AUTOCORRELATION = 0.3  # the autocorrelation of the inner chains past which they are not believed


class Options(NamedTuple):
    """What is static in a run."""

    resamples: bool
    evidence: bool
    wrt: tuple[str, ...] = ()

    def held(self, program: Program) -> list[int]:
        """Which of the lattice's subsets are resampled."""
        return [i for i, subset in enumerate(program.lattice.subsets) if self.resamples and program.can_hold(subset)]

    def method(self, program: Program, source: str = "NUTS") -> str:
        """In words."""
        held, every = len(self.held(program)), len(program.lattice.subsets)
        steps = ["conditional resampling"] * (held > 0) + ["regression"] * (held < every or not self.resamples)
        return f"{source}, then {' and '.join(steps)}" if steps else source


class Round(NamedTuple):
    """What averages over rounds. Most arrays have the axes (prediction, subset)."""

    values: Any  # `Values`, by regression
    bias: Array
    misfit: Array
    tails: Tails
    resampled: Array  # v(S) as resampling has it, for the subsets that are held
    excess: Array  # by how much that exceeds what the out-of-fold fit explains
    near: Array
    apart: Array
    stuck: Array  # the part of `excess` that comes from chains that never moved
    derivatives: dict[str, Values]


@compiled
def complete(target: Target, points: Point, centring: Array, key: Array) -> Trace:
    """Draws in blocks, centred and with their future sites."""

    def drawn(point: Point, key: Array) -> Point:
        return target.trace(point, centring, key).point.cut(target.program, Role.FUTURE)

    keys = jax.random.split(jax.random.fold_in(key, 2**31 - 1), points.position.shape[:2])
    return traces(target, Draws(target.each(drawn, points, keys, axes=2), None, None, key))  # type: ignore[arg-type]


@compiled
def _log_evidence(target: Target, chains: nuts.Chains, points: Point, weights: Array, key: Array) -> Array:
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


def _regressed(subsets: tuple[int, ...], trace: Trace, weights: Array, count: int) -> tuple[Array, Fit, Tails]:
    """In NumPy, unless under a transform: as a program this would be the slowest one to compile."""
    series = trace._replace(point=None, location=None, scale=None, limits=None), weights
    trace, weights = series if in_transform() else jax.tree.map(np.asarray, series)
    variables, means, variances = by_prediction(trace)
    found = summarise(subsets, variables, means, variances, weights, keep=starts(weights.shape[1], count))
    return *found, tails(means, variances, weights)


@compiled(static=("held", "count"))
def _assess(regressed: Any, mean: Array, weights: Array, inner: Inner, held: tuple[int, ...], count: int) -> Round:
    (summaries, fit, extremes), picks, rows = regressed, starts(weights.shape[1], count), np.array(held, int)
    share = weights[:, picks] / weights[:, picks].sum()
    fitted = jnp.moveaxis(mean[:, picks], -1, 0)[:, None] - fit.residuals[:, rows]
    averages, near, apart = (jnp.moveaxis(x, -1, 0) for x in inner[:3])
    products = (averages[..., 0] - fitted) * (averages[..., 1] - fitted)
    excess = weighted_mean(share, products)
    near, apart, stuck = (jnp.sum(share * x, axis=(2, 3)) for x in (near, apart, products * inner.stuck))
    values = Values(summaries, jnp.zeros_like(summaries[0, 0]))
    resampled = summaries[:, SPREAD, None] - fit.crossed[:, rows] + excess
    return Round(values, fit.bias, fit.misfit, extremes, resampled, excess, near, apart, stuck, {})


def measure(
    target: Target,
    options: Options,
    chains: nuts.Chains,
    leaps: Array,
    points: Point,
    trace: Trace,
    draws: Draws,
    count: int,
) -> Round:
    """One round's estimates, from draws in blocks. Inner chains start from `count` draws of each."""
    program, held, keys = target.program, tuple(options.held(target.program)), round_keys(chains.key)
    if held:
        subsets = tuple(program.lattice.subsets[i] for i in held)
        inner = resample(target, trace, chains.centring, leaps, keys[0], subsets, count)
    else:
        shape = (0, *draws.weights[:, starts(draws.weights.shape[1], count)].shape)
        none = np.zeros((*shape, trace.mean.shape[-1]), trace.mean.dtype)
        inner = Inner(np.stack([none, none], axis=3), none, none, np.zeros(shape, bool))  # type: ignore[arg-type]
    with priors.lenient():
        regressed = _regressed(program.lattice.subsets, trace, draws.weights, count)
    found = _assess(regressed, trace.mean, draws.weights, inner, held, count)
    if options.evidence:
        log_evidence = _log_evidence(target, chains, points, draws.weights, keys[1])
        found = found._replace(values=found.values._replace(log_evidence=log_evidence))
    return found._replace(derivatives=reweighted(target, draws, options.wrt, True)[2]) if options.wrt else found


@compiled
def round_keys(key: Array) -> tuple[Array, ...]:
    return tuple(jax.random.split(jax.random.fold_in(key, 1), 3))


def autocorrelation(found: Round) -> Array:
    """The inner chains' autocorrelation, in m, over four transitions."""
    return jnp.where(found.apart > 0, jnp.maximum(1 - average(found.near, found.apart), 0), 0)


def conclude(program: Program, options: Options, found: Round) -> tuple[Values, Array, dict[str, Array]]:
    """The summaries with every allowance; the greatest allowance for lack of fit; and what was measured."""
    lattice, rows = program.lattice, np.array(options.held(program), int)
    few = np.array([sum(site.size for site in program.held(lattice.subsets[i])) <= 2 for i in rows], bool)

    def one(summary: Array, found: Round, *tail: Array) -> tuple[Array, Array, dict[str, Array]]:
        excess, spread = beyond_noise(found.excess[:, 0], stderr(found.excess)), summary[SPREAD, 0]
        # Chains that are caught in one mode of a conditional look well mixed. Over one or two coordinates the
        # regression's cells see all there is, so an excess that they do not bear out is such a case.
        caught = few & (excess > 0.02 * spread + 2 * found.misfit[rows])
        believed = (autocorrelation(found) < _MOST_AUTOCORRELATION) & ~caught
        believed &= abs(found.stuck) < 0.01 * spread
        chosen = jnp.where(believed[:, None], found.resampled, summary[SUBSETS][rows])
        left = abs(found.stuck) + excess * autocorrelation(found)
        bias = found.bias.at[rows].set(jnp.where(believed, left, found.bias[rows]))
        misfit = (found.misfit + found.bias).at[rows].max(jnp.where(believed, excess, 0))
        summary = lattice.with_bias(summary.at[SUBSETS.start + rows].set(chosen), bias)
        measures = {"lack_of_fit": average(misfit.max(initial=0), spread)}
        measures |= {"inner_autocorrelation": autocorrelation(found).max()} if len(rows) else {}
        return with_tails(summary, *tail), average(bias.max(initial=0), lattice.explained(summary)), measures

    rest, tail = found._replace(values=None, derivatives={}), (found.tails.extremes, found.tails.k)
    summaries, bias, measures = jax.vmap(one)(found.values.summaries, rest, *tail)
    return found.values._replace(summaries=summaries), bias.max(), measures


def retuned_leaps(found: Round, leaps: Array) -> Array:
    """Longer for inner chains that remember their start, where the regression may need them."""
    slow = (autocorrelation(found) > _MOST_AUTOCORRELATION * 2 / 3) & (found.excess[..., 0] > 0)
    return jnp.where(slow.mean(axis=0) > 0.25, 2 * leaps, leaps)


def first_leaps(program: Program, options: Options) -> Array:
    """For each subset that is held."""
    return jnp.asarray(np.full(len(options.held(program)), 5, np.int32))


def with_data(target: Target, options: Options, verdict: Verdict, draws: Draws) -> Verdict:
    """With the observations in order, to tell whether two models' evidence is for the same data."""
    data = _observations(target, draws.points) if options.evidence else None
    return verdict._replace(solution=verdict.solution._replace(data=data))


@compiled
def _observations(target: Target, points: Point) -> Array:
    return jnp.sort(target.trace(jax.tree.map(lambda x: x[0, 0], points)).data)
