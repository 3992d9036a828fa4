"""The next state of a hidden Markov model."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jppv._base.limits import TooLargeError
from jppv._protocol.domains import FRACTION, INDEX, REAL
from jppv._protocol.graph import DATA, Graph, Node, Y
from jppv._result import Layout
from jppv.extend import ZERO, Captions, Conditions, Context, Dense, Input, Listed, Model, Outcome, input_field
from jppv_kernels.hidden_markov import emission_table, histories
from jppv_kernels.table import table_terms

_CAPTIONS = Captions.of(
    ("past", "not knowing the past emissions"),
    ("next", "not having seen the next emission"),
    residual="uncertainty about the next state that its emission leaves",
)
MAX_HISTORIES = 2**20  # sequences of emissions behind plug-in estimates
_ROUNDED = 2e-3  # probabilities typed to three places are accepted, and rescaled to sum to 1


class HiddenMarkov(Model):
    """Y is the next state of a Markov chain, each of whose states emits one of several symbols.

    `transition[i, j]` is the chance of moving from state i to j, and `emission[i, x]` that of emitting x in state i.
    The data are either the true past `states`, of any length, or `estimates`: the filter's most probable state at each
    time, the lowest if several tie. Estimates are limited to symbols ** length <= 2 ** 20. The variables are the past
    emissions and the next one. Y is the state's index, or its entry of `values`.

    >>> import jppv
    >>> chain = dict(transition=[[0.9, 0.1], [0.2, 0.8]], emission=[[0.7, 0.3], [0.1, 0.9]], initial=[0.5, 0.5])
    >>> print(jppv.decompose(HiddenMarkov(**chain, states=[0, 1])).expansion().terms.round(4))
    [0.     0.0537]
    """

    variables = ("past", "next")
    transition: Input = input_field(FRACTION, 2)
    emission: Input = input_field(FRACTION, 2)
    initial: Input = input_field(FRACTION, 1)
    states: Input | None = input_field(INDEX, 1, default=None)
    estimates: Input | None = input_field(INDEX, 1, default=None)
    values: Input | None = input_field(REAL, 1, default=None)

    def _data(self) -> tuple[str, Any]:
        return ("estimates", self.estimates) if self.states is None else ("states", self.states)

    def conditions(self) -> Conditions:
        if (self.states is None) == (self.estimates is None):
            raise ValueError("Give exactly one of `states` and `estimates`.")
        (name, data), size = self._data(), self.initial.shape[-1:]
        if not size or self.transition.shape[-2:] != 2 * size or self.emission.shape[-2:-1] != size:
            raise ValueError(
                "`initial`, `transition` and `emission` must be shaped (states), (states, states) and (states, "
                f"symbols); got {self.initial.shape}, {self.transition.shape} and {self.emission.shape}."
            )
        if self.values is not None and self.values.shape[-1:] != size:
            raise ValueError(f"`values` must have one entry for each of the {size[0]} states; got {self.values.shape}.")
        if data.ndim == 0:
            raise ValueError(f"`{name}` must be a sequence of states.")
        symbols = max(self.emission.shape[-1], 2)
        if name == "estimates" and symbols ** min(data.shape[-1], 64) > MAX_HISTORIES:
            longest = int(np.log(MAX_HISTORIES + 0.5) / np.log(symbols))
            raise TooLargeError(f"With {symbols} symbols, `estimates` is limited to {longest} steps. Pass fewer.")
        for name in ("transition", "emission", "initial"):
            yield abs(getattr(self, name).sum(axis=-1) - 1) < _ROUNDED, f"`{name}` must sum to 1 along its last axis."
        (name, data), size = self._data(), self.initial.shape[-1]
        yield (data % 1 == 0) & (data < size), f"`{name}` must hold indices of states, from 0 to {size - 1}."

    def graph(self) -> Graph:
        if self.states is not None or self._data()[1].shape[-1] == 0:
            return Graph(((DATA, "past"), (DATA, Y), (Y, "next")))
        hidden = Node("the past states")
        return Graph(((hidden, "past"), ("past", DATA), (hidden, Y), (Y, "next")))

    def explain_failure(self) -> str:
        return f"These `{self._data()[0]}` have probability zero under the model, so nothing can be inferred from them."

    def point(self, context: Context) -> Outcome:
        tables = self.transition, self.emission, self.initial
        transition, emission, initial = (x / x.sum(axis=-1, keepdims=True) for x in tables)
        values = jnp.arange(len(initial), dtype=initial.dtype) if self.values is None else self.values
        data = self._data()[1].astype(jnp.int32)
        possible: Any = True
        layout: Layout = Dense(2)
        if self.states is None:
            table = emission_table(histories(transition, emission, initial, data), emission, values)
        else:
            # Each state's chances given the one before, starting from the initial ones.
            chances = jnp.concatenate([initial[None], transition[data]])
            possible = jnp.all(chances[jnp.arange(len(data), dtype=data.dtype), data] > 0)
            table = tuple(x[0] for x in emission_table(chances[-1:], emission, values))
            layout = Listed(2, (ZERO, ZERO, 0, 0))
        weight, mean, total, residual, *terms = table_terms(*table)
        d = self.result(layout, _CAPTIONS, mean, total, residual, *terms, method="exact sums")
        return d, possible & (weight > 0)
