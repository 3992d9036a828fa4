"""v(S) where all but a few coordinates H are jointly Gaussian given those.

At each node of a product grid over H the Gaussian coordinates are integrated exactly. That gives v(S + H), and

    v(S) = v(S + H) - E Var(m_{S+H} | V_S).

Given V_S the nodes have new weights, so the variance inside is a sum over them. Only its average over V_S is sampled.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import isqrt, log, pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import ndtri
from jaxtyping import Float

from .arrays import matmul
from .cholesky import inverse_root
from .closures import hoisted
from .estimate import BLOCKS, DEVIATIONS, Estimate
from .guards import guarded
from .lanes import add_up
from .placement import Placement, grid, place
from .pointwise import divisor
from .ratios import average

# By the dimension of H: the nodes on an axis, in the first rule and in the fine one.
NODES = {0: (1, 1), 1: (48, 192), 2: (32, 64), 3: (20, 30), 4: (13, 17)}
_DEPTHS = (12.0, 14.0)
_LEAST = 1e-6  # of the variance of m: the least error that is claimed for the grid
_RIDGE = 1e-12  # of a variable's variance, which keeps a covariance of dependent elements definite
_WORK = 2**21  # operations for one block of a subset's sampled part

# From H and the Gaussian coordinates: the log density, Y's means and variances, and the variables' elements.
Model = Callable[[Array, Array], tuple[Array, ...]]


class Subset(NamedTuple):
    """What knowing some variables is to know."""

    axes: tuple[int, ...]  # of H
    elements: tuple[int, ...]


class _Known(NamedTuple):
    """A subset's elements given H."""

    mean: Float[Array, "d"]
    white: Float[Array, "d d"]  # takes their deviations to independent standard normals
    root: Float[Array, "d d"]  # and back
    gains: Float[Array, "predictions d"]  # how those move Y's mean
    doubt: Float[Array, "predictions"]  # about the variance that the ridge hides


class _Node(NamedTuple):
    log_density: Array  # of H, with the rest integrated out
    mean: Array
    spread: Array  # Var(m | H)
    noise: Array
    known: dict[tuple[int, ...], _Known]


class Integrals(NamedTuple):
    """A summary's rows for each prediction, and the log evidence."""

    rows: Estimate
    bias: Float[Array, "predictions subsets"]  # the allowance for all but the sampled parts' noise
    log_mass: Estimate
    error: Array  # of the grid, in the variances of each prediction, as a share of their size; inf if it has failed


def _node(model: Model, size: int, groups: Sequence[tuple[int, ...]], rest: Array) -> _Node:
    zero = jnp.zeros(size, rest.dtype)
    (start, gradient), linear = jax.linearize(jax.value_and_grad(lambda z: model(rest, z)[0]), zero)
    white = inverse_root(-jax.vmap(linear)(jnp.eye(size, dtype=rest.dtype))[1])
    whitened = matmul(white, gradient)
    (height, mean, noise, values), linear = jax.linearize(partial(model, rest), matmul(whitened, white))
    _, loadings, _, factors = jax.vmap(linear, out_axes=-1)(white)
    # The proof of a quadratic density is confirmed: it must have risen to its peak by as much as it promised.
    rise = jnp.sum(whitened**2) / 2
    confirmed = abs(height - start - rise) < 1e-3 + 1e-6 * (rise + abs(height))
    log_density = height + jnp.log(jnp.diagonal(white)).sum() + size * log(2 * pi) / 2

    def known(elements: np.ndarray) -> _Known:
        covariance = matmul(own := factors[elements], own.T)
        ridge = _RIDGE * (jnp.diagonal(covariance) + _RIDGE * values[elements] ** 2) + 1e-200
        white = inverse_root(covariance := covariance + jnp.diag(ridge))
        gains = matmul(matmul(loadings, own.T), white.T)
        doubt = 10 * matmul(matmul(gains, white) ** 2, ridge)
        return _Known(values[elements], white, matmul(covariance, white.T), gains, doubt)

    every = {elements: known(np.array(elements)) for elements in groups}
    return _Node(jnp.where(confirmed, log_density, jnp.nan), mean, jnp.sum(loadings**2, axis=1), noise, every)


def _mapped(fn: Callable[[Array], Any], lanes: int, points: Array) -> Any:
    """In batches of one size, so that `fn` is compiled once."""
    size = divisor(len(points), lanes)
    return jax.lax.map(fn, points, batch_size=size if size > 1 else None)


def _grid(placed: Placement, count: int) -> tuple[Array, Array, Array]:
    """The nodes, their volumes, and whether they resolve every mode."""
    axes, steps, nodes, volumes = grid(placed.span, count)
    spacing = jax.vmap(jnp.interp)(placed.modes.T, axes, steps).T
    return nodes, volumes, placed.found & (spacing < 1.6 * placed.widths).all()


def _checks(index: np.ndarray, smooth: bool) -> np.ndarray:
    """Rows whose products with the terms of a sum estimate its error.

    Signs that alternate give the gap to a rule with half the nodes, and at a kink, where convergence is slowest, the
    error is a third of that. Waves that are a little longer show the same in both phases, which no chance can hide.
    With no kink the error is about the gap's square, which is relied on in part where nodes are too costly to spare.
    The last row stands for what lies beyond the rim, where a tail may be long.
    """
    patterns = np.array(list(product((0, 1), repeat=index.shape[1]))[1:], int).reshape(-1, index.shape[1] or 1)
    signs, waves = (-1.0) ** (patterns[:, : index.shape[1]] @ index.T), np.exp(0.92j * pi * index.T)
    rim = ((index == 0) | (index == index.max(initial=0))).any(axis=1)
    gaps = np.vstack([signs / 3, waves.real / 2, waves.imag / 2])
    return np.vstack([gaps / (5 if smooth and index.shape[1] > 2 else 1), 10 * rim])


def _spread_evenly(key: Array, count: int, size: int, dtype: Any) -> Float[Array, "count size"]:
    """Uniform numbers: a Kronecker sequence with a random shift, whose first coordinate is stratified."""
    primes = [n for n in range(2, 12 * size) if n != 5 and all(n % i for i in range(2, isqrt(n) + 1))]
    steps = np.array([1 / count, (5**0.5 - 1) / 2, *np.sqrt(primes)])[:size]
    shifted = jax.random.uniform(key, (1, size), dtype) + jnp.asarray(np.outer(np.arange(count), steps) % 1, dtype)
    return jnp.clip(shifted % 1, 1e-12, 1 - 1e-12)


def _unresolved(
    key: Array, weights: Array, means: Array, known: _Known, index: np.ndarray, axes: tuple[int, ...], rounds: Any
) -> tuple[Estimate, Array]:
    """E Var(m_{S+H} | V_S), and a bound on what it lacks where V_S tells H more closely than the grid does.

    That shows as a gap between what the black and the white nodes of a chessboard make of m_S.
    """
    nodes, predictions, size = known.gains.shape
    # Only the nodes that agree on the known axes compete, so each such set is one row. Its lightest are left out.
    held = index[:, axes] @ (index.max() + 1) ** np.arange(len(axes))
    rows = jnp.asarray(np.argsort(held, kind="stable").reshape(held.max() + 1, -1))
    rivals = rows.shape[1] >> (index.shape[1] - len(axes) - 1)
    rows = jnp.take_along_axis(rows, jnp.argsort(-stop_gradient(weights)[rows], axis=1)[:, :rivals], axis=1)
    left_out, black = jnp.ones(nodes, bool).at[rows].set(False), jnp.asarray(index.sum(axis=1) % 2 == 1)
    volumes = jnp.log(jnp.where(weights[:, None] > 0, jnp.diagonal(known.white, 0, 1, 2), 1)).sum(axis=1)
    heights = jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)) + volumes, -1e300)
    by_row = jax.tree.map(lambda x: x[rows], (black, heights, means, known.mean, known.white, known.gains))
    chances = stop_gradient(weights) ** 0.7  # which favours the tails, where the variance is greatest
    cumulative = jnp.cumsum(chances := chances / chances.sum())

    def draw(uniform: Array) -> Array:
        node = jnp.minimum(jnp.searchsorted(cumulative, uniform[0] * cumulative[-1]), nodes - 1)
        x = known.mean[node] + matmul(known.root[node], ndtri(uniform[1:]))
        black, height, mean, centre, white, gains = (y[jnp.asarray(held)[node] if axes else 0] for y in by_row)
        z = _applied(white, x[None] - centre)
        logs, m = height - add_up(z**2, 1) / 2, mean + _applied(gains, z)
        colours = jnp.stack([black, ~black])
        tops = stop_gradient(jnp.where(colours, logs[None], -1e300).max(axis=1))
        halves = jnp.where(colours, jnp.exp(logs - jnp.where(black, *tops))[None], 0)
        masses, scales = halves.sum(axis=1), jnp.exp(tops - tops.max())
        each, shares = average(matmul(halves, m), masses[:, None]), scales / matmul(scales, masses)
        variance = matmul(matmul(shares, halves), (m - matmul(shares * masses, each)[None]) ** 2)
        lacking = (each[0] - each[1]) ** 2 / 4 + jnp.where(left_out[node], variance, 0)
        return average(weights[node], chances[node]) * jnp.stack([variance, lacking])

    count = min(max(_WORK // (rivals * (size + 4) * (size + predictions)), 4), 64)

    @jax.checkpoint
    def add(number: Any, sums: Array) -> Array:
        uniform = _spread_evenly(jax.random.fold_in(key, number), count, 1 + size, weights.dtype)
        return sums.at[number % BLOCKS].add(jax.vmap(draw)(uniform).mean(axis=0))

    blocks = jax.lax.fori_loop(0, BLOCKS * rounds, add, jnp.zeros((BLOCKS, 2, predictions), weights.dtype))
    blocks /= jnp.asarray(rounds, blocks.dtype)
    value, lacking = blocks.mean(axis=0)
    deviations = (blocks[:, 0] - value[None]).T / (BLOCKS * (BLOCKS - 1)) ** 0.5
    return jnp.concatenate([value[:, None], deviations, 0 * deviations[:, :2]], axis=1), lacking


def _applied(matrices: Float[Array, "n a b"], vectors: Float[Array, "n b"]) -> Float[Array, "n a"]:
    """Small products are quicker written out."""
    return (
        add_up(matrices * vectors[:, None], 2)
        if vectors.shape[1] <= 4
        else matmul(matrices, vectors[..., None])[..., 0]
    )


def integrate(
    model: Model,
    size: int,
    starts: Float[Array, "starts d"],
    subsets: Sequence[Subset],
    key: Array,
    lanes: int,
    fine: bool,
    rounds: Any,
    *,
    smooth: bool,
) -> Integrals:
    """For `size` Gaussian coordinates. About `lanes` nodes are taken at a time. Derivatives hold the grid fixed.

    The sampled parts take so many `rounds`, which for reverse mode must be a Python integer.
    """
    dimension, dtype = starts.shape[1], starts.dtype
    count, groups = NODES[dimension][fine], sorted({subset.elements for subset in subsets} - {()})
    index = np.indices((count,) * dimension).reshape(dimension, count**dimension).T
    if dimension:
        plain = stop_gradient(hoisted(partial(_node, model, size, ()), starts[0]))

        def profile(points: Array) -> tuple[Array, Array, Array]:
            found = _mapped(plain, lanes, points)
            return found.log_density, found.mean.sum(axis=1), (found.spread + found.noise).sum(axis=1)

        placed = place(profile, stop_gradient(starts), _DEPTHS[fine])
        (nodes, volumes, sound), peak = _grid(placed, count), placed.peak
        at = guarded(partial(_node, model, size, groups), peak, placed.span.centre)
        density, *rest = _mapped(jax.checkpoint(at), lanes, nodes)
    else:
        peak, *rest = _node(model, size, groups, starts[0])
        density = volumes = jnp.ones(1, dtype)
        sound, rest = jnp.isfinite(peak), jax.tree.map(lambda x: x[None], rest)
    means, spreads, noises, known = rest
    weights = density * volumes / (mass := jnp.sum(density * volumes))
    checks = jnp.asarray(_checks(index, smooth), dtype) * weights[None] * bool(dimension)

    def mean_of(values: Array) -> tuple[Estimate, Array]:
        """With the grid's error apart."""
        value = matmul(weights, values)
        error = stop_gradient(abs(matmul(checks, values - value[None])).max(axis=0))
        return jnp.pad(value[:, None], [(0, 0), (0, DEVIATIONS)]), error

    centre = mean_of(means)
    means = means - centre[0][None, :, 0]
    whole = [centre, mean_of(means**2 + spreads), mean_of(noises)]

    def explained(number: int, axes: tuple[int, ...], elements: tuple[int, ...]) -> tuple[Estimate, Array]:
        if not elements:
            free = tuple(axis for axis in range(dimension) if axis not in axes)
            moment, margin = (x.reshape((count,) * dimension + (-1,)) for x in (weights[:, None] * means, weights))
            given = average(moment.sum(free, keepdims=True), margin.sum(free, keepdims=True))
            given = jnp.broadcast_to(given, moment.shape).reshape(means.shape)
            return mean_of(given * (2 * means - given))
        row, error = mean_of(means**2 + jnp.sum((own := known[elements]).gains ** 2, axis=-1))
        error += matmul(weights, own.doubt)
        if len(axes) == dimension:
            return row, error
        part, lacking = _unresolved(jax.random.fold_in(key, number), weights, means, own, index, axes, rounds)
        return row - part, error + lacking

    each = [explained(number, *subset) for number, subset in enumerate(subsets)]
    # The first rows' errors take the opposite sign to an allowance, so that the two cannot cancel in a term.
    rows = jnp.stack([*(row.at[:, -1].set(-error) for row, error in whole), *(row for row, _ in each)], axis=1)
    bias = jnp.stack([error for _, error in whole + each], axis=1)[:, 3:] + _LEAST * rows[:, 1, :1] * bool(dimension)
    gap = abs(checks.sum(axis=1)).max()
    error = jnp.maximum(average(jnp.maximum(whole[1][1], whole[2][1]), rows[:, 1, 0] + rows[:, 2, 0]), gap)
    log_mass = jnp.zeros(1 + DEVIATIONS, dtype).at[0].set(peak + jnp.log(mass)).at[-1].set(stop_gradient(gap))
    return Integrals(rows, stop_gradient(bias), log_mass, stop_gradient(jnp.where(sound, error, jnp.inf)))
