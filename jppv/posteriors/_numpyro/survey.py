"""The sites of one call of a NumPyro function, without their dependence."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jppv._protocol import Static
from . import families, moments
from .calls import Statement, call, keywords
from .program import FIT, Request, Site


def survey(fn: Callable[..., Any], request: Request, inputs: Mapping[str, Any], number: int) -> list[Site]:
    """A `scan` that runs on past the data that it is conditioned on has a latent site for the steps ahead."""
    sites = list[Site]()

    def visit(statement: Statement) -> tuple[Any, Any]:
        given, address = statement.fn, statement.address
        unseen = statement.observed is None or statement.series is not None
        family = families.describe(given) if unseen else families.describe_observed(given)
        element = family.event
        if unseen and families.has_coordinates(given):
            element = tuple(families.bijection(given).inverse_shape(element))
        wanted = request.predict.endswith(address[1].removesuffix("_observed"))
        kind = "discrete" if family.discrete else "continuous"
        site = Site("", "", number, kind, given.shape(), address, (), given.event_dim, False, family, element)
        site = replace(site, has_moments=wanted and moments.known(given))
        steps = None if statement.series is None else len(statement.series)
        value = families.placeholder(given) if statement.observed is None else None
        return value, (Static((site, steps)), jnp.zeros(given.shape()))

    def trace(inputs: Mapping[str, Any]) -> None:
        for name, message in call(fn, keywords(request, inputs, number), visit, jax.random.key(0)).items():
            plates = tuple((frame.name, frame.dim) for frame in message.get("cond_indep_stack", ()))
            own = name if number == FIT else f"{name} (new)"
            if message["type"] == "deterministic":
                sites.append(Site(own, name, number, "deterministic", jnp.shape(message["value"]), plates=plates))
            elif message["type"] == "sample":
                (site, steps), whole = message["notes"][0].value, message["notes"][1].shape
                site = replace(site, name=own, statement=name, plates=plates, whole=whole, stepwise=whole != site.whole)
                if not message["is_observed"]:
                    sites.append(site)
                elif steps is not None and steps < whole[0]:
                    lead = (steps, *whole[1:])
                    sites.extend([replace(site, kind="observed", whole=lead)] * (number == FIT))
                    sites.append(replace(site, name=f"{name} (ahead)" if number == FIT else own, lead=lead))
                elif number == FIT:
                    whole = jnp.shape(message["fn"].log_prob(message["value"])) + message["fn"].event_shape
                    sites.append(replace(site, kind="observed", whole=whole))
                else:
                    sites.append(replace(site, kind="given"))

    jax.eval_shape(trace, inputs)
    return sites
