"""One run of a NumPyro model at given coordinates."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import biject_to

from jppv_kernels.metric import from_centred, to_centred

from .. import _nested
from .._precision import call_unshared
from . import _sites
from ._outline import Outline, Role, Site, placeholder, trace

T = TypeVar("T")


class Point(NamedTuple):
    """Values for the latent sites: the continuous ones' unconstrained coordinates, and the discrete ones by name.

    Sites that it leaves out, as by a position that stops short, are drawn afresh and are not in the density.
    """

    position: Array
    discrete: dict[str, Array]

    def cut(self, outline: Outline, role: Role) -> "Point":
        """With the sites as far as those of this role."""
        kept = {name: x for name, x in self.discrete.items() if outline.by_name[name].role <= role}
        return Point(self.position[: outline.dimension(role)], kept)


class Visit(NamedTuple):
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


def split(sites: Sequence[Site], position: Array) -> dict[str, Array]:
    """A position by site, as far as it reaches."""
    ends = accumulate(site.size for site in sites)
    return {
        s.name: position[end - s.size : end].reshape(s.coordinates)
        for s, end in zip(sites, ends)
        if end <= len(position)
    }


def join(parts: Sequence[Any]) -> Array:
    """Arrays as one vector of floats."""
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(jnp.asarray(x, float)) for x in parts)])


class Target(eqx.Module):
    """A model with its inputs, and the number of observations that count, if not all do."""

    outline: Outline = eqx.field(static=True)
    inputs: dict[str, Any]
    n: Array | None

    def replace(self, changes: Mapping[str, Any]) -> "Target":
        """With some inputs changed, by dotted name."""
        inputs = {name: _nested.change(name, value, changes) for name, value in self.inputs.items()}
        return Target(self.outline, inputs, self.n if "n" in inputs else changes.get("n", self.n))

    def at(self, names: Sequence[str]) -> dict[str, Array]:
        """The values of some inputs, by dotted name."""
        roots = {"n": self.n, **self.inputs}
        found = {name: value for root, nested in roots.items() for name, value, _, _ in _nested.walk(root, nested)}
        return {name: jnp.asarray(found[name], float) for name in names}

    def visit(
        self,
        point: Point,
        centring: Array | None = None,
        key: Array | None = None,
        live: Mapping[str, Array] | None = None,
    ) -> Visit:
        """Run the model. `live` says of future sites whether to keep the point's value or to draw a new one."""
        key = jax.random.key(0) if key is None else key
        return call_unshared(lambda x: Target._visit(*x), (self, point, centring, key, dict(live or {})))

    def _visit(self, point: Point, centring: Array | None, key: Array, live: dict[str, Array]) -> Visit:
        outline, sites = self.outline, self.outline.continuous()
        given, amounts = split(sites, point.position), {} if centring is None else split(sites, centring)
        latent = {site.name for site in outline.latent}

        def frame(name: str, fn: Any) -> tuple[Array, Array]:
            site, found = outline.by_name[name], _sites.location_scale(fn)
            location, scale = (0, 1) if found is None or site.stepwise else found
            return jnp.broadcast_to(location, site.coordinates), jnp.broadcast_to(scale, site.coordinates)

        def moves(name: str, fn: Any) -> bool:
            return name in amounts and _sites.location_scale(fn) is not None and not outline.by_name[name].stepwise

        def centred(name: str, fn: Any) -> Array:
            return to_centred(given[name], *frame(name, fn), amounts[name]) if moves(name, fn) else given[name]

        def value_of(site: Any) -> Any:
            name, fn = site["name"], site["fn"]
            if name not in given and name not in point.discrete:
                return None if name in latent else placeholder(site)
            value = biject_to(fn.support)(centred(name, fn)) if name in given else point.discrete[name]
            if name in live:
                value = jnp.where(
                    live[name], value, fn.sample(site["kwargs"]["rng_key"], site["kwargs"]["sample_shape"])
                )
            return value

        found, log_probs, coordinates = trace(outline.fn, self.inputs, value_of, key), {}, {}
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
            averaged += total if outline.by_name[name].role == Role.AVERAGED and name in latent else 0

        predicted = found[outline.predict]
        if outline.by_moments:
            shape = outline.by_name[outline.predict].shape
            mean, variance = (jnp.broadcast_to(x, shape) for x in _sites.moments(outline.predict, predicted["fn"]))
        else:
            mean, variance = predicted["value"], jnp.zeros(jnp.shape(predicted["value"]))
        frames = [frame(site.name, found[site.name]["fn"]) for site in sites]
        discrete = {site.name: found[site.name]["value"] for site in outline.latent if site.kind == "discrete"}
        observed = [site for site in found.values() if site["type"] == "sample" and site["is_observed"]]
        return Visit(
            log_density,
            averaged,
            Point(join([coordinates[site.name] for site in sites]), discrete),
            join([location for location, _ in frames]),
            join([scale for _, scale in frames]),
            tuple(join([found[name]["value"] for name in names]) for _, names in outline.groups),
            join([mean]),
            join([variance]),
            log_probs,
            join([x for site in (*observed, *(found[name] for name in discrete)) for x in _sites.bounds(site["fn"])]),
            join([site["value"] for site in observed]),
        )

    def predict(
        self, point: Point, key: Array, centring: Array | None = None, live: Mapping[str, Array] | None = None
    ) -> Visit:
        """A visit to a point that has all but the averaged sites, with Y's moments averaged over draws of those.

        What noise is left in m is one more latent variable, so that any number of draws gives the right terms.
        """
        keys, size, copies = jax.random.split(key), len(point.position), self.outline.copies
        point, visit = point.cut(self.outline, Role.FUTURE), self.visit(point, centring, keys[0], live)
        visit = visit._replace(
            point=visit.point.cut(self.outline, Role.FUTURE),
            location=visit.location[:size],
            scale=visit.scale[:size],
            log_probs={},
            data=None,
        )
        if not copies:
            return visit

        def copy(key: Array) -> tuple[Array, Array, Array]:
            drawn = jax.lax.stop_gradient(self.visit(visit.point, key=key).point)
            found = self.visit(drawn)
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
        return visit._replace(mean=centre + moved, variance=average(variances + (means - centre) ** 2) - moved**2)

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
        found = self.visit(point, centring, live=live).log_density
        return jnp.where(jnp.isnan(found), -jnp.inf, found)

    def each(self, fn: Callable[..., T], *arrays: Any, axes: int = 1) -> T:
        """`fn` over the leading axes of these pytrees, a bounded number of evaluations at a time."""
        shape = jax.tree.leaves(arrays)[0].shape[:axes]
        count = prod(shape)
        lanes = -(-count // -(-count // self.outline.lanes))
        index = jnp.minimum(jnp.arange(-(-count // lanes) * lanes), count - 1).reshape(-1, lanes)
        flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[axes:]), arrays)
        if len(index) == 1:
            found = jax.vmap(fn)(*flat)
        else:
            found = jax.lax.map(jax.checkpoint(lambda at: jax.vmap(fn)(*jax.tree.map(lambda x: x[at], flat))), index)
            found = jax.tree.map(lambda x: x.reshape(index.size, *x.shape[2:])[:count], found)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), found)


def recentred(visit: Any, centring: Array) -> Array:
    """The position of a visit, or of a batch of them, under another centring. A short one leaves out the future."""
    position, location, scale = (x[..., : len(centring)] for x in (visit.point.position, visit.location, visit.scale))
    return from_centred(position, location, scale, centring)
