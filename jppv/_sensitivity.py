"""The verb `sensitivity`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._decompose import decompose, example, require_model
from ._decomposition import Decomposition
from ._derivative import Derivative, Sensitivities, elasticity
from ._differentiate import differentiate, read_wrt
from ._evaluate import nan_unless, solve
from ._jit import quick_jit
from ._model import Model
from ._names import Names
from ._precision import computing_in, eager_dtype, in_transform, traced_dtype, unshared
from ._traced import Traced, traced


@partial(quick_jit, static_argnums=(3, 4))
def _found(
    model: Model, key: Array | None, of: Traced | None, dtype: np.dtype, wrt: tuple[str, ...]
) -> tuple[Array, Sensitivities]:
    valid, _, value, slopes, errors = differentiate(model, key, dtype, wrt, of)
    value, slopes = nan_unless(valid if of is None else valid.all(), (value, slopes))
    derivatives, elasticities = {}, {}
    for name in wrt:
        source, own = next(iter(model.sources(name).items()))
        at, rank = jnp.asarray(model.input(source), dtype), len(own)
        at = jnp.broadcast_to(at, valid.shape + own) if at.ndim > rank else at
        if of is None:
            first = jax.tree.map(partial(jnp.moveaxis, source=range(-rank, 0), destination=range(rank)), slopes[name])
            derivatives[name] = Derivative(None, first, at)  # type: ignore[arg-type]
        else:
            derivatives[name] = slopes[name]
            elasticities[name] = jax.tree.map(partial(elasticity, at=at, rank=rank), slopes[name], value)
    errors = None if of is None else errors or jax.tree.map(jnp.zeros_like, derivatives)
    return valid.all(), Sensitivities(derivatives, value, elasticities, errors)


def sensitivity(
    model: Model,
    wrt: Names | None = None,
    *,
    of: Callable[[Decomposition], Any] | None = None,
    key: Array | None = None,
) -> Sensitivities:
    """The derivatives of a model's terms in some of its inputs: hyperparameters, n or data.

    Args:
        model: any model. A sampled one is fitted once, and differentiated through its importance weights.
        wrt: inputs, by dotted name; by default, all that are floats. One with batch axes moves at every point at once.
        of: a JAX function of the `Decomposition`, to differentiate in place of all its members.
        key: for engines that sample.

    Returns:
        A dict from each input to the derivative of `of(d)`, with the input's own axes last. By default it is an object
        with the derivatives of `mean`, `total`, `residual`, `term`, `share`, `explained`, `shapley` and `expansion`.

    >>> import jppv
    >>> model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=1, n=1, ybar=0)
    >>> found = jppv.sensitivity(model, ("prior_sd", "n"))
    >>> print(found["prior_sd"].term("mu"), found["n"].elasticity.term("mu"))
    0.5 -0.5
    >>> print(jppv.sensitivity(model, "n", of=lambda d: d.total)["n"])
    -0.25
    """
    require_model(model)
    ready, names = read_wrt(model, wrt)
    eager = not in_transform()
    dtype = eager_dtype() if eager else traced_dtype(jax.tree.leaves(ready))
    ready = unshared(solve(ready, key, dtype, wrt=names)[0] if eager else ready)
    with computing_in(dtype) if eager else nullcontext():
        function = None if of is None else traced("of", of, example(ready, key, dtype))
        valid, found = _found(ready, key, function, dtype, names)
    if eager:
        if not valid:
            decompose(model, key=key)  # raises the error that names the cause
        found = jax.tree.map(lambda x: np.asarray(x)[()], found)
    if of is None:
        found.update({name: Derivative(found.value, x.slope, x.at) for name, x in found.items()})
        found.elasticity = {name: x.elasticity for name, x in found.items()}
    return found
