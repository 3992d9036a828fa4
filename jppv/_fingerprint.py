"""Digests that are the same in every process, and differ whenever a result could."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from ._column import Column

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_COSMETIC = {"name", "debug_info", "ctx_mesh"}  # parameters of an operation that leave its result alone


def of_values(*values: Any) -> str:
    """The digest of nested containers of arrays, text and traced programs.

    That of a program covers its operations and the data that it closes over, but not where it was defined.
    """
    digest = hashlib.sha256()
    for token in _tokens(values):
        data = token.encode() if isinstance(token, str) else token
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


def plain(array: Any) -> np.ndarray:
    """An array, or a random key's bits, in NumPy."""
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def _tokens(value: Any) -> Iterator[Any]:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        yield from _tokens(list(getattr(value, "consts", ())))
        yield from _operations(value.jaxpr if isinstance(value, ClosedJaxpr) else value)
    elif isinstance(value, Column):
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


def _operations(jaxpr: Jaxpr) -> Iterator[Any]:
    # JAX's own text would do, but for leaving out constants and naming subprograms by what its caches happen to hold.
    numbers: dict[Any, int] = {}

    def refer(variables: Any) -> list[Any]:
        return [
            (v.aval.str_short(), plain(v.val)) if isinstance(v, Literal) else numbers.setdefault(v, len(numbers))
            for v in variables
        ]

    yield from _tokens([refer(jaxpr.constvars), refer(jaxpr.invars), [v.aval.str_short() for v in jaxpr.invars]])
    for eqn in jaxpr.eqns:
        parameters = sorted((name, x) for name, x in eqn.params.items() if name not in _COSMETIC)
        yield from _tokens([eqn.primitive.name, refer(eqn.invars), refer(eqn.outvars), parameters])
    yield from _tokens(refer(jaxpr.outvars))
