"""Conditional independence given the data, from a graph or from statements."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache
from itertools import combinations, product

from jppv._base.limits import TooLargeError
from jppv._protocol.graph import Graph

Nodes = frozenset[Hashable]
# Whether a node is provably independent of several others, given yet others and the data.
Oracle = Callable[[Hashable, Nodes, Nodes], bool]

MAX_STATED = 10  # names in a list of independences, whose closure is exponential


def separation(declared: Graph, nodes: Iterable[Hashable]) -> Oracle:
    """By d-separation, with whatever is determined counted as given."""
    import networkx as nx

    graph = nx.DiGraph(list(declared.edges))
    graph.add_nodes_from((*declared.nodes(nodes), *declared.observed, *declared.functions))
    if not nx.is_directed_acyclic_graph(graph):
        cycle = " -> ".join(str(parent) for parent, _ in nx.find_cycle(graph))
        raise ValueError(f"The graph has a cycle through {cycle}. Each edge must run from a parent to its child.")

    @cache
    def independent(node: Hashable, others: Nodes, given: Nodes) -> bool:
        known = declared.known(given)
        left, right = declared.nodes([node]) - known, declared.nodes(others) - known
        return not left or not right or (not left & right and nx.is_d_separator(graph, left, right, known))

    return independent


def _subsets(nodes: Nodes) -> Iterable[Nodes]:
    return (frozenset(subset) for size in range(len(nodes) + 1) for subset in combinations(nodes, size))


def closure(statements: Iterable[tuple[Nodes, Nodes, Nodes]], data: Nodes) -> Oracle:
    """By everything that follows from "A is independent of B given C" under the semi-graphoid axioms.

    On statements about single nodes, those axioms come down to one rule: (a, b | C) with (a, c | C + b) gives
    (a, c | C) and (a, b | C + c) (Matus, 1992). Unlike a graph's, these statements do not compose.
    """
    statements = list(statements)
    nodes = frozenset[Hashable]().union(*(part for statement in statements for part in statement))
    if len(nodes) > MAX_STATED:
        raise TooLargeError(f"The independences name {len(nodes)} things; the limit is {MAX_STATED}. Use a graph.")
    known: set[tuple[Hashable, Hashable, Nodes]] = set()
    pending = [
        (a, b, given | extra)
        for left, right, given in statements
        for a, b in product(left, right)
        for extra in _subsets((left | right) - {a, b})
    ]
    while pending:
        a, b, given = found = pending.pop()
        if found in known:
            continue
        known.add(found)
        pending.append((b, a, given))
        for c in nodes - {a, b}:
            base = given - {c}
            if (a, c, base if c in given else given | {b}) in known:
                pending += [(a, b, base), (a, c, base | {b})] if c in given else [(a, c, base), (a, b, base | {c})]

    def independent(node: Hashable, others: Nodes, given: Nodes) -> bool:
        listed = list(others)
        return all((node, other, given | data | frozenset(listed[:i])) in known for i, other in enumerate(listed))

    return independent
