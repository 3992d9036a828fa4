"""One order's terms along one swept input."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from . import _style
from ._select import IN_TURN, At, Order, Result, path, select

_MARKERS = "os^Dv<>"  # which with the dashes tell the lines apart in black and white
_DASHES = ("-", "--", "-.", ":")


def curves(
    result: Result,
    x: str | None = None,
    *,
    order: Order = None,
    share: bool = False,
    log: bool | None = None,
    at: At = None,
    ax: Axes | None = None,
) -> Axes:
    """The terms of an order and the residual, or their shares, against `x`: by default the first input that varies.

    Unless `log` says otherwise, the scale is logarithmic where a linear one would flatten a term.
    """
    d, (axis,), caption, _ = select(result, (x,), at)
    names, shades, values, errors = path(d, order, share=share)
    finite = np.where(np.isfinite(values), values, np.nan)
    # What cannot be told from zero should not stretch the scale.
    with np.errstate(invalid="ignore", divide="ignore"):
        rounding = 1e-14 * d.total + d.measures.get("error", 0) * d.explained()
        floor = np.where(np.isfinite(rounding), rounding / d.total if share else rounding, 0)
        sure = finite > np.fmax(errors, floor[:, None])
    typical = [np.median(column[kept]) for column, kept in zip(finite.T, sure.T) if kept.any()]
    log = bool(typical) and (finite[sure].max() > 15 * min(typical) if log is None else log)

    ax = _style.new_axes(ax, 4)
    axis.label(ax, "x")
    joined, few, handles = axis.numeric and not axis.scattered, len(values) <= 16, list[Line2D]()
    for i, (shade, marker, dashes) in enumerate(zip(shades, cycle(_MARKERS), cycle(_DASHES))):
        y, error = np.where((finite[:, i] > 0) | (not log), finite[:, i], np.nan), errors[:, i]
        places = axis.places + (0 if axis.numeric else 0.4 * (i / (len(names) - 1) - 0.5))
        look = {"linestyle": ("-" if i == len(names) - 1 else dashes) if joined else "", "linewidth": 2}
        look |= {"marker": marker if few or not joined else "", "markersize": 5 if len(values) < 200 else 2}
        handles += ax.plot(places, y, color=shade, rasterized=len(values) > 5000, **look)  # type: ignore[arg-type]
        if error.any() and joined and not few:
            ax.fill_between(places, y - error, y + error, color=shade, alpha=0.25, linewidth=0)
        elif error.any():
            ax.errorbar(places, y, error, fmt="none", ecolor=shade, capsize=2)
        if not np.isfinite(values[:, i]).all():
            names[i] += " (infinite or undefined where missing)"
        elif not sure[:, i].any() or (log and not sure[:, i].all()):
            names[i] += f" ({'near 0' if values[~sure[:, i], i].any() or error.any() else '0'} "
            names[i] += "in places)" if sure[:, i].any() else "throughout)"
    if log:
        ax.set(yscale="log", ylim=(finite[sure].min() / 1.6, finite[sure].max() * 1.6))
        _style.logarithmic(ax.yaxis, *ax.get_ylim(), share=share)
    else:
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_formatter(_style.ticks(share=share))
    ax.set_ylabel(_style.quantity(share=share, errors=errors.any()))
    ax.grid(axis="y", linewidth=0.4, alpha=0.5)
    _style.legend(ax, handles, names, IN_TURN if len(names) > 2 else None)
    _style.entitle(ax, caption)
    return ax
