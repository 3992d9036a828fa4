"""All that any engine could take from a NumPyro function, for telling whether it has changed."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import equinox as eqx
import jax

from jppv._protocol import Static, priors
from . import families, moments
from .calls import Statement, call, keywords
from .program import Address, Request


def behaviour(request: Request, fn: Callable[..., Any], inputs: Mapping[str, Any]) -> list[Any]:
    """Its calls, with placeholders for the latent sites."""
    numbers, found, key = dict[Address, int](), list[Any](), jax.random.key(0)

    def visit(statement: Statement) -> tuple[Any, Any]:
        family, base, value = statement.fn, families.unwrapped(statement.fn), None
        if statement.observed is None:
            # Each is marked with its number, or two sites with equal placeholders could not be told apart.
            value = jax.numpy.asarray(families.placeholder(family))
            value = jax.lax.select(jax.lax.ge(numbers.setdefault(statement.address, len(numbers)), 0), value, value)
        notes: list[Any] = [Static((type(base).__name__, family.event_dim, families.is_proper(family)))]
        notes += filter(eqx.is_array_like, families.bounds(family))
        methods = [partial(family.log_prob, statement.observed if value is None else value)]
        if not priors.is_standard(base):
            methods += [partial(family.sample, key), partial(moments.moments, family)]
        for method in methods:
            with suppress(Exception):  # what cannot be traced is in no compiled program
                notes.append(method())
        return value, notes

    for number in request.calls:
        for name, message in call(fn, keywords(request, inputs, number), visit, key).items():
            plates = tuple((frame.name, frame.dim) for frame in message.get("cond_indep_stack", ()))
            found.append(Static((name, message["type"], message.get("is_observed"), message.get("unfitted"), plates)))
            found += [message["value"]] * (message["type"] != "param")
            if message["type"] == "sample":
                found += [
                    message["scale"],
                    message["notes"],
                    *filter(eqx.is_array_like, jax.tree.leaves(message["fn"])),
                ]
    return found
