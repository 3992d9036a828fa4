"""Which floating-point type a call computes in."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_traced(value: Any) -> bool:
    """Whether a JAX transform hides this value."""
    return isinstance(value, jax.core.Tracer)


def in_transform() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or the like, even if it passed no traced value."""
    return get_opaque_trace_state() != _TOP_LEVEL


def eager_dtype(requested: Any = None) -> np.dtype:
    """The type for a call outside any transform."""
    if requested is None:
        return np.dtype("float32" if jax.default_backend() == "tpu" else "float64")
    with suppress(TypeError):
        if (dtype := np.dtype(requested)) in (np.float32, np.float64):
            return dtype
    raise ValueError(f"`dtype` must be float32 or float64; got {requested!r}.")


def computing_in(dtype: np.dtype) -> AbstractContextManager[Any]:
    """JAX's mode for this type, in this thread only."""
    return jax.enable_x64(dtype == np.float64)


def traced_dtype(values: Iterable[Any]) -> np.dtype:
    """The type under a transform: that of the caller's floating-point JAX arrays, and at least float32."""
    types = [x.dtype for x in values if isinstance(x, jax.Array) and is_float(x) and not jax.typeof(x).weak_type]
    if not types:
        return np.dtype(jnp.result_type(float))
    return np.dtype(jnp.result_type(np.float64) if np.float64 in types else np.float32)


def is_float(value: Any) -> bool:
    """Whether an array holds floating-point numbers."""
    return jnp.issubdtype(value.dtype, jnp.floating)


def is_key(value: Any) -> bool:
    """Whether it is a typed random key, which NumPy cannot hold."""
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def unshared(tree: Any) -> Any:
    """With a new view of each NumPy array, which JAX has not converted before. See `closures`."""
    return jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, tree)
