"""Whether a result rests on an index that lies outside what it picks from, which JAX clamps in silence.

Models do read past an end on purpose, and then discard what they read, as in `jnp.where(t < n, y[t], forecast)`. So a
copy of the program spoils whatever such an index picks, and only a result that changes is at fault.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.lax import GatherScatterMode


def _spoil(eqn: Any, operand: Array, *indices: Array) -> Array:
    found = eqn.primitive.bind(operand, *indices, **eqn.params)
    if eqn.primitive.name == "gather":
        filling = eqn.params | {"mode": GatherScatterMode.FILL_OR_DROP, "fill_value": False}
        inside = eqn.primitive.bind(jnp.ones(operand.shape, bool), *indices, **filling)
    else:
        limits = zip(indices, operand.shape, eqn.params["slice_sizes"])
        inside = jnp.all(jnp.array([(start >= 0) & (start <= length - size) for start, length, size in limits]))
    other = ~found if found.dtype == bool else (jnp.nan_to_num(found) * 1.25 + 1).astype(found.dtype)
    return jax.lax.select(jnp.broadcast_to(inside, found.shape), found, other)


def _picks(eqn: Any) -> bool:
    """Whether it reads at an index, and the user has not said what lies beyond the end."""
    if eqn.primitive.name not in ("gather", "dynamic_slice"):
        return False
    fill = eqn.params.get("fill_value")
    chosen = eqn.params.get("mode") == GatherScatterMode.CLIP or (fill is not None and abs(fill) < 2**31)
    return not chosen and not jax.dtypes.issubdtype(eqn.outvars[0].aval.dtype, jax.dtypes.extended)


def _spoiled(value: Any) -> Any:
    """A program, or any parameter of a primitive."""
    if type(value) is tuple:
        return tuple(map(_spoiled, value))
    if not isinstance(value, Jaxpr):
        return value

    def rewritten(eqn: Any) -> Any:
        if not _picks(eqn):
            return eqn.replace(params={name: _spoiled(x) for name, x in eqn.params.items()})
        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type) for v in eqn.invars]
        (call,) = jax.make_jaxpr(jax.jit(partial(_spoil, eqn)))(*shapes).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars)

    return value.replace(eqns=list(map(rewritten, value.eqns)))


def _has_picks(jaxpr: Any) -> bool:
    return any(_picks(eqn) or any(map(_has_picks, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


def with_spoiled[Result](fn: Callable[[], Result]) -> tuple[Result, Result | None]:
    """Its result; and that of the copy, if it reads at any index."""
    closed, example = jax.make_jaxpr(fn, return_shape=True)()

    def result(jaxpr: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(example), jax.core.eval_jaxpr(jaxpr, closed.consts))

    return result(closed.jaxpr), result(_spoiled(closed.jaxpr)) if _has_picks(closed.jaxpr) else None


def first_outside(fn: Callable[[], Any]) -> str:
    """The index and the range, in JAX's words."""
    with suppress(ValueError):  # it cannot look into every loop
        return str(jax.jit(checkify.checkify(fn, checkify.index_checks))()[0].get()).rpartition(": ")[2].strip(". ")
    return "an index is out of bounds"
