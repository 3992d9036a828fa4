"""Why a prediction interval is as wide as it is: the posterior predictive variance, term by term.

Each name is imported when it is first used, so that `import jppv` and `jppv --help` do not load JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import models as models
    from . import plot as plot
    from ._decompose import decompose as decompose
    from ._decomposition import Decomposition as Decomposition
    from ._design import Design as Design
    from ._limits import TooLargeError as TooLargeError
    from ._minimize import minimize as minimize
    from ._model import Model as Model
    from ._over_grid import over_grid as over_grid
    from ._sample_size import sample_size as sample_size
    from ._scope import scope as scope
    from ._sensitivity import sensitivity as sensitivity
    from ._structure import structure as structure
    from ._sweep import sweep as sweep
    from .models._function import from_function as from_function
    from .models._gaussian import Gaussian as Gaussian
    from .models._linear_gaussian import LinearGaussian as LinearGaussian
    from .models._model_average import ModelAverage as ModelAverage
    from .models._table import Table as Table
    from .posteriors._draws import from_draws as from_draws
    from .posteriors._numpyro import from_numpyro as from_numpyro

__version__ = "0.1.0"

_HOMES = {
    "Decomposition": "._decomposition",
    "Design": "._design",
    "Gaussian": ".models._gaussian",
    "LinearGaussian": ".models._linear_gaussian",
    "Model": "._model",
    "ModelAverage": ".models._model_average",
    "Table": ".models._table",
    "TooLargeError": "._limits",
    "decompose": "._decompose",
    "from_draws": ".posteriors._draws",
    "from_function": ".models._function",
    "from_numpyro": ".posteriors._numpyro",
    "minimize": "._minimize",
    "models": ".models",
    "over_grid": "._over_grid",
    "plot": ".plot",
    "sample_size": "._sample_size",
    "scope": "._scope",
    "sensitivity": "._sensitivity",
    "structure": "._structure",
    "sweep": "._sweep",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'jppv' has no attribute {name!r}")
        home = import_module(_HOMES[name], __name__)
        globals()[name] = found = home if name in ("models", "plot") else getattr(home, name)
        return found


def __dir__() -> list[str]:
    return __all__
