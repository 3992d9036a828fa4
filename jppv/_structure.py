"""Which terms must vanish, and which bound which, from a model's structure alone.

Theorem numbers refer to Chaudhuri, Dustin and Clarke (arXiv:2603.19804).
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from ._graph import Graph, Y
from ._independence import Nodes, Oracle, closure, separation
from ._limits import TooLargeError
from ._model import Model
from ._names import Names, as_names, as_steps, distinct_names, positions, unknown
from ._report import symbol
from ._results import Step, Term

_MAX_GIVEN = 12  # `implied` tries every subset of those given


class Structure:
    """Proofs about a model's terms, which hold whatever its inputs are. Made by `jppv.structure`.

    An answer of False means "not proven": a term may still vanish at particular inputs.
    """

    def __init__(
        self,
        variables: tuple[str, ...],
        independent: Oracle,
        predict: Hashable,
        mean: Nodes | None = None,
        facts: Iterable[tuple[Term, str]] = (),
    ) -> None:
        self.variables = variables
        self._independent, self._predict, self._mean = independent, frozenset([predict]), mean
        self._facts = [(term.name, frozenset(term.given), reason) for term, reason in facts]

    def __repr__(self) -> str:
        return f"Structure(variables={self.variables})"

    def is_zero(self, name: str, given: Names = ()) -> bool:
        """Whether T(`name` | `given`) is proven zero."""
        return self._proof(name, self._given(name, given)) is not None

    def is_irrelevant(self, name: str, given: Names = ()) -> bool:
        """Whether Y is independent of `name`, given `given` and the data.

        This is more than a zero term, which says only that Y's *mean* is free of it: the level itself can then be
        dropped from the prediction.
        """
        return self._independent(name, self._predict, self._given(name, given))

    def explain(self, name: str, given: Names = ()) -> str:
        """Why T(`name` | `given`) is zero, or that nothing proves it so."""
        known = self._given(name, given)
        term = self._symbol(name, known)
        if (proof := self._proof(name, known)) is None:
            return f"{term} is not proven zero: given {self._with_data(known)}, {name} may still move Y's mean."
        if self._independent(name, self._predict, known):
            return f"{term} = 0 because {proof}."
        return (
            f"{term} = 0 because {proof}. The term is zero, but the level cannot be dropped on that account: Y's "
            f"spread may still depend on {name} (Section 3.2)."
        )

    def implied(self, name: str, given: Names = ()) -> tuple[Term, ...]:
        """The other terms that T(`name` | `given`) bounds from above, so that they are small if it is.

        T(i | R) <= T(i | S) for R inside S, if V_i is independent of the rest of S given V_R and the data. This
        sharpens Theorems 3.3 and 4.2, which say that one zero implies the other.
        """
        known = self._given(name, given)
        if len(known) > _MAX_GIVEN:
            raise TooLargeError(f"implied() tries every subset of `given`, which is limited to {_MAX_GIVEN} variables.")
        subsets = (kept for size in range(len(known)) for kept in combinations(self._ordered(known), size))
        return tuple(
            Term(name, kept) for kept in subsets if self._independent(name, known - set(kept), frozenset(kept))
        )

    def implications(self) -> tuple[tuple[Term, Term], ...]:
        """Every pair (bounding term, bounded term): the diagram of Example 4.1."""
        if len(self.variables) > 8:
            raise TooLargeError("implications() is limited to 8 variables. Ask implied() about the terms that matter.")
        return tuple(
            (Term(name, given), bounded)
            for name in self.variables
            for size in range(len(self.variables))
            for given in combinations((v for v in self.variables if v != name), size)
            for bounded in self.implied(name, given)
        )

    def reduce(self, order: str | Iterable[Names]) -> tuple[Step, ...]:
        """The shorter order whose expansion equals this one's, less its zero terms (Theorems 3.1, 3.4 and 4.1).

        A variable goes only if its own term, every later term and the residual provably stay as they are.
        """
        steps = as_steps(order)
        blocks = [list(as_names(step)) for step in steps]
        positions(self.variables, [name for block in blocks for name in block])
        for index in reversed(range(len(blocks))):
            for name in reversed(blocks[index].copy()):
                # Each later v(S) is unchanged exactly when the variable adds nothing to that S.
                prefixes = ({v for block in blocks[: end + 1] for v in block} for end in range(index, len(blocks)))
                if all(self._proof(name, frozenset(prefix - {name})) for prefix in prefixes):
                    blocks[index].remove(name)
        return tuple(step if isinstance(step, str) else tuple(block) for step, block in zip(steps, blocks) if block)

    def _given(self, name: str, given: Names) -> Nodes:
        *known, _ = positions(self.variables, (*as_names(given), name))
        return frozenset(self.variables[i] for i in known)

    def _ordered(self, nodes: Nodes) -> list[str]:
        return [name for name in self.variables if name in nodes]

    def _symbol(self, name: str, given: Nodes) -> str:
        return symbol(name, self._ordered(given))

    def _with_data(self, given: Nodes) -> str:
        return f"{', '.join(self._ordered(given))} and the data" if given else "the data"

    def _proof(self, name: str, given: Nodes) -> str | None:
        """A reason for the term to vanish."""
        if proof := self._direct(name, given):
            return proof
        # If some path upward from S has only zero terms, v is constant between its ends.
        known, path = given, list[str]()
        while step := next((v for v in self.variables if v not in known and self._direct(v, known)), None):
            path.append(self._symbol(step, known))
            if step == name:
                return f"it is at most {' + '.join(path)}, each of which is zero by the zero rule (Theorem 4.1)"
            known |= {step}
        return None

    def _direct(self, name: str, given: Nodes) -> str | None:
        known = self._with_data(given)
        if self._independent(name, self._predict, given):
            theorem = "4.1" if len(self.variables) > 2 else "3.1" if given else "3.4"
            return f"Y is independent of {name} given {known} (Theorem {theorem})"
        mean = self._mean
        if mean is not None and name not in mean and self._independent(name, mean - given, given):
            return f"given {known}, Y's mean is free of {name}, which is all that the proof of Theorem 3.1 needs"
        for variable, declared, reason in self._facts:
            if variable == name and given == declared:
                return f"{reason}, so Y's mean is free of {name} given {known}, as in the proof of Theorem 3.1"
            if variable == name and given < declared and self._independent(name, declared - given, given):
                return f"it is at most {self._symbol(name, declared)} (Theorem 4.2), which is zero as {reason}"
        return None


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
        return from_graph(model.variables, model.graph())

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


def from_graph(variables: tuple[str, ...], graph: Graph) -> Structure:
    """The structure that a model declares."""
    mean = None if graph.mean is None else frozenset(graph.mean)
    return Structure(variables, separation(graph, (*variables, Y)), Y, mean, graph.facts)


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
