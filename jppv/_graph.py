"""What a model declares about its own structure."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ._results import Term


@dataclass(frozen=True)
class Node:
    """A node that is not one of the user's variables, and so cannot share a name with one."""

    name: str


Y, DATA = Node("Y"), Node("the data")


class Graph(NamedTuple):
    """A directed acyclic graph over the variables, `Y` and `DATA`, with what is known beyond it."""

    edges: tuple[tuple[Hashable, Hashable], ...]
    observed: tuple[Hashable, ...] = (DATA,)
    mean: tuple[Hashable, ...] | None = None  # those of Y's parents that its mean depends on, if not all
    facts: tuple[tuple[Term, str], ...] = ()  # terms that vanish for a reason that no graph shows, with the reason


def arrows(parents: Iterable[Hashable], *children: Hashable) -> tuple[tuple[Hashable, Hashable], ...]:
    """An edge from each parent to each child."""
    return tuple(product(parents, children))
