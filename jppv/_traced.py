"""A user's function of a `Decomposition`, as data.

`jax.jit` knows a function by its identity: it compiles again for every new lambda, and misses a changed global. Tracing
the function on each call, and knowing it by the program that results, does neither.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ._decomposition import Decomposition
from ._precision import call_unshared


@dataclass(frozen=True)
class _Program:
    text: str
    structure: Any
    jaxpr: Any = field(compare=False)


class Traced(eqx.Module):
    """Call it on a decomposition with the shapes that it was traced for."""

    program: _Program = eqx.field(static=True)
    constants: list[Any]

    def __call__(self, d: Decomposition) -> Any:
        leaves = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(d))
        return self.program.structure.unflatten(jnp.asarray(x, d.total.dtype) for x in leaves)


def traced(
    argument: str, fn: Callable[[Decomposition], Any], example: Decomposition, *, scalar: bool = False
) -> Traced:
    """`argument` names the function in errors."""
    if not callable(fn):
        raise TypeError(
            f'`{argument}` must be a function of a Decomposition, such as lambda d: d.share("mu"); got {fn!r:.80}.'
        )
    try:
        closed, result = jax.make_jaxpr(lambda d: call_unshared(fn, d), return_shape=True)(example)
    except jax.errors.JAXTypeError as error:
        raise TypeError(f"`{argument}` is traced, so write it with jax.numpy, and without float() or `if`.") from error
    if scalar and getattr(result, "shape", None) != ():
        raise ValueError(f"`{argument}` must return one number; got {result}. Reduce it, as with .max() or .mean().")
    return Traced(_Program(str(closed.jaxpr), jax.tree.structure(result), closed.jaxpr), list(closed.consts))
