"""Observations reduced to the summaries that models take. The observations lie along the last axis."""

from typing import Any, NamedTuple, Self

from jppv_kernels import evidence

from .._domains import Domain, as_numbers
from .._labels import is_labelled
from .._model import Input, Model
from .._precision import is_traced
from .._results import Evidence


class Summary(NamedTuple):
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


def summarise(name: str, values: Any, domain: Domain) -> Summary:
    """The summaries of some observations."""
    array = observations(name, values, domain)
    n = array.shape[-1]
    mean = array.sum(axis=-1) / max(n, 1)
    variance = ((array - mean[..., None]) ** 2).sum(axis=-1) / max(n, 1)
    return Summary(n, like(values, mean), like(values, variance))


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


def normal_evidence(model: Any, prior_variance: Any) -> Evidence:
    """The evidence of a model with known noise: for its observations if it has `yvar`, and otherwise for their mean."""
    log = evidence.normal(model.prior_mean, prior_variance, model.noise_sd, model.n, model.ybar, model.yvar)
    if model.yvar is None:
        return Evidence(log, "a normal mean without `yvar`", (model.n, model.ybar))
    return Evidence(log, NORMAL_DATA, (model.n, model.ybar, model.yvar))
