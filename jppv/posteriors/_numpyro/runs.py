"""A run of a model: the fit's call and then the prediction's, which takes over what the two share."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import families
from .calls import Statement, call, keywords
from .program import FIT, Script, Site


class Step(NamedTuple):
    """A site as its statement runs: within a `scan`, at one step."""

    site: Site
    fn: Any
    known: Any  # the value if the site is not latent, or else its leading part, padded; or None
    index: Any
    key: Array

    @property
    def elements(self) -> families.Elements:
        """Its distribution's."""
        return families.elements(self.fn, self.site.walk)

    def at(self, whole: Any) -> Any:
        """This step's part of an array that has the whole's leading axes."""
        return whole if self.index is None else jnp.asarray(whole)[self.index]

    def _own(self) -> Array:
        site = self.site
        return self.at(site.own.reshape(site.batch + (1,) * (len(site.whole) - len(site.batch))))

    def merged(self, value: Array) -> Array:
        """With the leading part put in."""
        return value if self.site.lead is None else jnp.where(self._own(), value, self.known)

    def placeholder(self, at: Callable[[tuple[int, ...]], Array] = jnp.zeros) -> Array:
        """See `families.placeholder`."""
        return self.merged(families.placeholder(self.fn, at))

    def draw(self, stream: Array) -> Array:
        """Given the leading part. Every site and step makes a key of its own from the stream's."""
        bits = jax.random.key_data(stream)
        bits ^= jnp.resize(jax.random.key_data(self.key), bits.shape)
        key = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(stream))
        if self.site.lead is None:
            return self.fn.sample(key)

        def continued() -> Array:
            fn, of, back = self.elements
            return self.merged(back(jnp.where(self._own(), fn.sample(key), of(self.known)))).astype(self.known.dtype)

        return continued() if self.index is None else jax.lax.cond(self._own().any(), continued, lambda: self.known)


def spread(site: Site, own: Array) -> Array:
    """An array over a site's own elements, laid out as the whole is, with zeros in the leading part."""
    if site.lead is None:
        return own
    return jnp.zeros(site.batch + own.shape[1:], own.dtype).at[np.nonzero(site.own)].set(own)


def picked(site: Site, whole: Array) -> Array:
    """The inverse of `spread`."""
    return whole if site.lead is None else whole[np.nonzero(site.own)]


def _padded(site: Site, lead: Any) -> Array:
    lead = jnp.asarray(lead, None if site.family.discrete else float)
    if site.source is None:  # data, which need only broadcast
        lead = jnp.broadcast_to(lead, site.lead)  # type: ignore[arg-type]
    return jnp.pad(lead, [(0, whole - part) for whole, part in zip(site.whole, lead.shape)])


def run(
    script: Script,
    inputs: Mapping[str, Any],
    visit: Callable[[Step], tuple[Any, Any]],
    calls: tuple[int, ...] | None = None,
    key: Array | None = None,
    **options: Any,
) -> dict[str, Any]:
    """NumPyro's message for each site. `visit` gives a step's value and notes on it, as in `call`.

    `key` seeds whatever the function draws for itself.
    """
    found = dict[str, Any]()

    def visit_statement(sites: Mapping[Any, Site], statement: Statement) -> tuple[Any, Any]:
        site = sites[statement.address]
        step = Step(site, statement.fn, statement.observed, statement.index, statement.key)
        if site.source is not None or site.lead is not None:
            known = statement.series if site.source is None else found[site.source]["value"]
            step = step._replace(known=step.at(known if site.lead is None else _padded(site, known)))
        value, notes = visit(step)
        return None if value is statement.observed else value, notes

    for number in calls or script.request.calls:
        sites = [site for site in script.sites if site.call == number]
        seed = jax.random.key(number) if key is None else key
        visitor = partial(visit_statement, {site.address: site for site in sites})
        messages = call(script.fn, keywords(script.request, inputs, number), visitor, seed, **options)
        found.update({site.name: messages[site.statement] for site in sites})
    return found


def as_written(site: Site, message: Any) -> Array:
    """The elementwise log density of a site of the fit, with its masks and scales."""
    log_prob = message["fn"].log_prob(message["value"]) * (1 if message["scale"] is None else message["scale"])
    stops_short = site.call == FIT and site.kind == "observed" and site.stepwise
    return log_prob[: site.whole[0]] if stops_short else jnp.asarray(log_prob)
