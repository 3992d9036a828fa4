"""The kind of device that a program is being traced for, from which kernels take the shape of their work."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax

_UNREPORTED_MEMORY = 2**35  # of a card that is not in this machine


class Target(NamedTuple):
    """A CPU, or an accelerator with this many bytes for JAX."""

    accelerator: bool
    memory: int = _UNREPORTED_MEMORY


# `with assumed(Target(...))` traces for that target, whatever runs the program. JAX's caches are keyed by it.
assumed = jax.make_user_context(None)


def current_device() -> Any:
    """The device that JAX computes on unless it is told otherwise."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def memory_of(device: Any) -> int:
    """The bytes that JAX may use on an accelerator, rounded down to a power of two so that like devices agree."""
    return 1 << (device.memory_stats() or {}).get("bytes_limit", _UNREPORTED_MEMORY).bit_length() - 1


def target() -> Target:
    """What is `assumed`, or else the current device."""
    if assumed.value is not None:
        return assumed.value
    device = current_device()
    return Target(False) if device.platform == "cpu" else Target(True, memory_of(device))


def tracing_for(values: Iterable[Any]) -> AbstractContextManager[Any]:
    """Follow the mesh that traced values are sharded over, which need not be of this machine's kind."""
    devices = (jax.typeof(x).sharding.mesh.abstract_device for x in values if isinstance(x, jax.core.Tracer))
    device = next((device for device in devices if device is not None), None)
    if device is None or assumed.value is not None or device.platform == current_device().platform:
        return nullcontext()
    return assumed(Target(device.platform != "cpu"))
