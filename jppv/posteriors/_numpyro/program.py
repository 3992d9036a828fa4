"""A NumPyro model's sites, and what depends on what. It holds for any inputs of the same shapes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jppv._protocol.graph import Graph
from jppv.posteriors._estimates.lattice import Groups, Lattice, lattice
from .families import Family

Shape = tuple[int, ...]
Address = tuple[int, str]  # how many `scan`s and `cond`s have begun before a statement, and its name within them
FIT, NEW = 0, 1  # the calls of the function


class Request(NamedTuple):
    """What the user asks of a function."""

    predict: str
    groups: Groups
    calls: tuple[int, ...] = (FIT,)
    fresh: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()  # the inputs that are None in the second call
    kept: tuple[str, ...] = ()  # those that hold the fit's data there too, since `new` does not name them


class Role(IntEnum):
    """How much of a sampler's attention a latent site needs. A position lists the sites in this order."""

    INFERRED = 0  # some observation depends on it, or it cannot be drawn
    FUTURE = 1  # it can be drawn afterwards, and some variable depends on it
    AVERAGED = 2  # only Y depends on it, so Y's moments can be averaged over it


@dataclass(frozen=True)
class Site:
    """A `sample` or `deterministic` statement in one call, or the part of it that lies beyond a leading one.

    Its kind is "deterministic"; "observed" in the fit, or "given" in the second call; "shared", with the fit's value;
    or that of a latent site: "continuous" or "discrete" with a density, or "drawn" from a key alone.
    """

    name: str  # unique among both calls
    statement: str
    call: int
    kind: str
    whole: Shape  # of the statement's value
    address: Address | None = None
    plates: tuple[tuple[str, int], ...] = ()  # each with its axis, counted from the last batch axis
    event: int = 0  # how many axes are the event's
    stepwise: bool = False  # whether it lies within a `scan`
    family: Family = Family()  # noqa: RUF009
    element: Shape = ()  # the shape of one independent element's unconstrained form
    has_moments: bool = False
    lead: Shape | None = None  # the leading part, which is not its own
    source: str | None = None  # the fit's site that supplies that part or all of it, unless data do
    walk: bool = False  # whether it continues the leading part along the event
    parents: tuple[str, ...] = ()
    anchored: bool = True  # whether its support is the same whatever the other sites are
    role: Role = Role.INFERRED
    fitted: bool = False  # whether the data bear on it, so that its masks and scales count

    @property
    def is_latent(self) -> bool:
        """Whether it has random elements of its own."""
        return self.kind in ("continuous", "discrete", "drawn")

    @property
    def batch(self) -> Shape:
        """The axes of the whole over which its elements lie."""
        return self.whole[: len(self.whole) - len(self.family.event) + self.walk]

    @cached_property
    def own(self) -> np.ndarray:
        """Which elements are its own."""
        own = np.ones(self.batch, bool)
        if self.lead is not None:
            own[tuple(map(slice, self.lead[: own.ndim]))] = False
        return own

    @property
    def shape(self) -> Shape:
        """Of its own value. Beyond a leading part, the elements lie along one axis."""
        return self.whole if self.lead is None else (int(self.own.sum()), *self.whole[len(self.batch) :])

    @property
    def coordinates(self) -> Shape:
        """The shape of its unconstrained form."""
        return self.shape if self.walk else self.shape[: len(self.shape) - len(self.family.event)] + self.element

    @property
    def size(self) -> int:
        """The number of its coordinates."""
        return prod(self.coordinates)


def places(sizes: Mapping[str, int]) -> dict[str, range]:
    """Where each of some sites lies in a vector that joins them."""
    return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), accumulate(sizes.values()))}


@dataclass(frozen=True)
class Script:
    """Enough to run a model."""

    fn: Callable[..., Any]
    request: Request
    sites: tuple[Site, ...]

    @cached_property
    def by_name(self) -> dict[str, Site]:
        """The sites."""
        return {site.name: site for site in self.sites}

    @cached_property
    def by_statement(self) -> dict[tuple[int, str], Site]:
        """By call and name. Of an observed site and the steps that follow it, the latter."""
        return {(site.call, site.statement): site for site in self.sites}


@dataclass(frozen=True)
class Program(Script):
    """All that is static in a model."""

    predicted: Site
    members: tuple[tuple[str, ...], ...]  # each variable's sites
    latent: tuple[Site, ...]  # those that bear on the data, on Y or on a variable, by role
    needed: frozenset[str]  # every site that does
    by_moments: bool  # whether Y's moments come from its distribution, and not from its value
    graph: Graph
    observations: int | None  # the length of the data, if they have one
    per_row: tuple[tuple[str, tuple[str, ...]], ...]  # fitted sites with an element for each row, and the rows' inputs
    read: tuple[str, ...]  # the sites of the second call whose data Y or a variable is computed from
    informing: tuple[tuple[str, str], ...]  # its sites with data, each with a newly drawn one that lies behind it

    def __hash__(self) -> int:
        return hash((self.fn, self.request))

    @property
    def variables(self) -> tuple[str, ...]:
        """Their names."""
        return tuple(name for name, _ in self.request.groups)

    @property
    def observed(self) -> tuple[Site, ...]:
        """The fit's data."""
        return tuple(site for site in self.sites if site.kind == "observed")

    def continuous(self, role: Role = Role.AVERAGED) -> tuple[Site, ...]:
        """The latent sites that make up a position, as far as those of this role."""
        return tuple(site for site in self.latent if site.kind == "continuous" and site.role <= role)

    def dimension(self, role: Role = Role.AVERAGED) -> int:
        """The length of such a position."""
        return sum(site.size for site in self.continuous(role))

    @property
    def copies(self) -> int:
        """How many draws of the averaged sites go into Y's moments; 0 if there are none."""
        sizes = [prod(site.whole) for site in self.latent if site.role == Role.AVERAGED]
        return min(max(2**12 // max(*sizes, prod(self.predicted.whole)), 4), 32) if sizes else 0

    def held(self, subset: int) -> list[Site]:
        """The sites of a subset of the variables."""
        return [self.by_name[name] for i, sites in enumerate(self.members) if subset >> i & 1 for name in sites]

    def can_hold(self, subset: int) -> bool:
        """Whether fixing some coordinates is the same as knowing this subset."""
        return all(site.kind in ("continuous", "discrete") and site.anchored for site in self.held(subset))

    @cached_property
    def lattice(self) -> Lattice:
        """The classes of subsets, each with the smallest one in it that can be held."""

        def effort(subset: int) -> tuple[bool, int]:
            return not self.can_hold(subset), sum(prod(site.shape) for site in self.held(subset))

        return lattice(self.variables, self.graph, effort)

    @property
    def lanes(self) -> int:
        """How many evaluations to make at a time, as a power of two."""
        sites = (site for site in self.sites if site.name in self.needed)
        widest = max(prod(site.whole) * (1 + self.copies * (site.role == Role.AVERAGED)) for site in sites)
        return 1 << (2**17 // min(max(widest, 16), 2**17)).bit_length() - 1
