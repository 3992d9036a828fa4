"""The verb `decompose`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array

from jppv_kernels.pointwise import points_first, window

from . import _stream
from ._decomposition import Decomposition
from ._devices import one_device
from ._evaluate import batched_inputs, evaluate, nan_unless, solve, with_labels
from ._jit import quick_jit
from ._labels import Labels
from ._limits import require_memory
from ._model import Model
from ._plan import prepare
from ._precision import computing_in, eager_dtype, in_transform, traced_dtype, unshared

_UNLABELLED = Labels()
_evaluate = quick_jit(evaluate, static_argnums=2)


@partial(jax.jit, static_argnums=2)
def _traced(model: Model, key: Array | None, dtype: np.dtype) -> Decomposition:
    d, valid = evaluate(model, key, dtype)
    return nan_unless(valid, d)


def decompose(model: Model, *, key: Array | None = None) -> Decomposition:
    """Split a model's posterior predictive variance, in every order of its variables.

    Outside a JAX transform this computes in float64, returns NumPy arrays, and raises for invalid inputs. Inside one
    it follows the caller's dtype, and invalid inputs give NaN. Exact engines ignore `key`.

    >>> import jppv
    >>> model = jppv.models.Normal(prior_mean=0, prior_sd=1, noise_sd=2, n=4, ybar=1)
    >>> d = jppv.decompose(model)
    >>> print(d.total, d.term("mu"), d.residual)
    4.5 0.5 4.0
    """
    require_model(model)
    if in_transform():
        return _traced(unshared(model), key, traced_dtype(jax.tree.leaves(model)))
    dtype = eager_dtype()
    model, _ = solve(model, key, dtype)
    batched = model.batch_shapes() if any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(model)) else {}
    if batched and model.noise not in batched:
        return with_labels(over_batch(model, key, dtype, _checked), model.labels)
    with computing_in(dtype):
        if batched:
            _require_room(jax.tree.leaves(example(model, key, dtype)), dtype)
        d, valid = jax.tree.map(lambda x: np.asarray(x)[()], _evaluate(unshared(model), key, dtype))
    if not valid.all():
        fail(model, dtype)
    return d


def example(model: Model, key: Array | None, dtype: np.dtype) -> Decomposition:
    """The model's decomposition, with shapes in place of its arrays."""
    return _evaluate.eval_shape(unshared(model), key, dtype)[0]


def require_model(model: Any) -> None:
    """Raise unless this is a model."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected a jppv model, such as one from jppv.models; got {model!r:.80}.")


def fail(model: Model, dtype: np.dtype, where: str = "") -> NoReturn:
    """Raise the error for a concrete model whose result came out invalid."""
    try:
        with computing_in(dtype):
            model.validate()
            message = model.explain_failure()
    except ValueError as error:
        message = str(error)
    raise ValueError(where + message) from None


def _checked(model: Model, key: Array | None, dtype: np.dtype, _: None) -> tuple[Array, Decomposition]:
    d, valid = evaluate(model, key, dtype)
    return valid.all(), d


def _require_room(shapes: Iterable[Any], dtype: np.dtype) -> None:
    require_memory(sum(x.size for x in shapes) * dtype.itemsize, "This batch", "Use jppv.sweep with `output`.")


def over_batch(model: Model, key: Array | None, dtype: np.dtype, fn: Callable[..., Any], options: Any = None) -> Any:
    """What `fn(model, key, dtype, options)` returns after its flag of validity, at each point of a concrete batch."""
    batch = batched_inputs(model)
    job = prepare(fn, options, model.replace({}, labels=_UNLABELLED), key, batch, dtype, one_device())
    program = job.plan.program
    shapes = program.shapes(batch.shape)[1:]
    _require_room(shapes, dtype)
    # One allocation, since NumPy asks for huge pages only for a large one.
    block = np.empty(sum(x.size for x in shapes), dtype)
    arrays = [part.reshape(x.shape) for x, part in zip(shapes, np.split(block, np.cumsum([x.size for x in shapes])))]

    def write(leaf: int, corner: _stream.Corner | None, value: np.ndarray) -> None:
        if corner is None:
            arrays[leaf] = value
        else:
            arrays[leaf][(..., *window(program.out_axes[leaf + 1], corner))] = value

    writers = [partial(write, leaf) for leaf in range(len(arrays))]
    if (index := _stream.run(job, writers, lambda _: None, keeps=True)) is not None:
        fail(model.replace(batch.at(index)), dtype, f"At batch index {', '.join(map(str, index))}: ")
    leaves = (points_first(array, along, batch.shape) for array, along in zip(arrays, program.out_axes[1:]))
    return program.unflatten([True, *leaves])[1]
