"""Functions that close over arrays, as pytrees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.tree_util import Partial


@dataclass(frozen=True, eq=False)
class Replay:
    """A traced function. Its jaxpr takes the constants and then the arguments' leaves."""

    jaxpr: Any
    example: Any  # of the result

    def __call__(self, constants: list[Any], *arguments: Any) -> Any:
        leaves = jax.core.eval_jaxpr(self.jaxpr, [], *constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.example), leaves)


def hoisted(fn: Callable[..., Any], *examples: Any) -> Any:
    """`fn` as a pytree whose leaves are all that it closes over.

    `jax.closure_convert` leaves integer tracers behind, which a rule that is run after their trace then leaks.
    """
    closed, example = jax.make_jaxpr(fn, return_shape=True)(*examples)
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
    return Partial(Replay(jaxpr, example), list(closed.consts))
