"""`jax.jit` for programs of many small steps, which take longer to compile than to run."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

from ._precision import in_transform

# XLA's older code generator for CPUs takes half the time and makes such programs as fast. JAX 0.11 may not have it.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None


def quick_jit(fn: Callable[..., Any], **options: Any) -> Any:
    """It takes `jax.jit`'s options. Compiler options cannot be nested, so under a transform it is `jax.jit`."""
    plain = jax.jit(fn, **options)
    quick = jax.jit(fn, compiler_options=_OPTIONS, **options)

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (plain if in_transform() else quick)(*args, **kwargs)

    call.eval_shape = plain.eval_shape  # type: ignore[attr-defined]
    return call
