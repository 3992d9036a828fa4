"""Fill a store, or what is left of it, from one process or from all those of `jax.distributed`.

The processes speak only at the start. After that they meet through the store alone, so none waits on a dead one: the
first process takes each other's lock once it is free, does whatever is still missing, and finishes the store.
"""

import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr
from filelock import Timeout
from jax.experimental.multihost_utils import process_allgather

from jppv._base import interrupts
from jppv._base.limits import InvalidPointError
from jppv._execute import Advance, LazyAxis
from jppv._sweep.cases import Annotate, Cases
from jppv._sweep.reduce import Reduction
from .blocks import Blocks, Task, block_lengths
from .folder import Store, require_storable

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


def _wait(done: Callable[[], Any]) -> None:
    while not done():
        interrupts.check()
        time.sleep(_POLL)


@interrupts.noting(deferred=True)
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
    long = {name: (dims, x) for name, (dims, x) in coords.items() if isinstance(x, LazyAxis)}
    short = {name: coords[name] for name in coords.keys() - long}
    frame = annotate(xr.Dataset({}, blank.coords, blank.attrs).assign_coords(short))
    require_storable([*blank.data_vars, *frame.coords, *long])
    if clash := blank.data_vars.keys() & {*frame.coords, *long}:
        raise ValueError(f"{clash.pop()!r} names both an axis and a part of the result. Rename one of them.")
    if len(set(_exchange(attrs["jppv_fingerprint"], shared))) > 1:
        raise ValueError("The processes have different sweeps. To run each alone, pass devices=jax.local_devices().")
    running = store.ledger / "running"

    with ExitStack() as held:

        def claim() -> str:
            # A store that is refused is refused before anything is touched, and a whole one needs only to be read.
            kept = not store.must_replace(overwrite=overwrite) and store.is_ours() and store.is_finished()
            if kept and not any(Blocks(work, store).missing()):
                return "whole"
            held.enter_context(store.claimed())
            target = store.replacement() if store.must_replace(overwrite=overwrite) else store
            if target.is_ours():
                target.reopen()
            else:
                store.require_free({*map(str, (*blank.data_vars, *frame.coords)), *long})
                shutil.rmtree(store.replacement().path, ignore_errors=True)
                sizes = {dim: size for dim, size in zip(grid.labels.dims, grid.shape) if dim in blank.dims}
                target.create(frame, long, blank, sizes, block_lengths(work, blank))
            running.touch()
            held.callback(running.unlink, missing_ok=True)
            return "in place" if target is store else "replacing"

        def enter() -> tuple[Blocks, list[Task]]:
            blocks = Blocks(work, target)
            if me != 0:
                held.enter_context(store.lock(me))
            return blocks, blocks.pending()

        def has_left(process: int) -> bool:
            with suppress(Timeout):
                return bool(held.enter_context(store.lock(process)))
            return False

        if (state := _exchange(_together(claim if me == 0 else str, shared), shared)[0]) == "whole":
            return store.dataset(long)
        target = store.replacement() if state == "replacing" else store
        blocks, pending = _together(enter, shared)
        advance(blocks.done(pending))
        try:
            blocks.run(pending[me::count], advance)
        except InvalidPointError:
            if not shared:  # it can never be finished
                store.clear(set()) if target is store else shutil.rmtree(target.path)
            raise
        if me == 0:
            for process in range(1, count):
                _wait(partial(has_left, process))
            if shared:
                blocks.run(blocks.pending(), advance)
            blocks.gather()
            if target is not store:
                store.adopt(target.path, target.waiting)
            store.finish()
    _wait(lambda: not running.exists())
    if not (store.is_finished() and store.is_ours()):
        raise ValueError(f"Process 0 stopped before {store.path} was finished. Run the same sweep again to resume.")
    return store.dataset(long)
