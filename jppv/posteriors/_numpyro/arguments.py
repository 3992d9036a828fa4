"""How a NumPyro function must be called: which inputs it cannot take traced, and which ones hold its data."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jppv._protocol import Static, as_input, nested, priors
from . import families
from .calls import Statement, call, keywords
from .program import FIT, NEW, Request
from .reading import abstract

Concreteness = frozenset[str]  # the keywords whose values are not traced


def stored(inputs: Mapping[str, Any], new: Mapping[str, Any] | None, concrete: Concreteness) -> dict[str, Any]:
    """The inputs as a model keeps them, with those of the second call under "new"."""
    found = {name: as_input(name, value, concrete=name in concrete) for name, value in inputs.items()}
    if new is None:
        return found
    # A list stands for an array where the fit had one.
    new = {
        k: np.asarray(x) if isinstance(x, list) and hasattr(inputs.get(k), "shape") and k in concrete else x
        for k, x in new.items()
    }
    return found | {"new": stored(new, None, concrete)}


class _Trials:
    """Calls of the function in the abstract. Running it is the only way to learn what it does with an input."""

    def __init__(self, fn: Callable[..., Any], inputs: Mapping[str, Any], new: Mapping[str, Any] | None) -> None:
        self.fn, self.inputs, self.new, self.concrete = fn, inputs, new, Concreteness()
        self.ahead = set[str]()  # the sites whose `scan` ran past its data in the latest call

    def _call(self, request: Request, number: int, concrete: Concreteness) -> dict[str, bool]:
        found = dict[str, bool]()

        def visit(statement: Statement) -> tuple[Any, Any]:
            if statement.observed is None:
                return families.placeholder(statement.fn), None
            if number == FIT:  # a distribution may read its data only here
                statement.fn.log_prob(statement.observed)
            return None, None if statement.series is None else (Static(len(statement.series)), jax.numpy.zeros(()))

        def trace(inputs: Mapping[str, Any]) -> None:
            messages = call(self.fn, keywords(request, inputs, number), visit, jax.random.key(0))
            found.update({name: message.get("is_observed", False) for name, message in messages.items()})
            notes = {name: message["notes"] for name, message in messages.items() if message.get("notes")}
            self.ahead = {name for name, (seen, steps) in notes.items() if seen.value < len(steps)}

        with priors.lenient(), warnings.catch_warnings(action="ignore"):  # of None where no None is meant to go
            jax.eval_shape(trace, abstract(stored(self.inputs, self.new, concrete)))
        return found

    def observed(self, request: Request, number: int) -> dict[str, bool]:
        """Whether each site is. It makes concrete the fewest inputs that let the call run, or raises its error."""
        try:
            return self._call(request, number, self.concrete)
        except Exception as error:
            first = error
        concrete = frozenset([*self.inputs, *(self.new or ())])
        try:
            found = self._call(request, number, concrete)
        except Exception as error:
            traced = isinstance(first, jax.errors.JAXTypeError | jax.errors.JAXIndexError | AttributeError)
            raise (error if traced else first) from None
        for name in sorted(concrete - self.concrete):
            with suppress(Exception):
                self._call(request, number, concrete - {name})
                concrete -= {name}
        self.concrete = concrete
        return found

    def candidates(self) -> list[str]:
        """The inputs that may hold data. Those that are None by default come first."""
        given = {
            name: x for name, x in stored(self.inputs, None, Concreteness()).items() if name not in (self.new or ())
        }
        nodes = (node for name, value in given.items() for node in nested.walk(name, value))
        numbers = [
            name
            for name, x, parent, leaf in nodes
            if not priors.is_distribution(parent) and (leaf or (isinstance(x, Static) and type(x.value) is int))
        ]
        optional = [name for name, x in inspect.signature(_innermost(self.fn)).parameters.items() if x.default is None]
        whole = [name for name in given if name in optional and given[name] is not None]
        return list(dict.fromkeys([*whole, *reversed(numbers)]))

    def observing(self, request: Request, sites: list[str]) -> Iterator[str]:
        """The inputs without which the second call still runs, and one of these sites is no longer observed."""
        for name in self.candidates():
            before = self.concrete
            with suppress(Exception):
                found = self.observed(request._replace(unset=(name,)), NEW)
                if (not request.predict or request.predict in found) and not all(
                    found.get(site, False) for site in sites
                ):
                    yield name
                    continue
            self.concrete = before


def _innermost(fn: Any) -> Any:
    """The function within NumPyro's handlers."""
    return _innermost(fn.fn) if callable(getattr(fn, "fn", None)) else fn


def settle(
    fn: Callable[..., Any], request: Request, inputs: Mapping[str, Any], new: Mapping[str, Any] | None
) -> tuple[Request, Concreteness]:
    """The request with the inputs that are None in the second call, and the inputs that must be concrete.

    A function that cannot do without its data keeps them, and so does a `scan` that runs on past them. An observed
    site's distribution still gives the prediction.
    """
    trials = _Trials(fn, inputs, new)
    observed = [name for name, seen in trials.observed(request, FIT).items() if seen]
    if new is None:
        return request, trials.concrete
    predicted = [name for name in observed if name in (request.predict, f"{request.predict}_observed")]
    data = (
        tuple(name for name in data_inputs(fn, inputs) if name.partition(".")[0] not in new)
        if observed != predicted
        else ()
    )
    failure, found = None, {}
    try:
        found = trials.observed(request, NEW)
    except Exception as error:
        failure = error
    if predicted and (failure or request.predict not in trials.ahead):
        for name in trials.observing(request, predicted):
            return request._replace(unset=(name,), kept=tuple(x for x in data if x != name)), trials.concrete
    if request.predict in found:
        return request._replace(kept=data), trials.concrete
    # The old data may not fit the new rows, or the site may exist only without them.
    with suppress(Exception):
        if request.predict in trials.observed(request._replace(unset=data), NEW):
            return request._replace(unset=data), trials.concrete
    if failure:
        failure.add_note(
            "This came from the call with `new`. Every input that has an entry for each row must be in `new`, and the "
            "number of rows must not be taken from the observed data."
        )
        raise failure
    return request, trials.concrete


def data_inputs(fn: Callable[..., Any], inputs: Mapping[str, Any]) -> list[str]:
    """Those that observe a site, and that may be None."""
    trials, request = _Trials(fn, inputs, {}), Request("", (), (FIT, NEW))
    observed = [name for name, seen in trials.observed(request, FIT).items() if seen]
    found = list(trials.observing(request, observed))
    return [name for name in found if name.rpartition(".")[0] not in found]
