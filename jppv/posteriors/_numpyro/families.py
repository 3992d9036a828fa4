"""A NumPyro function's sites, and what their distributions say: moments, location and scale, and bounds."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import ndtr
from numpyro import handlers
from numpyro.distributions import biject_to

from jppv._protocol import as_keywords

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
# In their unconstrained coordinates these are shifted by `loc` and stretched by `scale`.
_LOCATION_SCALE = (dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Gumbel)


def unwrapped(fn: Any) -> Any:
    """The distribution, without its plates, masks and event axes."""
    return unwrapped(fn.base_dist) if isinstance(fn, _WRAPPERS) else fn


def is_proper(fn: Any) -> bool:
    """Whether a prior integrates to 1."""
    if isinstance(fn, _WRAPPERS):
        return not isinstance(fn, dist.MaskedDistribution) and is_proper(fn.base_dist)
    return not isinstance(fn, dist.ImproperUniform)


def location_scale(fn: Any) -> tuple[Array, Array] | None:
    """Both, if the family has them."""
    base = unwrapped(fn)
    return (base.loc, base.scale) if type(base) in _LOCATION_SCALE else None


def bounds(fn: Any) -> list[Any]:
    """The numbers that its support depends on."""
    return jax.tree.leaves(fn.support)


def values(fn: Any) -> int | None:
    """How many whole numbers from 0 cover its support, if that is known and they are few enough to try them all."""
    base = unwrapped(fn)
    if isinstance(base, dist.BernoulliProbs | dist.BernoulliLogits):
        return 2
    low, high = (getattr(base.support, bound, None) for bound in ("lower_bound", "upper_bound"))
    few = base.support.is_discrete and isinstance(low, int) and isinstance(high, int) and 0 <= low <= high < 256
    return high + 1 if few else None  # type: ignore[operator]


def moments(name: str, fn: Any) -> tuple[Array, Array]:
    """Its mean and variance, elementwise."""
    base = unwrapped(fn)
    if isinstance(base, dist.CategoricalProbs | dist.CategoricalLogits):
        found = _of_points(jnp.arange(base.probs.shape[-1]), base.probs)
    else:
        try:
            found = base.mean, base.variance
        except NotImplementedError:
            found = _by_quadrature(name, base)
    return jnp.broadcast_to(found[0], fn.shape()), jnp.broadcast_to(found[1], fn.shape())


def _of_points(values: Array, chances: Array) -> tuple[Array, Array]:
    mean = jnp.sum(chances * values, axis=-1)
    return mean, jnp.sum(chances * (values - mean[..., None]) ** 2, axis=-1)


def _quantile(fn: Any, chance: Array) -> Array:
    """A variate from a uniform one, which need not be monotone."""
    if not isinstance(fn, dist.TransformedDistribution):
        return unwrapped(fn).icdf(chance) if not isinstance(fn, _WRAPPERS) else _quantile(fn.base_dist, chance)
    value = _quantile(fn.base_dist, chance)
    for transform in fn.transforms:
        value = transform(value)
    return value


def _by_quadrature(name: str, fn: Any) -> tuple[Array, Array]:
    """The trapezoid rule in the normal score of the quantile."""
    reach = 7 if jnp.result_type(float) == np.float64 else 4.8
    scores = jnp.linspace(-reach, reach, 201)
    try:
        if fn.event_shape:
            raise NotImplementedError
        values = jax.vmap(lambda chance: jnp.broadcast_to(_quantile(fn, chance), fn.shape()), out_axes=-1)(ndtr(scores))
    except NotImplementedError:
        raise ValueError(
            f"NumPyro knows neither the moments nor the quantiles of {name!r}, a {type(fn).__name__}. Predict a "
            "deterministic copy of it instead, whose draws then stand in for them."
        ) from None
    chances = jax.nn.softmax(-(scores**2) / 2)
    mean, variance = _of_points(values, chances)
    ends = chances[0] * ((values[..., 0] - mean) ** 2 + (values[..., -1] - mean) ** 2)
    return mean, jnp.where(ends > 1e-3 * variance, jnp.inf, variance)


def is_latent(site: Mapping[str, Any]) -> bool:
    """Whether a NumPyro message is a `sample` statement with no value of its own."""
    return site["type"] == "sample" and not site["is_observed"]


def placeholder(site: Mapping[str, Any], at: float = 0.0) -> Any:
    """Some value in a site's support: for a continuous one, that with these unconstrained coordinates."""
    fn, shape = site["fn"], site["kwargs"]["sample_shape"] + site["fn"].shape()
    if fn.support.is_discrete:
        return jnp.broadcast_to(fn.support.feasible_like(jnp.zeros(shape, int)), shape)
    transform = biject_to(fn.support)
    return transform(jnp.full(transform.inverse_shape(shape), at))


def get_sites(
    fn: Callable[..., Any], inputs: Mapping[str, Any], value_of: Callable[[Any], Any], key: Any
) -> dict[str, Any]:
    """The sites of one run in which `value_of` sets the latent ones, or returns None to have them drawn."""

    def value(site: Any) -> Any:
        # NumPyro checks a plain number in NumPy, which fails against a traced bound.
        plain = site["type"] == "sample" and isinstance(site["value"], int | float | np.generic | np.ndarray)
        return value_of(site) if is_latent(site) else jnp.asarray(site["value"]) if plain else None

    substituted = handlers.substitute(handlers.seed(fn, key), substitute_fn=value)
    found = handlers.trace(substituted).get_trace(**as_keywords(inputs))
    for name, site in found.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(f"The plate {name!r} subsamples. Remove `subsample_size`: a fit needs all the data.")
    return {name: site for name, site in found.items() if site["type"] in ("sample", "deterministic")}
