"""Whether a NumPyro model's inputs suit its distributions."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import MaskedDistribution, constraints

from jppv._execute import call_staged
from . import families
from .density import Target
from .families import get_sites, placeholder
from .flow import compiled


def _arguments(fn: Any) -> dict[str, tuple[Any, Any]]:
    """Each parameter that was given, with its constraint."""
    base = families.unwrapped(fn)
    known = {name: rule for name, rule in base.arg_constraints.items() if not constraints.is_dependent(rule)}
    return {name: (vars(base)[name], rule) for name, rule in known.items() if name in vars(base)}


@compiled
def _faults(target: Target) -> dict[str, dict[str, tuple[Any, Any]]]:
    """By site and parameter, where it is at fault and its values. The observation has the empty name.

    The latent sites are set in two arbitrary ways, which may well be impossible ones. So a parameter is at fault only
    if it is the same both times, or NaN.
    """

    def run(target: Target) -> dict[str, dict[str, tuple[Any, Any]]]:
        sites = partial(get_sites, target.program.fn, target.inputs, key=jax.random.key(0))
        first, second = (sites(partial(placeholder, at=at)) for at in (0.3, 0.7))
        found: dict[str, dict[str, tuple[Any, Any]]] = {}
        for name, site in first.items():
            if site["type"] != "sample":
                continue
            found[name], fn, about = {}, site["fn"], target.program.by_name[name]
            discrete = any(target.program.by_name[parent].kind != "continuous" for parent in about.parents)
            for argument, (value, rule) in {} if isinstance(fn, MaskedDistribution) else _arguments(fn).items():
                other = _arguments(second[name]["fn"])[argument][0]
                missing = jnp.any(jnp.isnan(value) & jnp.isnan(other))
                fixed = jnp.array_equal(value, other) & (not discrete)
                found[name][argument] = (jnp.logical_not(rule(value)) & (fixed | missing), value)
            if site["is_observed"] and about.anchored and jnp.size(site["value"]):  # a `factor` has no value
                value = site["value"]
                found[name][""] = (~jnp.isfinite(fn.log_prob(value)) & ~fn.support(value), value)
        return found

    return call_staged(run, target)


def require_suitable(target: Target) -> None:
    """Raise an error that names the site."""
    faults = jax.tree.map(np.asarray, _faults(target))
    for site in target.program.sites:
        for argument, (bad, value) in sorted(faults.get(site.name, {}).items(), reverse=True):
            if bad.any():
                at = np.unravel_index(bad.argmax(), bad.shape)
                shown = value[at] if value.shape[: bad.ndim] == bad.shape else value
                where = f"{shown}{' at index ' if at else ''}{', '.join(map(str, at))}"
                raise ValueError(
                    f"The inputs give the site {site.name!r} an invalid `{argument}`: {where}."
                    if argument
                    else f"The observed site {site.name!r} holds {where}, which its distribution cannot produce."
                )
