"""Ctrl-C that is never lost, and never lands inside a lock.

Python raises `KeyboardInterrupt` between any two steps of the main thread. Inside a thread pool's own code that can
leave a lock held for ever, and inside a finaliser or JAX's hook for the garbage collector it is dropped. So each press
is noted, and `check` raises it where stopping is safe.
"""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

_PATIENCE = 5  # seconds that a press may wait for `check`, before another one raises at once
_presses: list[float] = []


def _note(deferred: bool, *_: object) -> None:
    _presses.append(time.monotonic())
    if not deferred or _presses[-1] - _presses[0] > _PATIENCE:
        raise KeyboardInterrupt


_HANDLERS = partial(_note, False), partial(_note, True)


def check() -> None:
    """Raise if Ctrl-C has been pressed, in the main thread and in the pools that work for it."""
    if _presses and threading.current_thread().name.startswith(threading.main_thread().name):
        raise KeyboardInterrupt


@contextmanager
def noting(*, deferred: bool) -> Iterator[None]:
    """Note Ctrl-C, unless the program has a handler of its own. If `deferred`, a press waits for `check`."""
    previous = signal.getsignal(signal.SIGINT)
    outermost = previous is signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or not (outermost or previous in _HANDLERS):
        yield
        return
    try:
        signal.signal(signal.SIGINT, _HANDLERS[deferred])
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        pressed = bool(_presses)
        if outermost:
            _presses.clear()
    if pressed:
        raise KeyboardInterrupt


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A pool that Ctrl-C cannot hang. Its tasks, or the loop that submits them, must call `check`."""
    with noting(deferred=True), ThreadPoolExecutor(threads, threading.current_thread().name) as pool:
        yield pool
