"""The verb `sensitivity`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv._base.names import Names
from jppv._base.precision import computing_in, eager_dtype, in_transform, traced_dtype, unshared
from jppv._execute import differentiate, example, nan_unless, over_batch, prepare, read_wrt, staged
from jppv._protocol import Model, inputs_of, require_model, substitute
from jppv._result import Decomposition, Derivative, Sensitivities, elasticity
from .decompose import decompose
from .probe import as_floats


def _at(model: Model, name: str, batch: tuple[int, ...], xp: Any) -> tuple[Any, int]:
    """An input's value, over the whole batch if it has one, and the number of its own axes."""
    source, own = next(iter(inputs_of(model).sources(name).items()))
    at = xp.asarray(inputs_of(model)[source])
    return xp.broadcast_to(at, batch + own) if at.ndim > len(own) else at, len(own)


def _of_members(fixed: Any, changes: dict[str, Array], dtype: np.dtype, wrt: tuple[str, ...]) -> tuple[Array, Any]:
    valid, d, _, derivatives, _ = differentiate(substitute(fixed[0], changes), fixed[1], dtype, wrt, None)
    return valid, (d, derivatives)


_members = jax.jit(_of_members, static_argnums=(2, 3))


@partial(jax.jit, static_argnums=(3, 4))
def _of_function(model: Model, key: Array | None, of: Any, dtype: np.dtype, wrt: tuple[str, ...]) -> tuple[Array, Any]:
    valid, _, value, derivatives, errors = differentiate(model, key, dtype, wrt, partial(as_floats, of))
    elasticities = {}
    for name in wrt:
        at, rank = _at(model, name, valid.shape, jnp)
        elasticities[name] = jax.tree.map(partial(elasticity, at=at.astype(dtype), rank=rank), derivatives[name], value)
    errors = errors or jax.tree.map(jnp.zeros_like, derivatives)
    return valid.all(), Sensitivities({name: derivatives[name] for name in wrt}, value, elasticities, errors)


def _require_smooth(model: Model, key: Array | None, dtype: np.dtype, derivatives: dict[str, Any]) -> None:
    lost = [name for name, x in derivatives.items() if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(x))]
    with computing_in(dtype):
        sampled = lost and example(model, key, dtype).deviations is not None
    if sampled:
        raise ValueError(
            f"The draws give no derivative in {' or '.join(f'`{name}`' for name in lost)}. An input that is a "
            "threshold or a bound makes the result jump between draws: sweep it, and leave it out of `wrt`."
        )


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
    ready = unshared(prepare(ready, key, dtype, wrt=names)[0])
    if eager and of is None and inputs_of(ready).batch_shapes():
        d, derivatives = over_batch(_of_members, ready, key, dtype, names)
        found = d.with_labels(ready.labels), derivatives
    else:
        with computing_in(dtype) if eager else nullcontext():
            if of is None:
                valid, found = _members((ready, key), {}, dtype, names)
            else:
                valid, found = _of_function(ready, key, staged("of", of, example(ready, key, dtype)), dtype, names)
        found = jax.tree.map(lambda x: np.asarray(x)[()], found) if eager else nan_unless(valid, found)
        if eager and not np.asarray(valid).all():
            decompose(model, key=key)  # raises the error that names the cause
    if eager:
        watched: Any = found if of else {name: x.total for name, x in found[1].items()}
        _require_smooth(ready, key, dtype, watched)
    if of is not None:
        return found  # type: ignore[return-value]
    d, derivatives = found
    at = {name: _at(ready, name, d.total.shape, np if eager else jnp)[0].astype(dtype) for name in names}
    derivatives = {name: Derivative(d, derivatives[name], at[name]) for name in names}
    return Sensitivities(derivatives, d, {name: x.elasticity for name, x in derivatives.items()}, None)
