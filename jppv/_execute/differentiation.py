"""A model's derivatives as a traced computation."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.names import Names, as_names
from jppv._base.precision import is_float
from jppv._protocol import Concrete, Model, Static, inputs_of, substitute
from jppv._result import Decomposition
from .evaluation import evaluate
from .jacobians import jacobian


def read_wrt(model: Model, wrt: Names | None) -> tuple[Model, tuple[str, ...]]:
    """The inputs to differentiate by, with containers opened, and the model with floats for them."""
    inputs = inputs_of(model)
    if wrt is None:
        wrt = [name for name, x in inputs.arrays().items() if is_float(x) and not inputs.is_index(name)]
    names = dict[str, None]()
    for name in as_names(wrt):
        inputs[name]
        names |= dict.fromkeys(inputs.arrays(name) or [name])
    if not names:
        raise ValueError("`wrt` must name one or more of the model's numerical inputs.")
    floats = {}
    for source in (source for name in names for source in inputs.sources(name)):
        value = inputs[source]
        if isinstance(value, Concrete):
            raise ValueError(
                f"The function reads `{source}` with NumPy or Python, so it has no derivative. Use jax.numpy."
            )
        value = value.value if isinstance(value, Static) and type(value.value) is int else value
        if inputs.is_index(source) or not (hasattr(value, "dtype") or isinstance(value, int | float)):
            kind = "an index" if hasattr(value, "dtype") else "no number"
            raise ValueError(f"`{source}` is {kind}, so it has no derivative.")
        floats[source] = value if hasattr(value, "dtype") and is_float(value) else np.asarray(value, float)
    return substitute(model, floats), tuple(names)


class Differentiated(NamedTuple):
    """A result with its derivatives by input, each with the result's axes and then the input's.

    The derivative of a whole decomposition is one too, with the input's axes at the end of its batch.
    """

    valid: Array
    d: Decomposition
    value: Any
    derivatives: dict[str, Any]
    errors: dict[str, Any] | None  # the derivatives' standard errors, for a function of an estimate


def _stderr(value: Array, moved: Array) -> Array:
    return jnp.sqrt(jnp.sum((moved - value[None]) ** 2, axis=0))


def differentiate(
    model: Model, key: Array | None, dtype: np.dtype, wrt: tuple[str, ...], of: Callable[[Decomposition], Any] | None
) -> Differentiated:
    """Of `of(d)`, or of the whole decomposition. An input with batch axes moves at every point at once.

    Where the model is not valid, the values mean nothing.
    """
    sources = {name: inputs_of(model).sources(name) for name in wrt}

    def stepped(steps: dict[str, Array]) -> tuple[Any, Any]:
        changes = dict[str, Array]()
        for name, step in steps.items():
            for source in sources[name]:
                value = changes.get(source, jnp.asarray(inputs_of(model)[source], dtype))
                changes[source] = value + jnp.broadcast_to(step, value.shape)
        d, valid = evaluate(substitute(model, changes), key, dtype)
        if of is None:
            return (d, None), (valid, d)
        ways = None if d.deviations is None else jnp.arange(d.deviations.shape[-2])
        return (of(d), None if ways is None else jax.vmap(lambda way: of(d.moved(way)))(ways)), (valid, d)

    for name, shapes in sources.items():
        if len(set(shapes.values())) > 1:
            raise ValueError(f"`{name}` stands for inputs that differ in shape. Name one of them: {', '.join(shapes)}.")
    still = {name: jnp.zeros(next(iter(shapes.values())), dtype) for name, shapes in sources.items()}
    (value, moved), (valid, d), found = jacobian(stepped, still)
    errors = None if moved is None else {name: jax.tree.map(_stderr, *pair) for name, pair in found.items()}
    derivatives = {name: pair[0] for name, pair in found.items()}
    for name, step in still.items() if of is None else ():
        own = range(valid.ndim, valid.ndim + step.ndim)
        inward = partial(jnp.moveaxis, source=range(-step.ndim, 0), destination=own)
        derivatives[name] = jax.tree.map(inward, dataclasses.replace(derivatives[name], measures={}))
    return Differentiated(valid, d, value, derivatives, errors)
