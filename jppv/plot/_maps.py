"""Maps over two swept inputs: of one term, and of which term is the largest."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm, Normalize, to_rgb
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import NullFormatter

from jppv._base.names import Names, as_names
from jppv._result import percent, symbol
from . import _style
from ._select import IN_TURN, At, Axis, Order, Result, free_axes, path, select
from ._style import ERRORS, INK

_HATCH, _FAINT = "///", (0, 0, 0, 0.35)


def _edges(places: np.ndarray, side: Any) -> np.ndarray:
    """Of the cells around these places, halfway between them as the axis is scaled."""
    scale = side.get_transform()
    at = scale.transform(places)
    middles = (at[1:] + at[:-1]) / 2 if len(at) > 1 else at + 0.5
    outer = 2 * at[[0, -1]] - middles[[0, -1]] if len(at) > 1 else at + np.array([-0.5, 0.5])
    return scale.inverted().transform(np.concatenate([outer[:1], middles[: len(at) - 1], outer[1:]]))


def _paint(ax: Axes, axes: list[Axis], values: np.ndarray, **look: Any) -> Any:
    """A cell or a dot for each value."""
    for axis, side in zip(axes, "xy"):
        axis.label(ax, side)  # type: ignore[arg-type]
    if len(axes) == 1:
        ax.set_yticks([])
        return ax.pcolormesh(_edges(axes[0].places, ax.xaxis), [0, 1], values[None], rasterized=True, **look)
    x, y = axes
    if x.scattered:
        size = np.clip(12_000 / len(values), 2, 40)
        look |= {"edgecolors": _style.GREY, "linewidths": 0.2}
        return ax.scatter(x.places, y.places, size, values, rasterized=True, **look)
    return ax.pcolormesh(_edges(x.places, ax.xaxis), _edges(y.places, ax.yaxis), values.T, rasterized=True, **look)


def _mark(ax: Axes, axes: list[Axis], margin: np.ndarray) -> bool:
    """Hatch and outline where the margin is negative, and say whether it is anywhere."""
    if not (below := margin < 0).any():
        return False
    if len(axes) == 2 and axes[0].scattered:
        ax.scatter(axes[0].places[below], axes[1].places[below], 8, INK, marker="x", linewidths=0.4, rasterized=True)
        return True
    # Between labels, or a few values, or beside a gap, there is nothing to interpolate. Whole cells are hatched.
    gaps = np.isnan(margin).any() and margin.size < 10**4
    if gaps or not all(axis.numeric and len(axis.values) > 3 for axis in axes):
        edges = [_edges(axis.places, side) for axis, side in zip(axes, (ax.xaxis, ax.yaxis))] + [np.array([0, 1])]
        x, y, *_ = edges
        marked = np.argwhere(below.reshape(len(below), -1))
        cells = [Rectangle((x[i], y[j]), x[i + 1] - x[i], y[j + 1] - y[j]) for i, j in marked]
        ax.add_collection(PatchCollection(cells, hatch=_HATCH, facecolor="none", edgecolor=_FAINT, linewidth=0))
        return True
    places = [axis.places for axis in axes] if len(axes) == 2 else [axes[0].places, np.array([0.5])]
    # The outer values are repeated at the cells' far edges, so that the hatching reaches them.
    x, y = (np.insert(_edges(at, side)[[0, -1]], 1, at) for at, side in zip(places, (ax.xaxis, ax.yaxis)))
    field = np.ma.masked_invalid(np.pad(margin.reshape(len(x) - 2, -1), 1, mode="edge").T)
    hatching = ax.contourf(x, y, field, [2 * field.min(), 0], colors="none", hatches=[_HATCH])
    hatching.set(edgecolor=_FAINT, linewidth=0)
    if field.max() > 0:
        ax.contour(x, y, field, [0], colors=INK, linewidths=1.2)
    return True


def heatmap(
    result: Result,
    name: str | None = None,
    given: Names = (),
    *,
    x: str | None = None,
    y: str | None = None,
    share: bool = True,
    negligible: float | None = 0.01,
    at: At = None,
    ax: Axes | None = None,
) -> Axes:
    """T(`name` | `given`) over `x` and `y`: by default the first term and the first two inputs that vary.

    A contour and hatching mark where the term is surely below the share `negligible`, as `d.negligible` means it.
    """
    if negligible is not None and not 0 < negligible <= 1:
        raise ValueError(f"`negligible` is a fraction of the total in (0, 1], such as 0.01; got {negligible}.")
    d, axes, caption, _ = select(result, (x, y), at)
    name, given = name or d.captions.order[0], as_names(given)
    values, _ = _style.measured(d, lambda d: d.term(name, given), share=share)
    values = np.where(np.isfinite(values), values, np.nan)
    most = np.fmax.reduce(values, None)
    if most > 0 and most > 15 * np.nanmedian(values[values > 0]):
        norm: Normalize = LogNorm(max(values[values > 0].min(), 1e-6 * most), most, clip=True)
    else:
        norm = Normalize(0, most if most > 0 else 1)

    ax, shade = _style.new_axes(ax, 4, 5.4), np.array(to_rgb(_style.colours(d)[name]))
    shades = LinearSegmentedColormap.from_list(name, [(0, (1, 1, 1)), (0.7, tuple(shade)), (1, tuple(shade / 2))])
    cmap = shades.with_extremes(bad=_style.GREY)
    painted = _paint(ax, axes, np.maximum(values, norm.vmin or 0), cmap=cmap, norm=norm)
    bar = ax.figure.colorbar(painted, cax=ax.inset_axes((1.03, 0, 0.045, 1)), format=_style.ticks(share=share))
    bar.set_label(_style.quantity(share=share))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    notes = ["grey: infinite or undefined"] * bool(np.isnan(values).any())
    if negligible is not None:
        shares, errors = _style.measured(d, lambda d: d.term(name, given), share=True)
        if _mark(ax, axes, np.log(np.maximum((shares + errors) / negligible, 1e-3))):
            notes.append(f"{'crossed' if axes[0].scattered else 'hatched'}: under {100 * negligible:g}% of the total")
        if errors.any():
            notes.append(f"{ERRORS}: up to {percent(np.fmax.reduce(errors, None))} of the total")
    _style.entitle(ax, symbol(name, given), caption, *notes)
    return ax


def dominant(
    result: Result,
    *,
    x: str | None = None,
    y: str | None = None,
    order: Order = None,
    residual: bool = False,
    at: At = None,
    ax: Axes | None = None,
) -> Axes:
    """Which of an order's terms is the largest, over two swept inputs or along the only one.

    The residual competes only if `residual` says so. Hatching marks where the lead is within two standard errors.
    """
    d, axes, caption, _ = select(result, (x, y) if y or len(free_axes(result, at)) > 1 else (x,), at)
    names, shades, values, errors = path(d, order, share=False)
    count = len(names) - (not residual)
    values, errors = values[..., :count], errors[..., :count]
    ranked = np.argsort(-values, axis=-1, kind="stable")[..., :2]
    leading, leading_errors = (np.take_along_axis(array, ranked, -1) for array in (values, errors))
    winner = np.where((leading[..., 0] > 0) & ~np.isnan(values).any(axis=-1), ranked[..., 0], np.nan)

    ax = _style.new_axes(ax, 4 if len(axes) == 2 else 1.4 + 0.3 * count)
    _paint(ax, axes, winner, cmap=ListedColormap(shades[:count]), vmin=-0.5, vmax=count - 0.5)
    handles, labels = [Patch(color=shade) for shade in shades[:count]], names[:count]
    if np.isnan(winner).any():
        handles, labels = [*handles, Patch(fill=False)], [*labels, "all 0, or undefined"]
    # The sum of the two errors bounds that of their difference, however they are correlated.
    if count > 1 and errors.any() and _mark(ax, axes, leading[..., 0] - leading[..., 1] - leading_errors.sum(axis=-1)):
        handles, labels = [*handles, Patch(fill=False, hatch=_HATCH)], [*labels, "too close to call"]
    _style.legend(ax, handles, labels, IN_TURN if len(names) > 2 else None)
    _style.entitle(ax, "The largest term" + ("" if residual else ", residual aside"), caption)
    return ax
