"""Every term of a Gaussian whose variables are vectors.

Write the variables as `factor @ z` and the prediction as `loading @ z`, for independent standard normals z. Then
m_S is the projection of `loading` on the rows of S, and T(i | S) is the squared distance between two projections.
Each variable in turn doubles the subsets, by a block step of Gram-Schmidt. The bases do not involve `loading`, so
any number of predictions share them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from .arrays import matmul
from .ratios import average
from .whiten import factorise, negligible, whiten

_JITTER = 16  # roundings


@partial(jax.jit, static_argnums=2)
def _orthonormal(rows: Float[Array, "subsets d r"], variances: Float[Array, "d"], floor: float) -> Array:
    return jax.vmap(lambda rows: matmul(whiten(matmul(rows, rows.T), variances, floor)[1], rows))(rows)


def bases(factor: Float[Array, "d r"], sizes: Sequence[int], *, definite: bool = False) -> list[Array]:
    """For variable j, orthonormal rows for what it adds to each subset of the earlier ones: (2^j, size, r).

    For a factor known to be `definite` no rank has to be guessed, which keeps directions however narrow they are.
    """
    variances, rest, found = jnp.sum(factor**2, axis=1), factor[None], []
    for size, end in zip(sizes, accumulate(sizes)):
        block, rest = rest[:, :size], rest[:, size:]
        if definite:
            basis = jnp.linalg.qr(block.mT)[0].mT
        else:
            basis = _orthonormal(block, variances[end - size : end], negligible(block.dtype))
            if size > 1:  # nearly dependent rows come out only roughly orthogonal, which a second pass mends
                basis = _orthonormal(basis, jnp.ones(size, basis.dtype), negligible(block.dtype) ** 0.5)
        found.append(basis)
        rest = jnp.concatenate([rest, rest - matmul(matmul(rest, basis.mT), basis)])
    return found


def block_terms(found: Sequence[Array], loading: Float[Array, "r"]) -> tuple[Array, ...]:
    """For each variable, its terms given every subset of the others."""
    left = loading[None]  # what each subset leaves unexplained
    for basis in found:
        gained = matmul(basis, left[..., None])[..., 0]
        left = jnp.concatenate([left, left - matmul(gained[:, None], basis)[:, 0]])
    pairs = (left.reshape(-1, 2, 2**i, len(loading)) for i in range(len(found) - 1))
    terms = [jnp.sum((pair[:, 0] - pair[:, 1]) ** 2, axis=-1).reshape(-1) for pair in pairs]
    return (*terms, jnp.sum(gained**2, axis=-1))


def from_covariance(
    covariance: Float[Array, "d d"], sizes: Sequence[int], eps: float, loading_of: Callable[[Array, Array], Array]
) -> tuple[Array, tuple[Array, ...], Array]:
    """The loading, given `factorise`'s results; the terms; and by how much of their sum rounding may have moved one.

    That is twice the change that a jitter of a few roundings makes, for entries with the precision `eps`. It is tried
    only if some direction is narrow and yet not dropped, so a well-conditioned or exactly singular covariance costs
    nothing. If others are dropped as well, the jitter hides a few more, to show what such directions hold.
    """

    def prepared(covariance: Array) -> tuple[Array, Array, list[Array]]:
        factor, white = factorise(covariance)
        return factor, white, bases(factor, sizes)

    factor, white, found = prepared(covariance)
    terms = block_terms(found, loading := loading_of(factor, white))

    still, plain, before = stop_gradient((covariance, (factor, white, found), (jnp.sum(loading**2), terms)))
    variances = jnp.diagonal(still)
    shares = average(plain[0] ** 2, variances[:, None]).max(axis=0)
    narrow = jnp.any((shares > 0) & (shares < eps**0.5))
    dropped = jnp.sum(shares > eps) < jnp.sum(variances > 0)
    jitter = jnp.where(dropped, max(eps**0.7, _JITTER * eps), _JITTER * eps).astype(still.dtype)
    moved = jax.lax.cond(narrow, lambda: prepared(still + jnp.diag(jitter * variances)), lambda: plain)

    def error() -> Array:
        loading = stop_gradient(loading_of(*moved[:2]))
        gap = jnp.stack([abs(a - b).max() for a, b in zip(before[1], block_terms(moved[2], loading))]).max()
        # The jitter's own variance moves the sum, all in one direction. Rounding does far less of that.
        direct = abs(jnp.sum(loading**2) - before[0])
        return average(2 * jnp.maximum(gap - direct, 0) + direct * eps / jitter, before[0])

    return loading, terms, jax.lax.cond(narrow, error, lambda: jnp.zeros((), still.dtype))
