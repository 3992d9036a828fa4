"""Reports of sentences and tables, as plain text or as HTML."""

from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np


class Rows(NamedTuple):
    """A table with its header first. The first `text` columns align to the left, and the rest to the right."""

    cells: Sequence[Sequence[str]]
    text: int


Section = Sequence[str | Rows]


def number(value: Any, figures: int = 4) -> str:
    """So many significant figures, and a bare 0 for an exact zero."""
    if value == 0:
        return "0"
    return f"{value:,.0f}" if 10 ** (figures - 1) - 0.05 <= abs(value) < 1e9 else f"{value:#.{figures}g}"


def with_error(value: Any, error: Any, figures: int = 4) -> str:
    """An estimate to the digits that its standard error allows, and that error. An exact value is a `number`."""
    if not 0 < error < np.inf or error < 1e-9 * abs(value):
        return number(value, figures)
    places = 1 - int(np.floor(np.log10(error)))
    if not -6 < places < 7:
        return f"{number(value, figures)} +- {error:.1e}"
    return " +- ".join(f"{round(float(x), places):,.{max(places, 0)}f}" for x in (value, error))


def percent(share: Any) -> str:
    """A share, which shows as 0 only if it is 0."""
    if np.isnan(share):
        return "-"
    return "0" if share == 0 else "<0.01%" if share < 1e-4 else f"{share:.2%}" if share < 0.01 else f"{share:.1%}"


def symbol(name: str, given: Sequence[str]) -> str:
    """A term as it is written."""
    return f"T({name} | {', '.join(given)})" if given else f"T({name})"


def _aligned(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows.cells)]
    pads = [str.ljust if i < rows.text else str.rjust for i in range(len(widths))]
    padded = ((pad(cell, width) for pad, cell, width in zip(pads, row, widths)) for row in rows.cells)
    return "\n".join("  " + "  ".join(row).rstrip() for row in padded)


def as_text(sections: Sequence[Section]) -> str:
    """For a terminal."""
    return "\n\n".join("\n".join(x if isinstance(x, str) else _aligned(x) for x in part) for part in sections if part)


def _escaped(text: str) -> str:
    # A notebook's MathJax reads what stands between dollar signs, but not across elements.
    return escape(text).replace("+-", "&plusmn;").replace("$", "<span>&#36;</span>")


def _marked_up(rows: Rows) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        sides = ("left" if i < rows.text else "right" for i in range(len(row)))
        cells = (f'<{tag} style="text-align: {side}">{_escaped(cell)}</{tag}>' for side, cell in zip(sides, row))
        return f"<tr>{''.join(cells)}</tr>"

    header, body = line(rows.cells[0], "th"), "".join(line(row, "td") for row in rows.cells[1:])
    return f"<table><thead>{header}</thead><tbody>{body}</tbody></table>"


def as_html(sections: Sequence[Section]) -> str:
    """For a notebook."""
    parts = (f"<p>{_escaped(x)}</p>" if isinstance(x, str) else _marked_up(x) for part in sections for x in part)
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
