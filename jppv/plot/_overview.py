"""The figure that suits a result's shape."""

import numpy as np
from matplotlib.figure import Figure

from jppv._base.names import Names, as_names, positions
from jppv._result import EVERY_ORDER
from ._curves import curves
from ._maps import dominant, heatmap
from ._orderings import orderings
from ._select import At, Result, free_axes, select
from ._shapley import shapley
from ._style import WIDTH

_PANELS = 5  # heat maps, or values of a second input that each get their own curves


def overview(
    result: Result, *, x: str | None = None, y: str | None = None, order: Names | None = None, at: At = None
) -> Figure:
    """A whole figure, chosen by how many inputs vary.

    With none, it is `orderings`, or past four variables `shapley`. With one, it is the `curves` of the shares, and so
    for each value of a second that has only a few. Otherwise it is a `heatmap` of each large term, and `dominant`.
    """
    from matplotlib import pyplot as plt

    if len(free := free_axes(result, at)) < 2 and not y:
        if free or x:
            ax = curves(result, x, order=order, share=True, at=at)
        elif order or len(select(result, (), at).d.variables) <= EVERY_ORDER:
            ax = orderings(result, order and [order], at=at)  # type: ignore[arg-type]
        else:
            ax = shapley(result, at=at)
        return ax.get_figure(root=True)  # type: ignore[return-value]

    d, axes, _, _ = select(result, (x, y), at)
    settled = x or y or len(axes[0].values) > _PANELS or axes[0].scattered
    across, down = axes if settled else sorted(axes, key=lambda axis: -len(axis.values))
    if len(down.values) <= _PANELS and not down.scattered:
        size = (WIDTH, 0.6 + max(2.1, 0.6 + 0.3 * len(d.variables)) * len(down.values))
        figure, panels = plt.subplots(len(down.values), figsize=size, layout="constrained", squeeze=False)
        spans = []
        for value, ax in zip(down.values, panels.flat):
            curves(result, across.name, order=order, share=True, at={**(at or {}), down.name: value}, ax=ax)
            ax.set_ylabel("share")
            spans.append(ax.get_ylim())
        if len({ax.get_yscale() for ax in panels.flat}) == 1:
            plt.setp(panels, ylim=(np.min(spans), np.max(spans)))
        return figure

    names = as_names(order or d.captions.order)
    positions(d.variables, names)
    peaks = np.array([np.fmax.reduce(d.share(name, names[:i]), None) for i, name in enumerate(names)])
    largest = [i for i in np.sort(np.argsort(-peaks)[:_PANELS]) if peaks[i] > 0] or [0]
    count = len(largest) + (len(names) > 1)
    rows, columns = -(-count // 2), min(count, 2)
    figure = plt.figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
    common = {"x": across.name, "y": down.name, "at": at}
    for panel, i in enumerate(largest, 1):
        heatmap(result, names[i], names[:i], ax=figure.add_subplot(rows, columns, panel), **common)  # type: ignore[arg-type]
    if len(names) > 1:
        dominant(result, order=names, ax=figure.add_subplot(rows, columns, count), **common)  # type: ignore[arg-type]
    return figure
