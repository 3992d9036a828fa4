"""The posterior of a linear model with independent normal priors and known noise."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from .arrays import matmul
from .evidence import LOG_2PI
from .whiten import negligible, whiten


class Posterior(NamedTuple):
    """The weights are `scale * (mean + factor @ z)`, for standard normals z."""

    scale: Float[Array, "d"]
    mean: Float[Array, "d"]
    factor: Float[Array, "d d"]
    log_evidence: Array
    proper: Array


def linear_mixed(
    design: Float[Array, "n d"], y: Float[Array, "n"], prior_sd: Float[Array, "d"], noise_sd: Array
) -> Posterior:
    """The posterior under priors centred on 0, whose spreads may be 0 or infinite.

    The data are first reduced to d equivalent rows, which a sweep over the spreads does only once. A QR factorisation
    then adds the prior: forming the precision would lose the directions that only the prior pins down.
    """
    gram = matmul(design.T, design)
    # Sums over many rows carry more rounding than `factorise` allows for, and a crossed design is always singular.
    root, white = whiten(gram, jnp.diagonal(gram), negligible(gram.dtype, len(gram)))
    rows, seen = root.T, matmul(white, matmul(y, design))
    unexplained = jnp.sum((y - matmul(design, matmul(seen, white))) ** 2)

    flat = jnp.isinf(prior_sd)
    scale = jnp.where(flat, 1, prior_sd)
    stacked = jnp.concatenate([rows * (scale / noise_sd)[None], jnp.diag((~flat).astype(scale.dtype))])
    q, r = jnp.linalg.qr(stacked)
    factor = solve_triangular(r, jnp.eye(len(r), dtype=r.dtype))
    target = jnp.concatenate([seen / noise_sd, jnp.zeros_like(seen)])
    mean = matmul(factor, matmul(target, q))

    misfit = unexplained / noise_sd**2 + jnp.sum((target - matmul(stacked, mean)) ** 2)
    pivots = abs(jnp.diagonal(r))
    log_evidence = -len(y) * (LOG_2PI / 2 + jnp.log(noise_sd)) - jnp.log(pivots).sum() - misfit / 2
    proper = jnp.all(~flat | (pivots**2 > negligible(r.dtype, len(r)) ** 1.5 * jnp.sum(stacked**2, axis=0)))
    return Posterior(scale, mean, factor, jnp.where(flat.any(), -jnp.inf, log_evidence), proper)
