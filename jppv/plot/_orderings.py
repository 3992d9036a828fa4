"""A stacked bar for each order."""

from collections.abc import Iterable
from itertools import permutations
from math import factorial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jppv._base.names import as_names
from jppv._result import EVERY_ORDER, Decomposition, number, percent
from . import _style
from ._select import At, Order, Result, path, select
from ._style import GREY, INK, PLAIN

_STUB = 0.14  # the length that a long residual is cut to, over that of the terms


def _chosen(d: Decomposition) -> list[Any]:
    """Every order; or where those are too many, the model's own, and that with each variable moved first or last."""
    own = d.captions.order
    if len(own) <= EVERY_ORDER:
        return list(permutations(own))
    moved = [(name, *(other for other in own if other != name)) for name in own[:12]]
    return list(dict.fromkeys([*moved, *((*order[1:], order[0]) for order in moved)]))


def orderings(
    result: Result, orders: Iterable[Order] | None = None, *, share: bool = False, at: At = None, ax: Axes | None = None
) -> Axes:
    """Each order's terms, stacked from the outermost and written above the bar, with the model's own order on top.

    Past four variables it shows by default the orders that move one variable first or last. A residual that would
    dwarf the terms is cut short, with a break in its bar.
    """
    d, _, caption, _ = select(result, (), at)
    listed = [d.expansion(order).order for order in (_chosen(d) if orders is None else orders)]
    if not listed or not all(listed) or isinstance(orders, str):
        raise ValueError("`orders` must list one or more orders, such as [('a', 'b'), ('b', 'a')].")
    paths = [path(d, order, share=share) for order in listed]
    _style.require_finite(np.concatenate([p.values[:-1] for p in paths]))
    explained, total = max(p.values[:-1].sum() for p in paths), paths[0].values.sum()
    cut = explained > 0 and total > 2.5 * explained
    end = (1 + _STUB) * explained if cut else total if 0 < total < np.inf else 1

    k, short = len(d.variables), _style.letters(d, max(48 // len(d.variables) - 4, 2))
    words = [
        [
            f"{'+'.join(short[name] for name in as_names(step))} {_style.estimate(value, error, share=share)}"
            for step, value, error in zip(order, p.values, p.errors)
        ]
        for order, p in zip(listed, paths)
    ]
    lines = min(-(-max(len("".join(row)) + 3 * (len(row) - 1) for row in words) // 76), k)
    across = -(-k // lines)
    ax = _style.new_axes(ax, max(1.3 + len(listed) * (0.26 + 0.15 * lines), 1.4 + 0.3 * k))
    height = 0.19 / (0.26 + 0.15 * lines)
    for row, p in enumerate(paths):
        ends = np.minimum(np.cumsum(p.values), end)
        starts = np.append(0, ends[:-1])
        ax.barh(row, ends - starts, height, starts, color=p.colours, edgecolor="white", linewidth=0.5)
        if (uncertain := np.flatnonzero(p.errors[:-1])).size:
            # Staggered, so that the bars of a small term and its neighbour do not merge.
            offsets = height * 0.22 * (uncertain % 3 - 1)
            ax.errorbar(ends[uncertain], row + offsets, xerr=p.errors[uncertain], fmt="none", ecolor=INK, elinewidth=1)
        if cut:
            at_break = (1 + _STUB * np.array([0.4, 0.55])) * explained
            ax.plot(at_break, row + height * np.array([0.5, -0.5]), color="white", linewidth=3)
        text = "\n".join(" \N{RIGHTWARDS ARROW} ".join(words[row][i : i + across]) for i in range(0, k, across))
        ax.annotate(text, (0, row - height / 2), (0, 1), textcoords="offset points", va="bottom", size="small", **PLAIN)

    marks = np.asarray(MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(0, explained if cut else end))
    ax.set_xticks(marks[marks <= (explained if cut else end) * 1.001])
    ax.set(xlim=(0, end), ylim=(len(listed) - 1 + height, height / 2 - 1), yticks=[])
    ax.spines["left"].set_visible(False)
    ax.xaxis.set_major_formatter(_style.ticks(share=share))
    ax.set_xlabel(_style.quantity(share=share, errors=d.deviations is not None))
    shades = [*map(_style.colours(d).get, short), GREY]
    _style.legend(ax, [Patch(color=c) for c in shades], [*_style.keyed(short), "residual" + ", cut short" * bool(cut)])
    summary = f"Predictive variance {number(d.total)}"
    summary += f", of which {percent(d.residual / d.total)} is residual" if 0 < d.total < np.inf else ""
    some = f"{len(listed)} of {factorial(k):,} orders" if orders is None and k > EVERY_ORDER else ""
    _style.entitle(ax, summary, ", ".join(filter(None, [some, caption])))
    return ax
