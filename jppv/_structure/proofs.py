"""Which terms must vanish, and which bound which, from a model's structure alone.

Theorem numbers refer to Chaudhuri, Dustin and Clarke (arXiv:2603.19804).
"""

from collections.abc import Hashable, Iterable
from itertools import combinations

from jppv._base.limits import TooLargeError
from jppv._base.names import Names, as_names, as_steps, positions
from jppv._protocol.graph import Graph, Y
from jppv._result import Step, Term, symbol
from .independence import Nodes, Oracle, separation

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
        bounded = (kept for kept in subsets if self._independent(name, known - set(kept), frozenset(kept)))
        return tuple(Term(name, kept) for kept in bounded)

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


def from_graph(variables: tuple[str, ...], graph: Graph) -> Structure:
    """The structure that a model declares."""
    mean = None if graph.mean is None else frozenset(graph.mean)
    return Structure(variables, separation(graph, (*variables, Y)), Y, mean, graph.facts)
