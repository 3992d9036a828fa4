"""What each site of a NumPyro model is computed from, by tracing it."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from . import dataflow, families, moments
from .program import FIT, Script, Site
from .runs import Step, run


class Outside(NamedTuple):
    """A source that is no latent site: a "key", an unfitted "param", or the "data" of a site in the second call."""

    kind: str
    name: str = ""


class Part(NamedTuple):
    """A site's "support", or the "mean" or "variance" of the one that is predicted."""

    kind: str
    name: str


class Dependence(dict[Hashable, set[Any]]):
    """The nearest sources of each site and each `Part`. A site within a `scan` may be among its own."""

    def __missing__(self, _: Hashable) -> set[Any]:
        return set()

    def behind(self, names: Iterable[Hashable], stops: Iterable[str] = ()) -> set[Any]:
        """All their sources, however far back, but neither the `stops` nor what only those lead to."""
        found, waiting, stops = set[Any](), list(names), set(stops)
        while waiting:
            waiting += (new := self[waiting.pop()] - found - stops)
            found |= new
        return found


def arguments(step: Step, value: Any) -> list[Any]:
    """Arrays that between them reflect all that a site's distribution is made from.

    Its leaves alone would miss an attribute of the user's own class, and whatever a function in it closes over.
    """
    found, complete = jax.tree.leaves(step.fn), False
    with suppress(*families.UNAVAILABLE):
        found.append(step.elements.log_prob(value))
        complete = not families.is_own(step.fn)
    with suppress(*families.UNAVAILABLE):
        found += [] if complete else [step.fn.sample(jax.random.key(0))]
    return [x for x in found if isinstance(x, jax.Array)]


def read_dependence(
    script: Script, inputs: Mapping[str, Any], predicted: Site | None = None, calls: tuple[int, ...] | None = None
) -> Dependence:
    """With the parts of `predicted`, if it has moments."""
    outputs, params = list[Any](), list[str]()
    # A flag stands for each source, since choosing by it between a value and itself makes the value depend on it.
    flags: list[Hashable] = [site.name for site in script.sites if site.is_latent]
    flags += [Outside("data", site.statement) for site in script.sites if site.kind == "given"]
    count, most_params = len(flags), 8

    def trace(raised: list[Any], key: Any, inputs: Mapping[str, Any]) -> list[Any]:
        def marked(flag: int, value: Any) -> Any:
            return jax.tree.map(lambda x: jnp.where(raised[flag], x, x), value)

        def unfitted(name: str, value: Any) -> Any:
            params.extend([name] * (name not in params))
            harmless = name.endswith("_centered")  # `LocScaleReparam`'s, whose value changes no distribution
            return value if harmless else marked(count + min(params.index(name), most_params - 1), value)

        def visit(step: Step) -> tuple[Any, Any]:
            site, value, own = step.site, step.known, None
            if site.is_latent:
                dtype = jax.eval_shape(step.placeholder).dtype
                own = marked(flags.index(site.name), jnp.zeros(step.fn.shape(), dtype))
                value = step.merged(own)
            elif site.kind == "given":
                own = jnp.zeros(step.fn.shape(), jnp.result_type(value))
                value = marked(flags.index(Outside("data", site.statement)), value)
            if site.kind == "shared":
                return value, None
            at = value if site.walk or own is None else own
            notes: dict[str, Any] = {"": arguments(step, at), "support": families.bounds(step.fn)}
            if site == predicted and site.has_moments:
                notes |= zip(("mean", "variance"), moments.moments(step.fn))
            return value, notes

        found, arrays = run(script, inputs, visit, calls, key, unfitted=unfitted), list[tuple[Hashable, Any]]()
        for site in script.sites:
            message = found[site.name]
            if site.kind == "deterministic":
                arrays.append((Part("value", site.name), message["value"]))
            elif site.kind != "shared":
                arrays += [(Part(kind, site.name) if kind else site.name, x) for kind, x in message["notes"].items()]
                if site.call == FIT:  # a mask or a scale may be put on after a `scan`
                    seen = message["value"] if site.kind == "observed" else None
                    arrays.append((site.name, (message["fn"], message["scale"], seen)))
        traced = [(name, x) for name, tree in arrays for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
        outputs[:] = [name for name, _ in traced]
        return [x for _, x in traced]

    jaxpr = jax.make_jaxpr(trace)([True] * (count + most_params), jax.random.key(0), inputs).jaxpr
    flags += [Outside("param", name) for name in [*params, *[""] * most_params][:most_params]]
    # A deterministic site names a variable of the program, whether or not the model uses the value that it returns.
    named = {
        var: name.name
        for name, var in reversed(list(zip(outputs, jaxpr.outvars)))
        if isinstance(name, Part) and name.kind == "value" and not isinstance(var, Literal)
    }
    given = [frozenset([flag]) for flag in (*flags, Outside("key"))]
    results, behind = dataflow.sources(jaxpr, given, named)
    found = Dependence()
    for output, used in zip(outputs, results):
        is_value = isinstance(output, Part) and output.kind == "value"
        name: Hashable = output.name if is_value else output
        found[name] = found[name] | (behind.get(name, used) if is_value else used)
    return found
