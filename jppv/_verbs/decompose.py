"""The verb `decompose`."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jppv._base.limits import require_memory
from jppv._base.precision import computing_in, eager_dtype, in_transform, traced_dtype, unshared
from jppv._execute import compiled_evaluate, evaluate, example, fail, nan_unless, over_batch, prepare
from jppv._protocol import Model, inputs_of, require_model, substitute
from jppv._result import Decomposition
from jppv_kernels.platforms import tracing_for


@partial(jax.jit, static_argnums=2)
def _traced(model: Model, key: Array | None, dtype: np.dtype) -> Decomposition:
    d, valid = evaluate(model, key, dtype)
    return nan_unless(valid, d)


def decompose(model: Model, *, key: Array | None = None) -> Decomposition:
    """Split a model's posterior predictive variance, in every order of its variables.

    Outside a JAX transform this computes in float64, returns NumPy arrays, and raises for invalid inputs. Inside one
    it follows the caller's dtype, and invalid inputs give NaN. Exact engines ignore `key`.

    >>> import jppv
    >>> model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=2, n=4, ybar=1)
    >>> d = jppv.decompose(model)
    >>> print(d.total, d.term("mu"), d.residual)
    4.5 0.5 4.0
    """
    require_model(model)
    if in_transform():
        dtype = traced_dtype(jax.tree.leaves(model))
        with tracing_for(jax.tree.leaves(model)):
            return _traced(unshared(prepare(model, key, dtype)[0]), key, dtype)
    ready = prepare(model, key, dtype := eager_dtype())[0]
    batched = inputs_of(ready).batch_shapes() if any(getattr(x, "ndim", 0) for x in jax.tree.leaves(ready)) else {}
    if batched and ready.noise not in batched:
        return over_batch(_checked, ready, key, dtype).with_labels(ready.labels)
    with computing_in(dtype):
        if batched:
            size = sum(x.size for x in jax.tree.leaves(example(ready, key, dtype))) * dtype.itemsize
            require_memory(size, "This batch", "Use jppv.sweep with `output`.")
        d, valid = jax.tree.map(lambda x: np.asarray(x)[()], compiled_evaluate(unshared(ready), key, dtype))
    if not valid.all():
        fail(ready, dtype)
    return d


def _checked(fixed: tuple[Model, Any], changes: dict[str, Array], dtype: np.dtype) -> tuple[Array, Decomposition]:
    d, valid = evaluate(substitute(fixed[0], changes), fixed[1], dtype)
    return valid.all(), d
