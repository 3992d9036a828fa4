"""A model's inputs, by dotted name: declaring, reading, changing and checking them."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jppv._base.labels import align, from_series, is_labelled
from jppv._base.names import unknown
from jppv._base.precision import is_traced
from jppv_kernels.pointwise import Shape
from . import nested, priors
from .domains import INDEX, PRIOR, Domain, as_numbers


class Spec(NamedTuple):
    """An input's values, and how many trailing axes are its own and not a batch (None for all of them)."""

    domain: Domain | None
    rank: int | None = 0
    by_name: bool = False  # whether it is a mapping of such inputs


def input_field(domain: Domain | None, rank: int | None = 0, *, by_name: bool = False, **field: Any) -> Any:
    """Declare a field of a model to be an input, keyword-only by default. Other arguments go to `equinox.field`."""
    return eqx.field(metadata={"input": Spec(domain, rank, by_name)}, **{"kw_only": True, **field})


@cache
def _specs(model: type) -> dict[str, Spec]:
    return {field.name: field.metadata["input"] for field in dataclasses.fields(model) if "input" in field.metadata}


class Inputs:
    """Those of a model that declares them with `input_field`. A model that keeps them otherwise has a subclass."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def roots(self) -> dict[str, Any]:
        """The inputs as they were passed, nested."""
        return {name: getattr(self.model, name) for name in _specs(self.model.__class__)}

    def changed_fields(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that hold the inputs, with these changes."""
        return {name: nested.change(name, value, changes) for name, value in self.roots().items()}

    def spec(self, name: str) -> Spec:
        """The declaration of an input."""
        return _specs(self.model.__class__)[name.partition(".")[0]]

    def nodes(self) -> Iterator[tuple[str, Any, Any, bool]]:
        """Every input and container of inputs: its name, value and parent, and whether it is an array."""
        for name, value in self.roots().items():
            yield from nested.walk(name, value)

    def listed(self, only: str | None = None) -> dict[str, Any]:
        """Everything that a grid may name, with its value. What is costly to find is left out, unless it is `only`."""
        return {name: value for name, value, _, _ in self.nodes()}

    def __contains__(self, name: str) -> bool:
        return name in self.listed(name)

    def __getitem__(self, name: str) -> Any:
        if name not in (found := self.listed(name)):
            raise unknown("input", name, self.listed())
        return found[name]

    def arrays(self, within: str | None = None) -> dict[str, Any]:
        """Every numerical input, or those `within` a container."""
        prefix = f"{within}." if within else ""
        found = ((name, x) for name, x, _, leaf in self.nodes() if leaf and name.startswith(prefix))
        return {name: x if hasattr(x, "dtype") else np.asarray(x) for name, x in found}

    def convert(self, name: str, value: Any) -> Any:
        """A value for this input, in the form that the model stores."""
        if isinstance(value, Mapping) and self.spec(name).by_name and "." not in name:
            return {key: self.convert(f"{name}.{key}", entry) for key, entry in value.items()}
        optional = value is None and self.model.__dataclass_fields__[name.partition(".")[0]].default is None
        if priors.is_distribution(value) and self.spec(name).domain is not PRIOR:
            raise ValueError(f"`{name}` must be a number, not a prior. To give it one, write the model in NumPyro.")
        return value if optional or priors.is_distribution(value) else as_numbers(name, value)

    def normalised(self) -> dict[str, Any]:
        """A new model's fields: each input converted, and those with labels laid out to broadcast by name."""
        found, fields = self.roots(), {}
        for root, value in self.roots().items():
            found |= {f"{root}.{key}": x for key, x in value.items()} if isinstance(value, Mapping) else {}
        # The Series within a mapping of vectors belong to different blocks, and need not share an index.
        ranks = {name: self.spec(name).rank or 0 for name in found}
        found = {name: x if "." in name and ranks[name] else from_series(x, ranks[name]) for name, x in found.items()}
        plain: dict[str, Any] = {}
        if labelled := {name: value for name, value in found.items() if is_labelled(value)}:
            plain, fields["labels"] = align(labelled, ranks)
        return fields | {name: self.convert(name, value) for name, value in self.changed_fields(plain).items()}

    def sources(self, name: str) -> dict[str, Shape]:
        """The inputs that a name stands for, itself unless it is shared, each with the shape of its own axes."""
        shape, rank = np.shape(self[name]), self.spec(name).rank
        return {name: shape if rank is None else shape[max(len(shape) - rank, 0) :]}

    def core_shape(self, name: str) -> Shape:
        """The shape of an input's own axes."""
        return next(iter(self.sources(name).values()))

    def accepts(self, name: str, value: Any) -> bool:
        """Whether an input can be a traced array of this one's type."""
        return True

    def is_index(self, name: str) -> bool:
        """Whether an input picks among things, and so has no derivative."""
        return self.spec(name).domain is INDEX

    def most_observations(self) -> float:
        """How large `n` may be."""
        return np.inf

    def domains(self) -> dict[str, Domain]:
        """The values that each numerical input may take."""
        found = {}
        for name, _, parent, _ in (node for node in self.nodes() if node[-1]):
            in_prior = priors.is_distribution(parent)
            found[name] = priors.domain(parent, name.rpartition(".")[2]) if in_prior else self.spec(name).domain
        return {name: domain for name, domain in found.items() if domain is not None}

    def batch_shapes(self) -> dict[str, Shape]:
        """The leading axes of each input that has any."""
        ranks = ((name, x, self.spec(name).rank) for name, x in self.arrays().items())
        return {name: x.shape[: x.ndim - rank] for name, x, rank in ranks if rank is not None and x.ndim > rank}

    def batch_shape(self) -> Shape:
        """The shape that the inputs' leading axes broadcast to."""
        shapes = self.batch_shapes()
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            listed = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items())
            raise ValueError(f"The inputs' batch axes do not broadcast: {listed}. For a product, use a grid.") from None


def inputs_of(model: Any) -> Inputs:
    """A model's inputs."""
    return model._inputs(model)


def substitute[M](model: M, changes: Mapping[str, Any], **fields: Any) -> M:
    """A copy with some inputs or fields changed. Nothing is converted or checked, and other names are passed over."""
    copy = object.__new__(type(model))
    copy.__dict__.update(model.__dict__, **fields)
    copy.__dict__.update(inputs_of(copy).changed_fields(changes))
    return copy


def validate(model: Any) -> None:
    """Raise a `ValueError` that names the cause, if any concrete input is invalid."""
    arrays = (inputs := inputs_of(model)).arrays()
    for name, domain in inputs.domains().items():
        domain.require(name, arrays[name])
    inputs.batch_shape()
    for holds, message in model.conditions() or ():
        if not is_traced(holds) and not np.all(holds):
            raise ValueError(message)


def is_valid(model: Any) -> Any:
    """The traced counterpart of `validate`, for one point."""
    joint, valid = [holds for holds, _ in model.conditions() or ()], jnp.array(True)
    arrays = (inputs := inputs_of(model)).arrays()
    for holds in (*(domain.holds(arrays[name]) for name, domain in inputs.domains().items()), *joint):
        valid &= jnp.all(holds)
    return valid
