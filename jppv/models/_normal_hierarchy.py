"""Normal means, each about the next."""

from collections.abc import Mapping
from itertools import pairwise

import equinox as eqx
import numpy as np

from jppv._base.names import distinct_names, require_keys
from jppv._protocol.domains import NON_NEGATIVE, POSITIVE, REAL, SPREAD
from jppv._protocol.graph import DATA, Graph, Y, arrows
from jppv._result import Chain
from jppv.extend import Captions, Conditions, Context, Input, Outcome, input_field
from jppv_kernels.normal_hierarchy import normal_hierarchy
from ._summaries import KnownNoise


class NormalHierarchy(KnownNoise):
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
    level_sd: Mapping[str, Input] = input_field(SPREAD, by_name=True)
    prior_mean: Input = input_field(REAL)
    noise_sd: Input = input_field(POSITIVE)
    n: Input = input_field(NON_NEGATIVE)
    ybar: Input = input_field(REAL)
    yvar: Input | None = input_field(NON_NEGATIVE, default=None)  # only the evidence depends on it

    def __post_init__(self) -> None:
        self.levels = distinct_names("levels", self.levels)
        super().__post_init__()

    @property
    def variables(self) -> tuple[str, ...]:
        """The levels, from the data upward."""
        return self.levels

    def conditions(self) -> Conditions:
        require_keys("level_sd", self.level_sd, "level", self.variables)
        for name in self.variables[:-1]:
            yield self.level_sd[name] < np.inf, f"`level_sd.{name}` must be finite. Only the top level may be flat."

    def _prior_variance(self) -> Input:
        return sum(sd**2 for sd in self.level_sd.values())

    def graph(self) -> Graph:
        return Graph((*pairwise(self.variables[::-1]), *arrows(self.variables[:1], DATA, Y)))

    def point(self, context: Context) -> Outcome:
        levels = self.variables
        spreads = [self.level_sd[name] for name in levels]
        *whole, terms = normal_hierarchy(spreads, self.prior_mean, self.noise_sd, self.n, self.ybar)
        steps = [(name, f"{name}'s spread about {up}, as far as the data leave it") for name, up in pairwise(levels)]
        top = (levels[-1], f"not knowing {levels[-1]}")
        captions = Captions.of(top, *steps[::-1], residual="noise in a new observation")
        return self.result(Chain(len(levels)), captions, *whole, *terms), True
