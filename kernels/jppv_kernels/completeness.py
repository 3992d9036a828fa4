"""Whether a regression on many coordinates has left some of its target behind.

Cells see nothing among more than a few coordinates. But what a fit misses nearly always shows in part as a correlation
of its residuals with low powers of the whitened coordinates. Each block of draws estimates those correlations, and the
products of different blocks' estimates sum, without bias, to the variance that they would explain.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from . import basis
from .ratios import average
from .whiten import inverse_root, matmul

FEW = 5  # coordinates, up to which cells are enough
_MOST = 512  # coordinates, past which nothing can be shown
_CUBIC = 20  # and up to which products of three are tried
_PARTS = 16
_REST = 12  # the allowance, as a multiple of what is found: higher powers hold the rest
_SPAN = 0.6  # the greatest allowance, as a share of what a fit leaves, so that two errors span it


def _whitened(x: Array) -> Array:
    """In two passes, since the first leaves a nearly collinear direction short."""
    for _ in range(2):
        ridge = 4 * len(x) * float(jnp.finfo(x.dtype).eps) * jnp.eye(len(x), dtype=x.dtype)
        x = matmul(inverse_root(matmul(x, x.T) / x.shape[1] + ridge), x)
    return jnp.clip(x, -4, 4)


def _found(x: Array, weighted: Array) -> Array:
    """The variance that low powers are seen to explain beyond noise. `weighted` holds residuals times weights."""
    white = _whitened(x)
    bounded = basis.standardise(jnp.stack(basis.legendre(jnp.tanh(x / 2), 5)[1:])).reshape(-1, x.shape[1])
    series = (white, bounded, (weighted - weighted.mean())[None])
    z, curves, r = (y.reshape(len(y), _PARTS, -1).transpose(1, 0, 2) for y in series)
    # Hermite polynomials, so that no power repeats a lower one.
    first, identity = (z * r).sum(-1), jnp.eye(len(x), dtype=x.dtype)[None]
    second = matmul(z * r, z.mT) - identity * r.sum(-1, keepdims=True)
    features = [first, (curves * r).sum(-1) / 2**0.5, second / 2**0.5]
    if len(x) <= _CUBIC:
        third = jax.lax.map(lambda p: matmul(p[0][:, None] * (p[0] * p[1])[None], p[0].T), (z, r))
        lower = identity[..., None] * first[:, None, None]
        features.append((third - lower - lower.swapaxes(1, 3) - lower.swapaxes(2, 3)) / 6**0.5)
    total = jnp.zeros((), x.dtype)
    for sums in (feature.reshape(_PARTS, -1) for feature in features):
        products = jnp.triu(matmul(sums, sums.T), 1)
        ratio = average(products.sum(), jnp.sqrt(jnp.sum(products**2)))
        total += 2 * products.sum() * jnp.clip((ratio - 3.5) / 1.5, 0, 1)
    return total


def allowances(
    variables: Sequence[Float[Array, "size n"]],
    subsets: Sequence[int],
    target: Float[Array, "n"],
    residuals: Float[Array, "subsets n"],
    weights: Float[Array, "n"],
    unexplained: Float[Array, "subsets"],
    misfit: Float[Array, "subsets"],
) -> Array:
    """By how much each v(S) may be too small. The variables are standardised, and the residuals are out of fold.

    `misfit` is what the cells have found, which is further evidence that more is missed.
    """
    owners = np.repeat(1 << np.arange(len(variables)), [len(x) for x in variables])
    rows = [np.flatnonzero(owners & subset) for subset in subsets]
    sizes, left = np.array(list(map(len, rows))), jnp.maximum(unexplained, 0)
    # Where the test is weak, much could hide from it. A target that jumps between a few values has its residuals in the
    # few draws near a jump, and only those count.
    kurtosis = average(jnp.mean(residuals**4, axis=1), jnp.mean(residuals**2, axis=1) ** 2)
    jumps = jnp.mean(target == jnp.roll(target, len(target) // 2), dtype=left.dtype) > 0.1
    noise = jnp.asarray(np.where(sizes > _MOST, 1, sizes * (sizes > FEW) / len(weights)), left.dtype)
    found = left * jnp.maximum(10 * (noise * jnp.where(jumps, jnp.maximum(2 * kurtosis - 8, 1), 1) - 0.05), 0)
    elements = jnp.concatenate([*variables, jnp.zeros_like(weights)[None]])
    for least, most in ((FEW, _CUBIC), (_CUBIC, _MOST)):
        if len(tried := np.flatnonzero((sizes > least) & (sizes <= most))):
            width = int(sizes[tried].max())
            padded = np.array([[*rows[i], *[-1] * (width - len(rows[i]))] for i in tried.tolist()])
            seen = jax.lax.map(lambda x: _found(elements[x[0]], x[1] * weights), (padded, residuals[tried]))
            found = found.at[tried].add(_REST * (seen + misfit[tried]))
    # v(S) is at most that of a superset.
    masks = np.array(subsets)
    within = (masks[:, None] & ~masks[None] == 0) & (masks[:, None] != masks[None])
    surely = jnp.maximum(left - 2 * found, 0)
    return jnp.minimum(found, _SPAN * jnp.maximum(left - jnp.where(within, surely[None], 0).max(axis=1), 0))
