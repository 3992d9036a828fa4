"""Two independent Poisson rates."""

from typing import Any, Self

from jppv._protocol.domains import NON_NEGATIVE, POSITIVE
from jppv._protocol.graph import DATA, Graph, Node, Y, arrows
from jppv.extend import Captions, Context, Evidence, Input, Listed, Model, Outcome, input_field
from jppv_kernels import evidence
from jppv_kernels.poisson_gamma import repeated_exposure
from ._summaries import summarise

_CAPTIONS = Captions.of(
    ("rate1", "not knowing the first rate"),
    ("rate2", "not knowing the second rate"),
    residual="Poisson noise in the new counts",
)
_LAYOUT = Listed(2, (0, 0, 1, 1))  # the rates are independent and add, so the order does not matter


class TwoPoisson(Model):
    """Counts y_i ~ Poisson(exposure rate_i) with rate_i ~ Gamma(prior_shape_i, prior_rate); Y is both again, summed.

    T(rate_i) = (prior_shape_i + y_i) (exposure / (prior_rate + exposure))^2 in either order.

    >>> import jppv
    >>> model = TwoPoisson(prior_shape1=1, prior_shape2=1, prior_rate=1, exposure=1, y1=3, y2=1)
    >>> print(jppv.decompose(model).expansion().terms)
    [1.  0.5]
    """

    variables = ("rate1", "rate2")
    prior_shape1: Input = input_field(POSITIVE)
    prior_shape2: Input = input_field(POSITIVE)
    prior_rate: Input = input_field(POSITIVE)
    exposure: Input = input_field(NON_NEGATIVE)
    y1: Input = input_field(NON_NEGATIVE)
    y2: Input = input_field(NON_NEGATIVE)

    @classmethod
    def from_data(cls, y1: Input, y2: Input, **inputs: Any) -> Self:
        """The model for paired counts along the last axis. `exposure` is their total, by default one unit a pair."""
        first, second = summarise("y1", y1, NON_NEGATIVE), summarise("y2", y2, NON_NEGATIVE)
        if first.n != second.n:
            raise ValueError(f"`y1` and `y2` must cover the same exposure, but have {first.n} and {second.n} counts.")
        return cls(y1=first.n * first.mean, y2=second.n * second.mean, **{"exposure": first.n, **inputs})

    def evidence(self) -> Evidence:
        first = evidence.poisson_sum(self.prior_shape1, self.prior_rate, self.exposure, self.y1)
        second = evidence.poisson_sum(self.prior_shape2, self.prior_rate, self.exposure, self.y2)
        return Evidence(first + second, "two Poisson counts", (self.y1, self.y2))

    def graph(self) -> Graph:
        second = Node("the second count")
        return Graph((("rate1", DATA), ("rate2", second), *arrows(self.variables, Y)), observed=(DATA, second))

    def point(self, context: Context) -> Outcome:
        mean1, term1 = repeated_exposure(self.prior_shape1, self.prior_rate, self.exposure, self.y1)
        mean2, term2 = repeated_exposure(self.prior_shape2, self.prior_rate, self.exposure, self.y2)
        mean = mean1 + mean2
        return self.result(_LAYOUT, _CAPTIONS, mean, mean + term1 + term2, mean, term1, term2), True
