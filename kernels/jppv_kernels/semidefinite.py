"""Whether a matrix is a covariance."""

import operator
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

_UNROLLED = 12  # up to this size a batch of LAPACK calls would cost as much as the terms


def is_covariance(matrix: Float[Array, "d d *lanes"], slack: float) -> Bool[Array, "*lanes"]:
    """Whether it is finite, and symmetric and positive semi-definite to within `slack` on the scale of correlations.

    Inflating the diagonal by `slack` makes such a matrix definite, and so Cholesky's algorithm succeeds on it alone.
    """
    matrix = jax.lax.stop_gradient(matrix)
    size, tiny = len(matrix), float(jnp.finfo(matrix.dtype).tiny)
    if size > _UNROLLED:
        matrix = jnp.moveaxis(matrix, (0, 1), (-2, -1))
        sd = jnp.sqrt(jnp.diagonal(matrix, axis1=-2, axis2=-1))
        symmetric = abs(matrix - matrix.mT) <= slack * sd[..., None] * sd[..., None, :]
        diagonal = jnp.broadcast_to(jnp.eye(size, dtype=bool), matrix.shape)
        factor = jnp.linalg.cholesky(jnp.where(diagonal, (1 + slack) * matrix + tiny, matrix))
        return jnp.all(symmetric & jnp.isfinite(factor), axis=(-2, -1))

    left = {(i, j): matrix[i, j] for i in range(size) for j in range(i + 1, size)}
    checks = [((entry - matrix[j, i]) / slack) ** 2 <= matrix[i, i] * matrix[j, j] for (i, j), entry in left.items()]
    left |= {(i, i): (1 + slack) * matrix[i, i] + tiny for i in range(size)}
    for p in range(size):
        checks.append((left[p, p] > 0) & (left[p, p] < jnp.inf))
        inverse = 1 / left[p, p]
        left = {(i, j): entry - left[p, i] * inverse * left[p, j] for (i, j), entry in left.items() if i > p}
    return reduce(operator.and_, checks)
