"""Functions of one coordinate, and which of their products a regression takes."""

from collections.abc import Iterator
from functools import cache
from math import prod
from statistics import NormalDist
from typing import Any

import numpy as np
from jaxtyping import Float

from .arrays import held, matmul, namespace, scan
from .ratios import average

Product = tuple[tuple[int, int], ...]  # pairs of a coordinate and the degree of its factor

_KNOTS = np.array([0, 0.002, 0.01, *np.linspace(0, 1, 25)[1:-1], 0.99, 0.998, 1])
_SCORES = np.array([NormalDist().inv_cdf(p) for p in _KNOTS.clip(1e-4, 1 - 1e-4)])
_ORDERS = (0.8, 1, 1.25, 1.25, 1)  # what a product of so many factors costs, beyond their degrees
_DEGREE = 28


def standardise(x: Float[Any, "... n"]) -> Any:
    """With mean 0 and variance 1, or all zeros. A regression is indifferent to both, so neither is differentiated."""
    xp, x = namespace(x), x - held(x[..., :1])
    x = x - held(x.mean(axis=-1, keepdims=True))
    return average(x, held(xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True))))


def paired(vector: Float[Any, "size n"], other: Float[Any, "any n"]) -> Float[Any, "n"]:
    """The inner product with a vector as long, or the element that a whole number picks, counting from 0 or from 1.

    Models often combine variables so, and no few products of coordinates come near either.
    """
    xp = namespace(vector, other)
    if len(other) == len(vector):
        return xp.sum(vector * other, axis=0)
    index = held(other[0])
    place = (index - (index.max() >= len(vector)).astype(index.dtype)).astype("int32")
    picked = xp.take_along_axis(vector, xp.clip(place, 0, len(vector) - 1)[None], axis=0)[0]
    return xp.where(xp.all(index % 1 == 0), picked, 0)


def legendre(u: Any, degree: int) -> list[Any]:
    """The Legendre polynomials on [-1, 1], from the first to this degree."""
    found: list[Any] = [1, u]
    for k in range(1, degree):
        found.append((2 * k + 1) / (k + 1) * u * found[-1] - k / (k + 1) * found[-2])
    return found[1:]


def factors(x: Float[Any, "n"], degree: int) -> tuple[Float[Any, "n"], Float[Any, "degree n"]]:
    """A standardised coordinate's rank in [0, 1], and orthonormal functions of it with the plainest first.

    The coordinate and its square reach into the tails, normal scores undo a long tail, and polynomials in the rank
    resolve the bulk whatever its distribution. A variable with L values gets L - 1 functions, and then zeros.
    """
    xp = namespace(x)
    known = held(x[:: -(-len(x) // (2**14 if degree > 12 else 2**10))])  # low degrees need only rough ranks
    knots = xp.sort(known)[np.rint(_KNOTS * (len(known) - 1)).astype(int)]
    widths = xp.maximum(xp.diff(knots), 1e-30)
    ramps = xp.clip((x[None] - knots[:-1, None]) / widths[:, None], 0, 1)
    rank, score = matmul(xp.asarray(np.diff([_KNOTS, _SCORES]), x.dtype), ramps)
    score = xp.where(xp.mean(known**4) > 4.5, score + float(_SCORES[0]), 0)
    middle, spread = knots[len(knots) // 2], knots[-4] - knots[3]
    # A few wild draws must not get functions of their own, which other folds would then extrapolate.
    near = xp.where(spread > 0, xp.clip(x - middle, -3 * spread, 3 * spread), x)
    candidates = standardise(xp.stack([near, score, score**2, near**2, *legendre(2 * rank - 1, degree)]))
    gram = held(matmul(candidates, candidates.T)) / len(x)
    return rank, matmul(_orthonormaliser(gram, degree), candidates)


def _orthonormaliser(gram: Any, count: int) -> Any:
    """Gram-Schmidt in the given order, except that a candidate which adds little waits until the end."""
    xp, floor = namespace(gram), float(np.finfo(gram.dtype).eps) ** 0.5

    def step(left: Any, _: Any) -> tuple[Any, Any]:
        novelty = xp.sum(matmul(left, gram) * left, axis=1)
        pick = xp.argmax(xp.minimum(novelty, 0.01))
        unit = xp.where(novelty[pick] > floor, left[pick] / xp.sqrt(novelty[pick]), 0)
        return left - xp.outer(matmul(left, matmul(gram, unit)), unit), unit

    return scan(step, xp.eye(len(gram), dtype=gram.dtype), np.arange(count))[1]


def cost(product: Product) -> float:
    """How intricate a product is. Those up to some cost form a hyperbolic cross."""
    return _ORDERS[len(product) - 1] * prod(degree + 1 for _, degree in product)


@cache
def products(owners: tuple[int, ...], subsets: tuple[int, ...], most: int, limit: int) -> tuple[Product, ...]:
    """The plainest products that lie within some subset: at most `most` of them, none costing more than `limit`.

    `owners` holds each coordinate's variable as a bit.
    """
    within = cache(lambda mask: any(mask & ~subset == 0 for subset in subsets))

    def extend(product: Product, mask: int, room: float) -> Iterator[Product]:
        for at in range(product[-1][0] + 1 if product else 0, len(owners)):
            if len(product) < len(_ORDERS) and within(mask | owners[at]):
                for degree in range(1, min(_DEGREE + 1, int(room))):
                    yield (longer := (*product, (at, degree)))
                    yield from extend(longer, mask | owners[at], room / (degree + 1))

    chosen: list[Product] = []
    for bound in range(2, limit + 1):
        found = [p for p in extend((), 0, bound / min(_ORDERS)) if cost(p) <= bound]
        if len(found) > most:
            break
        chosen = found
    return tuple(sorted(chosen, key=cost))
