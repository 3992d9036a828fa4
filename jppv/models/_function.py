"""Models that the user builds from inputs of their own."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import equinox as eqx
import numpy as np

from jppv._base.precision import traced_dtype, unshared
from jppv._execute import call_staged, evaluate, in_dtype, pin, pinned
from jppv._protocol import KeywordModel, Varying, as_keywords, graph_of, needs_fit, substitute
from jppv._protocol.graph import Graph
from jppv.extend import Context, Model, Outcome


def _build(dtype: np.dtype, fn: Callable[..., Model], model: "FunctionModel") -> Any:
    if not isinstance(built := fn(**as_keywords(in_dtype(model, dtype).arguments)), Model):
        raise TypeError(f"The function given to from_function must return a jppv model; got {built!r:.80}.")
    return pinned(built, dtype)


class FunctionModel(KeywordModel):
    """See `from_function`."""

    fn: Any = eqx.field(static=True)

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables of the model that the function returns."""
        return self._example().variables

    def _example(self) -> Model:
        """The function's model, with shapes in place of its arrays."""
        return self.pinned(traced_dtype(())).fn.example

    def pinned(self, dtype: np.dtype) -> Self:
        inputs = unshared(substitute(self, {}, fn=None))
        return substitute(self, {}, fn=pin(self.fn, partial(_build, dtype), inputs))

    def graph(self) -> Graph:
        return graph_of(self._example())

    def needs_fit(self) -> bool:
        return needs_fit(self._example())

    def fit(self, context: Context, varying: Varying, wrt: tuple[str, ...]) -> Model:
        # Over a grid, or for derivatives, the function stands between the inputs and the fit, which is then traced.
        return self if varying.names or wrt else _build(context.dtype, self.fn, self).fit(context, varying, wrt)

    def explain_failure(self) -> str:
        return _build(traced_dtype(()), self.fn, self).explain_failure()

    def point(self, context: Context) -> Outcome:
        if self.needs_fit():  # its model holds a function, which may close over the traced inputs
            return call_staged(lambda model: evaluate(_build(context.dtype, self.fn, model), *context), self)
        return evaluate(call_staged(partial(_build, context.dtype, self.fn), self), *context)


def from_function(fn: Callable[..., Model], inputs: Mapping[str, Any]) -> Model:
    """A model whose inputs are your own: `fn(**inputs)` is any JAX function that returns a model.

    Floats and arrays reach `fn` whole and traced, with no batch axes; nested ones have dotted names. Strings, flags,
    functions and Python integers reach it as they are. A grid's numbers arrive as floats, unless the input is a NumPy
    integer or only an integer will do. Each verb traces `fn` anew, and compiles only if it now computes
    something else.

    >>> import jax.numpy as jnp, jppv
    >>> def correlated(rho):
    ...     return jppv.LinearGaussian(jnp.ones(2), jnp.array([[1, rho], [rho, 1]]), 1.0, ("a", "b"))
    >>> ds = jppv.sweep(from_function(correlated, {"rho": 0.0}), {"rho": [0, 0.5]})
    >>> print(ds["a|"].values)
    [1.   2.25]
    """
    return FunctionModel(inputs, fn)
