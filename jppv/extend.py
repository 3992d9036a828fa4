"""For authors of models: the base class, the domains of inputs, the layouts of terms, and the further abilities."""

from ._protocol.abilities import HasEvidence, HasFutureData, HasGraph
from ._protocol.domains import FRACTION, INDEX, NON_NEGATIVE, POSITIVE, REAL, Domain
from ._protocol.graph import DATA, Graph, Y
from ._protocol.inputs import input_field
from ._protocol.model import Conditions, Context, Input, Model, Outcome
from ._result.layout import ZERO, Dense, Listed
from ._result.values import Captions, Evidence

__all__ = ["Conditions", "Context", "Input", "Model", "Outcome", "input_field"]
__all__ += ["FRACTION", "INDEX", "NON_NEGATIVE", "POSITIVE", "REAL", "Domain"]
__all__ += ["ZERO", "Captions", "Dense", "Listed"]
__all__ += ["DATA", "Evidence", "Graph", "HasEvidence", "HasFutureData", "HasGraph", "Y"]
