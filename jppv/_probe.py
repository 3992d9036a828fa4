"""One number from a model at chosen points, for the verbs that search."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv_kernels.pointwise import map_points

from ._decompose import example, require_model
from ._decomposition import Decomposition
from ._differentiate import differentiate
from ._evaluate import evaluate, solve
from ._model import Model, Varying
from ._precision import computing_in, eager_dtype, in_transform, unshared
from ._traced import Traced, traced


class Reading(NamedTuple):
    """At each point. The value is NaN where the model is invalid."""

    value: np.ndarray
    stderr: np.ndarray
    slopes: dict[str, np.ndarray]


@partial(jax.jit, static_argnums=(4, 5, 6))
def _read(
    model: Model, key: Any, fn: Traced, arrays: Any, names: tuple[str, ...], dtype: np.dtype, wrt: tuple[str, ...]
) -> Reading:
    def point(fixed: Any, *values: Array) -> Reading:
        model, key, fn = fixed
        model = model.replace(dict(zip(names, values)))
        if wrt:
            valid, _, value, slopes, _ = differentiate(model, key, dtype, wrt, fn)
            error = jnp.zeros_like(value)
        else:
            d, valid = evaluate(model, key, dtype)
            value, error, slopes = fn(d), d.stderr(fn), {}
        return Reading(jnp.where(valid.all(), value, jnp.nan), error, slopes)  # type: ignore[arg-type]

    return map_points(point, (model, key, fn), arrays, [(0,)] * len(arrays), (len(arrays[0]),))


class Probe:
    """A scalar function of a model's decomposition. `argument` names it in errors."""

    def __init__(
        self, verb: str, model: Model, argument: str, fn: Callable[[Decomposition], Any], key: Array | None
    ) -> None:
        require_model(model)
        if in_transform():
            raise ValueError(f"{verb}() searches on the host, so it cannot run under jit, vmap or grad.")
        self.model, self.key, self.dtype = model, key, eager_dtype()
        self._argument, self._fn, self._traced = argument, fn, dict[Any, Traced]()

    def function(self, d: Decomposition) -> Traced:
        """The function, for decompositions like this one."""
        if (structure := jax.tree.structure(d)) not in self._traced:
            self._traced[structure] = traced(self._argument, self._fn, d, scalar=True)
        return self._traced[structure]

    def estimates(self, point: dict[str, np.ndarray]) -> bool:
        """Whether the model's results are estimates, judging by one point."""
        model = solve(self.model.replace({name: x[0] for name, x in point.items()}), self.key, self.dtype)[0]
        with computing_in(self.dtype):
            return example(model, self.key, self.dtype).deviations is not None

    def __call__(self, points: dict[str, np.ndarray], *, slopes: bool = False) -> Reading:
        """At points that run along the first axis of these inputs."""
        names, count = tuple(points), len(next(iter(points.values())))
        varying = Varying(
            names, tuple(np.asarray(x, self.dtype) for x in points.values()), ((0,),) * len(names), (count,)
        )
        wrt = names if slopes else ()
        model, varying = solve(self.model.replace(varying.at((0,))), self.key, self.dtype, varying, wrt)
        with computing_in(self.dtype):
            fn = self.function(example(model, self.key, self.dtype))
            found = _read(*unshared((model, self.key, fn, varying.arrays)), varying.names, self.dtype, wrt)
            return jax.tree.map(np.asarray, found)
