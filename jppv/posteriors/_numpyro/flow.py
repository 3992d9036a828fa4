"""Control flow that runs on the host when it can, and is traced when it must be."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax

from jppv._base import interrupts
from jppv._base.precision import in_transform, unshared
from jppv._protocol import priors


def repeat[State](more: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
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
    jitted = jax.jit(fn, static_argnames=static)

    def through(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        interrupts.check()
        with priors.lenient(), jax.default_matmul_precision("highest"):
            return method(*unshared(args), **kwargs)

    call: Any = wraps(fn)(partial(through, jitted))
    call.lower = partial(through, jitted.lower)
    return call
