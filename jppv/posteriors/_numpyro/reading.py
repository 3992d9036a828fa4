"""Reading a NumPyro function's sites and their dependence, by tracing it."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import networkx as nx
from jax.extend.core import Literal
from numpyro.distributions import biject_to

from jppv._base.names import unknown
from jppv._execute import pin
from jppv._protocol import Static, priors
from jppv._protocol.graph import DATA, Graph, Node, Y, arrows
from jppv.posteriors._estimates.lattice import Groups
from . import families
from .families import get_sites, is_latent, placeholder
from .program import Program, Role, Site


class _SiteNode(Node):
    """A site in the graph. Its own class keeps one that is called "Y" apart from the prediction."""


def _survey(fn: Callable[..., Any], inputs: Mapping[str, Any]) -> tuple[dict[str, Site], dict[str, Any]]:
    """The sites without their dependencies, and the latent ones' values in the abstract."""
    sites, stepwise = {}, set()

    def value_of(site: Any) -> Any:
        if "_scan_current_index" in site["infer"]:
            stepwise.add(site["name"])
        return placeholder(site)

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        found = get_sites(fn, inputs, value_of, jax.random.key(0))
        for name, site in found.items():
            shape = jnp.shape(site["value"])
            plates = tuple((frame.name, frame.dim) for frame in site.get("cond_indep_stack", ()))
            if site["type"] == "deterministic":
                sites[name] = Site(name, "deterministic", shape, plates=plates)
                continue
            given, event = site["fn"], site["fn"].event_dim
            if site["is_observed"]:
                shape = jnp.broadcast_shapes(shape, given.shape())
                sites[name] = Site(name, "observed", shape, plates=plates, event=event)
            else:
                kind = "discrete" if given.support.is_discrete else "continuous"
                own = shape if given.support.is_discrete else tuple(biject_to(given.support).inverse_shape(shape))
                proper, count = families.is_proper(given), families.values(given)
                sites[name] = Site(name, kind, shape, own, plates, event, name in stepwise, proper, count)
        return {name: site["value"] for name, site in found.items() if is_latent(site)}

    return sites, jax.eval_shape(run, inputs)


def _dependencies(
    fn: Callable[..., Any], inputs: Any, values: dict[str, Any], predict: str
) -> dict[Hashable, set[str]]:
    """The nearest sites from which each site, each support and Y's mean are computed."""
    keys: list[Hashable] = []

    def run(values: dict[str, Any], inputs: Any) -> list[Any]:
        found = get_sites(fn, inputs, lambda site: values[site["name"]], jax.random.key(0))
        outputs = list[tuple[Hashable, Any]]()
        for name, site in found.items():
            if site["type"] == "deterministic":
                outputs += [(("value", name), site["value"])]
                continue
            parts = [site["fn"], site["scale"], site["value"] if site["is_observed"] else None]
            outputs += [(name, x) for x in jax.tree.leaves(parts)]
            outputs += [(("support", name), x) for x in families.bounds(site["fn"])]
            if name == predict and _has_moments(name, site):
                outputs += [(Y, families.moments(name, site["fn"])[0])]
        keys[:] = [key for key, x in outputs if isinstance(x, jax.core.Tracer)]
        return [x for _, x in outputs if isinstance(x, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(run)(values, inputs).jaxpr
    outputs = [(key, var) for key, var in zip(keys, jaxpr.outvars) if not isinstance(var, Literal)]
    # A deterministic site names a variable of the program, whether or not the model uses the value that it returns.
    named = {var: key[1] for key, var in reversed(outputs) if isinstance(key, tuple) and key[0] == "value"}
    sources: dict[Any, set[str]] = {var: {name} for var, name in zip(jaxpr.invars, sorted(values))}
    found: dict[Hashable, set[str]] = {}
    for eqn in jaxpr.eqns:
        used = set[str]().union(*(sources.get(var, ()) for var in eqn.invars if not isinstance(var, Literal)))
        for var in eqn.outvars:
            sources[var] = {named[var]} if var in named and used else used
            if var in named:
                found[named[var]] = set(used)
    for key, var in outputs:
        if isinstance(key, tuple) and key[0] == "value":
            found.setdefault(key[1], set(sources.get(var, ())))
        else:
            found.setdefault(key, set()).update(sources.get(var, ()))
    return found


def _has_moments(name: str, site: Any) -> bool:
    try:
        families.moments(name, site["fn"])
    except ValueError:
        return False
    return True


def _behaviour(fn: Callable[..., Any], inputs: Mapping[str, Any]) -> list[Any]:
    """All that any engine could take from a run of the model, for telling whether the function has changed."""
    numbers, found = dict[str, int](), list[Any]()

    def value_of(site: Any) -> Any:
        # Each is marked with its number, or two sites with equal placeholders could not be told apart.
        value = placeholder(site)
        return jax.lax.select(jax.lax.ge(numbers.setdefault(site["name"], len(numbers)), 0), value, value)

    for name, site in get_sites(fn, inputs, value_of, key := jax.random.key(0)).items():
        plates = tuple((frame.name, frame.dim) for frame in site.get("cond_indep_stack", ()))
        found += [Static((name, site["type"], site.get("is_observed"), plates)), site["value"]]
        if site["type"] == "sample":
            family, base = site["fn"], families.unwrapped(site["fn"])
            found += [Static((type(base).__name__, family.event_dim, families.is_proper(family))), site["scale"]]
            found += filter(eqx.is_array_like, jax.tree.leaves((family, family.support)))
            methods = [partial(family.log_prob, site["value"])]
            if not priors.is_standard(base):
                methods += [partial(family.sample, key), partial(families.moments, name, family)]
            for method in methods:
                with suppress(Exception):  # what cannot be traced is in no compiled program
                    found.append(method())
    return found


@lru_cache(maxsize=256)
def _program(fn: Callable[..., Any], predict: str, groups: Groups, structure: Any, shapes: tuple[Any, ...]) -> Program:
    inputs, named = structure.unflatten(shapes), [site for _, sites in groups for site in sites]
    sites, values = _survey(fn, inputs)
    for name in (predict, *named):
        if name not in sites:
            raise unknown("site for `predict`:" if name == predict else "site in `variables`:", name, sites)
        if sites[name].kind == "observed":
            raise ValueError(
                f"`predict` names the observed site {name!r}. Add a site for the new observation, with no `obs`."
                if name == predict
                else f"`variables` names the observed site {name!r}. Everything is already given the data."
            )
    depends = _dependencies(fn, inputs, values, predict)
    dag = nx.DiGraph([(parent, name) for name in sites for parent in sorted(depends.get(name, ())) if parent != name])
    dag.add_nodes_from(sites)
    observed = [name for name, site in sites.items() if site.kind == "observed"]

    def ancestors(names: Any) -> set[str]:
        return set[str]().union(*(nx.ancestors(dag, name) for name in names))

    informed, held = ancestors(observed), {*ancestors(named), *named}
    needed = held | ancestors([predict])
    by_moments = sites[predict].kind != "deterministic" and predict not in informed | needed
    needed |= set() if by_moments else {predict}
    undrawable = {name for name in needed if not sites[name].proper or sites[name].stepwise}
    informed |= undrawable | ancestors(undrawable)
    for name, site in sites.items():
        moves = bool(depends.get(("support", name)))
        role = Role.INFERRED if name in informed else Role.FUTURE if name in held else Role.AVERAGED
        sites[name] = replace(site, parents=tuple(sorted(dag.pred[name])), anchored=not moves, role=role)
    latent = [site for name, site in sites.items() if name in values and name in informed | needed]
    latent.sort(key=lambda site: site.role)

    mean = tuple(map(_SiteNode, sorted(depends.get(Y, ())) if by_moments else [predict]))
    nodes = tuple((name, tuple(map(_SiteNode, own))) for name, own in groups)
    if nx.is_directed_acyclic_graph(dag) and not any(site.stepwise for site in sites.values()):
        edges = (*((_SiteNode(parent), _SiteNode(child)) for parent, child in dag.edges), (_SiteNode(predict), Y))
        functions = tuple(_SiteNode(name) for name in nx.topological_sort(dag) if sites[name].kind == "deterministic")
        graph = Graph(edges, tuple(map(_SiteNode, observed)), mean, groups=nodes, functions=functions)
    else:  # within a scan, a site depends on its own past
        graph = Graph(arrows(map(_SiteNode, sites), DATA, Y), mean=mean, groups=nodes)
    lengths = {sites[name].shape[0] for name in observed if len(sites[name].shape) > sites[name].event}
    length = lengths.pop() if len(lengths) == 1 else None
    return Program(fn, predict, groups, tuple(sites.values()), tuple(latent), by_moments, graph, length)


def read_program(fn: Callable[..., Any], predict: str, groups: Groups, inputs: Mapping[str, Any]) -> Program:
    """As the function is now. Only the inputs' shapes matter."""
    leaves, structure = jax.tree.flatten(dict(inputs))
    shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
    with priors.lenient():
        try:
            fn = pin(fn, _behaviour, jax.tree.unflatten(structure, shapes))
            return _program(fn, predict, groups, structure, shapes)
        except jax.errors.JAXTypeError as error:
            error.add_note(
                "jppv traces a model's arrays and floats. Compute with jax.numpy, and pass whatever sets a shape, such "
                "as a number of groups, as a Python integer that is not swept."
            )
            raise
