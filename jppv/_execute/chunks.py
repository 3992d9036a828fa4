"""Cut a job's grid into chunks of one shape, and run a compiled function on them."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jppv._base import interrupts
from jppv._protocol import Corner
from jppv_kernels.pointwise import Axes, Pointwise, Shape, counts, on_axes
from .devices import Devices
from .job import Job, abstract

Advance = Callable[[int], None]  # takes a number of points that are done
_ALIGNMENT = 64
STEADY_PARTS = 16  # the fewest chunks in a job whose result must not depend on the number of cores or devices


class Chunk(NamedTuple):
    """A box of the grid. At a ragged edge it steps back, over `seen` positions that another chunk has too."""

    starts: Shape
    seen: Shape
    shape: Shape

    @property
    def corner(self) -> Corner:
        """Its part of the grid."""
        return tuple(slice(start, start + length) for start, length in zip(self.starts, self.shape))

    @property
    def points(self) -> int:
        """How many points it has that no earlier chunk has."""
        return prod(length - seen for length, seen in zip(self.shape, self.seen))

    def leads(self, axes: Axes) -> bool:
        """Whether it is the first along these axes, and so the one to deliver what does not vary along them."""
        return not any(on_axes(axes, self.starts))


class Kernel(NamedTuple):
    """`run(shared, mapped, seen, out)` computes arrays of these `shapes` for one chunk."""

    run: Callable[..., list[jax.Array]]
    shapes: Sequence[jax.ShapeDtypeStruct]


def bytes_per_point(job: Job, arrays: Sequence[tuple[int, Axes]] = ()) -> float:
    """What the inputs take on average, and these further arrays, each given by its size at a point and its axes."""
    _, inputs, axes, shape = job.varying
    moved = [*arrays, *((prod(x.shape[len(along) :]), along) for x, along in zip(inputs, axes))]
    return job.dtype.itemsize * sum(size * prod(on_axes(along, shape)) for size, along in moved if along) / prod(shape)


def _compile(program: Pointwise, make: Any, devices: Devices, ragged: int, *shapes: Any) -> Any:
    (shared, mapped, cut), kernel = shapes, make[0](program, *make[1:])

    def run(common: Any, own: Any, out: list[jax.Array]) -> list[jax.Array]:
        pieces = common[1] | own[0]
        return kernel.run(common[0], [pieces[i] for i in range(len(mapped))], own[1], out)

    whole, staged = ({i: x for i, x in enumerate(mapped) if (i in cut) == wanted} for wanted in (False, True))
    own = (staged, jax.ShapeDtypeStruct((ragged,), "int32") if ragged else None)
    return devices.compile(run, (list(shared), whole), own, list(kernel.shapes)), kernel.shapes


def _aligned(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """An empty array that XLA can read in place. Any other it first copies, into fresh pages."""
    size = like.size * like.dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(like.dtype).reshape(like.shape)


@lru_cache(maxsize=1)
def _spare(executable: Any) -> list[Any]:
    """The latest program's buffers, kept for its next run: fresh ones would take a small job as long as its work."""
    return []


class Chunks:
    """A job in rounds, each of which gives every device one chunk. Threads may run different rounds at once.

    `make` is a function and its further arguments, which turn the job's program into a `Kernel`. Only the axes' own
    values travel to a device; their product is formed there. The kernel is told what it has `seen` along `watched`.
    """

    def __init__(self, job: Job, shape: Shape, shared: list[jax.Array], make: Any, watched: Axes = ()) -> None:
        self.job, self.shape, self.counts = job, shape, counts(job.varying.shape, shape)
        devices, (_, arrays, axes, sizes) = job.devices, job.varying
        self.devices = devices if prod(self.counts) > 1 else Devices(devices.members[:1])
        self.rounds = -(-prod(self.counts) // len(self.devices))
        # Batched LAPACK uses every core by itself, and several such calls at once can wait on each other for ever.
        factorises = job.compiled.program.factorises and self.devices.platform == "cpu"
        self.threads = 1 if factorises else min(self.devices.threads(), self.rounds)
        self.cut = tuple(i for i, along in enumerate(axes) if job.chunk or prod(on_axes(along, self.counts)) > 1)
        self.mapped = job.varying.shapes(shape)
        # An axis that no chunk cuts goes to the device once.
        uncut = {i: np.asarray(x) for i, x in enumerate(arrays) if i not in self.cut}
        self.common = self.devices.replicate((shared, uncut))
        self.ragged = len(shape) if any(sizes[axis] % shape[axis] for axis in watched) else 0
        shapes = (self.ragged, abstract(shared), self.mapped, self.cut)
        self.executable, self.outputs = job.compiled.cached(_compile, make, self.devices, *shapes)
        self.spare = _spare(self.executable) if devices.platform == "cpu" else []

    def _chunk(self, number: int) -> Chunk:
        due = []
        for count, length in zip(self.counts[::-1], self.shape[::-1]):
            number, at = divmod(number, count)
            due.append(at * length)
        starts = tuple(min(at, size - n) for at, size, n in zip(due[::-1], self.job.varying.shape, self.shape))
        return Chunk(starts, tuple(at - start for at, start in zip(due[::-1], starts)), self.shape)

    def run(self, number: int, deliver: Callable[[Chunk, Sequence[np.ndarray]], Any]) -> list[Any]:
        """What `deliver` makes of each chunk of a round. It must not keep the arrays, which the next round reuses."""
        interrupts.check()
        devices, varying = self.devices, self.job.varying
        numbers = range(number * len(devices), (number + 1) * len(devices))
        # A device that is left over in the last round repeats the last chunk.
        chunks = [self._chunk(min(n, prod(self.counts) - 1)) for n in numbers]
        with self.job.computing():
            try:
                out, staging = self.spare.pop()
            except IndexError:
                out = devices.zeros(self.outputs)
                staging = {i: _aligned(devices.each(self.mapped[i])) for i in self.cut}
            for i, buffer in staging.items():
                for part, chunk in zip(devices.split(buffer), chunks):
                    part[...] = varying.arrays[i][on_axes(varying.axes[i], chunk.corner)]
            seen = np.array([chunk.seen for chunk in chunks], np.int32) if self.ragged else None
            out = self.executable(self.common, (staging, seen if seen is None or len(devices) > 1 else seen[0]), out)
        found = [deliver(*pair) for pair in zip(chunks[: prod(self.counts) - numbers[0]], self._fetch(out))]
        self.spare.append((out, staging))
        return found

    def _fetch(self, out: list[jax.Array]) -> Iterator[tuple[np.ndarray, ...]]:
        if self.devices.platform != "cpu":
            for array in out:
                array.copy_to_host_async()
        return zip(*map(self.devices.split, out))
