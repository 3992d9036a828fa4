"""What all plots share: colours, axes, legends, and names that stay plain text."""

import re
from collections.abc import Callable, Iterable, Sequence
from string import ascii_uppercase
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from jppv._result import Decomposition, with_error

_OKABE_ITO = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")  # for colour-blind readers
_PALETTE = (*_OKABE_ITO, "#332288", "#882255", "#999933", "#44AA99")  # then four of Paul Tol's
GREY, INK = "#B4B4B4", "#222222"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
ERRORS = "two standard errors"
PLUS_OR_MINUS = f"\n(\N{PLUS-MINUS SIGN} {ERRORS})"
WIDTH = 7.2  # inches: a journal's full page


def colours(d: Decomposition) -> dict[str, str]:
    """The colour that every plot gives each variable. They repeat after ten."""
    return {name: _PALETTE[i % len(_PALETTE)] for i, name in enumerate(d.variables)}


def new_axes(ax: Axes | None, height: float, width: float = WIDTH) -> Axes:
    """`ax`, or the axes of a new figure of this size."""
    if ax is None:
        from matplotlib import pyplot as plt

        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def wrapped(text: str, width: int) -> str:
    """Text in lines of about this width, broken after a space, an underscore or a dot."""
    lines = [""]
    for piece in re.findall(rf".{{1,{width}}}?(?:[ _-]+|\.(?=\D)|$)|.{{{width}}}", text):
        if lines[-1] and len(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


def letters(d: Decomposition, room: int) -> dict[str, str]:
    """The variables' names where each has at most `room` characters, and otherwise a letter for each."""
    fit = max(map(len, d.variables)) <= room or len(d.variables) > len(ascii_uppercase)
    return dict(zip(d.captions.order, d.captions.order if fit else ascii_uppercase))


def keyed(short: dict[str, str]) -> list[str]:
    """A legend's entries for these `letters`."""
    return [name if letter == name else f"{letter}: {name}" for name, letter in short.items()]


def entitle(ax: Axes, *lines: str) -> None:
    """A title of the lines that are not empty, wrapped to the axes' part of the figure."""
    figure, spec = ax.get_figure(root=True), ax.get_subplotspec()
    inches = figure.get_figwidth() / (spec.get_gridspec().ncols if spec else 1) if figure else WIDTH
    text = "\n".join(wrapped(line, int(10.5 * inches - 8)) for line in lines if line)
    ax.set_title(text, loc="left", fontsize="medium", **PLAIN)


def legend(ax: Axes, handles: Sequence[Artist], labels: Iterable[str], title: str | None = None) -> None:
    """A legend to the right of the axes."""
    entries = [wrapped(label, 22) for label in labels]
    box = ax.legend(
        handles, entries, title=title, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, alignment="left",
        fontsize="small", title_fontsize="small", borderaxespad=0,
    )  # fmt: skip
    for text in (*box.get_texts(), box.get_title()):
        text.set(**PLAIN)


def rows(ax: Axes, labels: Sequence[str]) -> None:
    """Name the rows at 0, 1, ..., from the top down."""
    ax.set_yticks(range(len(labels)), [wrapped(label, 26) for label in labels], **PLAIN)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def ticks(*, share: bool) -> FuncFormatter:
    """Tick labels as plain numbers, or as percentages."""
    return FuncFormatter(lambda x, _: f"{100 * x:g}%" if share else f"{x:g}")


def logarithmic(axis: Axis, low: float, high: float, *, share: bool = False) -> None:
    """Label a logarithmic axis in plain numbers, and between the decades too if it spans few."""
    axis.set_major_formatter(ticks(share=share))
    axis.set_minor_formatter(ticks(share=share) if high < 150 * low else NullFormatter())
    if high < 150 * low:
        axis.set_minor_locator(LogLocator(subs=(2, 5) if high > 4 * low else range(2, 10)))


def quantity(*, share: bool, errors: Any = False) -> str:
    """What an axis of terms is called."""
    return ("share of the predictive variance" if share else "variance") + PLUS_OR_MINUS * bool(errors)


def estimate(value: float, error: float, *, share: bool) -> str:
    """A number to write on a plot, with `error` as its plus or minus."""
    scale, unit = (100, "%") if share else (1, "")
    text = with_error(scale * value, scale * error, figures=3).replace(" +- ", "\N{PLUS-MINUS SIGN}")
    return text if text == "0" else text + unit


def measured(d: Decomposition, member: Callable[[Decomposition], Any], *, share: bool) -> tuple[np.ndarray, np.ndarray]:
    """A member or its share of the total, and twice its standard error."""

    def shown(d: Decomposition) -> np.ndarray:
        values, total = np.asarray(member(d)), np.where(d.total == 0, 1, d.total)
        return values / total[(..., *(None,) * (values.ndim - total.ndim))] if share else values

    with np.errstate(invalid="ignore"):
        return shown(d), 2 * d.stderr(shown)


def require_finite(values: np.ndarray) -> None:
    """Raise if there is nothing to draw."""
    if not np.isfinite(values).all():
        raise ValueError("A term here is infinite or undefined, so it cannot be drawn. Print the result instead.")
