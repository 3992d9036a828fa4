"""Models that the user builds from inputs of their own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import equinox as eqx
import jax

from .. import _priors
from .._decomposition import Decomposition
from .._domains import as_numbers
from .._evaluate import evaluate
from .._model import Context, Model, Spec


@jax.tree_util.register_static
@dataclass(frozen=True)
class Fixed:
    """An input that is not a number, such as a string or a function. Changing it compiles anew."""

    value: Any


def _is_opaque(value: Any) -> bool:
    return isinstance(value, Fixed) or _priors.is_distribution(value)


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return (isinstance(value, Number) and not isinstance(value, bool)) or hasattr(value, "__array__")


class FunctionModel(Model):
    """See `from_function`."""

    fn: Callable[..., Model] = eqx.field(static=True)
    inputs: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.inputs, Mapping):
            raise TypeError(f"`inputs` must map the function's keyword arguments to values; got {self.inputs!r:.80}.")
        self.inputs = {name: self.convert(name, value) for name, value in self.inputs.items()}

    @property
    def variables(self) -> tuple[str, ...]:  # type: ignore[override]
        """The variables of the model that the function returns."""
        return jax.eval_shape(FunctionModel.build, self).variables

    def roots(self) -> dict[str, Any]:
        return self.inputs

    def store(self, roots: dict[str, Any]) -> None:
        object.__setattr__(self, "inputs", roots)

    def spec(self, name: str) -> Spec:
        return Spec(None, None)

    def convert(self, name: str, value: Any) -> Any:
        def leaf(x: Any) -> Any:
            if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                return x
            return x if _is_opaque(x) else as_numbers(name, x, integers=True) if _is_numbers(x) else Fixed(x)

        return jax.tree.map(leaf, value, is_leaf=lambda x: _is_opaque(x) or _is_numbers(x))

    def build(self) -> Model:
        """The function's model at these inputs."""
        inputs = jax.tree.map(lambda x: x.value if isinstance(x, Fixed) else x, self.inputs, is_leaf=_is_opaque)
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
        return evaluate(self.build(), *context)


def from_function(fn: Callable[..., Model], inputs: Mapping[str, Any]) -> Model:
    """A model whose inputs are your own: `fn(**inputs)` is any JAX function that returns a model.

    Numbers and arrays reach `fn` whole and traced, with no batch axes; nested ones have dotted names. Strings, flags
    and functions reach it as they are.

    >>> import jax.numpy as jnp, jppv
    >>> def correlated(rho):
    ...     return jppv.LinearGaussian(jnp.ones(2), jnp.array([[1, rho], [rho, 1]]), 1.0, ("a", "b"))
    >>> ds = jppv.sweep(from_function(correlated, {"rho": 0.0}), {"rho": [0, 0.5]})
    >>> print(ds["a|"].values)
    [1.   2.25]
    """
    return FunctionModel(fn, inputs)  # type: ignore[arg-type]
