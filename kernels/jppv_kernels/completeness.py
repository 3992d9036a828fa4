"""Whether a regression on many coordinates has left some of its target behind.

Cells see nothing among more than a few coordinates. But what a fit misses nearly always shows in part as a correlation
of its residuals with low powers of the whitened coordinates. Each block of draws estimates those correlations, and the
products of different blocks' estimates sum, without bias, to the variance that they would explain.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from . import basis
from .arrays import each, matmul, namespace
from .cholesky import inverse_root
from .ratios import average

FEW = 5  # coordinates, up to which cells are enough
_MOST = 512  # coordinates, past which nothing can be shown
_CUBIC = 20  # and up to which products of three are tried
_PARTS = 16
_REST = 12  # the allowance, as a multiple of what is found: higher powers hold the rest
_GROSS = 0.1  # an allowance, as a share of the target's variance
_SPAN = 0.6  # the greatest allowance, as a share of what a fit leaves, so that two errors span it


def _whitened(x: Any) -> Any:
    """In two passes, since the first leaves a nearly collinear direction short."""
    xp = namespace(x)
    for _ in range(2):
        ridge = 4 * len(x) * float(np.finfo(x.dtype).eps) * xp.eye(len(x), dtype=x.dtype)
        x = matmul(inverse_root(matmul(x, x.T) / x.shape[1] + ridge), x)
    return xp.clip(x, -4, 4)


def _found(x: Any, residuals: Float[Any, "targets n"]) -> Any:
    """The variance that low powers explain surely, and probably. The residuals are multiplied by the weights."""
    xp, identity = namespace(x), namespace(x).eye(len(x), dtype=x.dtype)[None]
    bounded = basis.standardise(xp.stack(basis.legendre(xp.tanh(x / 2), 5)[1:])).reshape(-1, x.shape[1])
    z, curves = (y.reshape(len(y), _PARTS, -1).transpose(1, 0, 2) for y in (_whitened(x), bounded))

    def one(weighted: Any) -> Any:
        r = (weighted - weighted.mean()).reshape(_PARTS, 1, -1)
        # Hermite polynomials, so that no power repeats a lower one.
        first, second = matmul(z, r.mT)[..., 0], matmul(z * r, z.mT) - identity * r.sum(-1, keepdims=True)
        features = [first, matmul(curves, r.mT) / 2**0.5, second / 2**0.5]
        if len(x) <= _CUBIC:
            third = each(lambda p: matmul(p[0][:, None] * (p[0] * p[1])[None], p[0].T), (z, r))
            lower = identity[..., None] * first[:, None, None]
            features.append((third - lower - lower.swapaxes(1, 3) - lower.swapaxes(2, 3)) / 6**0.5)
        total, least = xp.zeros(2, x.dtype), xp.asarray([3.5, 0.5], x.dtype)
        for sums in (feature.reshape(_PARTS, -1) for feature in features):
            products = xp.triu(matmul(sums, sums.T), 1)
            ratio = average(products.sum(), xp.sqrt(xp.sum(products**2)))
            total = total + 2 * products.sum() * xp.clip((ratio - least) / 1.5, 0, 1)
        return total

    return each(one, residuals)


def allowances(
    variables: Sequence[Float[Any, "size n"]],
    subsets: Sequence[int],
    targets: Float[Any, "targets n"],
    residuals: Float[Any, "targets subsets n"],
    weights: Float[Any, "n"],
    unexplained: Float[Any, "targets subsets"],
    misfit: Float[Any, "targets subsets"],
) -> Any:
    """By how much each v(S) may be too small. The variables are standardised, and the residuals are out of fold.

    `misfit` is what the cells have found, which is further evidence that more is missed.
    """
    owners = np.repeat(1 << np.arange(len(variables)), [len(x) for x in variables])
    rows = [np.flatnonzero(owners & subset) for subset in subsets]
    xp, sizes = namespace(weights), np.array(list(map(len, rows)))
    if sizes.max() <= FEW:
        return xp.zeros_like(unexplained)
    # Where the test is weak, much could hide from it. A target that jumps between a few values has its residuals in the
    # few draws near a jump, and only those count.
    left, squares = xp.maximum(unexplained, 0), residuals**2
    kurtosis = average(xp.mean(squares**2, axis=-1), squares.mean(axis=-1) ** 2)
    jumps = xp.mean(targets == xp.roll(targets, len(weights) // 2, 1), axis=1, dtype=left.dtype, keepdims=True) > 0.1
    noise = xp.asarray(np.where(sizes > _MOST, 1, sizes * (sizes > FEW) / len(weights)), left.dtype)[None]
    found = left * xp.maximum(10 * (noise * xp.where(jumps, xp.maximum(2 * kurtosis - 8, 1), 1) - 0.05), 0)
    elements = xp.concatenate([*variables, xp.zeros_like(weights)[None]])
    seen = xp.zeros((2, *left.shape), left.dtype)
    for least, most in ((FEW, _CUBIC), (_CUBIC, _MOST)):
        if len(tried := np.flatnonzero(among := (sizes > least) & (sizes <= most))):
            width = int(sizes[tried].max())
            padded = np.array([[*rows[i], *[-1] * (width - len(rows[i]))] for i in tried.tolist()])
            weighted = residuals.swapaxes(0, 1)[tried] * weights[None, None]
            own = each(lambda x: _found(elements[x[0]], x[1]), (padded, weighted))[np.cumsum(among) - 1].T
            seen = xp.where(among[None, None], own + misfit[None], seen)
    # Once any fit is shown to be far from complete, weaker evidence will do for the others.
    found = found + _REST * xp.where((_REST * seen[0] > _GROSS).any(axis=1, keepdims=True), seen[1], seen[0])
    # v(S) is at most that of a superset.
    masks = np.array(subsets)
    within = (masks[:, None] & ~masks[None] == 0) & (masks[:, None] != masks[None])
    surely = xp.where(within[None], xp.maximum(left - 2 * found, 0)[:, None], 0).max(axis=-1)
    return xp.minimum(found, _SPAN * xp.maximum(left - surely, 0))
