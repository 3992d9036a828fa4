"""Why a prediction interval is as wide as it is: the posterior predictive variance, term by term.

Each name is imported when it is first used, so that `import jppv` and `jppv --help` do not load JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._base import VERSION as __version__

if TYPE_CHECKING:
    from . import extend as extend, models as models, plot as plot
    from ._base.limits import TooLargeError as TooLargeError
    from ._protocol.model import Model as Model
    from ._result.decomposition import Decomposition as Decomposition
    from ._structure.scope import scope as scope
    from ._sweep.design import Design as Design
    from ._verbs.decompose import decompose as decompose
    from ._verbs.minimize import minimize as minimize
    from ._verbs.over_grid import over_grid as over_grid
    from ._verbs.sample_size import sample_size as sample_size
    from ._verbs.sensitivity import sensitivity as sensitivity
    from ._verbs.structure import structure as structure
    from ._verbs.sweep import sweep as sweep
    from .models._function import from_function as from_function
    from .models._gaussian import Gaussian as Gaussian
    from .models._linear_gaussian import LinearGaussian as LinearGaussian
    from .models._model_average import ModelAverage as ModelAverage
    from .models._table import Table as Table
    from .posteriors._draws.model import from_draws as from_draws
    from .posteriors._from_numpyro import from_numpyro as from_numpyro

_VERBS = ("decompose", "minimize", "over_grid", "sample_size", "sensitivity", "structure", "sweep")
_HOMES = {name: f"._verbs.{name}" for name in _VERBS} | {name: f".{name}" for name in ("extend", "models", "plot")}
_HOMES |= {
    "Decomposition": "._result.decomposition",
    "Design": "._sweep.design",
    "Gaussian": ".models._gaussian",
    "LinearGaussian": ".models._linear_gaussian",
    "Model": "._protocol.model",
    "ModelAverage": ".models._model_average",
    "Table": ".models._table",
    "TooLargeError": "._base.limits",
    "from_draws": ".posteriors._draws.model",
    "from_function": ".models._function",
    "from_numpyro": ".posteriors._from_numpyro",
    "scope": "._structure.scope",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'jppv' has no attribute {name!r}")
        home = import_module(_HOMES[name], __name__)
        globals()[name] = found = home if _HOMES[name] == f".{name}" else getattr(home, name)
        return found


def __dir__() -> list[str]:
    return __all__
