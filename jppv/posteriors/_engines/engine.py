"""What an engine is: it takes a program with its inputs, and returns v(S) with errors or declines with a reason."""

from abc import ABC, abstractmethod
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from jppv.posteriors._numpyro import Target
from .points import Points
from .solution import Solution


class DeclinedError(ValueError):
    """An engine has found, in fitting, that it cannot serve. The next one is tried."""


class Problem(eqx.Module):
    """What is asked of an engine."""

    target: Target
    key: Array
    mcmc: Any  # a run that the user has made, or None
    tolerance: float = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)
    evidence: bool = eqx.field(static=True)
    wrt: tuple[str, ...] = eqx.field(static=True, default=())  # the inputs in which `fit` is to differentiate


class Engine(ABC):
    """Sweeps, derivatives and evidence all go through these methods."""

    @abstractmethod
    def declines(self, problem: Problem) -> str | None:
        """Why it cannot serve, if the program alone shows that."""

    @abstractmethod
    def fit(self, problem: Problem, points: Points) -> str:
        """Fill in every point, on the host, and return the method in words. `points.fail` raises for a failure."""

    @abstractmethod
    def trace(self, problem: Problem) -> tuple[Solution, Any, str]:
        """Under a transform, at the target's own inputs: the solution, whether it can be trusted, and the method."""
