"""Models whose inputs are the keyword arguments of a user's function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from jppv._base.precision import is_key, traced_dtype
from . import priors
from .abilities import CallsUserCode
from .domains import as_numbers
from .inputs import Inputs, Spec, inputs_of, substitute
from .model import Model


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """An input that is not traced: a string, a flag, a Python integer or a function. Changing it compiles anew."""

    value: Any


def _is_opaque(value: Any) -> bool:
    return isinstance(value, Static) or priors.is_distribution(value)


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(entry) is int or _is_numbers(entry) for entry in value)
    # A traced Python integer would overflow and could not set a shape, so it is `Static` instead.
    if isinstance(value, float | jax.Array):
        return True
    return hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biuf"


def _hashable(value: Any) -> Any:
    return tuple(np.asarray(value).tolist()) if hasattr(value, "__array__") and np.ndim(value) else value


def as_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Stored inputs, as the function takes them."""
    return jax.tree.map(lambda x: x.value if isinstance(x, Static) else x, dict(arguments), is_leaf=_is_opaque)


class KeywordInputs(Inputs):
    """They reach the function whole, and never batch by shape."""

    def roots(self) -> dict[str, Any]:
        return self.model.arguments

    def changed_fields(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {"arguments": super().changed_fields(changes)}

    def spec(self, name: str) -> Spec:
        return Spec(None, None)

    def convert(self, name: str, value: Any) -> Any:
        if hasattr(value, "columns"):  # a DataFrame
            value = {column: value[column].to_numpy() for column in value.columns}

        def leaf(x: Any) -> Any:
            if is_key(x) or _is_opaque(x):
                return x
            return as_numbers(name, x, integers=True) if _is_numbers(x) else Static(_hashable(x))

        return jax.tree.map(leaf, value, is_leaf=lambda x: _is_opaque(x) or _is_numbers(x))

    def accepts(self, name: str, value: Any) -> bool:
        model = substitute(self.model, {name: value})
        try:
            if isinstance(model, CallsUserCode):
                model.pinned(traced_dtype(()))
        except (TypeError, IndexError):
            return False
        return True


class KeywordModel(Model):
    """A model of the keyword `arguments`."""

    _inputs: ClassVar[type[Inputs]] = KeywordInputs
    arguments: Any

    def __post_init__(self) -> None:
        if not isinstance(self.arguments, Mapping):
            raise TypeError(f"`inputs` must map the function's keywords to values; got {self.arguments!r:.80}.")
        self.arguments = {name: inputs_of(self).convert(name, value) for name, value in self.arguments.items()}
