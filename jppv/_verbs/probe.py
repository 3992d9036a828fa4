"""One number from a model at chosen points, for the verbs that search."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.precision import computing_in, eager_dtype, in_transform, unshared
from jppv._execute import differentiate, evaluate, example, pinned, prepare, staged
from jppv._protocol import Model, rows, substitute
from jppv._result import Decomposition
from jppv_kernels.pointwise import map_points


def as_floats(fn: Callable[[Decomposition], Any], d: Decomposition) -> Any:
    """`fn(d)`, in the type of `d`."""
    return jax.tree.map(lambda x: jnp.asarray(x, d.total.dtype), fn(d))


class Reading(NamedTuple):
    """At each point. The value is NaN where the model is invalid."""

    value: np.ndarray
    stderr: np.ndarray
    derivatives: dict[str, np.ndarray]


@partial(jax.jit, static_argnums=(4, 5, 6))
def _read(
    model: Model, key: Any, fn: Any, arrays: Any, names: tuple[str, ...], dtype: np.dtype, wrt: tuple[str, ...]
) -> Reading:
    def point(fixed: Any, *values: Array) -> Reading:
        model, key, fn = substitute(fixed[0], dict(zip(names, values))), fixed[1], partial(as_floats, fixed[2])
        if wrt:
            valid, _, value, derivatives, _ = differentiate(model, key, dtype, wrt, fn)
            error = jnp.zeros_like(value)
        else:
            d, valid = evaluate(model, key, dtype)
            value, error, derivatives = fn(d), d.stderr(fn), {}
        return Reading(jnp.where(valid.all(), value, jnp.nan), error, derivatives)  # type: ignore[arg-type]

    return map_points(point, (model, key, fn), arrays, [(0,)] * len(arrays), (len(arrays[0]),))


class Probe:
    """A scalar function of a model's decomposition, at points like `first`. `argument` names it in errors."""

    def __init__(self, model: Model, first: dict[str, Any], argument: str, fn: Any, key: Array | None) -> None:
        if in_transform():
            raise ValueError("A search runs on the host, so it cannot run under jit, vmap or grad.")
        self.key, self.dtype = key, eager_dtype()
        self._argument, self._fn, self._staged = argument, fn, dict[Any, Any]()
        with computing_in(self.dtype):
            first = {name: np.asarray(x, self.dtype) for name, x in first.items()}
            self.model = pinned(substitute(model, first), self.dtype)

    def function(self, d: Decomposition) -> Any:
        """The function, for decompositions like this one."""
        if (structure := jax.tree.structure(d)) not in self._staged:
            self._staged[structure] = found = staged(self._argument, self._fn, d)
            if getattr(result := found.func.example, "shape", None) != ():
                raise ValueError(f"`{self._argument}` must return one number; got {result}. Reduce it, as with .max().")
        return self._staged[structure]

    def estimates(self) -> bool:
        """Whether the model's results are estimates, judging by the first point."""
        model = prepare(self.model, self.key, self.dtype)[0]
        with computing_in(self.dtype):
            return example(model, self.key, self.dtype).deviations is not None

    def __call__(self, points: dict[str, np.ndarray], *, gradients: bool = False) -> Reading:
        """At points that run along the first axis of these inputs."""
        varying, wrt = rows({name: np.asarray(x, self.dtype) for name, x in points.items()}), tuple(points) * gradients
        model, varying = prepare(self.model, self.key, self.dtype, varying, wrt)
        with computing_in(self.dtype):
            fn = self.function(example(model, self.key, self.dtype))
            found = _read(*unshared((model, self.key, fn, varying.arrays)), varying.names, self.dtype, wrt)
            return jax.tree.map(np.asarray, found)
