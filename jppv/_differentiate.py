"""A model's derivatives as a traced computation."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._decomposition import Decomposition
from ._domains import as_numbers
from ._evaluate import evaluate
from ._jacobian import jacobian
from ._keywords import Fixed
from ._model import Model
from ._names import Names, as_names
from ._precision import is_float


def read_wrt(model: Model, wrt: Names | None) -> tuple[Model, tuple[str, ...]]:
    """The inputs to differentiate by, with containers opened, and the model with floats for them."""
    arrays = model.arrays()
    if wrt is None:
        wrt = [name for name, x in arrays.items() if is_float(x) and not model.is_index(name)]
    names = dict[str, None]()
    for name in as_names(wrt):
        model.input(name)
        names |= dict.fromkeys([leaf for leaf in arrays if leaf.startswith(f"{name}.")] or [name])
    if not names:
        raise ValueError("`wrt` must name one or more of the model's numerical inputs.")
    floats = {}
    for source in (source for name in names for source in model.sources(name)):
        value = model.input(source)
        value = value.value if isinstance(value, Fixed) and type(value.value) is int else value
        if model.is_index(source) or not (hasattr(value, "dtype") or isinstance(value, int | float)):
            raise ValueError(
                f"`{source}` is {'an index' if hasattr(value, 'dtype') else 'no number'}, so it has no derivative."
            )
        floats[source] = (
            value if hasattr(value, "dtype") and is_float(value) else as_numbers(source, np.asarray(value, float))
        )
    return model.replace(floats), tuple(names)


class Slopes(NamedTuple):
    """A result with its derivatives by input, each with the result's axes and then the input's.

    The derivative of a whole decomposition is one too, with the input's axes at the end of its batch.
    """

    valid: Array
    d: Decomposition
    value: Any
    slopes: dict[str, Any]
    errors: dict[str, Any] | None  # the slopes' standard errors, for a function of an estimate


def differentiate(
    model: Model, key: Array | None, dtype: np.dtype, wrt: tuple[str, ...], of: Callable[[Decomposition], Any] | None
) -> Slopes:
    """Of `of(d)`, or of the whole decomposition. An input with batch axes moves at every point at once.

    Where the model is not valid, the values mean nothing.
    """
    sources = {name: model.sources(name) for name in wrt}

    def stepped(steps: dict[str, Array]) -> tuple[Any, Any]:
        changes = dict[str, Array]()
        for name, step in steps.items():
            for source in sources[name]:
                value = changes.get(source, jnp.asarray(model.input(source), dtype))
                changes[source] = value + jnp.broadcast_to(step, value.shape)
        d, valid = evaluate(model.replace(changes), key, dtype)
        if of is None:
            return (d, None), (valid, d)
        ways = None if d.deviations is None else jnp.arange(d.deviations.shape[-2])
        return (of(d), None if ways is None else jax.vmap(lambda way: of(d.moved(way)))(ways)), (valid, d)

    for name, shapes in sources.items():
        if len(set(shapes.values())) > 1:
            raise ValueError(
                f"The inputs that `{name}` stands for differ in shape. Name one of them: {', '.join(shapes)}."
            )
    still = {name: jnp.zeros(next(iter(shapes.values())), dtype) for name, shapes in sources.items()}
    (value, moved), (valid, d), found = jacobian(stepped, still)
    errors = {
        name: jax.tree.map(lambda slope, others: jnp.sqrt(jnp.sum((others - slope[None]) ** 2, axis=0)), *pair)
        for name, pair in found.items()
        if moved is not None
    }
    slopes = {name: pair[0] for name, pair in found.items()}
    for name, step in still.items() if of is None else ():
        inward = partial(
            jnp.moveaxis, source=range(-step.ndim, 0), destination=range(valid.ndim, valid.ndim + step.ndim)
        )
        slopes[name] = jax.tree.map(inward, dataclasses.replace(slopes[name], measures={}))
    return Slopes(valid, d, value, slopes, errors or None)
