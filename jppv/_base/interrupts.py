"""Ctrl-C that is never lost, and never lands inside a lock.

Python raises `KeyboardInterrupt` between any two steps of the main thread. Inside a thread pool's own code that can
leave a lock held for ever, and inside a finaliser or JAX's hook for the garbage collector it is dropped. So each press
is noted, and `check` raises it where stopping is safe.
"""

import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

_presses: list[int] = []


def _note(deferred: bool, number: int, _: object) -> None:
    _presses.append(number)
    if not deferred or len(_presses) > 1:
        raise KeyboardInterrupt


_HANDLERS = partial(_note, False), partial(_note, True)


def check() -> None:
    """Raise, in any thread, if Ctrl-C has been pressed."""
    if _presses:
        raise KeyboardInterrupt


@contextmanager
def noting(*, deferred: bool) -> Iterator[None]:
    """Note Ctrl-C, unless the program has a handler of its own. If `deferred`, a first press waits for `check`."""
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
    with noting(deferred=True), ThreadPoolExecutor(threads) as pool:
        yield pool
