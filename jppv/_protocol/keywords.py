"""Models whose inputs are the keyword arguments of a user's function."""

import hashlib
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from jppv._base.precision import is_key, is_traced, traced_dtype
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


@jax.tree_util.register_static
class Concrete(Static):
    """Numbers that the function reads with NumPy or Python, and so gets as they were given. They count by content."""

    def __init__(self, value: Any) -> None:
        stored = pickle.dumps(value)
        self.__dict__.update(value=pickle.loads(stored), digest=hashlib.sha256(stored).digest())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Concrete) and vars(self)["digest"] == vars(other)["digest"]

    def __hash__(self) -> int:
        return hash(vars(self)["digest"])


def _is_opaque(value: Any) -> bool:
    return isinstance(value, Static) or priors.is_distribution(value)


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(entry) in (int, bool) or _is_numbers(entry) for entry in value)
    # A traced Python integer would overflow and could not set a shape, so it is `Static` instead.
    if isinstance(value, float | jax.Array):
        return True
    return hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biuf"


def _hashable(value: Any) -> Any:
    return tuple(np.asarray(value).tolist()) if hasattr(value, "__array__") and np.ndim(value) else value


def as_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Stored inputs, as the function takes them."""
    return jax.tree.map(lambda x: x.value if isinstance(x, Static) else x, dict(arguments), is_leaf=_is_opaque)


def as_input(name: str, value: Any, *, concrete: bool = False) -> Any:
    """A keyword argument, as it is stored. If `concrete`, none of it will be traced that is not so already."""

    def is_whole(x: Any) -> bool:
        return _is_opaque(x) or _is_numbers(x) or hasattr(x, "columns")

    def leaf(x: Any) -> Any:
        if is_key(x) or _is_opaque(x):
            return x
        if concrete and (is_whole(x) or hasattr(x, "__array__")) and not any(map(is_traced, jax.tree.leaves(x))):
            return Concrete(x)
        if hasattr(x, "columns"):  # a DataFrame
            return {column: leaf(x[column].to_numpy()) for column in x.columns}
        return as_numbers(name, x, integers=True) if _is_numbers(x) else Static(_hashable(x))

    return jax.tree.map(leaf, value, is_leaf=is_whole)


class KeywordInputs(Inputs):
    """They reach the function whole, and never batch by shape."""

    def roots(self) -> dict[str, Any]:
        return self.model.arguments

    def changed_fields(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {"arguments": super().changed_fields(changes)}

    def spec(self, name: str) -> Spec:
        return Spec(None, None)

    def convert(self, name: str, value: Any) -> Any:
        return as_input(name, value)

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
