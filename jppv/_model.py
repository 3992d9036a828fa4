"""The protocol between models and verbs."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jppv_kernels.pointwise import Axes, Shape

from . import _nested, _priors
from ._decomposition import Decomposition
from ._domains import INDEX, PRIOR, Domain, as_numbers
from ._graph import DATA, Graph, Y, arrows
from ._labels import Labels, align, from_series, is_labelled
from ._layout import Layout
from ._names import unknown
from ._precision import is_traced
from ._results import Evidence, Story

Input = Any  # a number, a NumPy or JAX array, or an `xarray.DataArray`
Condition = tuple[Any, str]  # whether something holds, and the error if it does not


class Context(NamedTuple):
    """What a verb passes down to a model: the key for sampling, if the user gave one, and the type to compute in."""

    key: Array | None
    dtype: np.dtype
    evidence: bool = False  # whether the result is to carry the model's evidence


class Varying(NamedTuple):
    """Inputs that vary over a grid of points: each array starts with those of the grid's axes that it varies along."""

    names: tuple[str, ...]
    arrays: tuple[Any, ...]
    axes: tuple[Axes, ...]
    shape: Shape

    def at(self, index: tuple[int, ...]) -> dict[str, Any]:
        """Their values at one point."""
        return {name: x[tuple(index[a] for a in along)] for name, x, along in zip(self.names, self.arrays, self.axes)}


ONE_POINT = Varying((), (), (), ())


def position_name(axis: int) -> str:
    """The input through which a model that was solved over a grid learns the position along one axis."""
    return f"#{axis}"


class Request(NamedTuple):
    """What a model is to be solved for: at which points, and with which derivatives."""

    context: Context
    varying: Varying
    wrt: tuple[str, ...]


class Spec(NamedTuple):
    """An input's values, and how many trailing axes are its own and not a batch (None for all of them)."""

    domain: Domain | None
    rank: int | None = 0
    by_name: bool = False  # whether it is a mapping of such inputs


def given(
    domain: Domain | None, rank: int | None = 0, *, by_name: bool = False, kw_only: bool = True, **field: Any
) -> Any:
    """Declare a field of a model to be an input."""
    return eqx.field(metadata={"input": Spec(domain, rank, by_name)}, kw_only=kw_only, **field)


@cache
def _specs(model: type) -> dict[str, Spec]:
    return {field.name: field.metadata["input"] for field in dataclasses.fields(model) if "input" in field.metadata}


class Model(eqx.Module):
    """What every verb takes. A model declares its inputs with `given`, and decomposes a single point.

    Checking, broadcasting, labels, sweeping and precision are done for it.
    """

    if TYPE_CHECKING:

        @property
        def variables(self) -> tuple[str, ...]:
            """The names of the conditioning variables: a class attribute, a static field or a property."""

    else:
        variables: eqx.AbstractVar[tuple[str, ...]]
    # An input whose square is added to the total and the residual after `point`, so that no term waits on it.
    noise: ClassVar[str | None] = None
    labels: Labels = eqx.field(static=True, default=Labels(), kw_only=True, repr=False)

    # Equinox wraps each method in a pytree whenever it is looked up, which would dominate a small call.
    __getattribute__ = object.__getattribute__

    @abc.abstractmethod
    def point(self, context: Context) -> tuple[Decomposition, Any]:
        """The decomposition for traced inputs with no batch axes, and whether it can be trusted."""

    @property
    def fits(self) -> bool:
        """Whether a call outside any transform should go through `solved`."""
        return False

    def solved(self, request: Request) -> "Model":
        """A model with the same results, once whatever needs decisions on the host is done. Inputs are concrete."""
        return self

    def check(self) -> None:
        """Raise for a mistake that shapes alone reveal, or that only concrete values can. Inputs may be batched."""

    def conditions(self) -> Iterable[Condition]:
        """What the inputs must satisfy jointly, written so as to work on NumPy and on traced arrays."""
        return ()

    def graph(self) -> Graph:
        """What `structure` may rely on. By default nothing: every variable bears on the data and on Y."""
        return Graph(arrows(self.variables, DATA, Y))

    def evidence(self) -> Evidence:
        """The evidence at one point, unless `point` attached it."""
        raise ValueError(f"A {type(self).__name__} supplies no evidence. Give ModelAverage its `weights`.")

    def explain_failure(self) -> str:
        """Why `point` may distrust its result although the inputs passed their checks."""
        return "The result is not a number: the inputs overflow the floating-point range. Rescale them."

    def result(
        self, layout: Layout, story: Story, *values: Array, method: str = "closed form", **measures: Array
    ) -> Decomposition:
        """A decomposition from the mean, total and residual, then the layout's columns as scalars or vectors."""
        mean, total, residual, *terms = values
        parts = tuple(term.reshape(-1) for term in terms)
        return Decomposition(self.variables, mean, total, residual, parts, layout, story, method, measures)

    def __post_init__(self) -> None:
        found = self.roots()
        for root, nested in self.roots().items():
            if isinstance(nested, Mapping):
                found |= {f"{root}.{key}": value for key, value in nested.items()}
        # The Series within a mapping of vectors belong to different blocks, and need not share an index.
        found = {
            name: x if "." in name and self.spec(name).rank else from_series(x, self.spec(name).rank)
            for name, x in found.items()
        }
        plain: dict[str, Any] = {}
        if labelled := {name: value for name, value in found.items() if is_labelled(value)}:
            plain, labels = align(labelled, {name: self.spec(name).rank or 0 for name in labelled})
            object.__setattr__(self, "labels", labels)
        roots = {name: self.convert(name, _nested.change(name, value, plain)) for name, value in self.roots().items()}
        self.store(roots)
        self.validate()

    def roots(self) -> dict[str, Any]:
        """The inputs as they were passed, nested."""
        return {name: getattr(self, name) for name in _specs(type(self))}

    def store(self, roots: dict[str, Any]) -> None:
        """The inverse of `roots`, for a model that is still being built."""
        for name, value in roots.items():
            object.__setattr__(self, name, value)

    def spec(self, name: str) -> Spec:
        """The declaration of an input, by its dotted name."""
        return _specs(type(self))[name.partition(".")[0]]

    def convert(self, name: str, value: Any) -> Any:
        """A value for this input, in the form that the model stores."""
        if isinstance(value, Mapping) and self.spec(name).by_name and "." not in name:
            return {key: self.convert(f"{name}.{key}", entry) for key, entry in value.items()}
        optional = value is None and type(self).__dataclass_fields__[name.partition(".")[0]].default is None
        if _priors.is_distribution(value) and self.spec(name).domain is not PRIOR:
            raise ValueError(f"`{name}` must be a number, not a prior. To give it one, write the model in NumPyro.")
        return value if optional or _priors.is_distribution(value) else as_numbers(name, value)

    def nodes(self) -> Iterator[tuple[str, Any, Any, bool]]:
        """Every input and container of inputs: its dotted name, value and parent, and whether it is an array."""
        for name, value in self.roots().items():
            yield from _nested.walk(name, value)

    def arrays(self) -> dict[str, Any]:
        """Every numerical input, by its dotted name."""
        return {
            name: value if hasattr(value, "dtype") else np.asarray(value)
            for name, value, _, leaf in self.nodes()
            if leaf
        }

    def inputs(self) -> dict[str, Any]:
        """Everything that a grid may name, with its value."""
        return {name: value for name, value, _, _ in self.nodes()}

    def input(self, name: str) -> Any:
        """One of the `inputs`."""
        if name not in (inputs := self.inputs()):
            raise unknown("input", name, inputs)
        return inputs[name]

    def sources(self, name: str) -> dict[str, tuple[int, ...]]:
        """The inputs that a name stands for, itself unless it is shared, each with the shape of its own axes."""
        shape, rank = np.shape(self.input(name)), self.spec(name).rank
        return {name: shape if rank is None else shape[max(len(shape) - rank, 0) :]}

    def takes(self, name: str, value: Any) -> bool:
        """Whether an input can be a traced array of this one's type."""
        return True

    def is_index(self, name: str) -> bool:
        """Whether an input picks among things, and so has no derivative."""
        return self.spec(name).domain is INDEX

    def most_observations(self) -> float:
        """How large `n` may be."""
        return np.inf

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        """A draw of the data's inputs once there are `n` observations in all, given those so far. For one point."""
        raise ValueError(
            f"A {type(self).__name__} cannot draw the data still to come. Pass a function as `future`, or leave it out."
        )

    def domains(self) -> dict[str, Domain]:
        """The values that each numerical input may take."""
        found = {
            name: _priors.domain(parent, name.rpartition(".")[2])
            if _priors.is_distribution(parent)
            else self.spec(name).domain
            for name, _, parent, leaf in self.nodes()
            if leaf
        }
        return {name: domain for name, domain in found.items() if domain is not None}

    def replace(self, changes: Mapping[str, Any], **fields: Any) -> Self:
        """A copy with some inputs changed, by dotted name. Nothing is converted or checked."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **fields)
        copy.store({name: _nested.change(name, value, changes) for name, value in copy.roots().items()})
        return copy

    def batch_shapes(self) -> dict[str, tuple[int, ...]]:
        """The leading axes of each input that has any."""
        ranks = {name: (value.shape, self.spec(name).rank) for name, value in self.arrays().items()}
        return {
            name: shape[: len(shape) - rank]
            for name, (shape, rank) in ranks.items()
            if rank is not None and len(shape) > rank
        }

    def batch_shape(self) -> tuple[int, ...]:
        """The shape that the inputs' leading axes broadcast to."""
        shapes = self.batch_shapes()
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            listed = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items())
            raise ValueError(
                f"The inputs' batch axes do not broadcast: {listed}. For their product, use a grid."
            ) from None

    def validate(self) -> None:
        """Raise a `ValueError` that names the cause, if any concrete input is invalid."""
        arrays = self.arrays()
        for name, domain in self.domains().items():
            domain.require(name, arrays[name])
        self.batch_shape()
        self.check()
        for holds, message in self.conditions():
            if not is_traced(holds) and not np.all(holds):
                raise ValueError(message)

    def is_valid(self) -> Any:
        """The traced counterpart of `validate`, for one point."""
        self.check()
        arrays, valid = self.arrays(), jax.numpy.array(True)
        for holds in (
            *(d.holds(arrays[name]) for name, d in self.domains().items()),
            *(c[0] for c in self.conditions()),
        ):
            valid &= jax.numpy.all(holds)
        return valid
