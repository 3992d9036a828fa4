"""What every model has."""

import abc
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.labels import Labels, from_series, is_labelled
from jppv._result import Captions, Decomposition, Evidence, Layout
from .inputs import Inputs, inputs_of, substitute, validate

Input = Any  # a number, a NumPy or JAX array, or an `xarray.DataArray`
Conditions = Iterator[tuple[Any, str]]  # whether each holds, and the error if it does not
Outcome = tuple[Decomposition, Any]  # with whether it can be trusted
CLOSED_FORM = "closed form"


class Context(NamedTuple):
    """What a verb passes down to a model: the key for sampling, if the user gave one, and the type to compute in."""

    key: Array | None
    dtype: np.dtype
    evidence: bool = False  # whether the result is to carry the model's evidence


class Model(eqx.Module):
    """What every verb takes. A model names its `variables`, declares its inputs, and decomposes a single `point`.

    Checking, broadcasting, labels, sweeping and precision are done for it. See `jppv.extend`.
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
    _inputs: ClassVar[type[Inputs]] = Inputs
    # During a verb: what the user's own methods compute, so that JAX's caches see a change.
    _behaviour: Any = eqx.field(static=True, default=None, kw_only=True, repr=False)

    # Equinox wraps each method in a pytree whenever it is looked up, which would dominate a small call.
    __getattribute__ = object.__getattribute__

    def __post_init__(self) -> None:
        self.__dict__.update(inputs_of(self).normalised())
        validate(self)

    @abc.abstractmethod
    def point(self, context: Context) -> Outcome:
        """The decomposition for traced inputs with no batch axes, and whether it can be trusted."""

    def conditions(self) -> Conditions | None:
        """Raise for wrong shapes, and yield what the inputs must satisfy jointly. They may be batched, or traced."""
        return None

    def explain_failure(self) -> str:
        """Why `point` may distrust its result although the inputs passed their checks."""
        return "The result is not a number: the inputs overflow the floating-point range. Rescale them."

    def result(
        self,
        layout: Layout,
        captions: Captions,
        *values: Array,
        method: str = CLOSED_FORM,
        evidence: Evidence | None = None,
        **measures: Array,
    ) -> Decomposition:
        """A decomposition from the mean, total and residual, then the layout's columns as scalars or vectors."""
        mean, total, residual, *terms = values
        parts = tuple(jnp.asarray(term).reshape(-1) for term in terms)
        return Decomposition(self.variables, mean, total, residual, parts, layout, captions, method, measures, evidence)

    def inputs(self) -> dict[str, Any]:
        """Everything that a verb may name, with its value."""
        return inputs_of(self).listed()

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some of the `inputs` changed. Labelled arrays go to the model's constructor instead."""
        model = self
        for name in sorted(changes, key=len):  # a container before what lies in it
            inputs_of(model)[name]
            if is_labelled(from_series(changes[name], 0)):
                raise ValueError(f"The new `{name}` has labels, which only a model's constructor can match.")
            model = substitute(model, {name: inputs_of(model).convert(name, changes[name])})
        return model


def require_model(model: Any) -> None:
    """Raise unless this is a model."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected a jppv model, such as one from jppv.models; got {model!r:.80}.")
