"""The values that TOML's tables stand for: priors, and the axes of a grid."""

import inspect
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any

import numpy as np

from jppv._base.limits import require_memory
from jppv._base.names import unknown
from jppv._protocol.domains import as_numbers
from jppv._protocol.priors import is_distribution

_SPACINGS = {"linear": np.linspace, "log": np.geomspace}


def only(table: Any, where: str, known: Collection[str], required: Collection[str] = ()) -> None:
    """Raise unless a table has all the `required` keys, and none that is not `known`."""
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table of keys and values; got {table!r}.")
    for key in table:
        if key not in known:
            raise unknown(f"key in {where}:", key, known)
    if missing := [key for key in required if key not in table]:
        raise ValueError(f"Add {', '.join(map(repr, missing))} to {where}.")


def read_value(name: str, value: Any) -> Any:
    """An input. A table with a `family` is that NumPyro distribution."""
    if not isinstance(value, dict):
        return value
    entries = {key: read_value(f"{name}.{key}", entry) for key, entry in value.items()}
    if (family := entries.pop("family", None)) is None:
        for key in get_close_matches("family", entries, cutoff=0.8):
            raise unknown(f"key in {name}:", key, ["family"])
        return entries
    from numpyro import distributions

    if family == "ImproperUniform":  # flat on the positive numbers
        only(entries, f"{name} ({family})", [])
        return distributions.ImproperUniform(distributions.constraints.positive, (), ())
    if family not in (families := [name for name in distributions.__all__ if name[0].isupper()]):
        raise unknown(f"family for {name}:", family, families)
    arguments = inspect.signature(make := getattr(distributions, family)).parameters
    required = [key for key, argument in arguments.items() if argument.default is argument.empty]
    only(entries, f"{name} ({family})", [key for key in arguments if key != "validate_args"], required)
    numbers = {key: x if is_distribution(x) else as_numbers(f"{name}.{key}", x) for key, x in entries.items()}
    try:
        return make(**numbers)
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"`{name}` has a bad parameter for a {family}: {error}") from None


def read_axes(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each axis of [grid], by its dotted name."""
    for key, axis in table.items():
        name, where = prefix + key, f"[grid] {prefix}{key}"
        if not isinstance(axis, dict):
            yield name, [read_value(name, value) for value in axis] if isinstance(axis, list) else axis
        elif "labels" in axis:
            only(axis, where, ["labels"])
            yield name, read_value(name, axis["labels"])
        elif not axis.keys() & {"start", "stop", "points"}:  # TOML reads an unquoted dotted name as nested tables
            yield from read_axes(axis, f"{name}.")
        else:
            only(axis, where, ["start", "stop", "points", "spacing"], ["start", "stop", "points"])
            start, stop, points, spacing = axis["start"], axis["stop"], axis["points"], axis.get("spacing", "linear")
            if not isinstance(spacing, str) or spacing not in _SPACINGS:
                raise unknown(f"spacing for {where}:", spacing, _SPACINGS)
            if not isinstance(points, int) or points < 1 or not all(isinstance(x, int | float) for x in (start, stop)):
                raise ValueError(f"{where} needs numbers for `start` and `stop`, and a whole number of `points`.")
            if spacing == "log" and min(start, stop) <= 0:
                raise ValueError(f"{where} has log spacing, so `start` and `stop` must be positive.")
            require_memory(16 * points, where, "Use fewer points.")
            yield name, _SPACINGS[spacing](start, stop, points)  # type: ignore[operator]
