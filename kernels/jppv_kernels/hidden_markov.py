"""The next state of a hidden Markov model, as a table over the emissions."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .arrays import matmul
from .ratios import average


def histories(
    transition: Float[Array, "s s"],
    emission: Float[Array, "s m"],
    initial: Float[Array, "s"],
    estimates: Int[Array, "n"],
) -> Float[Array, "m**n s"]:
    """The joint probability of each sequence of emissions and the next state, if the filter gives these estimates.

    The filter's estimate is its most probable state, the first of any that tie to within rounding.
    """
    joint, tie = initial[None], 1 - 8 * (len(estimates) + 1) * float(jnp.finfo(initial.dtype).eps)
    for estimate in estimates:
        filtered = (joint[:, None] * emission.T[None]).reshape(-1, len(initial))
        best = jnp.argmax(filtered >= tie * filtered.max(axis=1, keepdims=True), axis=1).astype(estimate.dtype)
        joint = matmul(jnp.where((best == estimate)[:, None], filtered, 0), transition)
        joint = average(joint, joint.sum())
    return joint


def emission_table(
    joint: Float[Array, "h s"], emission: Float[Array, "s m"], values: Float[Array, "s"]
) -> tuple[Array, ...]:
    """By history and next emission: the weight, and the mean and variance of the next state's value."""
    cells = joint[:, None] * emission.T[None]
    weights = cells.sum(axis=-1)
    mean = average(matmul(cells, values), weights)
    return weights, mean, average(jnp.sum(cells * (values[None, None] - mean[..., None]) ** 2, axis=-1), weights)
