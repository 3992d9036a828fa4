"""Functions that close over traced values, for kernels with a derivative rule of their own."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial


def hoisted(fn: Callable[..., Any], *examples: Any) -> Partial:
    """`fn` as a pytree whose leaves are all that it closes over.

    `jax.closure_convert` leaves integer tracers behind, which a rule that is run after their trace then leaks.
    """
    closed, result = jax.make_jaxpr(fn, return_shape=True)(*examples)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(result)

    def run(constants: list[Any], *arguments: Any) -> Any:
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, constants, *arguments))

    return Partial(run, list(closed.consts))
