"""A NumPyro model's sites, and what depends on what. It holds for any inputs of the same shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import prod
from typing import Any

from jppv._protocol.graph import Graph
from jppv.posteriors._estimates.lattice import Groups, Lattice, lattice


class Role(IntEnum):
    """How much of a sampler's attention a latent site needs. A position lists the sites in this order."""

    INFERRED = 0  # some observation depends on it
    FUTURE = 1  # it can be drawn afterwards, and some variable depends on it
    AVERAGED = 2  # only Y depends on it, so Y's moments can be averaged over it


@dataclass(frozen=True)
class Site:
    """A `sample` or `deterministic` statement."""

    name: str
    kind: str  # "observed", "continuous", "discrete" or "deterministic"
    shape: tuple[int, ...]
    coordinates: tuple[int, ...] = ()  # the shape of its unconstrained form
    plates: tuple[tuple[str, int], ...] = ()  # each with its axis, counted from the last batch axis
    event: int = 0  # how many of its axes are the event's
    stepwise: bool = False  # whether it lies within a `scan`
    proper: bool = True
    values: int | None = None  # of a discrete site: how many whole numbers from 0 cover its support, if few do
    parents: tuple[str, ...] = ()
    anchored: bool = True  # whether its support is the same whatever the other sites are
    role: Role = Role.INFERRED

    @property
    def size(self) -> int:
        """The number of its coordinates."""
        return prod(self.coordinates)


@dataclass(frozen=True)
class Program:
    """All that is static in a model."""

    fn: Callable[..., Any]
    predict: str
    groups: Groups
    sites: tuple[Site, ...]
    latent: tuple[Site, ...]  # those that bear on the data, on Y or on a variable, by role
    by_moments: bool  # whether Y's moments come from its distribution, and it is no latent site itself
    graph: Graph
    observations: int | None  # the length of the data, if they have one

    def __hash__(self) -> int:
        return hash((self.fn, self.predict, self.groups))

    @cached_property
    def by_name(self) -> dict[str, Site]:
        """The sites."""
        return {site.name: site for site in self.sites}

    @property
    def variables(self) -> tuple[str, ...]:
        """Their names."""
        return tuple(name for name, _ in self.groups)

    def continuous(self, role: Role = Role.AVERAGED) -> tuple[Site, ...]:
        """The latent sites that make up a position, as far as those of this role."""
        return tuple(site for site in self.latent if site.kind == "continuous" and site.role <= role)

    def dimension(self, role: Role = Role.AVERAGED) -> int:
        """The length of such a position."""
        return sum(site.size for site in self.continuous(role))

    @property
    def copies(self) -> int:
        """How many draws of the averaged sites go into Y's moments; 0 if there are none."""
        sizes = [prod(site.shape) for site in self.latent if site.role == Role.AVERAGED]
        return min(max(2**12 // max(*sizes, prod(self.by_name[self.predict].shape)), 4), 32) if sizes else 0

    def held(self, subset: int) -> list[Site]:
        """The sites of a subset of the variables."""
        return [self.by_name[name] for i, (_, sites) in enumerate(self.groups) if subset >> i & 1 for name in sites]

    def can_hold(self, subset: int) -> bool:
        """Whether fixing some coordinates is the same as knowing this subset."""
        return all(site.kind != "deterministic" and site.anchored for site in self.held(subset))

    @cached_property
    def lattice(self) -> Lattice:
        """The classes of subsets, each with the smallest one in it that can be held."""

        def effort(subset: int) -> tuple[bool, int]:
            return not self.can_hold(subset), sum(prod(site.shape) for site in self.held(subset))

        return lattice(self.variables, self.graph, effort)

    @property
    def lanes(self) -> int:
        """How many evaluations to make at a time, as a power of two."""
        widest = max(prod(site.shape) * (1 + self.copies * (site.role == Role.AVERAGED)) for site in self.sites)
        return 1 << (2**17 // min(max(widest, 16), 2**17)).bit_length() - 1
