"""NumPyro distributions as inputs, without importing NumPyro.

A distribution caches what it derives from its parameters, so changing one means building it anew.
"""

import inspect
import sys
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from ._domains import NUMBER, Domain


def is_distribution(value: Any) -> bool:
    """Whether it is a NumPyro distribution."""
    module = sys.modules.get("numpyro.distributions")
    return module is not None and isinstance(value, module.Distribution)


@cache
def _arguments(family: type) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(family).parameters if name != "validate_args")


def parameters(prior: Any) -> dict[str, Any]:
    """The arguments that rebuild it; none if they cannot be recovered, as for mixtures and transformed ones."""
    found = {name: getattr(prior, name, None) for name in _arguments(type(prior))}
    whole = all(
        value.batch_shape == prior.batch_shape if is_distribution(value) else name in prior.arg_constraints
        for name, value in found.items()
    )
    return found if whole and not any(value is None for value in found.values()) else {}


def rebuild(prior: Any, values: dict[str, Any]) -> Any:
    """The same family with these parameters."""
    return type(prior)(**values, validate_args=False) if values else prior


def domain(prior: Any, name: str) -> Domain:
    """The values that one parameter may take, whatever the others are."""
    constraint = prior.arg_constraints[name]
    if type(constraint).__name__ == "_Dependent":
        return NUMBER
    return Domain(f"in {constraint} for a {type(prior).__name__} prior", constraint)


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
