"""The progress bar, and the line that says how a long fit is going."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_PATIENCE = 2  # seconds before a fit shows its line
_shown: list[str] = []


@contextmanager
def progress(points: int) -> Iterator[Callable[[int], None]]:
    """A function to call with each number of points done. On a terminal, it draws a bar."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(f"{points:,} points", total=points)
    with bar:
        yield partial(bar.advance, task)


@contextmanager
def fitting() -> Iterator[None]:
    """In a terminal or a notebook, show the latest `report` once this has taken a while."""
    if _shown or not ((sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules):
        yield
        return
    done = threading.Event()
    _shown.append("Compiling")

    def show() -> None:
        seconds, width = _PATIENCE, 0
        while not done.wait(1 if width else _PATIENCE):
            line = f"{_shown[0]} ({seconds} s)"
            print(f"\r{line:<{width}}", end="", file=sys.stderr, flush=True)
            seconds, width = seconds + 1, max(width, len(line))
        print(f"\r{'':<{width}}\r" if width else "", end="", file=sys.stderr, flush=True)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _shown.clear()


def report(text: str) -> None:
    """Say how far a fit has come."""
    _shown[:] = [text] * len(_shown)
