"""Normal means, each about the next."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from jppv_kernels import future
from jppv_kernels.normal_hierarchy import normal_hierarchy

from .._decomposition import Decomposition
from .._domains import NON_NEGATIVE, POSITIVE, REAL, SPREAD
from .._graph import DATA, Graph, Y, arrows
from .._layout import Chain
from .._model import Condition, Context, Input, given
from .._names import distinct_names, require_keys
from .._results import Evidence, Story
from ._summaries import Summarised, normal_evidence


class NormalHierarchy(Summarised):
    """A chain of normal means above normal data, of any depth, after n observations with mean ybar.

    `levels` runs from the data upward: Y ~ N(levels[0], noise_sd^2), each level is normal about the next with the
    spread that `level_sd` maps it to, and the top one is normal about `prior_mean`. The top spread may be inf.

    >>> import jppv
    >>> model = NormalHierarchy(
    ...     levels=("mu", "nu"), level_sd={"mu": 1, "nu": 2}, prior_mean=0, noise_sd=1, n=0, ybar=0
    ... )
    >>> print(jppv.decompose(model).expansion(("nu", "mu")).terms)
    [4. 1.]
    """

    levels: tuple[str, ...] = eqx.field(static=True, kw_only=True)
    level_sd: Mapping[str, Input] = given(SPREAD, by_name=True)
    prior_mean: Input = given(REAL)
    noise_sd: Input = given(POSITIVE)
    n: Input = given(NON_NEGATIVE)
    ybar: Input = given(REAL)
    yvar: Input | None = given(NON_NEGATIVE, default=None)  # only the evidence depends on it

    def __post_init__(self) -> None:
        self.levels = distinct_names("levels", self.levels)
        super().__post_init__()

    @property
    def variables(self) -> tuple[str, ...]:
        """The levels, from the data upward."""
        return self.levels

    def check(self) -> None:
        require_keys("level_sd", self.level_sd, "level", self.variables)

    def conditions(self) -> Iterator[Condition]:
        for name in self.variables[:-1]:
            yield self.level_sd[name] < np.inf, f"`level_sd.{name}` must be finite. Only the top level may be flat."

    def evidence(self) -> Evidence:
        return normal_evidence(self, sum(sd**2 for sd in self.level_sd.values()))

    def graph(self) -> Graph:
        return Graph((*pairwise(self.variables[::-1]), *arrows(self.variables[:1], DATA, Y)))

    def future_data(self, key: Array, n: Array) -> dict[str, Array]:
        prior: Any = (self.prior_mean, sum(sd**2 for sd in self.level_sd.values()))
        return {"ybar": future.normal(key, prior, self.noise_sd**2, self.n, self.ybar, n - self.n)[0]}

    def point(self, context: Context) -> tuple[Decomposition, Any]:
        levels = self.variables
        spreads = [self.level_sd[name] for name in levels]
        *whole, terms = normal_hierarchy(spreads, self.prior_mean, self.noise_sd, self.n, self.ybar)
        steps = [
            (name, f"{name}'s spread about {above}, as far as the data leave it") for name, above in pairwise(levels)
        ]
        story = Story.of((levels[-1], f"not knowing {levels[-1]}"), *steps[::-1], residual="noise in a new observation")
        return self.result(Chain(len(levels)), story, *whole, *terms), True
