"""The devices that a job runs on. With several, one sharded call gives each a chunk of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jppv._base.limits import cores
from jppv_kernels.platforms import current_device, memory_of
from jppv_kernels.pointwise import zeros

_CPU_CHUNK_BYTES = 2**22  # a CPU's chunk should still be in the cache when it is copied out
_CHUNKS_IN_MEMORY = 256  # an accelerator's need only hide the launch latency
_EACH, _ALL = PartitionSpec("device"), PartitionSpec()

_zeros = jax.jit(zeros, static_argnums=0)


@dataclass(frozen=True)
class Devices:
    """Devices of this process and of one platform. With several, a chunk's arrays gain a first axis across them."""

    members: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.members)

    @property
    def platform(self) -> str:
        """Such as "cpu" or "gpu"."""
        return self.members[0].platform

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.members), ("device",))

    def threads(self) -> int:
        """How many calls to keep in flight. On an accelerator one computes while the others copy."""
        if self.platform != "cpu":
            return 3
        return -(-cores() // len(self))

    def chunk_bytes(self) -> int:
        """How much one call should move to and from each device."""
        return _CPU_CHUNK_BYTES if self.platform == "cpu" else memory_of(self.members[0]) // _CHUNKS_IN_MEMORY

    def replicate(self, tree: Any) -> Any:
        """These arrays on every device."""
        return jax.device_put(tree, NamedSharding(self._mesh, _ALL) if len(self) > 1 else None)

    def each(self, like: Any) -> jax.ShapeDtypeStruct:
        """The shape of an array that holds one of these for each device."""
        if len(self) == 1:
            return jax.ShapeDtypeStruct(like.shape, like.dtype)
        return jax.ShapeDtypeStruct((len(self), *like.shape), like.dtype, sharding=NamedSharding(self._mesh, _EACH))

    def zeros(self, shapes: Sequence[Any]) -> list[jax.Array]:
        """Arrays shaped as `each` of these."""
        if len(self) == 1:
            return _zeros(tuple(shapes))
        return [jax.numpy.zeros(x.shape, x.dtype, device=x.sharding) for x in map(self.each, shapes)]

    def split(self, array: Any) -> list[np.ndarray]:
        """The host's view of each device's part of an array shaped by `each`."""
        if len(self) == 1:
            return [np.asarray(array)]
        if isinstance(array, np.ndarray):
            return list(array)
        return [np.asarray(x.data)[0, ...] for x in sorted(array.addressable_shards, key=lambda x: x.index[0].start)]

    def compile(self, fn: Callable[..., Any], common: Any, own: Any, out: Any) -> Any:
        """`fn(common, own, out)` for arguments like these, of which each device has its own `own` and `out`."""

        def one(common: Any, *mine: Any) -> Any:
            return jax.tree.map(lambda x: x[None], fn(common, *jax.tree.map(lambda x: x[0], mine)))

        specs = {"in_specs": (_ALL, _EACH, _EACH), "out_specs": _EACH}
        spread = fn if len(self) == 1 else jax.shard_map(one, mesh=self._mesh, check_vma=False, **specs)  # type: ignore
        # The outputs go in to be written over: fresh ones would cost a page fault every 4 kB.
        jitted = jax.jit(spread, donate_argnums=2, keep_unused=True)
        return jitted.lower(common, *jax.tree.map(self.each, (own, out))).compile()


def one_device() -> Devices:
    """The device that JAX would use."""
    return Devices((current_device(),))


def read_devices(devices: Any, *, stored: bool) -> tuple[Devices, bool]:
    """This process's devices from a sweep's `devices`, and whether the other processes share the sweep."""
    local = jax.local_devices() if jax.default_device.value is None else [current_device()]
    if devices is None:
        return Devices(tuple(local)), stored and jax.process_count() > 1
    if isinstance(devices, int | np.integer) and not isinstance(devices, bool):
        if not 1 <= devices <= len(local):
            raise ValueError(f"`devices` must be from 1 to {len(local)}, the number that JAX finds; got {devices}.")
        return Devices(tuple(local[:devices])), stored and jax.process_count() > 1
    chosen = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(f"`devices` must be a count, or JAX devices such as jax.devices()[:2]; got {devices!r:.80}.")
    if len(set(chosen)) < len(chosen) or len({device.platform for device in chosen}) > 1:
        raise ValueError(f"`devices` must be distinct and of one platform; got {chosen}.")
    owners = {device.process_index for device in chosen}
    if shared := owners != {jax.process_index()}:
        if len(owners) < jax.process_count():
            raise ValueError("`devices` must all be this process's own, or include some of every process's.")
        if not stored:
            raise ValueError("Several processes share a sweep through its store. Pass `store`, or only local devices.")
    return Devices(tuple(device for device in chosen if device.process_index == jax.process_index())), shared
