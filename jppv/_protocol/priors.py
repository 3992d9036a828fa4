"""NumPyro distributions as inputs, without importing NumPyro.

A distribution caches what it derives from its parameters, so changing one means building it anew.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppv._base.closures import is_library
from .domains import NUMBER, Domain


def is_distribution(value: Any) -> bool:
    """Whether it is a NumPyro distribution."""
    module = sys.modules.get("numpyro.distributions")
    return module is not None and isinstance(value, module.Distribution)


@contextmanager
def lenient() -> Iterator[None]:
    """JAX's default promotion rules, which NumPyro and users' models rely on, whatever the caller has set."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@cache
def _arguments(family: type) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(family).parameters if name != "validate_args")


def _own(prior: Any) -> dict[str, Any]:
    family: Any = type(prior)
    return {name: getattr(prior, name, None) for name in _arguments(family)}


def parameters(prior: Any) -> dict[str, Any]:
    """The arguments that rebuild it; none if they cannot be recovered, as for mixtures and transformed ones.

    Those of a truncated or folded distribution include its base's.
    """
    found = _own(prior)
    inner = parameters(found.pop("base_dist")) if is_distribution(found.get("base_dist")) else None
    whole = all(value is not None and name in prior.arg_constraints for name, value in found.items())
    if not whole or (inner is not None and not inner) or found.keys() & (inner or {}).keys():
        return {}
    return found | (inner or {})


def is_standard(prior: Any) -> bool:
    """Whether it is one of a library's families, which its parameters determine."""
    plain = is_library(type(prior).__module__) and bool(parameters(prior))
    return plain and ("base_dist" not in _own(prior) or is_standard(prior.base_dist))


def rebuild(prior: Any, values: dict[str, Any]) -> Any:
    """The same family with these parameters."""
    if not values:
        return prior
    own = {name: rebuild(old, values) if is_distribution(old) else values[name] for name, old in _own(prior).items()}
    return type(prior)(**own, validate_args=False)


def domain(prior: Any, name: str) -> Domain:
    """The values that one parameter may take, whatever the others are."""
    if name not in prior.arg_constraints:
        return domain(prior.base_dist, name)
    constraint = prior.arg_constraints[name]
    if type(constraint).__name__ == "_Dependent":
        return NUMBER
    return Domain(f"in {constraint} for a {type(prior).__name__} prior", constraint)


def parts(prior: Any) -> Iterator[Any]:
    """It, and every distribution whose draws its own are made from."""
    yield prior
    inner = [getattr(prior, name, None) for name in ("base_dist", "component_distribution", "marginal_dist")]
    for part in filter(is_distribution, [*inner, *getattr(prior, "component_distributions", ())]):
        yield from parts(part)


def is_a(prior: Any, *families: str) -> bool:
    """Whether it is of one of NumPyro's families, by name: an accelerator's image may have a release that lacks one."""
    return any(kind.__name__ in families and kind.__module__.startswith("numpyro.") for kind in type(prior).__mro__)


def is_censored(prior: Any) -> bool:
    """Whether its `log_prob` is the likelihood of a censored observation."""
    return is_a(prior, "LeftCensoredDistribution", "RightCensoredDistribution", "IntervalCensoredDistribution")


def lacks_density(prior: Any) -> str | None:
    """Why its `log_prob` is not the density of its draws, if NumPyro's families show that."""
    every = list(parts(prior))
    if any(map(is_censored, every)):
        return "is censored, so its `log_prob` is a likelihood and no density. Truncate it instead"
    discrete = [part.support is not None and part.support.is_discrete for part in every]
    if not all(discrete) and (any(discrete) or any(is_a(part, "HurdleProbs", "Delta") for part in every)):
        return (
            "puts a probability on a single value, so it has no density. Give the choice of that value a Bernoulli "
            "site in a NumPyro model, or a `ModelAverage`; for a fixed value, use `numpyro.deterministic`"
        )
    return None


def components(prior: Any) -> tuple[Any, Any] | None:
    """The means and variances of a mixture's components."""
    if not hasattr(prior, "mixing_distribution"):
        return None
    try:
        with lenient():
            return prior.component_mean, prior.component_variance
    except NotImplementedError:
        raise ValueError("NumPyro must know the mean and variance of each component of a mixture prior.") from None


def support(prior: Any) -> tuple[Any, Any]:
    """The bounds of its support; the upper is None if the family has none."""
    if type(prior).__name__ == "TransformedDistribution":
        # NumPyro reports the last transform's whole codomain, whatever part of it the base distribution reaches.
        low, high = support(prior.base_dist)
        ends = jnp.array([low, np.inf if high is None else high], float)
        for transform in prior.transforms:
            ends = transform(ends)
        return ends.min(), ends.max()
    bounds = getattr(prior.support, "base_constraint", prior.support)
    return getattr(bounds, "lower_bound", -np.inf), getattr(bounds, "upper_bound", None)
