"""Observations reduced to the summaries that models take. The observations lie along the last axis."""

from typing import Any, NamedTuple, Self

from jppv._base.labels import is_labelled
from jppv._base.precision import is_traced
from jppv._protocol.domains import Domain, as_numbers
from jppv.extend import Evidence, Input, Model
from jppv_kernels import evidence, future


class Sufficient(NamedTuple):
    """The count, mean and variance (divided by the count). With no observations, all are zero."""

    n: int
    mean: Any
    variance: Any


def observations(name: str, values: Any, domain: Domain) -> Any:
    """Checked observations, in float64 unless they are traced."""
    array = as_numbers(name, values)
    domain.require(name, array)
    array = array.reshape(array.shape or (1,))
    if is_traced(array):
        # A mean can look valid although an observation is not.
        return array.__array_namespace__().where(domain.holds(array), array, float("nan"))
    return array.astype("float64")


def like(values: Any, summary: Any) -> Any:
    """A summary with the labels of the observations that it came from."""
    if not is_labelled(values) or values.ndim < 2:
        return summary
    return values.sum(values.dims[-1]).copy(data=summary)


def summarise(name: str, values: Any, domain: Domain) -> Sufficient:
    """The summaries of some observations."""
    array = observations(name, values, domain)
    n = array.shape[-1]
    mean = array.sum(axis=-1) / max(n, 1)
    variance = ((array - mean[..., None]) ** 2).sum(axis=-1) / max(n, 1)
    return Sufficient(n, like(values, mean), like(values, variance))


class Summarised(Model):
    """A model whose data enter as `n`, `ybar` and perhaps `yvar`."""

    @classmethod
    def from_data(cls, y: Input, **inputs: Any) -> Self:
        """The model for the observations along the last axis of `y`, with the other inputs as given."""
        fields = cls.__dataclass_fields__
        data = summarise("y", y, fields["ybar"].metadata["input"].domain)
        summaries = {"n": data.n, "ybar": data.mean, "yvar": data.variance}
        return cls(**{name: value for name, value in summaries.items() if name in fields}, **inputs)


NORMAL_DATA = "normal observations"  # the kind of evidence that models of the same n, ybar and yvar can share


class KnownNoise(Summarised):
    """Normal data with a known `noise_sd`, about a mean whose prior has `prior_mean` and `_prior_variance()`."""

    def evidence(self: Any) -> Evidence:
        """That of the observations if there is a `yvar`, and otherwise that of their mean."""
        log = evidence.normal(self.prior_mean, self._prior_variance(), self.noise_sd, self.n, self.ybar, self.yvar)
        if self.yvar is None:
            return Evidence(log, "a normal mean without `yvar`", (self.n, self.ybar))
        return Evidence(log, NORMAL_DATA, (self.n, self.ybar, self.yvar))

    def future_data(self: Any, key: Any, n: Any) -> dict[str, Any]:
        prior = (self.prior_mean, self._prior_variance())
        return {"ybar": future.normal(key, prior, self.noise_sd**2, self.n, self.ybar, n - self.n)[0]}
