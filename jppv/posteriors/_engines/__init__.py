"""The engines, one to a module. A `method` is a list of them, and the first that does not decline serves."""

from .collapsed import Collapsed
from .engine import Engine
from .quadrature import Quadrature
from .sampling import Sampling
from .supplied import SuppliedRun

METHODS: dict[str, tuple[Engine, ...]] = {
    "auto": (Quadrature(), Collapsed(), SuppliedRun(resamples=True), Sampling(resamples=True)),
    "quadrature": (Quadrature(),),
    "collapsed": (Collapsed(),),
    "resampling": (SuppliedRun(resamples=True), Sampling(resamples=True)),
    "regression": (SuppliedRun(resamples=False), Sampling(resamples=False)),
}
