"""What happens at each site when a NumPyro model is run at a point."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jppv._protocol import priors
from jppv_kernels.jumps import nan_if_moved
from jppv_kernels.metric import to_centred, to_walk
from . import families
from .dependence import arguments
from .moments import moments
from .program import Program, Role, Site
from .runs import Step, as_written, picked, spread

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


def split(sites: Sequence[Site], position: Array) -> dict[str, Array]:
    """A position by site, as far as it reaches."""
    ends = accumulate(site.size for site in sites)
    reached = ((site, end) for site, end in zip(sites, ends) if end <= len(position))
    return {site.name: position[end - site.size : end].reshape(site.coordinates) for site, end in reached}


def join(parts: Sequence[Any]) -> Array:
    """Arrays as one vector of floats."""
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(jnp.asarray(x, float)) for x in parts)])


class Visitor:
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

    def density(self, site: Site, message: dict[str, Any]) -> tuple[Array, Array]:
        """For a site that the point gives: each element's log density, and their sum with the coordinates' Jacobian."""
        notes = {kind: picked(site, x) for kind, x in (message["notes"] or {}).items() if kind in _ELEMENTWISE}
        log_prob, inside = as_written(site, message) if site.fitted else notes["log_prob"], notes.get("inside")
        if site.lead is None:  # as NumPyro has it, with the event's axes summed
            rank = len(site.whole) - site.event
            log_prob = log_prob.sum(tuple(range(rank, log_prob.ndim)))
            inside = None if inside is None else inside.all(tuple(range(rank, len(site.batch))))
        if inside is not None:
            log_prob = jnp.where(inside, log_prob, -jnp.inf)
        total = log_prob.sum() + jnp.sum(notes.get("log_jacobian", 0))
        if (live := self.live.get(site.name)) is None:
            return log_prob, total
        return jnp.where(live, log_prob, 0), jnp.where(live, total, 0)
