"""New views of NumPy arrays, to hand to JAX.

While any trace holds JAX's conversion of an array, JAX reuses it for that array: in either precision, and whatever has
been written to the array since. It has never seen a new view.
"""

import sys
from copy import copy
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_DEPTH = 6  # references that are followed from a function
_LONGEST = 1000  # entries in a container that is searched


def is_library(module: str) -> bool:
    """Whether a module is installed code, and not the user's own."""
    package = module.partition(".")[0]
    installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", None)) and package != "__main__"
    return installed or package in sys.stdlib_module_names or package.startswith("jppv")


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def with_unshared_data(value: Any, path: tuple[int, ...] = ()) -> Any:
    """A function or object with a new view of each array that it refers to. What refers to none is not copied."""
    if isinstance(value, np.ndarray):
        return value.view()
    if len(path) > _DEPTH or id(value) in path or isinstance(value, type):
        return value

    def changed(entries: Any) -> dict[Any, Any]:
        found = ((key, old, with_unshared_data(old, (*path, id(value)))) for key, old in entries)
        return {key: new for key, old, new in found if new is not old}

    if isinstance(value, FunctionType) and not is_library((known := value.__globals__).get("__name__", "")):
        cells, named = value.__closure__ or (), changed((x, known[x]) for x in _names(value.__code__) if x in known)
        closed = changed((i, cell.cell_contents) for i, cell in enumerate(cells) if cell != CellType())
        defaults = changed(enumerate([value.__defaults__, value.__kwdefaults__]))
        if named or closed or defaults:
            cells = tuple(CellType(closed[i]) if i in closed else cell for i, cell in enumerate(cells))
            twin = FunctionType(value.__code__, known | named if named else known, closure=cells)
            twin.__defaults__ = defaults.get(0, value.__defaults__)
            twin.__kwdefaults__ = defaults.get(1, value.__kwdefaults__)
            twin.__dict__.update(vars(value))
            return twin
    elif isinstance(value, MethodType):
        if new := changed(enumerate([value.__func__, value.__self__])):
            return MethodType(new.get(0, value.__func__), new.get(1, value.__self__))
    elif type(value) is partial:
        if new := changed(enumerate([value.func, value.args, value.keywords])):
            return partial(new.get(0, value.func), *new.get(1, value.args), **new.get(2, value.keywords))
    elif isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) <= _LONGEST and (new := changed(entries)):
            if isinstance(value, dict):
                return copy(value) | new
            return getattr(value, "_make", type(value))(new.get(i, entry) for i, entry in enumerate(value))
    elif not is_library(module := type(value).__module__) or module in ("types", "numpyro.handlers"):
        attributes = getattr(value, "__dict__", {})
        if new := changed(attributes.items()):
            vars(value := copy(value)).update(new)
    return value
