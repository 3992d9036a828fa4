"""The inverse of a positive definite matrix's Cholesky factor, in NumPy or JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap
from jaxtyping import Float

from .arrays import matmul, namespace


def inverse_root(matrix: Float[Any, "d d"]) -> Any:
    """NaN if the matrix is not positive definite."""
    if namespace(matrix) is jnp:
        return _traced(matrix)
    try:
        return _inverse(np.linalg.cholesky(matrix))
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def _inverse(lower: np.ndarray) -> np.ndarray:
    """By halves. NumPy has no triangular solve, and SciPy's has threads of its own, which would fight with NumPy's."""
    if (half := len(lower) // 2) < 24:
        return np.tril(np.linalg.inv(lower))
    found = np.zeros_like(lower)
    found[:half, :half], found[half:, half:] = _inverse(lower[:half, :half]), _inverse(lower[half:, half:])
    found[half:, :half] = -found[half:, half:] @ lower[half:, :half] @ found[:half, :half]
    return found


@jax.custom_jvp
@sequential_vmap
def _traced(matrix: Array) -> Array:
    """A batch is taken one at a time. JAX's batched LAPACK calls wait on the pool of threads that they run in, so that
    as many of them at once as there are cores never return."""
    root = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root), dtype=root.dtype), lower=True)


@_traced.defjvp
def _traced_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    white = _traced(primals[0])
    moved = matmul(matmul(white, tangents[0]), white.T)
    return white, -matmul(jnp.tril(moved) - jnp.diag(jnp.diagonal(moved)) / 2, white)
