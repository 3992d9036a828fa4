"""Integrands that are 0, with every derivative, at the nodes where they cannot be computed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .closures import hoisted


def guarded(at: Callable[[Array], tuple[Any, ...]], peak: Array, refuge: Array) -> Callable[[Array], tuple[Any, ...]]:
    """`at` returns a log density and then anything. The result has the density over that at `peak` in its place.

    `refuge` is a point at which all is well.
    """

    def masked(x: Array, usable: Array) -> tuple[Any, ...]:
        log_density, *rest = at(jnp.where(usable, x, refuge))
        usable &= log_density - peak > jnp.log(jnp.finfo(x.dtype).tiny) / 2
        return jax.tree.map(lambda y: jnp.where(usable, y, 0), (jnp.exp(log_density - peak), *rest))

    # Only under differentiation is a node tried first: a product of 0 and inf must then not even be formed.
    return partial(_tried, hoisted(masked, refuge, jnp.array(True)))


@jax.custom_jvp
def _tried(masked: Any, x: Array) -> tuple[Any, ...]:
    return masked(x, jnp.array(True))


@partial(_tried.defjvp, symbolic_zeros=True)
def _tried_jvp(primals: tuple[Any, Array], tangents: tuple[Any, Any]) -> Any:
    usable = _tried(*jax.lax.stop_gradient(primals))[0] > 0
    leaves, structure = jax.tree.flatten(primals)
    # What does not move is left out, since its own derivative may be infinite, as at a count of 0.
    steps = {i: step for i, step in enumerate(jax.tree.leaves(tangents)) if not isinstance(step, SymbolicZero)}

    def moved(changes: dict[int, Array]) -> Any:
        masked, x = jax.tree.unflatten(structure, [changes.get(i, leaf) for i, leaf in enumerate(leaves)])
        return masked(x, usable)

    return jax.jvp(moved, ({i: leaves[i] for i in steps},), (steps,))
