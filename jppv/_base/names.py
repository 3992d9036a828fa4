"""Names that users type, and the errors when they are wrong."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

Names = str | Iterable[str]


def as_names(names: Names) -> tuple[str, ...]:
    """One bare name, or several, as a tuple."""
    if not isinstance(names, Iterable):
        raise ValueError(f"Expected a name or a list of names; got {names!r:.80}.")
    return (names,) if isinstance(names, str) else tuple(names)


def as_steps(order: str | Iterable[Names]) -> tuple[str | tuple[str, ...], ...]:
    """An order, as a tuple of names and blocks of names."""
    if isinstance(order, set | frozenset | dict):
        raise ValueError(f"`order` must be a sequence; a {type(order).__name__} does not state an order.")
    return (order,) if isinstance(order, str) else tuple(s if isinstance(s, str) else tuple(s) for s in order)


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a name that is not among `known`."""
    known = list(known)
    by_case = {choice.lower(): choice for choice in known}
    close = get_close_matches(str(name).lower(), by_case, n=1)
    hint = f" Did you mean {by_case[close[0]]!r}?" if close else ""
    listed = ", ".join(known[:30]) + (", ..." if len(known) > 30 else "")
    return ValueError(f"Unknown {kind} {name!r}.{hint} The choices are: {listed or 'none'}.")


def distinct_names(argument: str, names: Names) -> tuple[str, ...]:
    """The names of a model's variables, checked."""
    if isinstance(names, set | frozenset | dict):
        raise ValueError(f"`{argument}` must be a sequence, since its order matters; got a {type(names).__name__}.")
    found = as_names(names) if isinstance(names, Iterable) else (names,)
    if not found or not all(isinstance(name, str) and name for name in found):
        raise ValueError(f"`{argument}` must be one or more non-empty strings; got {found!r}.")
    if len(set(found)) < len(found):
        raise ValueError(f"`{argument}` names {max(found, key=found.count)!r} twice. Give each its own name.")
    return tuple(map(str, found))


def require_keys(argument: str, mapping: object, kind: str, names: Sequence[str]) -> None:
    """Raise unless a mapping has exactly these keys."""
    if not isinstance(mapping, Mapping):
        raise ValueError(f"`{argument}` must map each {kind} of {tuple(names)} to its value.")
    for name in mapping.keys() - set(names):
        raise unknown(f"{kind} in `{argument}`:", name, names)
    for name in set(names) - mapping.keys():
        raise ValueError(f"`{argument}` has no entry for the {kind} {name!r}. Add one.")


def position(variables: Sequence[str], name: str) -> int:
    """Where a variable stands."""
    if name not in variables:
        raise unknown("variable", name, variables)
    return variables.index(name)


def positions(variables: Sequence[str], names: Names) -> list[int]:
    """Where several different variables stand."""
    found = [position(variables, name) for name in as_names(names)]
    if len(set(found)) < len(found):
        raise ValueError(f"The variable {variables[max(found, key=found.count)]!r} appears twice. Name each once.")
    return found
