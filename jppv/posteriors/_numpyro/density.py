"""Runs of a NumPyro model at given coordinates, and coordinates to start from."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import biject_to

from jppv._execute import call_staged
from jppv._protocol import nested
from jppv_kernels.metric import from_centred, to_centred
from jppv_kernels.pointwise import map_points
from . import families
from .families import get_sites, placeholder
from .program import Program, Role, Site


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

    def light(self) -> "Trace":
        """Without what grows with the data."""
        return self._replace(log_probs={}, data=None, limits=None)


def split(sites: Sequence[Site], position: Array) -> dict[str, Array]:
    """A position by site, as far as it reaches."""
    ends = accumulate(site.size for site in sites)
    reached = ((site, end) for site, end in zip(sites, ends) if end <= len(position))
    return {site.name: position[end - site.size : end].reshape(site.coordinates) for site, end in reached}


def join(parts: Sequence[Any]) -> Array:
    """Arrays as one vector of floats."""
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(jnp.asarray(x, float)) for x in parts)])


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
    ) -> Trace:
        """Run the model. `live` says of future sites whether to keep the point's value or to draw a new one."""
        key = jax.random.key(0) if key is None else key
        return call_staged(Target._trace, self, point, centring, key, dict(live or {}))

    def _trace(self, point: Point, centring: Array | None, key: Array, live: dict[str, Array]) -> Trace:
        program, sites = self.program, self.program.continuous()
        given, amounts = split(sites, point.position), {} if centring is None else split(sites, centring)
        latent = {site.name for site in program.latent}

        def frame(name: str, fn: Any) -> tuple[Array, Array]:
            site, found = program.by_name[name], families.location_scale(fn)
            location, scale = (0, 1) if found is None or site.stepwise else found
            return jnp.broadcast_to(location, site.coordinates), jnp.broadcast_to(scale, site.coordinates)

        def moves(name: str, fn: Any) -> bool:
            return name in amounts and families.location_scale(fn) is not None and not program.by_name[name].stepwise

        def centred(name: str, fn: Any) -> Array:
            return to_centred(given[name], *frame(name, fn), amounts[name]) if moves(name, fn) else given[name]

        def value_of(site: Any) -> Any:
            name, fn = site["name"], site["fn"]
            if name not in given and name not in point.discrete:
                return None if name in latent else placeholder(site)
            value = biject_to(fn.support)(centred(name, fn)) if name in given else point.discrete[name]
            if name in live:
                drawn = fn.sample(site["kwargs"]["rng_key"], site["kwargs"]["sample_shape"])
                value = jnp.where(live[name], value, drawn)
            return value

        found, log_probs, coordinates = get_sites(program.fn, self.inputs, value_of, key), {}, {}
        log_density = averaged = jnp.zeros(())
        for name, site in found.items():
            if site["type"] == "deterministic" or not (site["is_observed"] or name in latent):
                continue
            fn, value = site["fn"], site["value"]
            if not (site["is_observed"] or name in given or name in point.discrete):
                coordinates[name] = value if fn.support.is_discrete else biject_to(fn.support).inv(value)
                continue
            log_probs[name] = self._counted(site, fn.log_prob(value) * (1 if site["scale"] is None else site["scale"]))
            total = log_probs[name].sum()
            if name in given:
                coordinates[name] = x = centred(name, fn)
                total += biject_to(fn.support).log_abs_det_jacobian(x, value).sum()
                total += jnp.sum((1 - amounts[name]) * jnp.log(frame(name, fn)[1])) if moves(name, fn) else 0
            if name in live:
                coordinates[name] = (
                    jnp.where(live[name], x, biject_to(fn.support).inv(value)) if name in given else value
                )
                total, log_probs[name] = (jnp.where(live[name], x, 0) for x in (total, log_probs[name]))
            log_density += total
            averaged += total if program.by_name[name].role == Role.AVERAGED and name in latent else 0

        predicted = found[program.predict]
        if program.by_moments:
            shape = program.by_name[program.predict].shape
            mean, variance = (jnp.broadcast_to(x, shape) for x in families.moments(program.predict, predicted["fn"]))
        else:
            mean, variance = predicted["value"], jnp.zeros(jnp.shape(predicted["value"]))
        frames = [frame(site.name, found[site.name]["fn"]) for site in sites]
        discrete = {site.name: found[site.name]["value"] for site in program.latent if site.kind == "discrete"}
        observed = [site for site in found.values() if site["type"] == "sample" and site["is_observed"]]
        return Trace(
            log_density,
            averaged,
            Point(join([coordinates[site.name] for site in sites]), discrete),
            join([location for location, _ in frames]),
            join([scale for _, scale in frames]),
            tuple(join([found[name]["value"] for name in names]) for _, names in program.groups),
            join([mean]),
            join([variance]),
            log_probs,
            join([x for site in (*observed, *(found[name] for name in discrete)) for x in families.bounds(site["fn"])]),
            join([site["value"] for site in observed]),
        )

    def predict(
        self, point: Point, key: Array, centring: Array | None = None, live: Mapping[str, Array] | None = None
    ) -> Trace:
        """A trace at a point that has all but the averaged sites, with Y's moments averaged over draws of those.

        What noise is left in m is one more latent variable, so that any number of draws gives the right terms.
        """
        keys, size, copies = jax.random.split(key), len(point.position), self.program.copies
        point, trace = point.cut(self.program, Role.FUTURE), self.trace(point, centring, keys[0], live)
        trace = trace._replace(point=trace.point.cut(self.program, Role.FUTURE), log_probs={}, data=None)
        trace = trace._replace(location=trace.location[:size], scale=trace.scale[:size])
        if not copies:
            return trace

        def copy(key: Array) -> tuple[Array, Array, Array]:
            drawn = jax.lax.stop_gradient(self.trace(trace.point, key=key).point)
            found = self.trace(drawn)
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

    def _counted(self, site: Any, log_prob: Array) -> Array:
        """The first n observations count. A fractional one counts in part, so that n has a derivative."""
        if self.n is None or not site["is_observed"] or not jnp.ndim(log_prob):
            return jnp.asarray(log_prob)
        place = jnp.arange(len(log_prob)).reshape(-1, *(1,) * (log_prob.ndim - 1))
        # At a whole n the derivative is that for the next observation, or at the end for the last.
        edge = jnp.minimum(jnp.floor(self.n), len(log_prob) - 1)
        partial = (self.n - edge) * jnp.where(place == edge, log_prob, 0)
        return jnp.where(place < edge, log_prob, jnp.where((self.n == edge) & ~jnp.isfinite(partial), 0, partial))

    def log_density(
        self, point: Point, centring: Array | None = None, live: Mapping[str, Array] | None = None
    ) -> Array:
        """With NaN as zero density."""
        found = self.trace(point, centring, live=live).log_density
        return jnp.where(jnp.isnan(found), -jnp.inf, found)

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


def candidates(target: Target, key: Array, count: int, role: Role) -> tuple[Point, Array, Any]:
    """Starting points with the centring 0, which spreads them as the prior is. Returns their traces too.

    A vague prior reaches where the density is not finite, so each start is the first of ever nearer ones that works.
    """
    program, tries = target.program, 6
    keys, size = jax.random.split(key), program.dimension(role)
    radii = 2 * 0.15 ** (jnp.arange(count)[:, None] % 2 + jnp.arange(tries))
    positions = radii[..., None] * jax.random.uniform(keys[0], (count, tries, size), minval=-1)

    def attempt(position: Array, key: Array) -> tuple[Point, Any]:
        drawn = target.trace(Point(position, {}), jnp.zeros(size), key).point
        point = Point(position, drawn.cut(program, role).discrete)
        return point, target.trace(point, jnp.zeros(size)).light()

    points, traces = target.each(attempt, positions, jax.random.split(keys[1], (count, tries)), axes=2)
    works = jnp.isfinite(traces.log_density)
    # A start with no luck borrows another's.
    row = jnp.where(works.any(1), jnp.arange(count), jnp.argmax(works.any(1)))
    points, traces = jax.tree.map(lambda x: x[row, jnp.argmax(works[row], axis=1)], (points, traces))
    return points, jnp.zeros(size), traces
