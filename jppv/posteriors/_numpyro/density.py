"""Runs of a NumPyro model at given coordinates."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jppv._execute import call_staged
from jppv._protocol import nested, priors
from jppv_kernels.jumps import nan_if_moved
from jppv_kernels.metric import from_centred, to_centred, to_walk
from jppv_kernels.pointwise import map_points
from . import families
from .dependence import arguments
from .moments import moments
from .program import FIT, Program, Role, Site
from .runs import Step, as_written, picked, run, spread

_ELEMENTWISE = ("log_prob", "inside", "log_jacobian")


class Point(NamedTuple):
    """Values for the latent sites: the continuous ones' unconstrained coordinates, and the discrete ones by name.

    Sites that it leaves out, as by a position that stops short, are drawn afresh and are not in the density.
    """

    position: Array
    discrete: dict[str, Array]

    def cut(self, program: Program, role: Role) -> "Point":
        """With the sites as far as those of this role."""
        kept = {name: x for name, x in self.discrete.items() if program.by_name[name].role <= role}
        return Point(self.position[: program.dimension(role)], kept)


class Trace(NamedTuple):
    """All that a run yields. The compiler drops whatever a caller does not use, or sets to None."""

    log_density: Array
    averaged_log_density: Array  # that of the averaged sites alone
    point: Any  # centred, and with every site
    location: Any  # of each coordinate; 0 and 1 where the family has none
    scale: Any
    variables: tuple[Array, ...]  # each one's elements
    mean: Array  # for each prediction
    variance: Array
    log_probs: dict[str, Array]  # by site, elementwise
    limits: Any  # the bounds of the supports that no transform takes care of
    data: Any
    values: Any  # the whole of each site's statement

    def light(self) -> "Trace":
        """Without what grows with the data."""
        return self._replace(log_probs={}, data=None, limits=None, values=None)


def split(sites: Sequence[Site], position: Array) -> dict[str, Array]:
    """A position by site, as far as it reaches."""
    ends = accumulate(site.size for site in sites)
    reached = ((site, end) for site, end in zip(sites, ends) if end <= len(position))
    return {site.name: position[end - site.size : end].reshape(site.coordinates) for site, end in reached}


def join(parts: Sequence[Any]) -> Array:
    """Arrays as one vector of floats."""
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(jnp.asarray(x, float)) for x in parts)])


class _Visitor:
    """Gives each site its value at a point, and notes all that a trace needs of its distribution.

    Without `keys` it serves the density alone, and draws nothing.
    """

    def __init__(
        self, program: Program, point: Point, centring: Array | None, live: dict[str, Array], keys: Any = None
    ) -> None:
        self.program, self.live, self.keys = program, live, keys
        self.given = split(program.continuous(), point.position) | point.discrete
        self.amounts = {} if centring is None else split(program.continuous(), centring)

    def __call__(self, step: Step) -> tuple[Any, Any]:
        site, notes = step.site, dict[str, Any]()
        if not site.is_latent:
            value = step.known
        elif site not in self.program.latent or (self.keys is None and site.name not in self.given):
            value = step.placeholder()
        else:
            value = self._latent(step, notes)
        if self.keys is not None:
            if site.name in self.program.needed and (site.kind in ("observed", "discrete") or site.lead is not None):
                notes["limits"] = join(families.bounds(step.fn))
            if site == self.program.predicted and self.program.by_moments:
                notes["moments"] = moments(step.fn)
        return value, notes or None

    def _latent(self, step: Step, notes: dict[str, Any]) -> Array:
        site, name, elements = step.site, step.site.name, step.elements
        drawn: Any = None
        if self.keys is not None and (name not in self.given or name in self.live):
            drawn = step.draw(self.keys[site.role == Role.AVERAGED])
        if site.kind == "drawn":
            # Draws that are made anew from their key move smoothly with an input only if NumPyro says so.
            if site.family.discrete or not all(part.has_rsample for part in priors.parts(elements.fn)):
                drawn = jax.lax.stop_gradient(drawn)
                notes["spoiled"] = nan_if_moved(join(arguments(step, drawn)))
            return drawn
        value = self._continuous(step, drawn, notes) if site.kind == "continuous" else self._chosen(step, drawn)
        if name in self.given and not site.fitted:
            notes["log_prob"] = elements.log_prob(value)
        if name in self.given and site.kind == "discrete":  # which NumPyro sees to only while it validates
            notes["inside"] = jnp.broadcast_to(elements.fn.support(value), elements.fn.batch_shape)
        return value

    def _chosen(self, step: Step, drawn: Any, own: Any = None) -> Array:
        """The point's value, or the draw if it has none or is not live."""
        if (name := step.site.name) not in self.given:
            return drawn
        value = step.merged(step.at(spread(step.site, self.given[name])) if own is None else own)
        return value if drawn is None else jnp.where(self.live[name], value, drawn)

    def _continuous(self, step: Step, drawn: Any, notes: dict[str, Any]) -> Array:
        site, fn = step.site, step.elements.fn
        transform, walk = families.bijection(fn), None if site.lead else families.step_scale(fn)
        frame: Any = (0, walk) if walk is not None else None if site.lead else families.location_scale(fn)
        own: Any = None
        x: Any = None
        if site.name in self.given:
            x, stretch = step.at(spread(site, self.given[site.name])), jnp.zeros(())
            if frame is not None and site.name in self.amounts:
                amount = step.at(self.amounts[site.name])
                x = to_centred(x, frame[0], frame[1], amount) if walk is None else to_walk(x, walk, amount)
                stretch = jnp.sum((1 - amount) * jnp.log(frame[1]), axis=() if walk is None else -1)
            own = transform(x)
            notes["log_jacobian"] = jnp.broadcast_to(transform.log_abs_det_jacobian(x, own) + stretch, fn.batch_shape)
        value = self._chosen(step, drawn, own)
        if self.keys is not None:
            if drawn is not None:
                x = transform.inv(value) if x is None else jnp.where(self.live[site.name], x, transform.inv(value))
            frame = frame if walk is None else (x - jnp.diff(x, prepend=0), walk)
            notes["frame"] = tuple(jnp.broadcast_to(jnp.asarray(y, float), x.shape) for y in (x, *(frame or (0, 1))))
        return value


class Target(eqx.Module):
    """A model with its inputs, and the number of observations that count, if not all do."""

    program: Program = eqx.field(static=True)
    inputs: dict[str, Any]
    n: Array | None

    def substitute(self, changes: Mapping[str, Any]) -> "Target":
        """With some inputs changed, by dotted name."""
        inputs = {name: nested.change(name, value, changes) for name, value in self.inputs.items()}
        return Target(self.program, inputs, self.n if "n" in inputs else changes.get("n", self.n))

    def arrays(self) -> dict[str, Any]:
        """Every numerical input, by dotted name."""
        nodes = (node for name, value in {"n": self.n, **self.inputs}.items() for node in nested.walk(name, value))
        return {name: value for name, value, _, leaf in nodes if leaf}

    def at(self, names: Sequence[str]) -> dict[str, Array]:
        """Some of them, as floats."""
        return {name: jnp.asarray(self.arrays()[name], float) for name in names}

    def trace(
        self,
        point: Point,
        centring: Array | None = None,
        key: Array | None = None,
        live: Mapping[str, Array] | None = None,
        averaged_key: Array | None = None,
    ) -> Trace:
        """Run the model. `live` says of future sites whether to keep the point's value or to draw a new one."""
        key = jax.random.key(0) if key is None else key
        keys = (key, key if averaged_key is None else averaged_key)
        return call_staged(Target._trace, self, point, centring, keys, dict(live or {}))

    def _densities(self, visitor: _Visitor, found: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Array]]:
        """By site: the log density of each element, and their sum with the Jacobian of the coordinates."""
        log_probs, totals = {}, {}
        for site in self.program.observed:
            log_probs[site.name] = self._counted(as_written(site, found[site.name]))
            totals[site.name] = log_probs[site.name].sum()
        for site in (site for site in self.program.latent if site.name in visitor.given):
            notes = (
                jax.tree.map(
                    partial(picked, site), {k: x for k, x in found[site.name]["notes"].items() if k in _ELEMENTWISE}
                )
                if found[site.name]["notes"]
                else {}
            )
            log_prob = as_written(site, found[site.name]) if site.fitted else notes["log_prob"]
            if site.lead is None:  # as NumPyro has it, with the event's axes summed
                rank = len(site.whole) - site.event
                log_prob = log_prob.sum(tuple(range(rank, log_prob.ndim)))
                notes |= (
                    {"inside": notes["inside"].all(tuple(range(rank, len(site.batch))))} if "inside" in notes else {}
                )
            log_prob = jnp.where(notes["inside"], log_prob, -jnp.inf) if "inside" in notes else log_prob
            total = log_prob.sum() + jnp.sum(notes.get("log_jacobian", 0))
            live = visitor.live.get(site.name)
            log_probs[site.name], totals[site.name] = (
                x if live is None else jnp.where(live, x, 0) for x in (log_prob, total)
            )
        return log_probs, totals

    def _log_density(self, point: Point, centring: Array | None, live: dict[str, Array]) -> Array:
        visitor = _Visitor(self.program, point, centring, live)
        calls = tuple(sorted({FIT, *(self.program.by_name[name].call for name in visitor.given)}))
        return join(list(self._densities(visitor, run(self.program, self.inputs, visitor, calls))[1].values())).sum()

    def _trace(self, point: Point, centring: Array | None, keys: tuple[Array, Array], live: dict[str, Array]) -> Trace:
        program = self.program
        found = run(program, self.inputs, visitor := _Visitor(program, point, centring, live, keys))
        log_probs, totals = self._densities(visitor, found)

        def noted(kind: str) -> list[Any]:
            return [notes[kind] for message in found.values() if kind in (notes := message.get("notes") or {})]

        def own(site: Site) -> Array:
            return picked(site, found[site.name]["value"])

        if program.by_moments:
            mean, variance = found[program.predicted.name]["notes"]["moments"]
        else:
            mean, variance = found[program.predicted.name]["value"], jnp.zeros(program.predicted.whole)
        frames = [[picked(site, x) for x in found[site.name]["notes"]["frame"]] for site in program.continuous()]
        position, location, scale = (join([frame[i] for frame in frames]) for i in range(3))
        averaged = [totals.get(site.name, 0) for site in program.latent if site.role == Role.AVERAGED]
        data = ((site, found[site.name]["value"]) for site in program.observed)
        return Trace(
            join([*totals.values(), *noted("spoiled")]).sum(),
            join(averaged).sum(),
            Point(position, {site.name: own(site) for site in program.latent if site.kind == "discrete"}),
            location,
            scale,
            tuple(join([own(program.by_name[name]) for name in names]) for names in program.members),
            join([mean]),
            join([variance]),
            log_probs,
            join(noted("limits")),
            join([value[: site.whole[0]] if site.stepwise else value for site, value in data]),
            {site.name: found[site.name]["value"] for site in program.sites if site.is_latent or site.source},
        )

    def predict(
        self, point: Point, key: Array, centring: Array | None = None, live: Mapping[str, Array] | None = None
    ) -> Trace:
        """A trace at a point that has all but the averaged sites, with Y's moments averaged over draws of those.

        What noise is left in m is one more latent variable, so that any number of draws gives the right terms.
        """
        keys, size, copies = jax.random.split(key), len(point.position), self.program.copies
        point, trace = point.cut(self.program, Role.FUTURE), self.trace(point, centring, keys[0], live)
        trace = trace._replace(point=trace.point.cut(self.program, Role.FUTURE), log_probs={}, data=None, values=None)
        trace = trace._replace(location=trace.location[:size], scale=trace.scale[:size])
        if not copies:
            return trace

        def copy(key: Array) -> tuple[Array, Array, Array]:
            drawn = jax.lax.stop_gradient(self.trace(trace.point, key=keys[0], averaged_key=key).point)
            found = self.trace(drawn, key=keys[0], averaged_key=key)
            return found.averaged_log_density, found.mean, found.variance

        logs, means, variances = jax.vmap(copy)(jax.random.split(keys[1], copies))
        # The draws are held fixed, so an input that shapes them has its derivative through their density.
        scores = (logs - jax.lax.stop_gradient(logs))[:, None] / (copies - 1)

        def average(values: Array) -> Array:
            mean = values.mean(axis=0)
            return mean + jnp.sum(jnp.where(jnp.isfinite(logs)[:, None], scores, 0) * (values - mean), axis=0)

        # About a fixed centre both moments are plain averages, as the scores require.
        centre = jax.lax.stop_gradient(means[0])
        moved = average(means - centre)
        return trace._replace(mean=centre + moved, variance=average(variances + (means - centre) ** 2) - moved**2)

    def _counted(self, log_prob: Array) -> Array:
        """The first n observations count. A fractional one counts in part, so that n has a derivative."""
        if self.n is None or not log_prob.ndim:
            return log_prob
        place = jnp.arange(len(log_prob)).reshape(-1, *(1,) * (log_prob.ndim - 1))
        # At a whole n the derivative is that for the next observation, or at the end for the last.
        edge = jnp.minimum(jnp.floor(self.n), len(log_prob) - 1)
        part = (self.n - edge) * jnp.where(place == edge, log_prob, 0)
        return jnp.where(place < edge, log_prob, jnp.where((self.n == edge) & ~jnp.isfinite(part), 0, part))

    def log_density(
        self, point: Point, centring: Array | None = None, live: Mapping[str, Array] | None = None
    ) -> Array:
        """With NaN as zero density."""
        found = call_staged(Target._log_density, self, point, centring, dict(live or {}))
        return jnp.where(jnp.isnan(found), -jnp.inf, found)

    def as_point(self, values: Mapping[str, Array]) -> Point:
        """From the values of the inferred sites."""
        sites = [site for site in self.program.latent if site.role == Role.INFERRED]

        def visit(step: Step) -> tuple[Any, Any]:
            if (site := step.site) not in sites:
                return step.placeholder() if site.is_latent else step.known, None
            value = step.merged(step.at(values[site.name]))
            return value, value.astype(int) if site.kind == "discrete" else families.bijection(step.elements.fn).inv(
                value
            )

        found = run(self.program, self.inputs, visit, tuple(sorted({FIT, *(site.call for site in sites)})))
        own = {site: picked(site, found[site.name]["notes"]) for site in sites}
        discrete = {site.name: x for site, x in own.items() if site.kind == "discrete"}
        return Point(join([x for site, x in own.items() if site.kind == "continuous"]), discrete)

    def each[T](self, fn: Callable[..., T], *arrays: Any, axes: int = 1) -> T:
        """`fn` over the leading axes of these pytrees, a bounded number of evaluations at a time."""
        leaves, structure = jax.tree.flatten(arrays)
        count = prod(shape := leaves[0].shape[:axes])
        flat, along = [x.reshape(count, *x.shape[axes:]) for x in leaves], [(0,)] * len(leaves)
        tile = self.program.lanes
        found = map_points(lambda _, *x: fn(*jax.tree.unflatten(structure, x)), (), flat, along, (count,), tile)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), found)


def recentred(trace: Any, centring: Array) -> Array:
    """The position of a trace, or of a batch of them, under another centring. A short one leaves out the future."""
    position, location, scale = (x[..., : len(centring)] for x in (trace.point.position, trace.location, trace.scale))
    return from_centred(position, location, scale, centring)
