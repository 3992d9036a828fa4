"""One call of a NumPyro function, in which jppv gives each `sample` statement its value and takes notes on it.

NumPyro stacks the distributions of a `scan`'s steps afterwards, which loses whatever is no pytree leaf. So all that is
wanted of a distribution is worked out at its statement, and leaves the loop as a deterministic site.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger

from jppv._protocol import as_keywords, nested
from . import families
from .program import FIT, Address, Request


class Statement(NamedTuple):
    """A `sample` statement as it runs. Within a `scan` all but `series` belong to one step."""

    address: Address
    fn: Any
    observed: Any  # its value, or None
    index: Any  # of the step, or None
    series: Any  # what `handlers.condition` gives a `scan`, which may stop short of its end; or None
    key: Any


class _Notes(NamedTuple):
    content: Any


Visit = Callable[[Statement], tuple[Any, Any]]  # returns the value, or None to leave it, and any pytree as notes


def keywords(request: Request, inputs: Mapping[str, Any], call: int) -> dict[str, Any]:
    """The function's arguments in one call."""
    found = as_keywords(inputs)
    new = found.pop("new") if len(request.calls) > 1 else {}
    unset = dict.fromkeys(request.unset)
    return found if call == FIT else {name: nested.change(name, x, unset) for name, x in (found | new).items()}


class _Watch(Messenger):
    """Sees what `handlers.substitute` does not: where control flow begins, and whether a `param` has been fitted."""

    def __init__(self, fn: Callable[..., Any], unfitted: Callable[[str, Any], Any]) -> None:
        self.begun, self.conditions, self._unfitted = 0, dict[str, Any](), unfitted
        super().__init__(fn)

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "control_flow":
            self.begun += 1
            stack = (data for kind, data in msg["kwargs"]["substitute_stack"] if kind == "condition")
            self.conditions = {name: x for data in stack if isinstance(data, dict) for name, x in data.items()}
        elif msg["type"] == "param":
            msg["unfitted"] = msg["value"] is None or msg.get("_control_flow_done", False)
        elif msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ValueError(
                f"The plate {msg['name']!r} subsamples. Remove `subsample_size`: a fit needs all the data."
            )

    def postprocess_message(self, msg: Any) -> None:
        if msg["type"] == "param" and msg["unfitted"]:
            msg["value"] = self._unfitted(msg["name"], msg["value"])


def call(
    fn: Callable[..., Any],
    arguments: Mapping[str, Any],
    visit: Visit,
    key: Any,
    unfitted: Callable[[str, Any], Any] = lambda _, value: value,
) -> dict[str, Any]:
    """NumPyro's messages by name, each `sample` with its "notes". `unfitted` may mark a `param`'s initial value."""
    watch = _Watch(handlers.seed(fn, key), unfitted)

    def value_of(msg: Any) -> Any:
        if msg["type"] != "sample":
            return None
        name, given, index = msg["name"], msg["fn"], msg["infer"].get("_scan_current_index")
        given = given.expand_by(shape) if (shape := msg["kwargs"]["sample_shape"]) else given
        given, observed = (given, msg["value"]) if msg["is_observed"] else (families.unobserved(given), None)
        # NumPyro checks a plain number in NumPy, which fails against a traced bound.
        plain = index is None and isinstance(observed, int | float | np.generic | np.ndarray)
        observed = jnp.asarray(observed) if plain else observed
        series = None if index is None or observed is None else watch.conditions.get(name)
        series = series if series is not None and jnp.ndim(series) == len(given.shape()) + 1 else None
        value, notes = visit(Statement((watch.begun, name), given, observed, index, series, msg["kwargs"]["rng_key"]))
        if notes is not None:
            numpyro.deterministic(f"_notes on {name}", _Notes(notes))
        return observed if value is None and plain else value

    found, notes = {}, None
    for name, msg in handlers.trace(handlers.substitute(watch, substitute_fn=value_of)).get_trace(**arguments).items():
        if isinstance(msg["value"], _Notes):
            notes = msg["value"].content
        elif msg["type"] == "sample":
            found[name], notes = msg | {"notes": notes}, None
        elif msg["type"] in ("deterministic", "param"):
            found[name] = msg
    return found
