"""The named models. Each has keyword-only inputs that broadcast, and works with every verb."""

from ._beta_binomial import BetaBinomial
from ._binomial_poisson_gamma import BinomialPoissonGamma
from ._normal import Normal
from ._normal_gamma import NormalGamma
from ._normal_hierarchy import NormalHierarchy
from ._partial_pooling import PartialPooling
from ._poisson_gamma import PoissonGamma
from ._two_poisson import TwoPoisson

__all__ = [
    "BetaBinomial",
    "BinomialPoissonGamma",
    "Normal",
    "NormalGamma",
    "NormalHierarchy",
    "PartialPooling",
    "PoissonGamma",
    "TwoPoisson",
]
