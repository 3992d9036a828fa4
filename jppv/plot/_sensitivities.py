"""How much each term depends on each input."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jppv._result import Decomposition, Derivative, Sensitivities
from . import _style
from ._select import IN_TURN, At, Order, select, steps, take
from ._style import INK

_MOST = 16  # rows


def _of_function(found: Sensitivities, relative: bool) -> dict[str, tuple[Any, Any]]:
    if not hasattr(found.value, "ndim") or found.value.ndim or found.stderr is None:
        raise ValueError("Only an `of` that returns one number can be plotted. Or leave `of` out, for every term.")
    pairs = {}
    for name, tangent in found.items():
        shown = found.elasticity[name] if relative else tangent
        pairs[name] = shown[None], (found.stderr[name] * abs(shown / np.where(tangent == 0, 1, tangent)))[None]
    return pairs


def sensitivities(
    found: Sensitivities, *, order: Order = None, elasticity: bool = True, at: At = None, ax: Axes | None = None
) -> Axes:
    """What `jppv.sensitivity` found, as bars: for each input, the elasticity or the derivative of each term.

    A vector input has a row for each element. Of more than 16 rows, those with the longest bars are shown.
    """
    if not isinstance(found, Sensitivities):
        raise TypeError(f"Expected what jppv.sensitivity returns; got {found!r:.80}.")
    if isinstance(found.value, Decomposition):
        d, _, caption, index = select(found.value, (), at)
        _style.require_finite(d.total)
        order, names, shades = steps(d, order)

        def members(derivative: Derivative) -> np.ndarray:
            expansion = (derivative.elasticity if elasticity else derivative).expansion(order)
            return np.concatenate([take(expansion.terms, index), take(expansion.residual, index)[None]])

        pairs = {name: (members(x), x.stderr(members)) for name, x in found.items()}
    else:
        pairs, names, shades, caption = _of_function(found, elasticity), [""], [_style.GREY], ""
    labels = [f"{name}{list(i) or ''}" for name, (x, _) in pairs.items() for i in np.ndindex(*x.shape[1:])]
    values, errors = (np.hstack([x.reshape(len(names), -1) for x in arrays]).T for arrays in zip(*pairs.values()))
    values = np.where(np.isfinite(values), values, np.nan)
    kept = np.sort(np.argsort(-np.fmax.reduce(abs(values), axis=1), kind="stable")[:_MOST])

    ax = _style.new_axes(ax, max(1.3 + len(kept) * min(0.14 + 0.07 * len(names), 0.6), 1.5 + 0.3 * len(names)))
    height = 0.8 / len(names)
    for i, shade in enumerate(shades):
        rows = np.arange(len(kept)) - 0.4 + (i + 0.5) * height
        ax.barh(rows, values[kept, i], height, color=shade)
        if errors.any():
            ax.errorbar(values[kept, i], rows, xerr=2 * errors[kept, i], fmt="none", ecolor=INK, elinewidth=0.8)
    ax.axvline(0, color=INK, linewidth=0.8)
    ax.hlines(np.arange(len(kept) - 1) + 0.5, 0, 1, _style.GREY, transform=ax.get_yaxis_transform(), linewidth=0.4)
    measure = "elasticity: % change for 1% more of the input" if elasticity else "derivative"
    ax.set_xlabel(measure + (_style.PLUS_OR_MINUS if errors.any() else ""))
    _style.rows(ax, [labels[i] for i in kept])
    if len(names) > 1:
        _style.legend(ax, [Patch(color=shade) for shade in shades], names, IN_TURN if len(names) > 2 else None)
    _style.entitle(ax, f"The {_MOST} largest of {len(labels)} inputs" if len(labels) > _MOST else "", caption)
    return ax
