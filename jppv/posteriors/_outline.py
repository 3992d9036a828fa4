"""A NumPyro model's sites, and what depends on what. It is read from the traced program, and holds for any inputs."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax.extend.core import Literal
from numpyro import handlers
from numpyro.distributions import biject_to

from .. import _priors
from .._graph import DATA, Graph, Node, Y, arrows
from .._keywords import as_keywords
from .._names import unknown
from .._precision import call_unshared
from . import _sites
from ._lattice import Lattice, lattice
from ._variables import Groups


class _SiteNode(Node):
    """A site in the graph. Its own class keeps one that is called "Y" apart from the prediction."""


class Role(IntEnum):
    """How much of a sampler's attention a latent site needs. A position lists the sites in this order."""

    INFERRED = 0  # some observation depends on it
    FUTURE = 1  # it can be drawn afterwards, and some variable depends on it
    AVERAGED = 2  # only Y depends on it, so Y's moments can be averaged over it


@dataclass(frozen=True)
class Site:
    """A `sample` or `deterministic` statement."""

    name: str
    kind: str  # "observed", "continuous", "discrete" or "deterministic"
    shape: tuple[int, ...]
    coordinates: tuple[int, ...] = ()  # the shape of its unconstrained form
    plates: tuple[tuple[str, int], ...] = ()  # each with its axis, counted from the last batch axis
    event: int = 0  # how many of its axes are the event's
    stepwise: bool = False  # whether it lies within a `scan`
    proper: bool = True
    values: int | None = None  # of a discrete site: how many whole numbers from 0 cover its support, if few do
    parents: tuple[str, ...] = ()
    anchored: bool = True  # whether its support is the same whatever the other sites are
    role: Role = Role.INFERRED

    @property
    def size(self) -> int:
        """The number of its coordinates."""
        return prod(self.coordinates)


@dataclass(frozen=True)
class Outline:
    """All that is static in a model."""

    fn: Callable[..., Any]
    predict: str
    groups: Groups
    sites: tuple[Site, ...]
    latent: tuple[Site, ...]  # those that bear on the data, on Y or on a variable, by role
    by_moments: bool  # whether Y's moments come from its distribution, and it is no latent site itself
    graph: Graph
    observations: int | None  # the length of the data, if they have one

    def __hash__(self) -> int:
        return hash((self.fn, self.predict, self.groups))

    @cached_property
    def by_name(self) -> dict[str, Site]:
        """The sites."""
        return {site.name: site for site in self.sites}

    @property
    def variables(self) -> tuple[str, ...]:
        """Their names."""
        return tuple(name for name, _ in self.groups)

    def continuous(self, role: Role = Role.AVERAGED) -> tuple[Site, ...]:
        """The latent sites that make up a position, as far as those of this role."""
        return tuple(site for site in self.latent if site.kind == "continuous" and site.role <= role)

    def dimension(self, role: Role = Role.AVERAGED) -> int:
        """The length of such a position."""
        return sum(site.size for site in self.continuous(role))

    @property
    def copies(self) -> int:
        """How many draws of the averaged sites go into Y's moments; 0 if there are none."""
        sizes = [prod(site.shape) for site in self.latent if site.role == Role.AVERAGED]
        return min(max(2**12 // max(*sizes, prod(self.by_name[self.predict].shape)), 4), 32) if sizes else 0

    def held(self, subset: int) -> list[Site]:
        """The sites of a subset of the variables."""
        return [self.by_name[name] for i, (_, sites) in enumerate(self.groups) if subset >> i & 1 for name in sites]

    def can_hold(self, subset: int) -> bool:
        """Whether fixing some coordinates is the same as knowing this subset."""
        return all(site.kind != "deterministic" and site.anchored for site in self.held(subset))

    @cached_property
    def lattice(self) -> Lattice:
        """The classes of subsets, each with the smallest one in it that can be held."""

        def effort(subset: int) -> tuple[bool, int]:
            return not self.can_hold(subset), sum(prod(site.shape) for site in self.held(subset))

        return lattice(self.variables, self.graph, effort)

    @property
    def lanes(self) -> int:
        """How many evaluations to make at a time, as a power of two."""
        widest = max(prod(site.shape) * (1 + self.copies * (site.role == Role.AVERAGED)) for site in self.sites)
        return 1 << (2**17 // min(max(widest, 16), 2**17)).bit_length() - 1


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


def trace(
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
            raise ValueError(
                f"The plate {name!r} subsamples. Remove `subsample_size`: the posterior needs all the data."
            )
    return {name: site for name, site in found.items() if site["type"] in ("sample", "deterministic")}


def _survey(fn: Callable[..., Any], inputs: Mapping[str, Any]) -> tuple[dict[str, Site], dict[str, Any]]:
    """The sites without their dependencies, and the latent ones' values in the abstract."""
    sites, stepwise = {}, set()

    def value_of(site: Any) -> Any:
        if "_scan_current_index" in site["infer"]:
            stepwise.add(site["name"])
        return placeholder(site)

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        found = trace(fn, inputs, value_of, jax.random.key(0))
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
                sites[name] = Site(
                    name,
                    kind,
                    shape,
                    own,
                    plates,
                    event,
                    name in stepwise,
                    _sites.is_proper(given),
                    _sites.values(given),
                )
        return {name: site["value"] for name, site in found.items() if is_latent(site)}

    return sites, jax.eval_shape(lambda inputs: call_unshared(run, inputs), inputs)


def _dependencies(
    fn: Callable[..., Any], inputs: Any, values: dict[str, Any], predict: str
) -> dict[Hashable, set[str]]:
    """The nearest sites from which each site, each support and Y's mean are computed."""
    keys: list[Hashable] = []

    def run(both: tuple[dict[str, Any], Any]) -> list[Any]:
        found = trace(fn, both[1], lambda site: both[0][site["name"]], jax.random.key(0))
        outputs = list[tuple[Hashable, Any]]()
        for name, site in found.items():
            if site["type"] == "deterministic":
                outputs += [(("value", name), site["value"])]
                continue
            parts = [site["fn"], site["scale"], site["value"] if site["is_observed"] else None]
            outputs += [(name, x) for x in jax.tree.leaves(parts)] + [
                (("support", name), x) for x in _sites.bounds(site["fn"])
            ]
            if name == predict and _has_moments(name, site):
                outputs += [(Y, _sites.moments(name, site["fn"])[0])]
        keys[:] = [key for key, x in outputs if isinstance(x, jax.core.Tracer)]
        return [x for _, x in outputs if isinstance(x, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(lambda *both: call_unshared(run, both))(values, inputs).jaxpr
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
        _sites.moments(name, site["fn"])
    except ValueError:
        return False
    return True


@lru_cache(maxsize=256)
def _outline(fn: Callable[..., Any], predict: str, groups: Groups, structure: Any, shapes: tuple[Any, ...]) -> Outline:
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
    latent = sorted(
        (s for name, s in sites.items() if name in values and name in informed | needed), key=lambda s: s.role
    )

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
    return Outline(fn, predict, groups, tuple(sites.values()), tuple(latent), by_moments, graph, length)


def outline(fn: Callable[..., Any], predict: str, groups: Groups, inputs: Mapping[str, Any]) -> Outline:
    """Only the inputs' shapes matter."""
    leaves, structure = jax.tree.flatten(dict(inputs))
    shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
    with _priors.lenient():
        try:
            return _outline(fn, predict, groups, structure, shapes)
        except jax.errors.JAXTypeError as error:
            error.add_note(
                "jppv traces a model's arrays and floats. Compute with jax.numpy, and pass whatever sets a shape, such "
                "as a number of groups, as a Python integer that is not swept."
            )
            raise
