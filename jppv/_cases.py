"""A sweep's jobs, one for each combination of choices, and their results over any box of the grid."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple, NoReturn

import xarray as xr

from . import _stream
from ._chunks import Advance, Corner
from ._collect import Collector
from ._grid import Grid, cut_varying
from ._model import Model
from ._plan import Job


class Case(NamedTuple):
    """One combination of choices: its positions along their axes, its model, and the job that computes it."""

    picks: dict[int, int]
    model: Model
    job: Job


class Cases:
    """The sweep that keeps every point. `default` says that it has no `output`."""

    def __init__(self, grid: Grid, model: Model, cases: Sequence[Case], *, default: bool) -> None:
        self.grid, self.model, self.default = grid, model, default
        self.all = {tuple(case.picks.values()): case for case in cases}

    def within(self, corner: Corner) -> Iterator[tuple[dict[int, int], Case]]:
        """The cases in a box, each with its positions in the box."""
        for picks in product(*(range(corner[axis].start, corner[axis].stop) for axis in self.grid.choices)):
            yield {axis: pick - corner[axis].start for axis, pick in zip(self.grid.choices, picks)}, self.all[picks]

    def fail(self, case: Case, index: Sequence[int]) -> NoReturn:
        """Raise the error for an invalid point, given by its positions along the axes that are not choices."""
        self.grid.fail(case.model, case.picks, index, case.job.dtype)

    def blank(self) -> xr.Dataset:
        """A result of zeros with at most two positions along each axis, to read names and types from."""
        programs = [case.job.plan.program for case in self.all.values()]
        return Collector(self.grid.cut(self.grid.start(2)), self.model, programs, default=self.default).dataset()

    def compute(self, corner: Corner | None, advance: Advance) -> xr.Dataset:
        """The result over a box, without the grid's coordinates; or with them, over the whole grid."""
        grid = self.grid.loaded() if corner is None else self.grid.cut(corner)
        cases, inner = list(self.within(corner or self.grid.start())), self.grid.rest(corner or self.grid.start())
        result = Collector(grid, self.model, [case.job.plan.program for _, case in cases], default=self.default)
        for picks, case in cases:
            job, writers = cut_job(case.job, inner), result.writers(case.job.plan.program, picks)
            if (index := _stream.run(job, writers, advance, keeps=result.keeps)) is not None:
                self.fail(case, [part.start + at for part, at in zip(inner, index)])
        return result.dataset()


def cut_job(job: Job, corner: Corner) -> Job:
    """The same job over a box of its grid."""
    return job._replace(varying=cut_varying(job.varying, corner))


Annotate = Callable[[xr.Dataset], xr.Dataset]  # adds attributes and coordinates to a result
