"""The verb `structure`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jppv._base.names import Names, as_names, distinct_names, unknown
from jppv._protocol import Model, graph_of
from jppv._protocol.graph import Graph
from jppv._structure.independence import Nodes, closure, separation
from jppv._structure.proofs import Structure, from_graph


def structure(
    model: Any = None,
    *,
    variables: Names | None = None,
    graph: Any = None,
    independences: Sequence[Sequence[Names]] | None = None,
    predict: str = "Y",
    data: Names = (),
    mean_depends_on: Names | None = None,
) -> Structure:
    """What can be proven about the terms of a model, of a graph, or of stated independences.

    Args:
        model: a jppv model. Otherwise give `variables`, and one of `graph` and `independences`.
        variables: the conditioning variables. Other nodes are latent.
        graph: a directed acyclic graph, as (parent, child) pairs or a `networkx.DiGraph`.
        independences: triples (A, B, C), each "A is independent of B given C"; C may be left out.
        predict: the name of the future observation.
        data: the observed nodes. Independences that name none are understood to hold given the data.
        mean_depends_on: the nodes of which Y's mean is a function once everything else is known.

    >>> import jppv
    >>> chain = [("nu", "mu"), ("mu", "y"), ("mu", "Y")]
    >>> proofs = jppv.structure(graph=chain, variables=("mu", "nu"), data="y")
    >>> print(proofs.explain("nu", given="mu"))
    T(nu | mu) = 0 because Y is independent of nu given mu and the data (Theorem 3.1).
    >>> proofs.reduce(("mu", "nu")), proofs.reduce(("nu", "mu"))
    (('mu',), ('nu', 'mu'))
    """
    if sum(source is not None for source in (model, graph, independences)) != 1:
        raise ValueError("Give structure() exactly one of a model, `graph` and `independences`.")
    if model is not None:
        if not isinstance(model, Model):
            raise TypeError(f"Expected a jppv model; got {model!r:.80}. Pass a graph as `graph=`, with `variables=`.")
        if variables is not None or mean_depends_on is not None or data or predict != "Y":
            raise ValueError("A model states its own structure. The other arguments go with a graph or independences.")
        return from_graph(model.variables, graph_of(model))

    if variables is None:
        raise ValueError("Name the conditioning variables with `variables`.")
    names, observed = distinct_names("variables", variables), frozenset[Hashable](as_names(data))
    mean = None if mean_depends_on is None else frozenset[Hashable](as_names(mean_depends_on))
    if twice := {*names, predict} & observed or {predict} & {*names, *(mean or ())}:
        raise ValueError(f"{twice.pop()!r} can be only one of a variable, `predict` and `data`.")
    if independences is None:
        nodes, edges = _read_graph(graph)
        needed = (*names, predict, *observed, *(mean or ()))
        oracle = separation(Graph(tuple(edges), tuple(observed)), nodes)
    else:
        statements = [_read_statement(statement) for statement in independences]
        # A name that is never asked about can only be a slip, which would silently prove less.
        needed = tuple(node for statement in statements for part in statement for node in part)
        nodes = {*names, predict, *observed, *(mean or ())}
        oracle = closure(statements, observed if observed & set(needed) else frozenset())
    for node in needed:
        if node not in nodes:
            raise unknown("node", node, map(str, nodes))
    return Structure(names, oracle, predict, None if mean is None else mean - observed)


def _read_graph(graph: Any) -> tuple[set[Hashable], list[Any]]:
    if hasattr(graph, "is_directed") and graph.is_directed():
        return set(graph.nodes), list(graph.edges())
    edges = [] if isinstance(graph, Mapping) or hasattr(graph, "is_directed") else list(graph)
    if not edges or not all(isinstance(edge, tuple | list) and len(edge) == 2 for edge in edges):
        raise ValueError("`graph` must be a list of (parent, child) pairs, or a networkx.DiGraph.")
    return {node for edge in edges for node in edge}, edges


def _read_statement(statement: Sequence[Names]) -> tuple[Nodes, Nodes, Nodes]:
    parts = [] if isinstance(statement, str) else [frozenset[Hashable](as_names(part)) for part in statement]
    if len(parts) not in (2, 3) or sum(map(len, parts)) != len(frozenset().union(*parts)):
        raise ValueError(f"An independence is (A, B) or (A, B, given), with no name repeated; got {statement!r}.")
    return parts[0], parts[1], parts[2] if parts[2:] else frozenset()
