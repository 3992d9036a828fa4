"""The named models. Each has keyword-only inputs that broadcast, and works with every verb."""

from ._beta_binomial import BetaBinomial
from ._binomial_poisson_gamma import BinomialPoissonGamma
from ._exponential_family import ExponentialFamily
from ._hidden_markov import HiddenMarkov
from ._linear_mixed import LinearMixed
from ._normal import Normal
from ._normal_gamma import NormalGamma
from ._normal_hierarchy import NormalHierarchy
from ._partial_pooling import PartialPooling
from ._poisson_gamma import PoissonGamma
from ._semi_conjugate_normal import SemiConjugateNormal
from ._two_poisson import TwoPoisson
from ._two_way import TwoWayRandomEffects

__all__ = [name for name in dir() if name[0].isupper()]
