"""What only some models can do. A model has an ability by having its methods."""

from collections.abc import Callable
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np
from jax import Array

from jppv._result import Evidence
from .graph import DATA, Graph, Y, arrows
from .model import Context, Model
from .varying import Varying


@runtime_checkable
class HasGraph(Protocol):
    """For `structure`, which otherwise assumes that every variable bears on the data and on Y."""

    def graph(self) -> Graph:
        """What proofs may rely on, whatever the inputs."""


@runtime_checkable
class HasEvidence(Protocol):
    """For model averages. Where the evidence is a by-product, `point` passes it to `result` instead."""

    def evidence(self) -> Evidence:
        """The evidence at one point."""


@runtime_checkable
class HasFutureData(Protocol):
    """For `sample_size(future=True)`."""

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        """A draw of the data's inputs once there are `n` observations in all, given those so far. For one point."""


@runtime_checkable
class CallsUserCode(Protocol):
    """For a model that holds a user's function, which may compute something else at the next call."""

    def pinned(self, dtype: np.dtype) -> Any:
        """The same model, which JAX's caches know by what the function computes now."""


@runtime_checkable
class Fittable(Protocol):
    """For a model that needs decisions on the host, outside any transform."""

    def needs_fit(self) -> bool:
        """Whether this one does."""

    def fit(self, context: Context, varying: Varying, wrt: tuple[str, ...]) -> Model:
        """A model with the same results at these points, and the same derivatives in these inputs."""


def has[Ability](model: Model, ability: Callable[..., Ability]) -> TypeGuard[Ability]:
    """As `isinstance`, which for a protocol would take a tenth of a small call."""
    return issubclass(type(model), ability)  # type: ignore[arg-type]


def needs_fit(model: Model) -> bool:
    """Whether a call outside any transform goes through `fit`."""
    return has(model, Fittable) and model.needs_fit()


def graph_of(model: Model) -> Graph:
    """The model's own graph, or one that proves nothing."""
    return model.graph() if isinstance(model, HasGraph) else Graph(arrows(model.variables, DATA, Y))


def future_data(model: Model, key: Array, n: Array) -> dict[str, Array]:
    """The model's own draw."""
    if not isinstance(model, HasFutureData):
        raise ValueError(f"A {type(model).__name__} cannot draw the data still to come. Pass a function as `future`.")
    return model.future_data(key, n)
