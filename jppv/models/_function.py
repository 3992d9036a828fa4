"""Models that the user builds from inputs of their own."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax

from .._decomposition import Decomposition
from .._evaluate import evaluate
from .._graph import Graph
from .._keywords import KeywordModel, as_keywords, traces
from .._model import Context, Model, Request
from .._precision import call_unshared


class FunctionModel(KeywordModel):
    """See `from_function`."""

    fn: Callable[..., Model] = eqx.field(static=True)

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables of the model that the function returns."""
        return self._outline().variables

    @property
    def fits(self) -> bool:
        return "jppv.posteriors._numpyro" in sys.modules and self._outline().fits

    def graph(self) -> Graph:
        return self._outline().graph()

    def takes(self, name: str, value: Any) -> bool:
        return traces(self.replace({name: value})._outline)

    def _outline(self) -> Model:
        """The function's model, with shapes in place of its arrays."""
        return jax.eval_shape(FunctionModel.build, self)

    def build(self) -> Model:
        """The function's model at these inputs."""
        if not isinstance(model := self.fn(**as_keywords(self.arguments)), Model):
            raise TypeError(f"The function given to from_function must return a jppv model; got {model!r:.80}.")
        return model

    def validate(self) -> None:
        super().validate()
        self.on_device().build()

    def explain_failure(self) -> str:
        return self.on_device().build().explain_failure()

    def solved(self, request: Request) -> Model:
        # Over a grid, or for derivatives, the function stands between the inputs and the fit, which is then traced.
        return self if request.varying.names or request.wrt else self.on_device().build().solved(request)

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        return evaluate(call_unshared(FunctionModel.build, self), *context)


def from_function(fn: Callable[..., Model], inputs: Mapping[str, Any]) -> Model:
    """A model whose inputs are your own: `fn(**inputs)` is any JAX function that returns a model.

    Floats and arrays reach `fn` whole and traced, with no batch axes; nested ones have dotted names. Strings, flags,
    functions and Python integers reach it as they are. A grid's numbers arrive as floats, unless the input is a NumPy
    integer or only an integer will do. As under `jax.jit`, `fn` is traced once, so pass anything that will change
    as an input, not as a global.

    >>> import jax.numpy as jnp, jppv
    >>> def correlated(rho):
    ...     return jppv.LinearGaussian(jnp.ones(2), jnp.array([[1, rho], [rho, 1]]), 1.0, ("a", "b"))
    >>> ds = jppv.sweep(from_function(correlated, {"rho": 0.0}), {"rho": [0, 0.5]})
    >>> print(ds["a|"].values)
    [1.   2.25]
    """
    return FunctionModel(inputs, fn)
