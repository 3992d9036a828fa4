"""The variance that each of several subsets explains, by cross-fitted least squares on one shared dictionary.

The dictionary holds every element, what each vector makes with another variable, and products of functions of a few
coordinates (`basis`). Its Gram matrix is formed once for each fold, and a subset takes the rows that it may use. Each
subset also gets a curve in its own linear index, which is the whole answer for a generalised linear model.

Residuals are too small in sample and too large out of it, by amounts in a known ratio. Their weighted geometric mean
is free of both, so the dictionary can be rich. What it still misses is looked for in a fine grid of cells, and among
many coordinates by `completeness`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import permutations
from operator import mul, or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from . import basis, completeness
from .estimate import BLOCKS, Estimate, beyond_noise, stderr, weighted_mean
from .ratios import average
from .whiten import inverse_root, matmul

FOLDS = 4
_IN_SAMPLE = FOLDS / (2 * FOLDS - 1)  # the weight at which the two biases cancel
_LEVELS = (0, 0.15, 0.28, 0.45, 0.7, 1)  # nested dictionaries, by their products' cost as a share of the greatest
_COORDINATES = 8  # beyond these, the longest vectors enter products through two indices each
_CHUNK = 32  # subsets at a time


class Fit(NamedTuple):
    """For each subset."""

    unexplained: Estimate  # E Var(m | V_S)
    misfit: Array  # what the dictionary was seen to miss, and is already taken off `unexplained`
    bias: Array  # what may still be missed
    crossed: Estimate  # the mean square of the out-of-fold residuals
    residuals: Any  # out of fold, shaped (subsets, BLOCKS, n)


class _Design(NamedTuple):
    """What shapes alone decide. The dictionary's columns are a constant, elements, pairs, squares and products."""

    reduced: tuple[bool, ...]  # for each variable, whether indices stand for it
    pairs: tuple[tuple[int, int], ...]  # a vector, and another variable
    squares: np.ndarray  # the elements whose squares are columns
    products: np.ndarray  # the rows of the table of factors that make up each product
    degree: int
    levels: np.ndarray  # of each column
    widths: tuple[int, ...]  # the few sizes to which the subsets' systems are padded
    subsets: dict[str, np.ndarray]


@cache
def _design(sizes: tuple[int, ...], subsets: tuple[int, ...], draws: int, rich: bool) -> _Design:
    reduced = [False] * len(sizes)
    for i in np.argsort(sizes)[::-1]:
        reduced[i] = sizes[i] > 2 and sum(2 if r else size for r, size in zip(reduced, sizes)) > _COORDINATES
    elements = np.repeat(1 << np.arange(len(sizes)), sizes)
    squares = np.flatnonzero(np.repeat(reduced, sizes) & (2 * len(elements) <= min(draws // 8, 1000)))
    every = permutations(range(len(sizes)), 2)
    pairs = tuple((i, j) for i, j in every if sizes[i] > 2 and sizes[j] and (sizes[i] != sizes[j] or i < j))
    elements = np.append(elements, np.array([1 << i | 1 << j for i, j in pairs], int))
    owners = tuple(1 << i for i, size in enumerate(sizes) for _ in range(2 if reduced[i] else size))
    products = basis.products(owners, subsets, min(draws // 12, 640 if rich else 120), 48 if rich else 9)
    degree = max((degree for product in products for _, degree in product), default=1)
    rows = np.zeros((len(products), max(map(len, products), default=1)), int)
    for row, product in zip(rows, products):
        row[: len(product)] = [1 + at * degree + power - 1 for at, power in product]

    needs = np.array([0, *elements, *elements[squares], *(reduce(or_, (owners[at] for at, _ in p)) for p in products)])
    costs = np.array([*map(basis.cost, products)])
    costs = costs / costs.max(initial=1)
    costs = np.concatenate([np.zeros(1 + len(elements)), np.full(len(squares), _LEVELS[2]), costs])
    levels = np.unique(np.searchsorted(_LEVELS if rich else _LEVELS[2::3], costs), return_inverse=True)[1]
    order = np.argsort(levels, kind="stable")
    columns = [order[needs[order] & ~subset == 0] for subset in subsets]
    widths = [max(map(len, columns))]
    for count in sorted(map(len, columns), reverse=True):
        widths += [count] if count < 0.75 * widths[-1] and widths[-1] > 100 else []

    mine = np.array([[owner & subset > 0 for owner in owners] for subset in subsets], bool)
    bins = np.where(mine, np.maximum(np.floor((draws / 8) ** (1 / np.maximum(mine.sum(1, keepdims=True), 1))), 2), 1)
    table = {
        "columns": np.array([np.pad(c, (0, widths[0] - len(c)), constant_values=len(needs)) for c in columns]),
        "width": np.array([sum(width >= len(c) for width in widths) - 1 for c in columns]),
        "linear": np.array([needs[: 1 + len(elements)] & ~subset == 0 for subset in subsets]),
        "bins": bins.astype(int),
    }
    return _Design(tuple(reduced), pairs, squares, rows, degree, levels, tuple(widths), table)


def regress(
    variables: Sequence[Float[Array, "size BLOCKS n"]],
    mean: Float[Array, "BLOCKS n"],
    weights: Float[Array, "BLOCKS n"],
    subsets: tuple[int, ...],
    rich: bool = True,
) -> Fit:
    """Regress `mean` on each subset of the variables, given as a bit mask. The weights sum to 1.

    Without `rich` the dictionary is small, and there is neither a curve nor a search for what was missed.
    """
    used = reduce(or_, subsets)
    raw = [x.reshape(-1, mean.size)[: len(x) * (used >> i & 1)] for i, x in enumerate(variables)]
    variables, design = list(map(basis.standardise, raw)), _design(tuple(map(len, raw)), subsets, mean.size, rich)
    w, y = weights.ravel(), basis.standardise(mean.ravel())
    pairs = (basis.standardise(basis.paired(raw[i], raw[j]))[None] for i, j in design.pairs)
    plain = jnp.concatenate([jnp.ones_like(w)[None], *variables, *pairs])
    linear = len(plain)
    plain = jnp.concatenate([plain, basis.standardise(plain[1 + design.squares] ** 2)])
    plain_blocks, block_weights = _by_block(plain), _by_block(w)
    plain_gram = _by_fold(lambda x, w: matmul(x * w[None], x.T), plain_blocks, block_weights)

    coordinates = _coordinates(design, variables, plain, plain_gram.sum(0), w * y)
    ranks, factors = jax.lax.map(partial(basis.factors, degree=design.degree), coordinates)
    blocks = (plain_blocks, _by_block(jnp.concatenate([plain[:1], factors.reshape(-1, mean.size)])))

    def dictionary(block: tuple[Array, Array]) -> Array:
        # Made anew on each pass, a block at a time: that costs less than reading the whole of it from memory.
        return jnp.concatenate([block[0], reduce(mul, (block[1][rows] for rows in design.products.T))])

    def with_products(block: tuple[Array, Array], w: Array) -> Array:
        columns = dictionary(block)
        return matmul(columns[len(plain) :] * w[None], columns.T)

    # The elements' own part stands apart, so that predictions which differ only in their products can share it.
    lower = _by_fold(with_products, blocks, block_weights)
    gram = jnp.block([[plain_gram, lower[..., : len(plain)].mT], [lower]])
    gram = jnp.pad(gram, ((0, 0), (0, 1), (0, 1)))  # padding points at a column of zeros
    solvers = [
        partial(_solve, gram, design.levels, linear, width, mean.size, jnp.sum(w * y * y)) for width in design.widths
    ]

    def fit(subsets: dict[str, Array]) -> Fit:
        targets = y[None]
        if rich:
            indices = jax.vmap(partial(_index, plain[:linear], plain_gram.sum(0)[:linear, :linear], w * y))
            targets = jnp.concatenate([targets, jax.lax.map(partial(_curve, y, w), indices(subsets["linear"]))])
        # Every subset has the mean as a target, and then its own curve.
        own = np.array([[0, 1 + i][: 1 + rich] for i in range(len(subsets["width"]))])
        moments = _by_fold(lambda block, t: matmul(t, dictionary(block).T), blocks, _by_block(targets * w[None]))
        systems = (subsets["width"], subsets["columns"], moments[:, own].transpose(1, 0, 3, 2))
        coefficients, gain = jax.lax.map(lambda x: jax.lax.switch(x[0], solvers, *x[1:]), systems)
        flat = coefficients.transpose(2, 0, 1, 4, 3).reshape(FOLDS, -1, len(design.levels))
        fitted = jax.lax.map(lambda x: jax.lax.map(lambda block: matmul(x[0], dictionary(block)), x[1]), (flat, blocks))
        fitted = fitted.reshape(BLOCKS, len(own), 2, 1 + rich, -1)

        def assess(x: tuple[Array, ...]) -> Fit:
            left = targets[x[1]][None] - jnp.moveaxis(fitted[:, x[0]], 0, 2).reshape(2, 1 + rich, -1)
            return _assess(y, weights, ranks if rich else None, left, *x[2:])

        return jax.lax.map(assess, (np.arange(len(own)), own, subsets["bins"], gain))

    chunks = -(-len(subsets) // _CHUNK)
    padded = np.resize(np.arange(len(subsets)), (chunks, -(-len(subsets) // chunks)))
    found = jax.lax.map(fit, {name: jnp.asarray(x[padded]) for name, x in design.subsets.items()})
    found = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(subsets)], found)
    if rich:
        left = (y, found.residuals.reshape(len(subsets), -1), w, found.unexplained[:, 0], found.misfit)
        missed = completeness.allowances(stop_gradient(variables), subsets, *stop_gradient(left))
        found = found._replace(bias=jnp.maximum(found.bias, missed))
    variance = stop_gradient(jnp.var(mean - mean[0, 0]))
    return Fit(*(x * variance for x in found[:-1]), found.residuals * jnp.sqrt(variance))  # type: ignore[call-arg]


def _by_block(x: Array) -> Array:
    """The last axis cut into folds and their blocks, which go first."""
    return jnp.moveaxis(x.reshape(*x.shape[:-1], FOLDS, BLOCKS // FOLDS, x.shape[-1] // BLOCKS), (-3, -2), (0, 1))


def _by_fold(fn: Callable[..., Array], *blocks: Any) -> Array:
    """The sum of `fn` over each fold's blocks."""
    like = jax.eval_shape(fn, *jax.tree.map(lambda x: x[0, 0], blocks))

    def fold(blocks: Any) -> Array:
        return jax.lax.scan(lambda total, x: (total + fn(*x), None), jnp.zeros(like.shape, like.dtype), blocks)[0]

    return jax.lax.map(fold, blocks)


def _ridged(gram: Array, extra: Any = 0, linear: Any = False) -> Array:
    """Positive definite, whatever columns repeat or vanish.

    `linear` columns get only what rounding needs: a date as a predictor leaves all that matters in 1e-10 of a variance.
    """
    eps = float(jnp.finfo(gram.dtype).eps)
    share = jnp.where(linear, min(30 * eps * len(gram) ** 0.5, eps**0.6), eps**0.6).astype(gram.dtype)
    return gram + jnp.diag(share * (jnp.diagonal(gram) + 1e-3) + extra)


def _least_squares(gram: Array, moments: Array, linear: bool = False) -> Array:
    white = inverse_root(_ridged(gram, 0, linear))
    return matmul(matmul(white, moments), white)


def _coordinates(design: _Design, variables: Sequence[Array], plain: Array, gram: Array, weighted: Array) -> Array:
    """Each element of a short variable. For a long one, its linear and its quadratic part in a fit on all variables."""
    if not any(design.reduced):
        return jnp.concatenate(variables)
    coefficients = stop_gradient(_least_squares(gram, matmul(plain, weighted), True))
    owners = np.repeat(np.arange(len(variables)), [len(x) for x in variables])
    found, linear = [], len(plain) - len(design.squares)
    for i, x in enumerate(variables):
        parts = (1 + np.flatnonzero(owners == i), linear + np.flatnonzero(owners[design.squares] == i))
        found.append(jnp.stack([matmul(coefficients[rows], plain[rows]) for rows in parts]) if design.reduced[i] else x)
    return basis.standardise(jnp.concatenate(found))


def _index(linear: Array, gram: Array, weighted: Array, mine: Array) -> Array:
    """A subset's linear fit."""
    moments = jnp.where(mine, matmul(linear, weighted), 0)
    return matmul(_least_squares(jnp.where(mine[:, None] & mine[None], gram, 0), moments, True), linear)


def _curve(y: Array, w: Array, index: Array) -> Array:
    """The nonlinear part of a curve in an index."""
    index = basis.standardise(index)
    bounded = jnp.clip(index, -6, 6) / 3
    curves = jnp.stack([jnp.ones_like(y), index, bounded**2, bounded**3, *basis.legendre(jnp.tanh(index / 2), 6)])
    weighted = curves * w[None]
    curve = matmul(_least_squares(matmul(weighted, curves.T), matmul(weighted, y)), curves)
    return curve - index * average(jnp.sum(w * curve * index), jnp.sum(w * index * index))


def _solve(
    grams: Array, levels: np.ndarray, linear: int, width: int, draws: int, square: Array, columns: Array, moments: Array
) -> tuple[Array, Array]:
    """A subset's coefficients for each fold, in sample and out, and what its richest level gained over the next."""
    columns, count = columns[:width], moments.shape[1]
    held_gram, held = grams[:, columns[:, None], columns[None]], moments.at[:, columns].get(mode="fill", fill_value=0)
    level = jnp.asarray(np.append(levels, 0))[columns]
    # A twentieth of a draw keeps a product tame where the draws of other folds do not reach.
    ridge = jnp.where(level > 0, 0.05 / draws, 0).astype(grams.dtype)

    def nested(gram: Array, moment: Array) -> Array:
        # Columns rise in level, so each level's system is a leading block of the one factorisation.
        white = inverse_root(_ridged(gram, ridge, columns < linear))
        rotated = matmul(white, moment)
        cut = jnp.where(level[:, None, None] <= jnp.arange(levels.max() + 1)[None, :, None], rotated[:, None], 0)
        return matmul(white.T, cut.reshape(width, -1)).reshape(cut.shape)

    def without(fold: Array) -> Array:
        return nested(*(sum(jnp.where(fold == f, 0, x[f]) for f in range(FOLDS)) for x in (held_gram, held)))  # type: ignore[arg-type]

    every = jax.lax.map(without, np.arange(-1, FOLDS))
    both = jnp.stack([jnp.broadcast_to(every[:1], every[1:].shape), every[1:]])

    fixed = stop_gradient(both[..., 0])
    excess = jnp.einsum("fpq,kfql->kfpl", stop_gradient(held_gram), fixed, precision="highest")
    excess -= 2 * stop_gradient(held)[None, :, :, :1]
    inside, outside = jnp.maximum(stop_gradient(square) + jnp.sum(fixed * excess, axis=(1, 2)), 1e-30)
    # Leaning a little towards the out-of-fold loss keeps out a level that only adds noise.
    best = jnp.argmin(0.45 * jnp.log(inside) + 0.55 * jnp.log(outside))
    fair = inside**_IN_SAMPLE * outside ** (1 - _IN_SAMPLE)
    top = level.max()
    gain = jnp.where((best >= top) & (top > 0), jnp.maximum(fair[top - 1] - fair[top], 0), 0)
    coefficients = jnp.zeros((2, FOLDS, count, moments.shape[-1]), grams.dtype)
    return coefficients.at[:, :, columns].set(both[:, :, :, best], mode="drop"), gain


def _assess(y: Array, weights: Array, ranks: Array | None, left: Array, bins: Array, gain: Array) -> Fit:
    """One subset's result, from what is left of its targets in sample and out of it."""
    w, residuals = weights.ravel()[None], left[:, 0]
    if ranks is not None:
        curve = left[:, 1]
        slope = jnp.sum(w * curve * residuals, axis=1) / (jnp.sum(w * curve * curve, axis=1) + 1e-6)
        residuals -= slope[:, None] * curve
    # A conditional mean lies within the range of what it averages.
    residuals = jnp.clip(residuals, (y - stop_gradient(y.max()))[None], (y - stop_gradient(y.min()))[None])
    inside, outside = weighted_mean(weights, residuals.reshape(2, *weights.shape) ** 2)
    floor = float(jnp.finfo(y.dtype).eps)
    ratio = (outside[0] + floor) / (inside[0] + floor)
    unexplained = _IN_SAMPLE * ratio ** (1 - _IN_SAMPLE) * inside + (1 - _IN_SAMPLE) * ratio**-_IN_SAMPLE * outside
    misfit = jnp.zeros_like(gain)
    if ranks is not None:
        found = _in_cells(ranks, bins, weights, residuals[1])
        # Each pair of draws counts in two blocks, so the blocks understate the noise by a factor of root 2.
        share = stop_gradient(average(beyond_noise(found[0], 2**0.5 * stderr(found)), found[0]))
        share *= jnp.minimum(stop_gradient(average(unexplained[0], found[0])), 1)
        unexplained, misfit = unexplained - share * found, share * found[0]
    # The more coordinates there are, the coarser the cells, and the more they too miss.
    unseen = jnp.minimum(0.12 * jnp.sum(bins > 1).astype(y.dtype) ** 2, 1.5) * misfit + gain
    bias = stop_gradient(jnp.minimum(unseen + unexplained[0] * jnp.log(ratio) ** 2 / 8, abs(unexplained[0])))
    return Fit(unexplained, misfit, bias, outside, residuals[1].reshape(BLOCKS, -1))


def _in_cells(ranks: Array, bins: Array, weights: Array, residuals: Array) -> Estimate:
    """The covariance between a residual and those of other folds in the same cell: the variance left to explain."""
    cells, w = max(len(residuals) // 8, 2 ** min(len(bins), 12)), weights.ravel()
    digits = jnp.minimum((stop_gradient(ranks) * bins[:, None].astype(w.dtype)).astype(bins.dtype), bins[:, None] - 1)
    cell = jnp.sum(digits * (jnp.cumprod(bins) // bins)[:, None], axis=0) % cells
    place = cell * FOLDS + jnp.repeat(jnp.arange(FOLDS, dtype=cell.dtype), len(w) // FOLDS)
    sums, masses = (jax.ops.segment_sum(x, place, cells * FOLDS).reshape(cells, FOLDS) for x in (w * residuals, w))
    others = jnp.asarray(1 - np.eye(FOLDS), w.dtype)
    elsewhere = average(matmul(sums, others), matmul(masses, others)).ravel()[place]
    return weighted_mean(weights, (residuals * elsewhere).reshape(weights.shape))
