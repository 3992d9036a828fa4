"""Whether a user's function is the same as before.

`jax.jit` knows a function by its identity: it compiles again for every new lambda, and misses a changed global, closure
or array. So each verb traces the function afresh, and JAX's caches know it by the program that results.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprTypeError, Literal, check_jaxpr, jaxprs_in_params
from jax.tree_util import Partial

from jppv._base.closures import with_new_views
from jppv._base.precision import is_float, is_traced, unshared
from jppv_kernels.closures import hoisted
from .fingerprint import of_program


@dataclass(eq=False, repr=False)
class Pinned:
    """There is one for each distinct program. It calls the function that was last seen to compute that."""

    fn: Any
    renews: bool = False  # whether JAX may hold stale conversions of the arrays that it reads
    signature: Any = None
    example: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with with_new_views((self.fn, args, kwargs)) if self.renews else nullcontext():
            return self.fn(*args, **kwargs)


_known = WeakValueDictionary[Any, Pinned]()


@jax.default_matmul_precision("highest")
def _stage(fn: Callable[..., Any], *examples: Any) -> tuple[Any, list[Any]]:
    found = hoisted(lambda *arguments: unshared(fn(*arguments)), *examples)
    # Copies do not change with the user's arrays, and let JAX forget the conversions that it has just made.
    return found.func, [np.array(x) if isinstance(x, np.ndarray) else x for x in found.args[0]]


def call_staged(fn: Callable[..., Any], *arguments: Any) -> Any:
    """`fn(*arguments)` under a trace that will be cached, which then holds none of the user's own arrays."""
    replay, constants = _stage(fn, *arguments)
    return replay(constants, *arguments)


def _stage_now(fn: Any, probe: Callable[..., Any], *examples: Any) -> tuple[Any, ...]:
    """A second try has new views, if an array was converted or types clashed: JAX may have held an old conversion."""
    with suppress(TypeError):
        replay, constants = _stage(partial(probe, Pinned(fn)), *examples)
        if all(
            x.itemsize != 4 and jnp.result_type(float) == np.float64 for x in constants if isinstance(x, np.ndarray)
        ):
            return False, replay, constants
    return True, *_stage(partial(probe, Pinned(fn, renews=True)), *examples)


def _beyond_values(jaxpr: Any) -> Iterator[Any]:
    """What a program's digest leaves out: its host callbacks, and the user's own rules for derivatives."""
    for eqn in jaxpr.eqns:
        if not (inner := list(jaxprs_in_params(eqn.params))):
            yield from (x for x in eqn.params.values() if callable(x) and not isinstance(x, type))
        elif eqn.primitive.name.startswith("custom_") and "-packages" not in str(inner[0].debug_info.func_filename):
            with suppress(Exception):  # a rule that cannot be traced is in no compiled program
                yield _gradient_digest(jaxpr, eqn)
        for program in inner:
            yield from _beyond_values(program)


def _gradient_digest(jaxpr: Any, eqn: Any) -> str:
    operands = list(dict.fromkeys(v for v in eqn.invars if not isinstance(v, Literal)))
    step = jaxpr.replace(constvars=[], invars=operands, outvars=eqn.outvars, eqns=[eqn])

    def loss(values: list[Any]) -> Any:
        return sum(jnp.sum(x**2) for x in jax.core.eval_jaxpr(step, [], *values) if is_float(x))

    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in operands]
    return of_program(jax.make_jaxpr(jax.grad(loss, allow_int=True))(shapes), range(len(shapes)))


def _intern(fresh: Pinned, replay: Any, constants: list[Any]) -> Pinned:
    digest = of_program(replay.jaxpr, [*constants, *range(len(constants), len(replay.jaxpr.invars))])
    key = (digest, fresh.signature, jax.tree.structure(replay.example), *_beyond_values(replay.jaxpr))
    if (found := _known.get(key)) is None:
        try:
            check_jaxpr(replay.jaxpr)
        except JaxprTypeError as error:
            raise ValueError(
                "Your function reads a NumPy array that JAX still holds in another precision, for an earlier trace. "
                "Pass it among the inputs, or make it anew with .copy()."
            ) from error
        found = _known[key] = fresh
    found.fn, found.renews = fresh.fn, fresh.renews
    return found


def _signature(examples: Any) -> Any:
    leaves, structure = jax.tree.flatten(examples)
    return structure, *((x.shape, x.dtype) for x in map(jax.typeof, leaves))


def pin(fn: Any, probe: Callable[..., Any], *examples: Any) -> Pinned:
    """`fn`, known by what `probe(fn, *examples)` computes. The probe must return all that a result could depend on."""
    signature = _signature(examples)
    if isinstance(fn, Pinned):
        if fn.signature == signature:
            return fn
        fn = fn.fn
    renews, replay, constants = _stage_now(fn, probe, *examples)
    fresh = Pinned(fn, renews, signature, replay.example)
    return fresh if any(map(is_traced, constants)) else _intern(fresh, replay, constants)  # tracers last one call


def staged(argument: str, fn: Any, *examples: Any) -> Any:
    """`fn` for arguments like these, as a pytree whose leaves are all that it closes over. Errors name `argument`."""
    if not callable(fn):
        raise TypeError(f"`{argument}` must be a function; got {fn!r:.80}.")
    try:
        _, replay, constants = _stage_now(fn, operator.call, *examples)
    except jax.errors.JAXTypeError as error:
        raise TypeError(f"`{argument}` is traced, so write it with jax.numpy, and without float() or `if`.") from error
    signature = _signature((constants, jax.tree.leaves(examples)))
    return Partial(_intern(Pinned(replay, False, signature, replay.example), replay, []), constants)
