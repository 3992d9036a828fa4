"""Models that the user builds from inputs of their own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .. import _priors
from .._decomposition import Decomposition
from .._domains import as_numbers
from .._evaluate import evaluate
from .._graph import Graph
from .._model import Context, Model, Spec
from .._precision import call_unshared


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


class FunctionModel(Model):
    """See `from_function`."""

    fn: Callable[..., Model] = eqx.field(static=True)
    arguments: Any

    def __post_init__(self) -> None:
        if not isinstance(self.arguments, Mapping):
            raise TypeError(
                f"`inputs` must map the function's keyword arguments to values; got {self.arguments!r:.80}."
            )
        self.arguments = {name: self.convert(name, value) for name, value in self.arguments.items()}

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables of the model that the function returns."""
        return self._outline().variables

    def graph(self) -> Graph:
        return self._outline().graph()

    def _outline(self) -> Model:
        """The function's model, with shapes in place of its arrays."""
        return jax.eval_shape(FunctionModel.build, self)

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

    def build(self) -> Model:
        """The function's model at these inputs."""
        inputs = jax.tree.map(lambda x: x.value if isinstance(x, Fixed) else x, self.arguments, is_leaf=_is_opaque)
        if not isinstance(model := self.fn(**inputs), Model):
            raise TypeError(f"The function given to from_function must return a jppv model; got {model!r:.80}.")
        return model

    def validate(self) -> None:
        super().validate()
        self._on_device().build()

    def explain_failure(self) -> str:
        return self._on_device().build().explain_failure()

    def _on_device(self) -> "FunctionModel":
        return self.replace({name: jax.numpy.asarray(x) for name, x in self.arrays().items()})

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        return evaluate(call_unshared(FunctionModel.build, self), *context)


def from_function(fn: Callable[..., Model], inputs: Mapping[str, Any]) -> Model:
    """A model whose inputs are your own: `fn(**inputs)` is any JAX function that returns a model.

    Floats and arrays reach `fn` whole and traced, with no batch axes; nested ones have dotted names. Strings, flags,
    functions and Python integers reach it as they are. A grid's numbers arrive as floats, unless the input is a NumPy
    integer. As under `jax.jit`, `fn` is traced once, so pass anything that will change as an input, not as a global.

    >>> import jax.numpy as jnp, jppv
    >>> def correlated(rho):
    ...     return jppv.LinearGaussian(jnp.ones(2), jnp.array([[1, rho], [rho, 1]]), 1.0, ("a", "b"))
    >>> ds = jppv.sweep(from_function(correlated, {"rho": 0.0}), {"rho": [0, 0.5]})
    >>> print(ds["a|"].values)
    [1.   2.25]
    """
    return FunctionModel(fn, inputs)
