"""Reading a NumPyro function: its sites, the role of each, and the graph that proofs may rely on."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import networkx as nx

from jppv._base.names import unknown
from jppv._execute import pin
from jppv._protocol import priors
from jppv._protocol.graph import DATA, Graph, Node, Y, arrows
from . import joining
from .behaviour import behaviour
from .dependence import Dependence, Outside, Part, read_dependence
from .program import FIT, NEW, Program, Request, Role, Script, Site
from .survey import survey


class _SiteNode(Node):
    """A site in the graph. Its own class keeps one that is called "Y" apart from the prediction."""


def _predicted(script: Script) -> Site:
    name, number = script.request.predict, script.request.calls[-1]
    sites = {site.statement: site for site in script.sites if site.call == number}
    if name not in sites:
        raise unknown("site for `predict`:", name, sites)
    site = sites.get(f"{name}_observed", sites[name]) if sites[name].kind == "deterministic" else sites[name]
    if script.by_name.get(site.statement, site).kind == "observed" and number == FIT:
        raise ValueError(
            f"`predict` names the observed site {name!r}. Give the inputs to predict at as `new`, or pass new={{}} for "
            "a replicate of each observation."
        )
    if site.kind == "given" and not site.has_moments:
        raise ValueError(
            f"The site {name!r} is still observed with `new`, and the moments of a {site.family.name} are not known. "
            "Let the function take None for its data."
        )
    return site


def _sites_of(script: Script, name: str) -> tuple[str, ...]:
    """Those that a statement's value is made of, in the last call that has it."""
    sites = {site.statement: site for site in script.sites}
    if name not in sites:
        raise unknown("site in `variables`:", name, sites)
    if (site := sites[name]).kind in ("observed", "given"):
        raise ValueError(f"`variables` names the observed site {name!r}. Everything is already given the data.")
    return ((site.source,) if site.source else ()) + ((site.name,) if site.kind != "shared" else ())


def _may_see_ahead(observed: Site, site: Site) -> bool:
    """Unless it is in the same `scan` as the site, and ends with the site's fitted steps."""
    assert observed.address is not None and site.address is not None and site.lead is not None
    return observed.address[0] != site.address[0] or not observed.stepwise or observed.whole[:1] > site.lead[:1]


def _fitted(script: Script, depends: Dependence) -> set[Any]:
    """All that the data bear on. The steps ahead in a `scan` reach no earlier observation, except by a latent site."""
    observed = {site.name: site for site in script.sites if site.kind == "observed"}
    ahead = {site.name: site for site in script.sites if site.call == FIT and site.lead is not None}
    found = depends.behind(observed, stops=ahead)
    latent = [name for name in found if name in script.by_name and script.by_name[name].is_latent]
    for name, site in ahead.items():
        later = [other for other, seen in observed.items() if _may_see_ahead(seen, site)]
        if name in depends.behind([*latent, *later]):
            found |= {name, *depends.behind([name])}
    return found


def _require_declared(script: Script, depends: Dependence, names: Collection[Any]) -> None:
    """Raise if these sites rest on what is neither a site nor an input."""
    for site in (site for site in script.sites if site.name in names):
        for source in sorted(x for x in depends[site.name] if isinstance(x, Outside) and x.kind != "data"):
            if source.kind == "param":
                raise ValueError(
                    f"The site {site.statement!r} depends on the `numpyro.param` {source.name!r}, which has only its "
                    "initial value. Give it a prior, or put in its fitted value with `handlers.substitute`."
                )
            raise ValueError(
                f"The site {site.statement!r} depends on random numbers that no `sample` statement draws: "
                + "a plate in its `scan` subsamples, or " * site.stepwise
                + "the function uses `numpyro.prng_key()`. Give every random quantity a site, and fit all the data."
            )


def _with_roles(script: Script, depends: Dependence, fitted: set[Any], held: set[Any], needed: set[Any]) -> list[Site]:
    sites = [site for site in script.sites if site.is_latent and site.name in needed]
    # A site with no sampler still has its density.
    undrawable = {site.name for site in sites if not site.family.drawable} - fitted
    inferred = fitted | undrawable | depends.behind(undrawable)
    for site in (site for site in sites if site.name in inferred):
        about = f"The site {site.statement!r}, a {site.family.name},"
        if site.family.obstacle:
            why = "The data bear on it" if site.name in fitted else "It or a site that follows it cannot be drawn"
            raise ValueError(f"{about} {site.family.obstacle}. {why}, so it must have a density.")
        if site.name in undrawable and not site.family.proper:
            raise ValueError(f"{about} is improper, and no observation depends on it. Give it a proper prior.")
    odd = {site.name for site in sites if not site.family.plain} - inferred

    def placed(site: Site) -> Site:
        name = site.name
        drawn = site.is_latent and name not in inferred and (name in odd or not odd.isdisjoint(depends.behind([name])))
        return replace(
            site,
            kind="drawn" if drawn else site.kind,
            parents=tuple(sorted(depends[name] & script.by_name.keys() - {name})),
            anchored=not depends[Part("support", name)] & script.by_name.keys(),
            role=Role.INFERRED if name in inferred else Role.FUTURE if name in held else Role.AVERAGED,
            fitted=name in fitted and site.lead is None,
        )

    return list(map(placed, script.sites))


def _graph(sites: list[Site], outcome: tuple[str, ...], mean: set[str], groups: Any) -> Graph:
    dag = nx.DiGraph([(parent, site.name) for site in sites for parent in site.parents])
    dag.add_nodes_from(site.name for site in sites if site.kind != "shared")
    nodes, means = (
        tuple((name, tuple(map(_SiteNode, own))) for name, own in groups),
        tuple(map(_SiteNode, sorted(mean))),
    )
    if not nx.is_directed_acyclic_graph(dag):  # within a scan, two sites depend on each other's past
        return Graph(arrows(map(_SiteNode, dag), DATA, Y), mean=means, groups=nodes)
    kinds = {site.name: site.kind for site in sites}
    edges = (*((_SiteNode(a), _SiteNode(b)) for a, b in dag.edges), *arrows(map(_SiteNode, outcome), Y))
    functions = tuple(_SiteNode(name) for name in nx.topological_sort(dag) if kinds[name] == "deterministic")
    observed = tuple(_SiteNode(name) for name, kind in kinds.items() if kind == "observed")
    return Graph(edges, observed, means, groups=nodes, functions=functions)


def _script(fn: Callable[..., Any], request: Request, inputs: Mapping[str, Any]) -> tuple[Script, dict[str, str]]:
    fit = Script(fn, request, tuple(survey(fn, request, inputs, FIT)))
    if NEW not in request.calls:
        return fit, {}
    depends = read_dependence(fit, inputs, calls=(FIT,))
    return joining.join(fit, depends, _fitted(fit, depends), survey(fn, request, inputs, NEW))


def _require_uncertain(script: Script, behind: set[Any]) -> None:
    """Raise if all that lies behind the prediction is data."""
    data = sorted(x.name for x in behind if isinstance(x, Outside) and x.kind == "data")
    if data and not any(site.is_latent and site.name in behind for site in script.sites):
        raise ValueError(
            f"{script.request.predict!r} is computed from the data of the site {data[0]!r} alone. To have that site "
            "drawn, set the input that observes it to None in `new`."
        )


def _require_kept_past(request: Request, old: Site, predicted: Site) -> None:
    """For a series that feeds on itself: raise if it is longer now, and has lost its data by default."""
    if request.unset and old.kind == "observed" and predicted.whole[:1] > old.whole[:1]:
        raise ValueError(
            f"The site {old.name!r} depends on its own past, so with `{request.unset[0]}` as None the series would be "
            "drawn again from its start. For a forecast, put the `scan` under `handlers.condition`. For such a new "
            f"series, set `{request.unset[0]}` to None in `new`."
        )


def _tied(request: Request, old: Site, predicted: Site) -> list[Site]:
    """As many new rows as old ones leave the shape of a multivariate normal over them as it was."""
    alike = old.kind == "observed" and old.family.walk and old.whole == old.family.event == predicted.whole
    tied = alike and predicted.is_latent and old.name not in request.fresh
    return [replace(predicted, source=old.name)] if tied else []


@lru_cache(maxsize=256)
def _program(fn: Callable[..., Any], request: Request, structure: Any, shapes: tuple[Any, ...]) -> Program:
    script, unmatched = _script(fn, request, inputs := structure.unflatten(shapes))
    predicted = _predicted(script)
    members = tuple(tuple(x for name in names for x in _sites_of(script, name)) for _, names in request.groups)
    depends = read_dependence(script, inputs, predicted)
    fitted, named = _fitted(script, depends), {name for names in members for name in names}
    held = named | depends.behind(named)
    by_moments = predicted.has_moments and predicted.source is None and predicted.name not in fitted | held
    outcome = (predicted.name,) if by_moments else _sites_of(script, predicted.statement)
    if by_moments:
        mean = depends[Part("mean", predicted.name)]
        behind = depends.behind([Part("mean", predicted.name), Part("variance", predicted.name)])
    else:
        mean = set(outcome)
        behind = mean | depends.behind(mean)
    _require_uncertain(script, behind)
    observed = [site for site in script.sites if site.kind == "observed"]
    needed = fitted | held | behind
    _require_declared(script, depends, {*needed, predicted.name, *(site.name for site in observed)})
    for name in (name for name in unmatched if name in needed or name == predicted.name):
        raise ValueError(unmatched[name])

    old = script.by_name.get(predicted.statement, predicted)
    if by_moments and predicted.name in behind:
        _require_kept_past(request, old, predicted)

    sites = _with_roles(script, depends, fitted, held, needed)
    taken = [site for site in sites if site.source in held | behind]
    given = [site for site in sites if site.kind == "given" and site.name != predicted.name]
    drawn = {site.name: site.statement for site in sites if site.call == NEW and site.is_latent and site.name in needed}
    carried = [*taken, *_tied(request, old, predicted)]
    lengths = {site.whole[0] for site in observed if len(site.whole) > site.event}
    return Program(
        fn,
        request,
        tuple(sites),
        predicted=next(site for site in sites if site.name == predicted.name),
        members=members,
        latent=tuple(sorted((s for s in sites if s.is_latent and s.name in needed), key=lambda site: site.role)),
        needed=frozenset({*needed, predicted.name, *(site.name for site in (*observed, *taken))} & {*script.by_name}),
        by_moments=by_moments,
        graph=_graph(sites, outcome, mean & script.by_name.keys(), zip((name for name, _ in request.groups), members)),
        observations=lengths.pop() if len(lengths) == 1 else None,
        per_row=tuple(joining.per_row(script, inputs, [site for site in carried if site.whole])) if carried else (),
        read=tuple(site.name for site in given if Outside("data", site.statement) in held | behind),
        informing=tuple(
            (site.name, drawn[x]) for site in given for x in sorted(depends.behind([site.name]) & {*drawn})
        ),
    )


def abstract(inputs: Mapping[str, Any]) -> Any:
    """With shapes in place of the arrays."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), dict(inputs))


def read_program(fn: Callable[..., Any], request: Request, inputs: Mapping[str, Any]) -> Program:
    """As the function is now. Only the inputs' shapes matter."""
    shapes, structure = jax.tree.flatten(inputs := abstract(inputs))
    with priors.lenient():
        try:
            return _program(pin(fn, partial(behaviour, request), inputs), request, structure, tuple(shapes))
        except jax.errors.JAXTypeError as error:
            error.add_note(
                "Whatever a model samples is traced, and so is any input that is swept or under a JAX transform. "
                "Compute on those with jax.numpy, and without float() or `if`."
            )
            raise
