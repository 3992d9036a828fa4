"""Whether a matrix is a covariance."""

import operator
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

_UNROLLED = 9  # up to this size a batch of LAPACK calls would cost as much as the terms


def is_covariance(matrix: Float[Array, "d d"], slack: float) -> Bool[Array, ""]:
    """Whether it is finite, and symmetric and positive semi-definite to within `slack` on the scale of correlations.

    Inflating the diagonal by `slack` makes such a matrix definite, and so Cholesky's algorithm succeeds on it alone.
    """
    matrix = jax.lax.stop_gradient(matrix)
    size, tiny = len(matrix), float(jnp.finfo(matrix.dtype).tiny)
    if size > _UNROLLED:
        variances = jnp.diagonal(matrix)
        sd = jnp.sqrt(variances)
        symmetric = jnp.all(abs(matrix - matrix.T) <= slack * sd[:, None] * sd[None])
        factor = jnp.linalg.cholesky(matrix + jnp.diag(slack * variances + tiny))
        return symmetric & jnp.all(jnp.isfinite(factor))

    spreads = [jnp.sqrt(matrix[i, i]) for i in range(size)]
    left = {(i, j): matrix[i, j] for i in range(size) for j in range(i + 1, size)}
    checks = [abs(entry - matrix[j, i]) <= slack * spreads[i] * spreads[j] for (i, j), entry in left.items()]
    left |= {(i, i): (1 + slack) * matrix[i, i] + tiny for i in range(size)}
    for p in range(size):
        checks.append((left[p, p] > 0) & (left[p, p] < jnp.inf))
        inverse = 1 / left[p, p]
        left = {(i, j): entry - left[p, i] * inverse * left[p, j] for (i, j), entry in left.items() if i > p}
    return reduce(operator.and_, checks)
