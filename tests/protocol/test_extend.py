"""A model written against `jppv.extend`, with and without the further abilities."""

import jax
import numpy as np
import pytest
import xarray as xr
from jax.scipy.special import gammaln

import jppv
from jppv import extend
from jppv.extend import DATA, NON_NEGATIVE, POSITIVE, ZERO, Captions, Evidence, Graph, Listed, Model, Y, input_field
from tests.helpers import assert_same, hierarchy, schools


class Waits(Model):
    """Exponential waits under a gamma prior, with a variable that plays no part."""

    variables = ("rate", "idle")
    shape: float = input_field(POSITIVE)
    n: float = input_field(NON_NEGATIVE)
    ybar: float = input_field(NON_NEGATIVE, default=1)

    def conditions(self):
        yield self.shape + self.n > 2, "`shape` + `n` must be above 2."

    def point(self, context):
        mean = (2 + self.n * self.ybar) / (self.shape + self.n - 1)
        term = mean**2 / (self.shape + self.n - 2)
        layout, captions = Listed(2, (0, 0, 1, ZERO)), Captions.plain(self.variables)
        return self.result(layout, captions, mean, mean**2 + 2 * term, mean**2 + term, term, 0.0), True


class AbleWaits(Waits):
    def graph(self):
        return Graph((("rate", DATA), ("rate", Y)))

    def evidence(self):
        a, n = self.shape, self.n
        log = gammaln(a + n) - gammaln(a) + a * jax.numpy.log(2.0) - (a + n) * jax.numpy.log(2 + n * self.ybar)
        return Evidence(log, "waits", (self.n, self.ybar))

    def future_data(self, key, n):
        return {"ybar": self.ybar}


def test_every_verb_takes_it():
    model = Waits(shape=3, n=0)
    np.testing.assert_allclose(jppv.sweep(model, {"n": [0, 1, 3]})["rate|"], [1, 0.5, 0.25])
    np.testing.assert_allclose(jppv.decompose(Waits(shape=3, n=[0, 1])).term("rate", "idle"), [1, 0.5])
    assert jppv.sensitivity(model, "n")["n"].term("rate") == pytest.approx(-1)
    assert jppv.sample_size(model, lambda d: d.term("rate"), below=0.11) == 9
    assert jax.grad(lambda n: jppv.decompose(Waits(shape=3, n=n)).term("rate"))(1.0) == pytest.approx(-0.25)
    with pytest.raises(ValueError, match="must be above 2"):
        Waits(shape=1, n=0)


def test_abilities_are_optional():
    plain, able = Waits(shape=3, n=1), AbleWaits(shape=3, n=1)
    for ability in (extend.HasGraph, extend.HasEvidence, extend.HasFutureData):
        assert isinstance(able, ability) and not isinstance(plain, ability)
    assert jppv.structure(able).is_zero("idle") and not jppv.structure(plain).is_zero("idle")
    assert jppv.sample_size(able, lambda d: d.term("rate"), below=0.11, future=True) == 9
    with pytest.raises(ValueError, match="cannot draw the data still to come"):
        jppv.sample_size(plain, lambda d: d.term("rate"), below=0.11, future=True)
    # The evidence for one wait of 1 is shape 2^shape / 3^(shape + 1): 8/27 and 64/243.
    mixed = jppv.decompose(jppv.ModelAverage([able, AbleWaits(shape=4, n=1)], "prior"))
    assert mixed.mean == pytest.approx((72 * 1 + 64 * 0.75) / 136)
    with pytest.raises(ValueError, match="A Waits supplies no evidence"):
        jppv.decompose(jppv.ModelAverage([plain, plain], "prior"))


def test_replace_checks_names_and_converts_values():
    changed = hierarchy().replace({"n": [1, 2], "level_sd.mu": 5})
    assert_same(jppv.decompose(changed), jppv.decompose(hierarchy(n=[1, 2], level_sd={"mu": 5, "nu": 3})))
    average, function = jppv.ModelAverage([hierarchy()], "a"), jppv.from_function(lambda x: hierarchy(n=x), {"x": 1.0})
    for model, name in [(hierarchy(), "nn"), (schools(), "tau_prior.scael"), (average, "models.1.n"), (function, "X")]:
        with pytest.raises(ValueError, match=f"Unknown input '{name}'"):
            model.replace({name: 1.0})
    with pytest.raises(ValueError, match="has labels"):
        hierarchy().replace({"n": xr.DataArray([1, 2], dims="site")})
