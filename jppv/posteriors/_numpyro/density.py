"""Runs of a NumPyro model at given coordinates."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jppv._execute import call_staged
from jppv._protocol import nested
from jppv_kernels.metric import from_centred
from jppv_kernels.pointwise import map_points
from . import families
from .program import FIT, Program, Role, Site
from .runs import Step, as_written, picked, run
from .visitor import Point, Visitor, join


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

    def _densities(self, visitor: Visitor, found: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Array]]:
        """By site: the log density of each element, and their sum with the Jacobian of the coordinates."""
        log_probs, totals = {}, {}
        for site in self.program.observed:
            log_probs[site.name] = self._counted(as_written(site, found[site.name]))
            totals[site.name] = log_probs[site.name].sum()
        for site in (site for site in self.program.latent if site.name in visitor.given):
            log_probs[site.name], totals[site.name] = visitor.density(site, found[site.name])
        return log_probs, totals

    def _log_density(self, point: Point, centring: Array | None, live: dict[str, Array]) -> Array:
        visitor = Visitor(self.program, point, centring, live)
        calls = tuple(sorted({FIT, *(self.program.by_name[name].call for name in visitor.given)}))
        return join(list(self._densities(visitor, run(self.program, self.inputs, visitor, calls))[1].values())).sum()

    def _trace(self, point: Point, centring: Array | None, keys: tuple[Array, Array], live: dict[str, Array]) -> Trace:
        program = self.program
        found = run(program, self.inputs, visitor := Visitor(program, point, centring, live, keys))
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
            if site.kind == "discrete":
                return value, value.astype(int)
            return value, families.bijection(step.elements.fn).inv(value)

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
