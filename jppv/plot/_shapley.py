"""Each variable's mean term, and how far the order can move it."""

import numpy as np
from matplotlib.axes import Axes

from jppv._result import Decomposition
from . import _style
from ._select import At, Result, select
from ._style import INK


def shapley(result: Result, *, share: bool = False, at: At = None, ax: Axes | None = None) -> Axes:
    """The Shapley effects, largest first, each on a band from the variable's least term to its greatest."""
    d, _, caption, _ = select(result, (), at)
    effects, errors = _style.measured(d, Decomposition.shapley, share=share)
    (least, greatest), _ = _style.measured(d, lambda d: np.stack(d.term_range()), share=share)
    _style.require_finite(greatest)
    ranked = np.argsort(-effects, kind="stable")
    names, rows = [d.variables[i] for i in ranked], np.arange(len(ranked))
    shades = list(map(_style.colours(d).__getitem__, names))

    ax = _style.new_axes(ax, 1.3 + 0.42 * len(names))
    ax.barh(rows, (greatest - least)[ranked], 0.5, least[ranked], color=shades, alpha=0.4)
    ax.scatter(effects[ranked], rows, 60, shades, edgecolors=INK, linewidths=0.6, zorder=3, clip_on=False)
    if errors.any():
        ax.errorbar(effects[ranked], rows, xerr=errors[ranked], fmt="none", ecolor=INK, capsize=4, zorder=2)
    for row, i in enumerate(ranked):
        text = _style.estimate(effects[i], errors[i], share=share)
        ax.text(1.02, row, text, transform=ax.get_yaxis_transform(), va="center", size="small", **_style.PLAIN)
    # Effects too small to tell from 0 on a linear scale get a logarithmic one.
    visible = effects[effects > np.maximum(errors, 1e-9 * effects.max())]
    if visible.size and visible.max() > 100 * visible.min():
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(visible.min())), linscale=0.5)
    ax.set_xlim(left=0)
    ax.xaxis.set_major_formatter(_style.ticks(share=share))
    ax.set_xlabel(_style.quantity(share=share, errors=errors.any()))
    _style.rows(ax, names)
    _style.entitle(ax, "Shapley effects (dots), and each term's range over all orders", caption)
    return ax
