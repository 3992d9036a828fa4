"""Digests that are the same in every process, and differ whenever a result could."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jppv._base.precision import is_key
from .lazy_axis import LazyAxis

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2"}


def of_values(*values: Any) -> str:
    """The digest of nested containers of arrays and text."""
    digest = hashlib.sha256()
    for token in _tokens(values):
        data = token.encode() if isinstance(token, str) else token
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


def plain(array: Any) -> np.ndarray:
    """An array, or a random key's bits, in NumPy."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def _tokens(value: Any) -> Iterator[Any]:
    if isinstance(value, ClosedJaxpr | Jaxpr):  # whose arguments count by position
        jaxpr = getattr(value, "jaxpr", value)
        yield from _tokens(_outputs(value, [f"{i} {v.aval.str_short()}" for i, v in enumerate(jaxpr.invars)]))
    elif isinstance(value, LazyAxis):
        yield f"{value.about} {value.positions}"
    elif isinstance(value, Mapping):
        yield from _tokens(list(value.items()))
    elif isinstance(value, list | tuple):
        yield f"{len(value)} of"
        for entry in value:
            yield from _tokens(entry)
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = plain(value)
        yield f"{array.dtype} {array.shape}"
        yield repr(array.tolist()) if array.dtype == object else np.ravel(array).view(np.uint8).data
    elif isinstance(value, str):
        yield repr(value)
    else:  # a rule for derivatives or batches changes no value, and has no stable text
        yield "function" if callable(value) and not isinstance(value, type) else _ADDRESS.sub("", repr(value))


def of_program(traced: Any, arguments: Iterable[Any]) -> str:
    """The digest of what a program computes from arguments like these, and from the data that it closes over.

    Each value's digest is that of its operation and its operands' digests. So it owes nothing to names, to JAX's
    caches, or to the order of arguments and statements, which NumPyro's distributions leave to Python's hash seed.
    """
    return of_values(_outputs(traced, [of_values(argument) for argument in arguments]))


def _outputs(program: Any, arguments: Sequence[str]) -> list[str]:
    jaxpr = getattr(program, "jaxpr", program)
    constants = map(of_values, getattr(program, "consts", ()))
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments]))

    def read(variables: Any) -> list[str]:
        return [of_values(v.aval.str_short(), plain(v.val)) if isinstance(v, Literal) else known[v] for v in variables]

    for eqn in jaxpr.eqns:
        known |= zip(eqn.outvars, _apply(eqn, read(eqn.invars)))
    return read(jaxpr.outvars)


def _apply(eqn: Any, operands: list[str]) -> list[str]:
    name, params = eqn.primitive.name, eqn.params
    inner = [x for x in params.values() if isinstance(x, ClosedJaxpr | Jaxpr)]
    what: Any
    if name in _CALLS and len(inner) == 1 and len(getattr(inner[0], "jaxpr", inner[0]).invars) == len(operands):
        return _outputs(inner[0], operands)
    if name == "cond":
        what = operands[0], [_outputs(branch, operands[1:]) for branch in params["branches"]]
    elif name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = [of_values("state", i, start) for i, start in enumerate(operands[second:])]
        test, body = operands[:first] + state, operands[first:second] + state
        what = state, _outputs(params["cond_jaxpr"], test), _outputs(params["body_jaxpr"], body)
    else:
        what = operands, sorted((key, value) for key, value in params.items() if key != "name")
    digest = of_values(name, what)
    return [f"{digest} {i}" for i in range(len(eqn.outvars))]
