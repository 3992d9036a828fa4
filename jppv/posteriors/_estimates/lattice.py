"""The variables and the lattice of their subsets: from estimates of v(S) to a `Decomposition`.

A summary is an array with the rows: Y's mean, the variance of m = E[Y | everything], the mean of Y's own variance,
and v(S) for each of `Lattice.subsets`. Its last axis is that of an estimate, or has length 1 if it is exact.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jppv._base.limits import TooLargeError
from jppv._base.names import as_names, distinct_names
from jppv._protocol.graph import Graph
from jppv._result import ZERO, Captions, Decomposition, Listed, edges
from jppv._structure.proofs import from_graph
from jppv_kernels.estimate import allow, stderr
from jppv_kernels.ratios import average

MEAN, SPREAD, NOISE, SUBSETS = 0, 1, 2, slice(3, None)
Groups = tuple[tuple[str, tuple[str, ...]], ...]  # each variable's name, and its sites
MAX_VARIABLES = 10


def read_groups(variables: Any) -> Groups:
    """From site names, tuples of them, (name, sites) pairs, or a mapping from names to sites."""
    if isinstance(variables, set | frozenset):
        distinct_names("variables", variables)
    if isinstance(variables, Mapping):
        variables = [{name: sites} for name, sites in variables.items()]
    groups = []
    for entry in as_names(variables):
        if isinstance(entry, Mapping):
            groups += [(name, distinct_names("variables", sites)) for name, sites in entry.items()]
        elif isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], tuple | list):
            groups.append((entry[0], distinct_names("variables", entry[1])))
        else:
            sites = distinct_names("variables", entry)
            groups.append(("+".join(sites), sites))
    distinct_names("variables", [name for name, _ in groups])
    distinct_names("variables", [site for _, sites in groups for site in sites])
    if len(groups) > MAX_VARIABLES:
        raise TooLargeError(
            f"{len(groups)} variables have {2 ** len(groups):,} subsets to estimate; the limit is {MAX_VARIABLES} "
            'variables. Group some sites, as in variables=("mu", ("a", "b")).'
        )
    return tuple(groups)


@dataclass(frozen=True)
class Lattice:
    """The subsets of the variables, in classes within which v is proven equal.

    In class 0 it is zero, and in the last class it is Var m. Each class between is estimated through one subset.
    """

    variables: tuple[str, ...]
    classes: tuple[int, ...]  # by bit mask
    subsets: tuple[int, ...]

    @cached_property
    def _terms(self) -> tuple[Listed, np.ndarray]:
        """The layout, and the classes at the two ends of each column."""
        variable, given = (x.ravel() for x in np.broadcast_arrays(*edges(len(self.variables))))
        ends = np.array(self.classes)[np.stack([given, given | 1 << variable], axis=1)]
        differ = ends[:, 0] != ends[:, 1]
        pairs, found = np.unique(ends[differ], axis=0, return_inverse=True)
        columns = np.full(len(ends), ZERO)
        columns[differ] = found.ravel()
        return Listed(len(self.variables), tuple(columns.tolist())), pairs if len(pairs) else np.zeros((1, 2), int)

    @cached_property
    def _below(self) -> np.ndarray:
        """Whether v in the row's class is at most that in the column's."""
        below = np.eye(len(self.subsets) + 2, dtype=np.float32)
        below[*self._terms[1].T] = below[0] = below[:, -1] = 1
        for _ in self.variables:
            below = np.sign(below @ below)
        return below > 0

    def with_bias(self, summary: Array, bias: Array) -> Array:
        """With an allowance for each subset's bias."""
        odd = jnp.array([subset.bit_count() % 2 == 1 for subset in self.subsets], bool)
        return summary.at[SUBSETS].set(allow(summary[SUBSETS], bias, odd))

    def _by_class(self, summary: Array) -> Array:
        return jnp.concatenate([jnp.zeros_like(summary[:1]), summary[SUBSETS], summary[SPREAD, None]])

    def explained(self, summary: Array) -> Array:
        """v of all the variables."""
        return self._by_class(summary)[self.classes[-1], 0]

    def error(self, summary: Array) -> Array:
        """The greatest standard error of a term, as a share of the explained variance."""
        v, (low, high) = self._by_class(summary), self._terms[1].T
        worst, explained = stderr(v[high] - v[low]).max(), self.explained(summary)
        return jnp.where((worst > 0) & (explained <= 0), jnp.inf, average(worst, explained))

    def decomposition(self, summary: Array, method: str, measures: dict[str, Any]) -> Decomposition:
        """One prediction's result. v is made monotone, by the least move of any entry; its errors stay."""
        layout, (low, high) = self._terms[0], self._terms[1].T
        v = self._by_class(summary)
        raw = stop_gradient(v[:, 0])
        top = jnp.maximum(raw[-1], 0)
        inside = jnp.clip(raw, 0, top)
        floor = jnp.where(self._below, inside[:, None], 0).max(axis=0)
        ceiling = jnp.where(self._below, inside[None], top).min(axis=1)
        v = v.at[:, 0].set((floor + ceiling) / 2 + (v[:, 0] - raw))
        total, residual = summary[NOISE] + v[-1], summary[NOISE] + (v[-1] - v[self.classes[-1]])
        rows = jnp.concatenate([jnp.stack([summary[MEAN], total, residual]), v[high] - v[low]])
        return Decomposition(
            self.variables,
            mean=rows[0, 0],
            total=rows[1, 0],
            residual=rows[2, 0],
            parts=(rows[3:, 0],),
            layout=layout,
            captions=Captions.plain(self.variables),
            method=method,
            measures={name: jnp.asarray(value, summary.dtype) for name, value in measures.items()},
            deviations=rows[:, 1:].T if summary.shape[-1] > 1 else None,
        )


@lru_cache(maxsize=64)
def _classes(variables: tuple[str, ...], graph: Graph) -> list[set[int]]:
    proofs, everything = from_graph(variables, graph), 2 ** len(variables)
    ties = nx.empty_graph(everything + 1)  # the extra node stands for knowing m itself
    for mask in range(everything):
        given = [name for i, name in enumerate(variables) if mask >> i & 1]
        if graph.mean is not None and set(graph.mean) <= graph.known(given):
            ties.add_edge(mask, everything)
        zeros = (i for i, name in enumerate(variables) if name not in given and proofs.is_zero(name, given))
        ties.add_edges_from((mask, mask | 1 << i) for i in zeros)
    return sorted(nx.connected_components(ties), key=min)


def lattice(variables: tuple[str, ...], graph: Graph, effort: Callable[[int], Any]) -> Lattice:
    """Each class is estimated through the subset in it that takes the least effort."""
    everything = 2 ** len(variables)
    empty, *others = _classes(variables, graph)
    between = [members for members in others if everything not in members]
    number = {mask: i for i, members in enumerate([empty, *between]) for mask in members}
    classes = tuple(number.get(mask, len(between) + 1) for mask in range(everything))
    return Lattice(variables, classes, tuple(min(sorted(members), key=effort) for members in between))
