"""Fill a store, or what is left of it, from one process or from all those of `jax.distributed`.

The processes speak only at the start. After that they meet through the store alone, so none waits on a dead one: the
first process takes each other's lock once it is free, does whatever is still missing, and finishes the store.
"""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.experimental.multihost_utils import process_allgather

from ._blocks import Blocks, block_lengths
from ._cases import Annotate, Cases
from ._chunks import Advance
from ._column import Column
from ._reduce import Reduction
from ._store import Store, require_storable

_MESSAGE = 1024  # bytes
_POLL = 0.1  # seconds


def _exchange(text: str, shared: bool) -> list[str]:
    """Every process's text, once all have given theirs."""
    if not shared:
        return [text]
    rows = process_allgather(np.frombuffer(text.encode()[:_MESSAGE].ljust(_MESSAGE), np.uint8))
    return [row.tobytes().decode(errors="ignore").rstrip() for row in rows]


def _together(step: Any, shared: bool) -> Any:
    """`step()`, unless it fails in any process, in which case it fails in all."""
    try:
        found = step()
    except Exception as error:
        _exchange(f"{error} ({type(error).__name__})", shared)
        raise
    for process, message in enumerate(_exchange("", shared)):
        if message:
            raise ValueError(f"Process {process} stopped the sweep: {message}")
    return found


def fill(
    work: Cases | Reduction,
    blank: xr.Dataset,
    path: Any,
    attrs: Mapping[str, Any],
    annotate: Annotate,
    advance: Advance,
    *,
    overwrite: bool,
    shared: bool,
) -> xr.Dataset:
    """The sweep's result in the store at `path`, whose `attrs` include its fingerprint."""
    store, grid = Store(path, attrs), work.grid
    me, count = (jax.process_index(), jax.process_count()) if shared else (0, 1)
    coords = {name: (dims, x) for name, (dims, x) in grid.labels.coords.items() if dims[0] in blank.dims}
    long = {name: (dims, x) for name, (dims, x) in coords.items() if isinstance(x, Column)}
    frame = annotate(
        xr.Dataset({}, blank.coords, blank.attrs).assign_coords({n: coords[n] for n in coords.keys() - long})
    )
    require_storable([*blank.data_vars, *frame.coords, *long])
    if clash := blank.data_vars.keys() & {*frame.coords, *long}:
        raise ValueError(f"{clash.pop()!r} names both an axis and a part of the result. Rename one of them.")
    if len(set(_exchange(attrs["jppv_fingerprint"], shared))) > 1:
        raise ValueError("The processes have different sweeps. To run each alone, pass devices=jax.local_devices().")
    running = store.ledger / "running"

    with ExitStack() as held:

        def claim() -> None:
            if me != 0:
                return
            # A store that is refused is refused before anything is touched, and a whole one needs only to be read.
            whole = store.is_ours(overwrite=overwrite) and not store.ledger.exists()
            if whole and not any(Blocks(work, store).missing()):
                return
            held.callback(store.claim().release)
            if store.is_ours(overwrite=overwrite):
                store.reopen()
            else:
                sizes = {dim: size for dim, size in zip(grid.labels.dims, grid.shape) if dim in blank.dims}
                store.create(frame, long, blank, sizes, block_lengths(work, blank))
            running.touch()
            held.callback(running.unlink, missing_ok=True)

        def enter() -> tuple[Blocks, list[Any], bool]:
            blocks, finished = Blocks(work, store), store.is_finished()
            if me != 0 and not finished:
                held.enter_context(store.lock(me))
            return blocks, [] if finished else blocks.pending(), finished

        _together(claim, shared)
        blocks, pending, finished = _together(enter, shared)
        advance(blocks.done(pending))
        blocks.run(pending[me::count], advance)
        if me == 0 and not finished:
            for process in range(1, count):
                held.enter_context(store.lock(process).acquire(blocking=True, poll_interval=_POLL))
            if shared:
                blocks.run(blocks.pending(), advance)
            blocks.gather()
            store.finish()
    while running.exists() and not store.is_finished():
        time.sleep(_POLL)
    if not store.is_finished():
        raise ValueError(f"Process 0 stopped before {store.path} was finished. Run the same sweep again to resume.")
    return store.dataset(long)
