"""An engine is one class, which every verb then uses."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import jppv
from jppv._base import progress
from jppv.posteriors._engines import METHODS
from jppv.posteriors._engines.engine import DeclinedError, Engine
from jppv.posteriors._engines.solution import Solution, Values
from tests.sampled import sampled_schools


def prior_only(sd):
    sample("y_new", dist.Normal(sample("mu", dist.Normal(0, sd)), 1))


class Formula(Engine):
    """It knows the answer for `prior_only`, and finds in fitting that it cannot serve a large `sd`."""

    def declines(self, problem):
        return None if "sd" in problem.target.inputs else "it has no `sd`"

    def _solve(self, sd, wrt=()):
        def values(sd):
            return Values(jnp.stack([0 * sd, sd**2, 0 * sd + 1]).reshape(1, 3, 1), jnp.zeros(1))

        return Solution(values(sd), {name: jax.jacfwd(values)(sd) for name in wrt}, {}, None)

    def fit(self, problem, points):
        sd = points.at(index := np.arange(points.count)).get("sd", problem.target.inputs["sd"][None])
        if sd.max() > 5:
            raise DeclinedError("`sd` is too large.")
        points.fill(index, jax.vmap(lambda x: self._solve(x, problem.wrt))(sd))
        return "a formula"

    def trace(self, problem):
        return self._solve(problem.target.inputs["sd"]), True, "a formula"


def model(sd, **options):
    return jppv.from_numpyro(prior_only, predict="y_new", variables="mu", inputs={"sd": sd}, **options)


def test_a_new_engine_serves_every_verb_or_gives_way(monkeypatch):
    monkeypatch.setitem(METHODS, "first", (Formula(), *METHODS["auto"]))
    monkeypatch.setitem(METHODS, "alone", (Formula(),))
    d = jppv.decompose(model(2.0, method="first"))
    assert (d.term("mu"), d.method) == (4, "a formula")
    ds = jppv.sweep(model(2.0, method="first"), {"sd": [1, 3]}, wrt="sd")
    np.testing.assert_allclose([ds["mu|"], ds["d(mu|)_d(sd)"]], [[1, 9], [2, 6]])
    assert jax.grad(lambda sd: jppv.decompose(model(sd, method="first")).total)(2.0) == 4

    d = jppv.decompose(model(6.0, method="first"))
    assert d.term("mu") == pytest.approx(36) and d.method == "adaptive quadrature"
    with pytest.raises(ValueError, match="`sd` is too large"):
        jppv.decompose(model(6.0, method="alone"))
    with pytest.raises(ValueError, match="it has no `sd`"):
        jppv.from_numpyro(lambda: prior_only(1), predict="y_new", variables="mu", method="alone")


def test_a_long_fit_shows_its_error_in_a_terminal_only(monkeypatch, capsys):
    sampled = sampled_schools(tolerance=0.007)
    jppv.decompose(model(2.0))
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    jppv.decompose(sampled)
    shown = capsys.readouterr().err
    assert re.search(r"[\d,]+ draws; the error is [\d.]+% of the explained variance \(\d+ s\)", shown)
    assert shown.endswith(" \r") and "\n" not in shown
