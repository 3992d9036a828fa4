"""One order's terms and residual, as the plots of a sweep draw them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jppv._base.names import Names, as_names
from jppv._result import Decomposition
from ._style import GREY, colours, measured

Order = str | Iterable[Names] | None
IN_TURN = "each given\nthose above"


class Path(NamedTuple):
    """For each step and then the residual: its name and colour, and along the last axis its values and errors."""

    names: list[str]
    colours: list[str]
    values: np.ndarray
    errors: np.ndarray


def steps(d: Decomposition, order: Order) -> tuple[tuple[Any, ...], list[str], list[str]]:
    """An order, and the names and colours of its steps and the residual. A block has its first variable's colour."""
    order = d.expansion(order).order
    blocks = [as_names(step) for step in order]
    return order, [*map(" + ".join, blocks), "residual"], [*(colours(d)[block[0]] for block in blocks), GREY]


def path(d: Decomposition, order: Order, *, share: bool) -> Path:
    """The terms of an order, by default the model's own."""
    order, names, shades = steps(d, order)

    def terms(d: Decomposition) -> np.ndarray:
        expansion = d.expansion(order)
        return np.concatenate([expansion.terms, expansion.residual[..., None]], axis=-1)

    return Path(names, shades, *measured(d, terms, share=share))
