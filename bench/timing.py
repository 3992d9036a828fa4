"""Paired timing, and the report's rows."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

ROUNDS = 7


class Row(NamedTuple):
    """One comparison. `ratio` is above 1 where jppv is ahead, unless `at_most` makes it a cost."""

    case: str
    baseline: str
    ratio: float
    target: float | None = None
    at_most: bool = False
    first: float | None = None
    warm: float | None = None

    def __str__(self) -> str:
        verdict = ""
        if self.target is not None:
            met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
            verdict = f"{'<=' if self.at_most else '>='} {self.target:,g} {'met' if met else 'MISSED'}"
        times = "".join(f"{'' if t is None else f'{t * 1e3:,.2f} ms':>13}" for t in (self.first, self.warm))
        ratio = (
            f"{self.ratio:,.0f}"
            if self.ratio >= 100
            else f"{self.ratio:.2f}"
            if self.ratio > 0.1
            else f"{self.ratio:.4f}"
        )
        return f"{self.case:<44}{self.baseline:<40}{ratio:>8}x  {verdict:<17}{times}"


HEADER = f"{'case':<44}{'against':<40}{'ratio':>9}  {'target':<17}{'first call':>13}{'warm':>13}"


def seconds(run: Callable[[], Any]) -> float:
    """The time of one call, which must block until its result is ready."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare(
    case: str,
    ours: Callable[[], Any],
    baseline: str,
    theirs: Callable[[], Any],
    *,
    scale: float = 1,
    at_least: float | None = None,
    at_most: float | None = None,
    between: Callable[[], None] = lambda: None,
    rounds: int = ROUNDS,
) -> Row:
    """The median ratio over alternating rounds. The baseline does 1 / `scale` of the work. `between` is not timed."""
    first, _ = seconds(ours), theirs()
    times = []
    for _ in range(rounds):
        between()
        times.append((seconds(ours), seconds(theirs) * scale))
    ratio, warm = statistics.median(b / a for a, b in times), statistics.median(a for a, _ in times)
    if at_most is None:
        return Row(case, f"speed over {baseline}", ratio, at_least, False, first, warm)
    return Row(case, f"time over {baseline}", 1 / ratio, at_most, True, first, warm)
