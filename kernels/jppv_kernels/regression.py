"""The variance that each of several subsets explains, by cross-fitted least squares on one shared `dictionary`.

A subset that needs it also gets a curve in its own linear index, the whole answer for a generalised linear model.

Residuals are too small in sample and too large out of it, by amounts in a known ratio. Their weighted geometric mean
is free of both, so the dictionary can be rich. What it still misses is looked for in a fine grid of cells, and among
many coordinates by `completeness`.
"""

from collections.abc import Sequence
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from . import basis, completeness
from .arrays import each, held, matmul, namespace, segment_sums, switch
from .cholesky import inverse_root
from .dictionary import FOLDS, Design, Dictionary, Elements, design_for, least_squares, ridged
from .estimate import BLOCKS, Estimate, beyond_noise, stderr, weighted_mean
from .ratios import average

_IN_SAMPLE = FOLDS / (2 * FOLDS - 1)  # the weight at which the two biases cancel
_FITS = 32  # of a subset and a target, that share a pass over the dictionary
_KEPT = 15  # subsets
_FEW = 3  # coordinates, over which the dictionary alone is usually enough
_ENOUGH = 5e-4  # as it is if it may have missed no more than this share of the variance


class Fit(NamedTuple):
    """For each target and subset."""

    unexplained: Estimate  # E Var(m | V_S)
    misfit: Any  # what the dictionary was seen to miss, and is already taken off `unexplained`
    bias: Any  # what may still be missed
    crossed: Estimate  # the mean square of the out-of-fold residuals
    residuals: Any  # out of fold, and in blocks


class _Subset(NamedTuple):
    """What shapes alone decide for one subset, or with a first axis for several."""

    columns: Any  # its own, by rising level, and padded with the place just past the dictionary's
    places: Any  # of each of the dictionary's columns among those; for any other, the place just past them
    width: Any  # which of the sizes its system is padded to
    linear: Any  # which of the linear columns it has
    bins: Any  # along each coordinate, and 1 along those that are not its own


def _subsets(design: Design, kept: np.ndarray, subsets: np.ndarray, draws: int) -> tuple[list[int], _Subset]:
    """The few sizes to which the systems are padded, and the subsets, for a dictionary of the `kept` columns."""
    order = np.argsort(design.levels[kept], kind="stable")
    columns = [order[design.needs[kept][order] & ~subset == 0] for subset in subsets]
    widths = [max(map(len, columns))]
    for count in sorted(map(len, columns), reverse=True):
        widths += [count] if count < 0.75 * widths[-1] and widths[-1] > 100 else []
    places = np.full((len(subsets), len(kept)), widths[0])
    for row, own in zip(places, columns):
        row[own] = np.arange(len(own))
    mine = np.array([[owner & subset > 0 for owner in design.owners] for subset in subsets], bool)
    bins = np.where(mine, np.maximum(np.floor((draws / 8) ** (1 / np.maximum(mine.sum(1, keepdims=True), 1))), 2), 1)
    return widths, _Subset(
        np.array([np.pad(own, (0, widths[0] - len(own)), constant_values=len(kept)) for own in columns]),
        places,
        np.array([sum(width >= len(own) for width in widths) - 1 for own in columns]),
        np.array([design.needs[: design.linear] & ~subset == 0 for subset in subsets]),
        bins.astype(int),
    )


class Regression:
    """On each subset of the variables, given as a bit mask, with all the work done that no target bears on.

    The weights sum to 1. Without `rich` the dictionary is small, and there is neither a curve nor a search for what
    was missed. The arrays are all NumPy's or all JAX's.
    """

    def __init__(
        self,
        variables: Sequence[Float[Any, "size BLOCKS n"]],
        weights: Float[Any, "BLOCKS n"],
        subsets: tuple[int, ...],
        rich: bool = True,
    ) -> None:
        used = reduce(or_, subsets)
        raw = [x.reshape(-1, weights.size)[: len(x) * (used >> i & 1)] for i, x in enumerate(variables)]
        self.design = design_for(tuple(map(len, raw)), subsets, weights.size, rich)
        self.weights, self.subsets, self.rich, self.xp = weights, subsets, rich, namespace(weights)
        self.elements = Elements(self.design, raw, weights.ravel())
        self.shared = None if any(self.design.reduced) else self.elements.dictionary()
        # A few subsets' factorisations are kept for the next targets.
        self._keeps = self.xp is np and self.shared is not None and len(subsets) <= _KEPT
        self._factors: dict[Any, tuple[Any, Any]] = {}

    def fit(self, means: Float[Any, "targets BLOCKS n"], keep: Any) -> Fit:
        """Regress each of these. Residuals are kept at the places `keep` in each block."""
        xp, y = self.xp, basis.standardise(means.reshape(len(means), -1))
        if self.shared is not None:
            found = self._every_subset(self.shared, y)
        else:
            fits = [self._every_subset(self.elements.dictionary(row), row[None]) for row in y]
            found = jax.tree.map(lambda *x: xp.concatenate(x), *fits)
        if self.rich:
            left = held((y, found.residuals, self.weights.ravel(), found.unexplained[..., 0], found.misfit))
            missed = completeness.allowances(held(self.elements.variables), self.subsets, *left)
            found = found._replace(bias=xp.maximum(found.bias, missed))
        variance = held(xp.var(means - means[:, :1, :1], axis=(1, 2)))
        residuals = found.residuals.reshape(*found.bias.shape, BLOCKS, -1)[..., keep]
        residuals = residuals * xp.sqrt(variance)[:, None, None, None]
        return Fit(*(x * variance[(..., *[None] * (x.ndim - 1))] for x in found[:-1]), residuals)  # type: ignore[call-arg]

    def _every_subset(self, dictionary: Dictionary, y: Any) -> Fit:
        """The curves are most of the work, so NumPy first sees where they are needed. JAX makes all, and chooses."""
        subsets = np.array(self.subsets)
        few = np.sum(subsets[:, None] & np.array(self.design.owners) > 0, axis=1) <= _FEW
        if self.xp is not np or not self.rich or not few.any():
            return self._pass(dictionary, y, subsets, self.rich)
        found = self._pass(dictionary, y, subsets[few], False)
        if not few.all():
            found = jax.tree.map(lambda x: x[:, np.cumsum(few) - 1], found)
        if (again := (found.bias > _ENOUGH) | ~few).any():
            rows, columns = again.any(axis=1), again.any(axis=0)
            for old, new in zip(found, self._pass(dictionary, y[rows], subsets[columns], True)):
                old[again] = new[again[rows][:, columns]]
        return found

    def _pass(self, dictionary: Dictionary, y: Any, subsets: np.ndarray, curved: bool) -> Fit:
        groups = -(-len(subsets) // max(_FITS // len(y), 1))
        padded = np.resize(np.arange(len(subsets)), (groups, -(-len(subsets) // groups)))

        def narrowed(group: np.ndarray) -> Fit:
            wanted = np.any(self.design.needs & ~subsets[group, None] == 0, axis=0)
            own = dictionary if wanted.mean() > 0.6 else dictionary.narrowed(wanted)
            return self._group(own, y, curved, *_subsets(self.design, own.kept, subsets[group], y.shape[1]))

        if self.xp is np:
            found = each(narrowed, padded)
        else:  # one program must serve every group
            widths, table = _subsets(self.design, dictionary.kept, subsets, y.shape[1])
            rows = jax.tree.map(lambda x: self.xp.asarray(x[padded]), table)
            found = each(partial(self._group, dictionary, y, curved, widths), rows)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(subsets)].swapaxes(0, 1), found)

    def _group(self, dictionary: Dictionary, y: Any, curved: bool, widths: list[int], subsets: _Subset) -> Fit:
        """With the axes (subset, target). Every subset has `y` to fit, and then its own curves."""
        xp, w, count, kinds = self.xp, self.weights.ravel(), len(subsets.width), 1 + curved
        targets, weighted = y[None], y * w[None]
        if curved:
            targets = xp.concatenate([targets, each(partial(self._curves, weighted), subsets.linear)])
        own = np.array([[0, 1 + i][:kinds] for i in range(count)])
        moments = dictionary.moments((targets * w[None, None] if curved else weighted).reshape(-1, len(w))).reshape(
            FOLDS, *targets.shape[:2], -1
        )
        moments, square = _padded(moments, 1), held(xp.sum(weighted * y, axis=1))  # padding points at zeros
        grams = _padded(_padded(dictionary.gram, 1).mT, 1)
        kept = np.append(dictionary.kept, -1)
        levels = np.append(self.design.levels[dictionary.kept], 0)

        def solve_at(width: int, columns: Any, moments: Any) -> tuple[Any, Any]:
            columns, level = columns[:width], xp.asarray(levels)[columns[:width]]
            key = kept[columns].tobytes() if self._keeps else None
            if (factors := self._factors.get(key)) is None:
                linear = columns < np.sum(dictionary.kept < self.design.linear)
                factors = _factorise(grams[:, columns[:, None], columns[None]], level, linear, len(w))
                self._factors |= {key: factors} if self._keeps else {}
            coefficients, gain = _solve(*factors, level, levels.max() + 1, square, moments[..., columns])
            return _padded(coefficients, widths[0] + 1 - width), gain

        def solve(row: tuple[_Subset, Any]) -> tuple[Any, Any]:
            solvers = [partial(solve_at, width) for width in widths]
            coefficients, gain = switch(row[0].width, solvers, row[0].columns, moments[:, row[1]])
            return coefficients[..., row[0].places], gain

        coefficients, gain = each(solve, (subsets, own))
        fitted = dictionary.fitted(coefficients.swapaxes(0, 1).reshape(FOLDS, -1, len(dictionary.kept)))

        def assess(row: tuple[Any, ...]) -> Fit:
            left, ranks = targets[row[0]][None] - row[1], dictionary.ranks if self.rich else None
            if xp is np or not curved:
                return _assess(y, self.weights, ranks, left, *row[2:])
            both = each(
                lambda bend: _assess(y, self.weights, ranks, left, row[2], row[3], bend), xp.arange(2, dtype=y.dtype)
            )
            bent = (both.bias[0] > _ENOUGH) | (xp.sum(row[2] > 1) > _FEW)
            return jax.tree.map(lambda x: xp.where(bent[(..., *[None] * (x.ndim - 2))], x[1], x[0]), both)

        return each(assess, (own, fitted.reshape(count, 2, kinds, *y.shape), subsets.bins, gain))

    def _curves(self, weighted: Any, mine: Any) -> Any:
        """For each target, the nonlinear part of a curve in a subset's linear fit."""
        xp, w, linear = self.xp, self.weights.ravel(), self.elements.linear
        gram = xp.where(mine[:, None] & mine[None], self.elements.gram.sum(0)[: len(linear), : len(linear)], 0)
        indices = matmul(least_squares(gram, xp.where(mine[None], matmul(weighted, linear.T), 0)), linear)

        def curve(row: tuple[Any, Any]) -> Any:
            index, bounded = row[0], xp.clip(row[0], -6, 6) / 3
            powers = (xp.ones_like(index), index, square := bounded * bounded, square * bounded)
            curves = xp.stack([*powers, *basis.legendre(xp.tanh(index / 2), 6)])
            white = inverse_root(ridged(matmul(curves * w[None], curves.T)))
            found = matmul(matmul(matmul(white, matmul(curves, row[1])), white), curves)
            return found - index * average(matmul(w * index, found), matmul(w * index, index))

        return each(curve, (basis.standardise(indices), weighted))


def _padded(x: Any, zeros: int) -> Any:
    return namespace(x).concatenate([x, namespace(x).zeros((*x.shape[:-1], zeros), x.dtype)], axis=-1)


def _with_total(by_fold: Any) -> Any:
    return namespace(by_fold).concatenate([by_fold.sum(axis=0, keepdims=True), by_fold])


def _training(with_total: Any) -> Any:
    """From sums over all the folds and over each: those over all, and over all but each."""
    shares = np.vstack([np.ones(FOLDS), 1 - np.eye(FOLDS)]).astype(with_total.dtype)
    return matmul(namespace(with_total).asarray(shares), with_total[1:].reshape(FOLDS, -1)).reshape(with_total.shape)


def _factorise(grams: Any, level: Any, linear: Any, draws: int) -> tuple[Any, Any]:
    """For the fit in sample, and then for that without each fold: the inverse root, and the Gram matrix to judge by."""
    # A twentieth of a draw keeps a product tame where the draws of other folds do not reach.
    ridge, grams = namespace(grams).where(level > 0, 0.05 / draws, 0).astype(grams.dtype), _with_total(grams)
    return each(lambda gram: inverse_root(ridged(gram, ridge, linear)), _training(grams)), grams


def _solve(whites: Any, grams: Any, level: Any, levels: int, square: Any, moments: Any) -> tuple[Any, Any]:
    """A subset's coefficients, shaped (fold, in sample and out, kind, target, column), and what its richest level
    gained over the next. `moments` are shaped (fold, kind, target, column)."""
    xp, width, moments = namespace(grams), len(level), _with_total(moments)
    rotated = matmul(_training(moments).reshape(1 + FOLDS, -1, width), whites.mT).reshape(moments.shape)
    # Columns rise in level, so each level's system is a leading block of the one factorisation.
    within = level[None] <= xp.arange(levels)[:, None]

    def loss(fold: tuple[Any, ...]) -> Any:
        white, gram, rotated, moment = fold
        nested = matmul(xp.where(within[:, None], rotated[None], 0).reshape(-1, width), white)
        excess = matmul(nested, gram).reshape(levels, -1, width) - 2 * moment[None]
        return xp.sum(nested.reshape(excess.shape) * excess, axis=-1)

    losses = each(loss, held((whites, grams, rotated[:, 0], moments[:, 0])))
    inside, outside = (xp.maximum(square[None] + x, 1e-30) for x in (losses[0], losses[1:].sum(axis=0)))
    # Leaning a little towards the out-of-fold loss keeps out a level that only adds noise.
    best, top = xp.argmin(0.45 * xp.log(inside) + 0.55 * xp.log(outside), axis=0), level.max()
    fair = inside**_IN_SAMPLE * outside ** (1 - _IN_SAMPLE)
    gain = xp.where((best >= top) & (top > 0), xp.maximum(fair[top - 1] - fair[top], 0), 0)
    every = matmul(xp.where(within[best][None, None], rotated, 0).reshape(1 + FOLDS, -1, width), whites)
    both = xp.stack([xp.broadcast_to(every[:1], every[1:].shape), every[1:]], axis=1)
    return both.reshape(FOLDS, 2, *moments.shape[1:]), gain


def _assess(y: Any, weights: Any, ranks: Any, left: Any, bins: Any, gain: Any, bend: Any = 1) -> Fit:
    """A subset's results, from what is left of its targets in sample and out. `bend` 0 ignores the curve."""
    xp, w, residuals = namespace(y), weights.ravel(), left[:, 0]
    if left.shape[1] > 1:
        curve = left[:, 1]
        slope = bend * matmul(curve * residuals, w) / (matmul(curve * curve, w) + 1e-6)
        residuals = residuals - slope[..., None] * curve
    # A conditional mean lies within the range of what it averages.
    low, high = (y - held(x) for x in (y.max(axis=1, keepdims=True), y.min(axis=1, keepdims=True)))
    residuals = xp.minimum(xp.maximum(residuals, low[None]), high[None])
    inside, outside = weighted_mean(weights, residuals.reshape(2, len(y), *weights.shape) ** 2)
    floor = float(np.finfo(y.dtype).eps)
    ratio = (outside[:, :1] + floor) / (inside[:, :1] + floor)
    unexplained = _IN_SAMPLE * ratio ** (1 - _IN_SAMPLE) * inside + (1 - _IN_SAMPLE) * ratio**-_IN_SAMPLE * outside
    misfit = xp.zeros_like(gain)
    if ranks is not None:
        found = _in_cells(ranks, bins, weights, residuals[1])
        # Each pair of draws counts in two blocks, so the blocks understate the noise by a factor of root 2.
        share = average(beyond_noise(found[:, 0], 2**0.5 * stderr(found)), found[:, 0])
        share = held(share * xp.minimum(average(unexplained[:, 0], found[:, 0]), 1))
        unexplained, misfit = unexplained - share[:, None] * found, share * found[:, 0]
    # The more coordinates there are, the coarser the cells, and the more they too miss.
    unseen = xp.minimum(0.12 * xp.sum(bins > 1).astype(y.dtype) ** 2, 1.5) * misfit + gain
    bias = xp.minimum(unseen + unexplained[:, 0] * xp.log(ratio[:, 0]) ** 2 / 8, abs(unexplained[:, 0]))
    return Fit(unexplained, misfit, held(bias), outside, residuals[1])


def _in_cells(ranks: Any, bins: Any, weights: Any, residuals: Any) -> Estimate:
    """The covariance between a residual and those of other folds in the same cell: the variance left to explain."""
    xp, w = namespace(weights), weights.ravel()
    cells = max(len(w) // 8, 2 ** min(len(bins), 12))
    digits = xp.minimum((held(ranks) * bins[:, None].astype(w.dtype)).astype(bins.dtype), bins[:, None] - 1)
    cell = xp.sum(digits * (xp.cumprod(bins) // bins)[:, None], axis=0) % cells
    place = cell + cells * xp.repeat(xp.arange(FOLDS, dtype=cell.dtype), len(w) // FOLDS)
    sums, masses = (segment_sums(x, place, FOLDS * cells).reshape(-1, FOLDS, cells) for x in (w[None] * residuals, w))
    others = xp.asarray(1 - np.eye(FOLDS), w.dtype)[None]
    elsewhere = average(matmul(others, sums), matmul(others, masses)).reshape(len(sums), -1)
    return weighted_mean(weights, (residuals * xp.take(elsewhere, place, axis=1)).reshape(-1, *weights.shape))
