"""A large result written once, straight into huge pages. Without this module, it is copied there chunk by chunk.

A fresh XLA buffer on the CPU costs a page fault every 4 kB, several times the cost of filling it, and XLA will not
write into memory that NumPy owns. NumPy escapes the faults by asking Linux for huge pages. This asks the same for
buffers that XLA has allocated and not yet touched, through an interface that JAX calls experimental.
"""

import ctypes
import mmap
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

try:
    from jax.experimental.buffer_callback import buffer_callback

    AVAILABLE = hasattr(mmap, "MADV_HUGEPAGE")
except ImportError:
    AVAILABLE = False


def _advise(context: Any, buffers: Sequence[Any]) -> None:
    for array in map(np.asarray, buffers):
        start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
        if (length := array.ctypes.data + array.nbytes - start) > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@partial(jax.jit, static_argnums=0)
def untouched(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    """Uninitialised arrays, to donate to a computation that fills them."""
    return buffer_callback(_advise, list(shapes))()


class _Owner:
    def __init__(self, array: jax.Array) -> None:
        self.view = np.asarray(array)
        self.__array_interface__ = self.view.__array_interface__ | {"data": (self.view.ctypes.data, False)}


def take_over(array: jax.Array) -> np.ndarray:
    """A writable NumPy array over the memory of a JAX array that nothing else refers to."""
    return np.asarray(_Owner(array))
