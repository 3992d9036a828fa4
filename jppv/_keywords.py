"""Models whose inputs are the keyword arguments of a user's function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from . import _priors
from ._domains import as_numbers
from ._model import Model, Spec


@jax.tree_util.register_static
@dataclass(frozen=True)
class Fixed:
    """An input that is not traced: a string, a flag, a Python integer or a function. Changing it compiles anew."""

    value: Any


def _is_opaque(value: Any) -> bool:
    return isinstance(value, Fixed) or _priors.is_distribution(value)


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(entry) is int or _is_numbers(entry) for entry in value)
    # A traced Python integer would overflow and could not set a shape, so it is `Fixed` instead.
    if isinstance(value, float | jax.Array):
        return True
    return hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biuf"


def _hashable(value: Any) -> Any:
    return tuple(np.asarray(value).tolist()) if hasattr(value, "__array__") and np.ndim(value) else value


def as_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Stored inputs, as the function takes them."""
    return jax.tree.map(lambda x: x.value if isinstance(x, Fixed) else x, dict(arguments), is_leaf=_is_opaque)


def traces(attempt: Callable[[], Any]) -> bool:
    """Whether a user's function can be traced with the types that it is given."""
    try:
        attempt()
    except (TypeError, IndexError):
        return False
    return True


class KeywordModel(Model):
    """Its inputs reach the function whole, and never batch by shape."""

    arguments: Any

    def __post_init__(self) -> None:
        if not isinstance(self.arguments, Mapping):
            raise TypeError(
                f"`inputs` must map the function's keyword arguments to values; got {self.arguments!r:.80}."
            )
        self.arguments = {name: self.convert(name, value) for name, value in self.arguments.items()}

    def roots(self) -> dict[str, Any]:
        return self.arguments

    def store(self, roots: dict[str, Any]) -> None:
        object.__setattr__(self, "arguments", roots)

    def spec(self, name: str) -> Spec:
        return Spec(None, None)

    def convert(self, name: str, value: Any) -> Any:
        if hasattr(value, "columns"):  # a DataFrame
            value = {column: value[column].to_numpy() for column in value.columns}

        def leaf(x: Any) -> Any:
            if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                return x
            return x if _is_opaque(x) else as_numbers(name, x, integers=True) if _is_numbers(x) else Fixed(_hashable(x))

        return jax.tree.map(leaf, value, is_leaf=lambda x: _is_opaque(x) or _is_numbers(x))

    def on_device(self) -> Self:
        """With JAX arrays for inputs, to run the function outside a trace."""
        return self.replace({name: jax.numpy.asarray(x) for name, x in self.arrays().items()})
