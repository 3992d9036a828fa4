"""Compiling, identifying a user's function, mapping over points, and devices."""

from .chunks import STEADY_PARTS, Advance, Chunk, Chunks, Kernel, bytes_per_point
from .devices import one_device, read_devices
from .differentiation import differentiate, read_wrt
from .evaluation import compiled_evaluate, evaluate, example, fail, for_device, in_dtype, nan_unless, pinned, prepare
from .fingerprint import of_values, plain
from .jacobians import along, jacobian
from .job import Job, make_job
from .lazy_axis import LazyAxis, Positions, as_array, of_range
from .staging import call_staged, pin, staged
from .stream import Writer, collect, over_batch
