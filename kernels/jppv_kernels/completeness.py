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
_REST = 4  # the allowance, as a multiple of what is found: higher powers hold the rest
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
    parts = [y.reshape(len(y), _PARTS, -1).transpose(1, 0, 2) for y in (white, bounded, weighted[None])]
    z, curves, r = parts[0], parts[1], parts[2] - weighted.mean()
    features = [(z * r).sum(-1), (curves * r).sum(-1) / 2**0.5, matmul(z * r, z.mT) / 2**0.5]
    if len(x) <= _CUBIC:
        features.append(jax.lax.map(lambda p: matmul(p[0][:, None] * (p[0] * p[1])[None], p[0].T), (z, r)) / 6**0.5)
    total = jnp.zeros((), x.dtype)
    for sums in (feature.reshape(_PARTS, -1) for feature in features):
        products = jnp.triu(matmul(sums, sums.T), 1)
        ratio = average(products.sum(), jnp.sqrt(jnp.sum(products**2)))
        total += 2 * products.sum() * jnp.clip((ratio - 3.5) / 1.5, 0, 1)
    return total


def allowances(
    variables: Sequence[Float[Array, "size n"]],
    subsets: Sequence[int],
    residuals: Float[Array, "subsets n"],
    weights: Float[Array, "n"],
    unexplained: Float[Array, "subsets"],
) -> Array:
    """By how much each v(S) may be too small. The variables are standardised, and the residuals are out of fold."""
    owners = np.repeat(1 << np.arange(len(variables)), [len(x) for x in variables])
    rows = [np.flatnonzero(owners & subset) for subset in subsets]
    sizes, left = np.array(list(map(len, rows))), jnp.maximum(unexplained, 0)
    # Where the test is weak, a share of the residual as large as its noise could hide from it.
    noise = np.where(sizes > _MOST, 1, sizes / len(weights))
    found = left * jnp.asarray(np.where(noise > 0.1, 2 * noise, 0), left.dtype)
    elements = jnp.concatenate([*variables, jnp.zeros_like(weights)[None]])
    for least, most in ((FEW, _CUBIC), (_CUBIC, _MOST)):
        if len(tried := np.flatnonzero((sizes > least) & (sizes <= most))):
            width = int(sizes[tried].max())
            padded = np.array([[*rows[i], *[-1] * (width - len(rows[i]))] for i in tried.tolist()])
            seen = jax.lax.map(lambda x: _found(elements[x[0]], x[1] * weights), (padded, residuals[tried]))
            found = found.at[tried].add(_REST * seen)
    # v(S) is at most that of a superset.
    masks = np.array(subsets)
    within = (masks[:, None] & ~masks[None] == 0) & (masks[:, None] != masks[None])
    surely = jnp.maximum(left - 2 * found, 0)
    return jnp.minimum(found, _SPAN * jnp.maximum(left - jnp.where(within, surely[None], 0).max(axis=1), 0))
