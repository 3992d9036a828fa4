"""Which sites of the prediction's call are the fit's, which continue them, and which are new."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppv._base.names import unknown
from . import families
from .calls import call, keywords
from .dependence import Dependence
from .program import FIT, NEW, Script, Site


def advice(site: Site) -> str:
    """For a site that may or may not be meant as the fitted one."""
    return f'To draw it anew, as for new groups or rows, pass fresh="{site.statement}".'


def _fresh(fit: Script, depends: Dependence, second: list[Site]) -> Iterator[str]:
    """The statements to draw anew. A deterministic one, such as a non-centred effect, stands for its raw site."""
    for name in fit.request.fresh:
        site = fit.by_statement.get((FIT, name))
        if site is not None and site.kind == "deterministic":
            parents = [fit.by_name[parent] for parent in sorted(depends[name] & fit.by_name.keys())]
            raw = [parent for parent in parents if parent.is_latent and parent.whole == site.whole]
            raw = [parent for parent in raw if parent.name.startswith(f"{name}_")] or raw
            if len(raw) != 1:
                listed = ", ".join(parent.name for parent in parents) or "none"
                raise ValueError(f"`fresh` names {name!r}, which is deterministic. Name one of its sources: {listed}.")
            name = raw[0].name
        if name not in (latent := [site.statement for site in second if site.is_latent]):
            raise unknown("latent site in `fresh`:", name, latent)
        yield name


def join(
    fit: Script, depends: Dependence, fitted: Collection[str], second: list[Site]
) -> tuple[Script, dict[str, str]]:
    """Both calls; and for each site that cannot be matched, the error to raise if it matters.

    Only a site that the data bear on is `fitted`. Any other is drawn again.
    """
    fresh, sites, unmatched = set(_fresh(fit, depends, second)), list(fit.sites), {}
    for site in second:
        old = fit.by_statement.get((FIT, site.statement))
        # Where one multivariate normal covers all the rows, as a Gaussian process does, its data bear on new ones.
        tied = old is not None and old.kind == "observed" and old.family.walk and old.whole == old.family.event
        tied = tied and old.whole != site.whole  # type: ignore[union-attr]
        if (
            old is None
            or not (tied or old.name in fitted)
            or not site.is_latent
            or old.lead
            or site.lead
            or old.name in fresh
        ):
            sites.append(site)
            continue
        shapes = f"The site {old.name!r} has the shape {old.whole} in the fit, and {site.whole} with `new`"
        walk = site.family.event != old.family.event
        if site.whole == old.whole:
            site = replace(site, kind="shared", source=old.name)
        elif len(site.whole) != len(old.whole) or any(np.less(site.whole, old.whole)):
            unmatched[site.name] = (
                f"{shapes}, so its elements cannot be matched to the fit's. Keep all of those in the call, and put "
                f"any new ones after them. {advice(site)}"
            )
        elif walk and not (site.family.walk and site.family.event[1:] == old.family.event[1:]):
            unmatched[site.name] = (
                f"{shapes}, and a longer {site.family.name} does not continue a shorter one. Give the new elements a "
                f"site of their own. {advice(site)}"
            )
        else:
            site = replace(site, source=old.name, lead=old.whole, walk=walk)
        sites.append(site)
    return Script(fit.fn, fit.request, tuple(sites)), unmatched


def _has_shape(x: Any) -> bool:
    return isinstance(getattr(x, "shape", None), tuple)


def _leaves(tree: Any) -> dict[str, Any]:
    """Arrays and whole numbers, by dotted name."""
    found = jax.tree.flatten_with_path(tree, is_leaf=lambda x: isinstance(x, list) or hasattr(x, "batch_shape"))[0]
    named = ((jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in found)
    return {name: x for name, x in named if type(x) is int or isinstance(x, list) or _has_shape(x)}


def _lengths(before: Any, after: Any) -> list[tuple[int, int]]:
    first, second = (np.shape(x) if isinstance(x, list) else getattr(x, "shape", ()) for x in (before, after))
    return list(zip(first, second)) if len(first) == len(second) else []


def per_row(script: Script, inputs: Mapping[str, Any], sites: list[Site]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Those of these sites that have an element for each row, each with the inputs in `new` that hold the rows.

    A site has if twice the rows in the inputs make it longer. Where the function fixes the number of rows, it has if it
    is as long as they are in both calls, and lies in no other plate.
    """
    old, new = (_leaves(keywords(script.request, inputs, number)) for number in (FIT, NEW))
    lengths = {name: _lengths(old[name], x) for name, x in new.items() if name in old}
    changed = [name for name in lengths if name.partition(".")[0] in inputs["new"]]
    seen = [site for site in script.sites if site.kind == "observed"]
    outcomes = [script.by_statement[NEW, s.statement] for s in seen if (NEW, s.statement) in script.by_statement]
    outcomes = outcomes or [script.by_statement[NEW, script.request.predict]]
    for pair in dict.fromkeys(pair for name in changed if sites for pair in lengths[name]):
        axes = {name: pairs.index(pair) for name, pairs in lengths.items() if pair in pairs}
        counts = [name for name, x in new.items() if type(x) is int and (old.get(name), x) == pair]
        for bumped in dict.fromkeys([(), *zip(counts), tuple(counts)]):
            if shapes := _with_rows_twice(script, inputs, axes, bumped):
                grows = [site for site in (*outcomes, *sites) if shapes.get(site.statement) != site.whole]
                break
        else:
            rows = [site for site in outcomes if pair[1] in site.whole]
            plates = {plate for site in rows for plate in site.plates}
            alike = (site for site in sites if pair in zip(script.by_name[str(site.source)].whole, site.whole))
            grows = [*rows, *(site for site in alike if not (plates and site.plates) or plates & {*site.plates})]
        if any(site in grows for site in outcomes):
            yield from ((site.name, tuple(name for name in changed if name in axes)) for site in sites if site in grows)


def _with_rows_twice(script: Script, inputs: Any, axes: dict[str, int], bumped: tuple[str, ...]) -> dict[str, Any]:
    """Each statement's shape in the second call, or nothing if the function fails."""
    shapes = dict[str, Any]()

    def longer(path: Any, x: Any) -> Any:
        if (name := jax.tree_util.keystr(path, simple=True, separator=".")) not in axes:
            return 2 * x if name in bumped else x
        x = np.asarray(x) if isinstance(x, list) else x
        return x.take(np.tile(np.arange(x.shape[axes[name]]), 2), axis=axes[name])

    def visit(statement: Any) -> tuple[Any, Any]:
        value = families.placeholder(statement.fn) if statement.observed is None else None
        return value, jnp.zeros(statement.fn.shape())

    def trace(inputs: Any) -> None:
        arguments = keywords(script.request, inputs, NEW)
        arguments = jax.tree.map_with_path(longer, arguments, is_leaf=lambda x: isinstance(x, list))
        for name, message in call(script.fn, arguments, visit, jax.random.key(0)).items():
            shapes[name] = getattr(message.get("notes", message["value"]), "shape", ())

    with suppress(Exception):
        jax.eval_shape(trace, inputs)
    return shapes


def rows_are_new(script: Script, inputs: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    """Whether these inputs of the second call do not begin as the fit's do. It can be traced."""

    def begins_with(before: Any, after: Any) -> Any:
        numbers = np if not any(isinstance(x, jax.Array) for x in (before, after)) else jnp
        before, after = (numbers.asarray(x) for x in (before, after))
        after = after[tuple(map(slice, before.shape))]
        return before.shape == after.shape and ((before == after) | ((before != before) & (after != after))).all()

    old, new = map(_leaves, map(partial(keywords, script.request, inputs), (FIT, NEW)))
    return ~jnp.all(jnp.array([begins_with(old[name], new[name]) for name in names], bool))
