"""Nested inputs, addressed by dotted names such as "level_sd.mu" and "tau_prior.scale"."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from . import priors


def _children(value: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]] | None:
    """A container's entries by name and the way to put them together again, or None for an array."""
    if hasattr(value, "dtype") or isinstance(value, int | float):
        return None
    if priors.is_distribution(value):
        return priors.parameters(value), lambda entries: priors.rebuild(value, entries)
    found, structure = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    if found and not found[0][0]:
        return None
    entries = {jax.tree_util.keystr(path, simple=True): child for path, child in found}
    return entries, lambda entries: jax.tree.unflatten(structure, entries.values())


def walk(name: str, value: Any, parent: Any = None) -> Iterator[tuple[str, Any, Any, bool]]:
    """Every node with its dotted name, its parent, and whether it is a leaf."""
    node = _children(value)
    yield name, value, parent, node is None
    for key, child in node[0].items() if node else ():
        yield from walk(f"{name}.{key}", child, value)


def change(name: str, value: Any, changes: Mapping[str, Any]) -> Any:
    """`value` with the named nodes replaced. A change inside a replaced node applies to the replacement."""
    value = changes.get(name, value)
    if not any(key.startswith(f"{name}.") for key in changes) or (node := _children(value)) is None:
        return value
    entries, join = node
    return join({key: change(f"{name}.{key}", child, changes) for key, child in entries.items()})
