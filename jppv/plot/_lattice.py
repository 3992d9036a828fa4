"""The lattice of subsets, whose edges are the terms."""

from itertools import combinations
from math import comb
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from jppv._base.limits import TooLargeError
from jppv._result import Term
from jppv._structure.proofs import Structure
from . import _style
from ._select import At, Result, select
from ._style import INK, PLAIN

_MOST = 7  # variables
_NUMBERED = 3  # variables, up to which each edge has room for its value
_NODE = {"boxstyle": "round", "fc": "white", "ec": INK, "lw": 0.6}
_VALUE = {"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none"}
_ARROW: Any = {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=0.2", "mutation_scale": 9, "lw": 0.7, "color": INK}


def _bounds(structure: Structure, zero: set[Term]) -> list[tuple[Term, Term]]:
    """The implications that no others add up to. In a large lattice, only those that say more than a zero does."""
    import networkx as nx

    pairs = nx.transitive_reduction(nx.DiGraph(structure.implications())).edges
    return sorted(pair for pair in pairs if len(structure.variables) <= _NUMBERED or pair[1] not in zero)


def lattice(
    result: Result, structure: Structure | None = None, *, share: bool = False, at: At = None, ax: Axes | None = None
) -> Axes:
    """Every term as an edge from those given to those then known. An order is a path from left to right.

    An edge's width goes as the root of its term, and zeros are dotted. With `jppv.structure(model)`, an arrow leads
    from each term to those that it bounds from above, and which are therefore small if it is.
    """
    d, _, caption, _ = select(result, (), at)
    if (k := len(d.variables)) > _MOST:
        raise TooLargeError(f"The lattice of {k} variables is too dense to draw; the limit is {_MOST}. Plot shapley.")
    if structure is not None and not (isinstance(structure, Structure) and structure.variables == d.variables):
        raise ValueError(f"`structure` must be jppv.structure(model), for the variables {d.variables}.")
    own, short = d.captions.order, _style.letters(d, 9 if k <= _NUMBERED else 1)
    levels = ((size, *pair) for size in range(k + 1) for pair in enumerate(combinations(own, size)))
    nodes = {frozenset(subset): np.array([size, (rank + 0.5) / comb(k, size)]) for size, rank, subset in levels}
    edges = ((name, known) for known in nodes for name in own if name not in known)
    terms = [Term(name, tuple(v for v in d.variables if v in known)) for name, known in edges]
    values, errors = _style.measured(d, lambda d: np.array([d.term(*term) for term in terms]), share=share)
    _style.require_finite(values)
    ends = np.array([(nodes[frozenset(term.given)], nodes[frozenset((*term.given, term.name))]) for term in terms])
    # Edges cross at their middles, so each variable's labels and arrows sit elsewhere along its own.
    along = np.array([0.5 + 0.54 * ((own.index(term.name) + 0.5) / k - 0.5) for term in terms])[:, None]
    anchors = dict(zip(terms, ends[:, 0] + along * (ends[:, 1] - ends[:, 0])))

    ax = _style.new_axes(ax, max(3.4, 1.2 + 0.3 * comb(k, k // 2), 1.3 * min(k, 4)), _style.WIDTH + 0.7 * max(k - 4, 0))
    shade, zero = _style.colours(d), (values == 0) & (errors == 0)
    unsure = ~zero & (values <= errors)
    widths = np.where(zero, 0.9, 0.8 + (8 if k <= 4 else 4) * np.sqrt(values / (values.max() or 1)))
    dashes = np.select([zero, unsure], [":", "--"], "-")
    shades = [shade[term.name] for term in terms]
    ax.add_collection(LineCollection(list(ends), colors=shades, linewidths=widths, linestyles=list(dashes), alpha=0.85))
    box: dict[str, Any] = {"ha": "center", "va": "center", "size": "small" if k <= 4 else "x-small", **PLAIN}
    for known, place in nodes.items():
        text = ("\n" if max(map(len, short.values())) > 1 else "").join(short[name] for name in own if name in known)
        ax.text(place[0], place[1], text or "none", bbox=_NODE, **box)
    for term, value, error in zip(terms, values, errors) if k <= _NUMBERED else ():
        text = _style.estimate(value, error, share=share).replace("\N{PLUS-MINUS SIGN}", "\n\N{PLUS-MINUS SIGN}")
        ax.text(anchors[term][0], anchors[term][1], text, bbox=_VALUE, **box)

    handles, labels = [Line2D([], [], color=shade[name], linewidth=3) for name in own], _style.keyed(short)
    bounds = _bounds(structure, {term for term, z in zip(terms, zero) if z}) if structure else []
    for above, below in bounds:
        gap = 9 if k <= _NUMBERED else 0
        ax.add_patch(FancyArrowPatch(anchors[above], anchors[below], shrinkA=gap, shrinkB=gap, zorder=2.5, **_ARROW))
    for present, label, key in [
        (zero.any(), "exactly 0", {"linestyle": ":"}),
        (unsure.any(), f"within {_style.ERRORS} of 0", {"linestyle": "--"}),
        (bounds, "is at least", {"marker": ">", "markersize": 4}),
    ]:
        if present:
            handles, labels = [*handles, Line2D([], [], color=INK, linewidth=0.9, **key)], [*labels, label]  # type: ignore[arg-type]
    ax.set(xlim=(-0.25, k + 0.25), ylim=(1, 0), xticks=range(k + 1), yticks=[], xlabel="variables known")
    ax.spines["left"].set_visible(False)
    _style.legend(ax, handles, labels, "learning")
    note = _style.PLUS_OR_MINUS.strip() if k <= _NUMBERED and errors.any() else ""
    _style.entitle(ax, f"Every term; the widest is {_style.estimate(values.max(), 0, share=share)}", note, caption)
    return ax
