"""Control flow that runs on the host when it can, and is traced when it must be."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax

from .. import _priors
from .._jit import quick_jit
from .._precision import in_transform, unshared

State = TypeVar("State")


def repeat(more: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    """A while loop. On the host each step is a program of its own, which can be interrupted and is compiled once."""
    if in_transform():
        return jax.lax.while_loop(more, step, state)
    while more(state):
        state = step(state)
    return state


def compiled(fn: Any = None, *, static: tuple[str, ...] = ()) -> Any:
    """`jax.jit`, under the promotion rules that NumPyro needs, and with full precision in the user's own products."""
    if fn is None:
        return partial(compiled, static=static)
    jitted = quick_jit(fn, static_argnames=static)

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _priors.lenient(), jax.default_matmul_precision("highest"):
            return jitted(*unshared(args), **kwargs)

    return call
