"""What a model declares about its own structure."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from jppv._result import Term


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
    groups: tuple[tuple[str, tuple[Hashable, ...]], ...] = ()  # variables that stand for other nodes
    functions: tuple[Hashable, ...] = ()  # nodes that their parents determine, with parents before children

    def nodes(self, names: Iterable[Hashable]) -> frozenset[Hashable]:
        """The nodes that these variables stand for."""
        groups = dict[Hashable, tuple[Hashable, ...]](self.groups)
        return frozenset(node for name in names for node in groups.get(name, (name,)))

    def known(self, names: Iterable[Hashable]) -> frozenset[Hashable]:
        """The nodes that these variables and the data determine."""
        found = {*self.nodes(names), *self.observed}
        for node in self.functions:
            if all(parent in found for parent, child in self.edges if child == node):
                found.add(node)
        return frozenset(found)


def arrows(parents: Iterable[Hashable], *children: Hashable) -> tuple[tuple[Hashable, Hashable], ...]:
    """An edge from each parent to each child."""
    return tuple(product(parents, children))
