"""Whether a NumPyro model's inputs suit it: its distributions, its indices, and the sites that its two calls share.

The latent sites are set in two arbitrary ways, which may well be impossible ones.
"""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import MaskedDistribution, constraints

from jppv._execute import call_staged
from jppv._protocol import priors
from . import families, indices
from .density import Target
from .dependence import arguments
from .flow import compiled
from .joining import advice, rows_are_new
from .program import NEW, Site
from .runs import Step, as_written, run


class Probe(NamedTuple):
    """What a run at arbitrary values shows, by site."""

    values: dict[str, Array]  # of the latent ones
    parameters: dict[str, dict[str, tuple[Array, Array]]]  # where each is invalid, and its value
    results: dict[str, Any]  # all that an engine could read
    differs: dict[str, Array]  # of those that take the fit's value: whether they do so under another distribution
    mispaired: dict[str, Array]  # of those with data in the second call: whether the fit's lie under another one
    unseen: dict[str, Array]  # and whether they are other data than the fit's


class Faults(NamedTuple):
    """By site."""

    parameters: dict[str, dict[str, tuple[Array, Array]]]  # the observation has the empty name
    outside: dict[str, Array]  # whether it rests on an index that is out of bounds
    differs: dict[str, Array]
    new_rows: dict[str, Array]
    mispaired: dict[str, Array]
    unseen: dict[str, Array]


def _parameters(fn: Any) -> dict[str, tuple[Array, Array]]:
    if isinstance(fn, MaskedDistribution):
        return {}
    base = families.unwrapped(fn)
    given = ((name, rule) for name, rule in base.arg_constraints.items() if name in vars(base))
    values = ((name, rule, vars(base)[name]) for name, rule in given if not constraints.is_dependent(rule))
    return {
        name: (jnp.logical_not(rule(x)), jnp.asarray(x))
        for name, rule, x in values
        if np.isscalar(x) or isinstance(x, np.ndarray | Array)
    }


def _close(first: Array, second: Array) -> Array:
    tolerance = 1e-6 if jnp.result_type(float) == np.float64 else 1e-2
    return jnp.isclose(first, second, tolerance, tolerance, equal_nan=True).all()


def _probe(target: Target, phase: Array) -> Probe:
    program = target.program
    takers = {site.source: site for site in program.sites if site.source and site.name in program.needed}

    read = program.read if program.request.kept else ()
    watched = {program.by_name[name].statement for name in read}

    def visit(step: Step) -> tuple[Any, Any]:
        site, value = step.site, step.known
        if site.is_latent:
            start = phase + program.sites.index(site) + (0 if step.index is None else 0.9 * step.index)
            value = step.placeholder(lambda shape: jnp.sin(start + 1.7 * jnp.arange(prod(shape))).reshape(shape) / 2)
        notes: dict[str, Any] = {"parameters": _parameters(step.fn)}
        if site.name in program.needed and not site.fitted and site.kind not in ("observed", "shared"):
            notes["arguments"] = arguments(step, value if site.is_latent else families.placeholder(step.fn))
        if taker := takers.get(site.source or site.name):
            notes["elements"] = families.elements(step.fn, taker.walk and site.family.walk).log_prob(value)
        if site.statement in watched and not site.is_latent:
            notes["made of"] = [x for x in jax.tree.leaves(families.unwrapped(step.fn)) if isinstance(x, Array)]
        return value, notes

    found, probe = run(program, target.inputs, visit), Probe({}, {}, {}, {}, {}, {})
    for site in program.sites:
        message = found[site.name]
        if site.is_latent:
            probe.values[site.name] = message["value"]
        if site.name not in program.needed:
            continue
        if site.kind == "deterministic":
            # One that only the density reads counts through that, and so not where it is masked.
            if site == program.predicted or any(site.name in names for names in program.members):
                probe.results[site.name] = message["value"]
            continue
        probe.parameters[site.name] = dict(message["notes"]["parameters"])
        if site.fitted or site.kind == "observed":
            probe.results[site.name] = log_prob = as_written(site, message)
            if site.kind == "observed" and site.anchored and jnp.size(message["value"]):  # a `factor` has no value
                probe.parameters[site.name][""] = _impossible(site, message, log_prob)
        else:
            probe.results[site.name] = message["notes"].get("arguments", [])
        if site.source:
            old, new = (found[name]["notes"]["elements"] for name in (site.source, site.name))
            probe.differs[site.name] = old.ndim != new.ndim or ~_close(old, new[tuple(map(slice, old.shape))])
    for name in {*read, *dict(program.informing)}:
        old, new = found.get(program.by_name[name].statement), found[name]
        same = old is not None and _same([old["value"]], [new["value"]])
        if name in dict(program.informing):
            probe.unseen[name] = jnp.logical_not(same)
        if name in read and old is not None:
            probe.mispaired[name] = same & ~_same(*(x["notes"].get("made of", []) for x in (old, new)))
    return probe


def _same(first: list[Any], second: list[Any]) -> Array:
    alike = list(map(jnp.shape, first)) == list(map(jnp.shape, second))
    return jnp.array([alike, *map(_close, first * alike, second)]).all()


def _impossible(site: Site, message: Any, log_prob: Array) -> tuple[Array, Array]:
    value = jnp.asarray(message["value"])
    value = value[: site.whole[0]] if site.stepwise else value
    # The supports of a scan's steps may not broadcast once they are stacked.
    unknown = site.stepwise or families.unwrapped(message["fn"]).support is None
    outside = jnp.isnan(value) if unknown else jnp.logical_not(message["fn"].support(value))
    return ~jnp.isfinite(log_prob) & outside.any(tuple(range(log_prob.ndim, outside.ndim))), value


def _faults(target: Target) -> tuple[Faults, dict[str, Array]]:
    """With the latent values that were tried."""
    program = target.program

    def one(phase: Array) -> tuple[Probe, dict[str, Array]]:
        probe, spoiled = indices.with_spoiled(partial(_probe, target, phase))
        same = {} if spoiled is None else jax.tree.map(_close, probe.results, spoiled.results)
        return probe._replace(results={}), {
            name: ~jnp.array(jax.tree.leaves(x), bool).all() for name, x in same.items()
        }

    probes, outside = jax.lax.map(one, jnp.array([0.3, 2.2]))
    parameters: dict[str, dict[str, tuple[Array, Array]]] = {name: {} for name in probes.parameters}
    for name, argument, (invalid, values) in (
        (n, a, x) for n, own in probes.parameters.items() for a, x in own.items()
    ):
        # A parameter is at fault only if it is the same both times, or NaN.
        settled = all(program.by_name[parent].kind == "continuous" for parent in program.by_name[name].parents)
        sure = (jnp.array_equal(*values) & settled) | jnp.isnan(values).all(axis=0).any() | (argument == "")
        parameters[name][argument] = (invalid[0] & sure, values[0])
    new_rows = {(name, rows): rows_are_new(program, target.inputs, rows) for name, rows in program.per_row}
    by_site = {name: jnp.array([x for key, x in new_rows.items() if key[0] == name]).any() for name, _ in new_rows}
    flags = jax.tree.map(jnp.any, (outside, probes.differs, by_site, probes.mispaired, probes.unseen))
    return Faults(parameters, *flags), probes.values


@compiled
def _compiled_faults(target: Target) -> tuple[Faults, dict[str, Array]]:
    return call_staged(_faults, target)


def is_suitable(target: Target) -> Array:
    """Under a transform: whether no index is out of bounds, and the calls share what they seem to."""
    faults = _compiled_faults(jax.lax.stop_gradient(target))[0]
    return ~jnp.array(jax.tree.leaves(faults._replace(parameters={})), bool).any()


def require_suitable(target: Target) -> dict[str, np.ndarray]:
    """Raise an error that names the site, or return the two sets of latent values that were tried."""
    faults, values = jax.tree.map(np.asarray, _compiled_faults(target))
    request = target.program.request
    for site in target.program.sites:
        name, inputs = repr(site.statement), "The inputs in `new`" if site.call == NEW else "The inputs"
        invalid = [(argument, *x) for argument, x in faults.parameters.get(site.name, {}).items() if x[0].any()]
        if faults.outside.get(site.name) and not any(argument == "" for argument, *_ in invalid):
            with priors.lenient():
                words = indices.first_outside(lambda: _probe(target, jnp.zeros(())).results)
            raise ValueError(
                f"{inputs} make the site {name} read past the end of an array: {words}. JAX would take the last entry "
                "instead. Number groups from 0"
                + ", and count the new ones too." * (site.call == NEW)
                + "." * (site.call != NEW)
            )
        for argument, bad, value in sorted(invalid, key=lambda fault: fault[0], reverse=True):
            at = np.unravel_index(bad.argmax(), bad.shape)
            shown = value[at] if value.shape[: bad.ndim] == bad.shape else value
            where = f"{shown}{' at index ' if at else ''}{', '.join(map(str, at))}"
            raise ValueError(
                f"{inputs} give the site {name} an invalid `{argument}`: {where}."
                if argument
                else f"The observed site {name} holds {where}, which its distribution cannot produce."
            )
        if faults.new_rows.get(site.name):
            raise ValueError(
                f"The site {name} has an element for each row, and `new` has other rows than the fit, so it is not "
                f"clear that the fitted ones are meant. {advice(site)} To keep them, begin `new` with the fit's rows."
            )
        if faults.differs.get(site.name):
            unset = "".join(f" (where `{data}` is None)" for data in request.unset[:1])
            raise ValueError(
                f"With `new`{unset}, the site {name} has another distribution than the one that was fitted, so this is "
                f"not the fitted model. Keep its prior as it was, and the fit's groups in place. {advice(site)}"
            )
        if faults.mispaired.get(site.name):
            raise ValueError(
                f"The prediction is computed from the site {name}, whose distribution `new` changes while its data "
                f"stay the fit's. In `new`, set `{request.kept[0]}` to None to have it drawn, or give its values."
            )
        if faults.unseen.get(site.name):
            raise ValueError(
                f"The data that `new` gives the site {name} bear on {dict(target.program.informing)[site.name]!r}, "
                "which would be drawn without regard to them. Put those data among the fit's instead."
            )
    return values
