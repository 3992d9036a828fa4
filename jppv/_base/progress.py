"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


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
