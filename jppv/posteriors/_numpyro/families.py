"""What a NumPyro distribution says of itself: whether it has a density, its location and scale, and its elements."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import ComposeTransform

from jppv._protocol import priors

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
# In their unconstrained coordinates these are shifted by `loc` and stretched by `scale`.
_LOCATION_SCALE = (dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Gumbel)
_WALKS = (dist.GaussianRandomWalk, dist.GaussianStateSpace, dist.MultivariateNormal)
MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
UNAVAILABLE = (NotImplementedError, ImportError)  # some of NumPyro's quantile functions need TensorFlow Probability


class Family(NamedTuple):
    """What is static in a latent site's distribution."""

    name: str = ""
    discrete: bool = False
    event: tuple[int, ...] = ()  # the shape of one of its independent elements
    proper: bool = True
    values: int | None = None  # of a discrete one: how many whole numbers from 0 cover its support, if few do
    obstacle: str | None = None  # why it cannot be a prior
    drawable: bool = True
    plain: bool = True  # whether its density is known to be that of its draws, on all its support, with no far modes
    own: bool = False  # whether it is the user's own code
    mixture: bool = False
    walk: bool = False  # whether a longer event continues a shorter one


def describe(fn: Any) -> Family:
    """From a traced distribution."""
    base, parts = unwrapped(fn), list(priors.parts(fn))
    obstacle, mixture = _obstacle(fn), any(isinstance(part, MIXTURES) for part in parts)
    # A transform need not be one-to-one, and the Polya-Gamma's density is a truncated series.
    loose = any(type(part) in (dist.TransformedDistribution, dist.TruncatedPolyaGamma) for part in parts)
    return Family(
        type(base).__name__,
        _is_discrete(fn),
        base.event_shape,
        is_proper(fn),
        _values(fn),
        obstacle,
        _works(fn.sample, jax.random.key(0)),
        not (obstacle or mixture or loose or is_own(fn)),
        is_own(fn),
        mixture,
        type(base) in _WALKS,
    )


def describe_observed(fn: Any) -> Family:
    """As much as matters of one that is not drawn."""
    return Family(type(base := unwrapped(fn)).__name__, event=base.event_shape, walk=type(base) in _WALKS)


def _works(method: Callable[..., Any], *arguments: Any) -> bool:
    try:
        jax.eval_shape(lambda: jax.tree.leaves(method(*arguments)))
    except UNAVAILABLE:
        return False
    return True


def _is_discrete(fn: Any) -> bool:
    return unwrapped(fn).support is not None and bool(fn.support.is_discrete)


def has_coordinates(fn: Any) -> bool:
    """Whether NumPyro can map the real line onto its support."""
    try:
        return unwrapped(fn).support is not None and not _is_discrete(fn) and biject_to(fn.support) is not None
    except NotImplementedError:
        return False


def _is_real(support: Any) -> bool:
    return (
        _is_real(support.base_constraint) if hasattr(support, "base_constraint") else support == dist.constraints.real
    )


def _is_narrowed(fn: Any) -> bool:
    """Whether it is a transform of a bounded distribution. NumPyro gives that the whole of the transform's codomain."""
    return type(fn) is dist.TransformedDistribution and not _is_real(fn.base_dist.support)


def bijection(fn: Any) -> Any:
    """From the real line to the support of one of its independent elements."""
    if _is_narrowed(base := unwrapped(fn)):
        return ComposeTransform([biject_to(base.base_dist.support), *base.transforms])
    return biject_to(base.support)


def _obstacle(fn: Any) -> str | None:
    if reason := priors.lacks_density(fn):
        return reason
    if _is_discrete(fn) and unwrapped(fn).event_shape:
        return "has elements that cannot change one at a time. Write it as a Categorical site for each trial"
    if not _is_discrete(fn) and not has_coordinates(fn):
        return "has a support with no unconstrained coordinates. Reparametrise it, as NUTS would need"
    return None if _works(lambda: fn.log_prob(placeholder(fn))) else "has no `log_prob`"


def unwrapped(fn: Any) -> Any:
    """The distribution, without its plates, masks and event axes."""
    return unwrapped(fn.base_dist) if isinstance(fn, _WRAPPERS) else fn


def unobserved(fn: Any) -> Any:
    """With the shape of its draws. An interval-censored one has that of the intervals, which only data come as."""
    if isinstance(base := unwrapped(fn), dist.IntervalCensoredDistribution):
        return dist.RightCensoredDistribution(base.base_dist, True).expand(fn.shape()[:-1])
    return fn


def is_proper(fn: Any) -> bool:
    """Whether a prior integrates to 1."""
    if isinstance(fn, _WRAPPERS):
        return not isinstance(fn, dist.MaskedDistribution) and is_proper(fn.base_dist)
    return not isinstance(fn, dist.ImproperUniform)


def is_own(fn: Any) -> bool:
    """Whether its draws or its density, or those of a part of it, are the user's own code."""
    methods = (getattr(type(part), name) for part in priors.parts(fn) for name in ("sample", "log_prob"))
    return any(not method.__module__.startswith("numpyro.") for method in methods)


def location_scale(fn: Any) -> tuple[Array, Array] | None:
    """Both, if the family has them."""
    base = unwrapped(fn)
    return (base.loc, base.scale) if type(base) in _LOCATION_SCALE else None


def step_scale(fn: Any) -> Array | None:
    """That of a random walk's steps."""
    return jnp.asarray(base.scale)[..., None] if type(base := unwrapped(fn)) is dist.GaussianRandomWalk else None


def bounds(fn: Any) -> list[Any]:
    """The numbers that its support depends on."""
    base = unwrapped(fn)
    return jax.tree.leaves((base.base_dist.support, base.transforms) if _is_narrowed(base) else base.support)


def _values(fn: Any) -> int | None:
    base = unwrapped(fn)
    if isinstance(base, dist.BernoulliProbs | dist.BernoulliLogits):
        return 2
    low, high = (getattr(base.support, bound, None) for bound in ("lower_bound", "upper_bound"))
    few = _is_discrete(fn) and isinstance(low, int) and isinstance(high, int) and 0 <= low <= high < 256
    return high + 1 if few else None  # type: ignore[operator]


def placeholder(fn: Any, at: Callable[[tuple[int, ...]], Array] = jnp.zeros) -> Array:
    """Some value in its support: where it has unconstrained coordinates, those that `at` gives for their shape."""
    if _is_discrete(fn):
        return jnp.broadcast_to(fn.support.feasible_like(jnp.zeros(fn.shape(), int)), fn.shape())
    if not has_coordinates(fn):
        return fn.sample(jax.random.key(0))
    transform = bijection(fn)
    return transform(at(transform.inverse_shape(fn.shape())))


class Elements(NamedTuple):
    """A distribution as independent elements with no mask, and the maps from a value to them and back.

    The maps keep volume, and the leading part of each side determines that of the other.
    """

    fn: Any
    of: Callable[[Array], Array] = lambda x: x
    back: Callable[[Array], Array] = lambda x: x

    def log_prob(self, value: Array) -> Array:
        """Of each element, given those before it."""
        return self.fn.log_prob(self.of(value))


def elements(fn: Any, walk: bool = False) -> Elements:
    """Those of its batch and, with `walk`, the innovations along its event."""
    base, shape = unwrapped(fn), fn.shape()

    def expanded(part: Any) -> Any:
        return part.expand(shape[: len(shape) - part.event_dim])

    if not walk:
        return Elements(expanded(base))
    if isinstance(base, dist.GaussianStateSpace):
        (transform,) = base.transforms
        return Elements(expanded(unwrapped(base.base_dist)), transform.inv, transform)
    if type(base) is dist.GaussianRandomWalk:
        steps = expanded(dist.Normal(0, step_scale(base)))
        return Elements(steps, lambda x: jnp.diff(x, prepend=0), lambda x: jnp.cumsum(x, axis=-1))
    scale = jnp.diagonal(base.scale_tril, axis1=-2, axis2=-1)
    unit = jnp.broadcast_to(base.scale_tril / scale[..., None, :], (*shape, shape[-1]))
    return Elements(
        expanded(dist.Normal(0, scale)),
        lambda x: solve_triangular(unit, (x - base.loc)[..., None], lower=True, unit_diagonal=True)[..., 0],
        lambda x: base.loc + (unit @ x[..., None])[..., 0],
    )
