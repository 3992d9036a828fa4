"""Whether a sampled result stands, and if not why."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jax import Array

from jppv.posteriors._engines.solution import Solution


class Status(IntEnum):
    """Why a run stops, or that it does not."""

    RUNNING, DONE, NOT_FINITE, INFINITE, APART, UNMIXED, DIVERGING, MISFIT, SLOW, FOREIGN, UNFINISHED = range(11)


class Verdict(NamedTuple):
    """A run's result so far."""

    solution: Solution
    status: Array
    error: Array  # the greatest standard error, as a share of the explained variance
    tail: Array


def explain(verdict: Verdict, tolerance: float) -> str:
    """Why a run failed."""
    worst = {name: float(np.max(x)) for name, x in verdict.solution.measures.items()}
    draws, error = f"{worst['draws']:,.0f} draws", float(verdict.error)
    unmixed = f"The chains have not mixed: R-hat is {worst['r_hat']:.2f} after {draws}"
    return {
        Status.NOT_FINITE: "The predictive variance is infinite or undefined: the predicted site's mean or variance is "
        "not finite at some draws, as for a Cauchy or a Student's t with df <= 2.",
        Status.INFINITE: "The predictive variance is infinite or undefined, as far as the draws can tell: its tail has "
        f"a Pareto k of {float(verdict.tail):.2f}. Predict on another scale, or use priors with lighter tails.",
        Status.APART: f"{unmixed}, and more draws bring them no closer. They stay in different regions, as where the "
        "posterior has several modes or is improper. Identify the parameters, as by ordering them, or tighten priors.",
        Status.UNMIXED: f"{unmixed}, which are too few for how slowly they move. A spread that the data allow to be "
        "near 0 often slows them: give it a prior that keeps it from 0, or reparametrise the model.",
        Status.DIVERGING: f"NUTS had {worst['divergences']:,.0f} divergences in {draws}, even with short steps, so it "
        "misses part of the posterior. Reparametrise the model, and express bounds through the priors' supports.",
        Status.MISFIT: f"The regression's lack of fit keeps the error at {error:.1%} of the explained variance, above "
        f"`tolerance` = {tolerance:g}. It stands in for a variable that is deterministic, or given which the rest "
        "have several modes. Name other sites as variables, or raise `tolerance`.",
        Status.SLOW: f"After {draws} the error is {error:.1%} of the explained variance, and `tolerance` = "
        f"{tolerance:g} is out of reach: the variables explain little, or the variance is heavy-tailed or infinite. "
        "Raise `tolerance`.",
        Status.UNFINISHED: f"{unmixed}. Run them for longer, or leave `mcmc` out.",
        Status.FOREIGN: "The draws in `mcmc` are not from this model with these inputs: its log density has a slope "
        "where they lie. Pass the inputs that the run had, or leave `mcmc` out.",
    }[Status(int(verdict.status))]
