"""The C-scope: every expansion that repeated use of the law of total variance can give."""

from collections.abc import Iterator
from itertools import combinations
from math import comb

from jppv._base.names import Names, distinct_names
from jppv._result import Step


def _orders(variables: tuple[str, ...]) -> Iterator[tuple[Step, ...]]:
    for size in range(1, len(variables) + 1):
        for block in combinations(variables, size):
            step = block[0] if size == 1 else block
            yield (step,)
            yield from ((step, *rest) for rest in _orders(tuple(v for v in variables if v not in block)))


class Scope(Iterator[tuple[Step, ...]]):
    """An iterator over orders. `size`, or `len` where Python allows, counts them all without listing any."""

    def __init__(self, variables: tuple[str, ...]) -> None:
        self._orders = _orders(variables)
        counts = [0]  # an order is a first block, alone or followed by an order of the rest
        for k in range(1, len(variables) + 1):
            counts.append(sum(comb(k, size) * (1 + counts[k - size]) for size in range(1, k + 1)))
        self.size = counts[-1]

    def __next__(self) -> tuple[Step, ...]:
        return next(self._orders)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.size


def scope(variables: Names) -> Scope:
    """Every order that `Decomposition.expansion` takes: any of the variables, in any blocks, in any sequence.

    >>> list(scope(("a", "b")))
    [('a',), ('a', 'b'), ('b',), ('b', 'a'), (('a', 'b'),)]
    >>> [scope(tuple("abcde"[:k])).size for k in range(1, 6)]
    [1, 5, 25, 149, 1081]
    """
    return Scope(distinct_names("variables", variables))
