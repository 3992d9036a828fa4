"""The NumPy arrays that a user's function refers to.

While any trace holds JAX's conversion of an array, JAX reuses it for that array: in either precision, and whatever has
been written to the array since. It has never seen a new view, which to all other code is the same data.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from operator import is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

_MOST = 20_000  # objects that are searched, the nearest first


def is_library(module: str) -> bool:
    """Whether a module is installed code, and not the user's own."""
    package = module.partition(".")[0]
    installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", None)) and package != "__main__"
    return installed or package in sys.stdlib_module_names or package in ("jppv", "jppv_kernels")


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _references(x: Any) -> Iterator[tuple[Any, Callable[[Any], None] | None]]:
    """What an object refers to, each with the way to put something else in its place, if there is one."""
    if isinstance(x, dict | list):
        base: Any = dict if isinstance(x, dict) else list
        yield from ((value, partial(base.__setitem__, x, at)) for at, value in getattr(base, "items", enumerate)(x))
    elif isinstance(x, FunctionType):
        known = {} if is_library(x.__globals__.get("__name__", "")) else x.__globals__
        yield from ((known[name], partial(known.__setitem__, name)) for name in known and _names(x.__code__) & {*known})
        yield from ((getattr(x, name), partial(setattr, x, name)) for name in ("__defaults__", "__kwdefaults__"))
        yield from ((cell, None) for cell in x.__closure__ or ())
    elif isinstance(x, CellType):
        yield from ((value, partial(setattr, x, "cell_contents")) for value in gc.get_referents(x))
    elif isinstance(x, type | ModuleType):
        own = {} if is_library(getattr(x, "__module__", None) or x.__name__) else vars(x)
        yield from ((value, partial(setattr, x, name)) for name, value in own.items() if name != "__builtins__")
        yield from ((base, None) for base in getattr(x, "__bases__", ()))
    elif type(x) is partial:
        yield x.args, lambda args: x.__setstate__((x.func, args, x.keywords, vars(x)))  # type: ignore[attr-defined]
        yield from ((x.func, None), (x.keywords, None))
    else:
        slots = (slot for slot in vars(type(x)).values() if isinstance(slot, MemberDescriptorType))
        for slot in slots if hasattr(type(x), "__slots__") else ():
            with suppress(AttributeError):  # which is empty
                yield slot.__get__(x), partial(slot.__set__, x)
        yield vars(x) if type(x).__dictoffset__ else None, None
        yield from ((value, None) for value in gc.get_referents(x) if not type(x).__module__.startswith("jax"))


def _renewed(value: Any, views: dict[int, np.ndarray]) -> Any:
    if type(value) is np.ndarray:
        return views.setdefault(id(value), value.view())
    if type(value) is tuple or (type(value).__base__ is tuple and hasattr(value, "_make")):
        entries = [_renewed(entry, views) for entry in value]
        return value if all(map(is_, entries, value)) else tuple.__new__(type(value), entries)
    return value


@contextmanager
def with_new_views(root: Any) -> Iterator[None]:
    """Within this, a new view stands in for each array that can be reached from `root`. No other object is copied."""
    waiting, seen, views = [root], set(), dict[int, np.ndarray]()
    with ExitStack() as undo:
        for x in islice(waiting, _MOST):
            for value, put in list(islice(_references(x), _MOST)):
                if put and (new := _renewed(value, views)) is not value:
                    put(new)
                    undo.callback(put, value)
                if id(value) not in seen and not isinstance(value, str | int | float | None | np.ndarray):
                    seen.add(id(value))
                    waiting.append(value)
        yield
