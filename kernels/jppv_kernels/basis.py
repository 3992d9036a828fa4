"""Functions of one coordinate, and which of their products a regression takes."""

from collections.abc import Iterator
from functools import cache
from math import prod
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from .ratios import average
from .whiten import matmul

Product = tuple[tuple[int, int], ...]  # pairs of a coordinate and the degree of its factor

_KNOTS = np.array([0, 0.002, 0.01, *np.linspace(0, 1, 25)[1:-1], 0.99, 0.998, 1])
_SCORES = np.array([NormalDist().inv_cdf(p) for p in _KNOTS.clip(1e-4, 1 - 1e-4)])
_ORDERS = (0.8, 1, 1.25, 1.25, 1)  # what a product of so many factors costs, beyond their degrees
_DEGREE = 28


def standardise(x: Float[Array, "... n"]) -> Array:
    """With mean 0 and variance 1, or all zeros. A regression is indifferent to both, so neither is differentiated."""
    x = x - stop_gradient(x[..., :1])
    x = x - stop_gradient(x.mean(axis=-1, keepdims=True))
    return average(x, stop_gradient(jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True))))


def paired(vector: Float[Array, "size n"], other: Float[Array, "any n"]) -> Float[Array, "n"]:
    """The inner product with a vector as long, or the element that a whole number picks, counting from 0 or from 1.

    Models often combine variables so, and no few products of coordinates come near either.
    """
    if len(other) == len(vector):
        return jnp.sum(vector * other, axis=0)
    index = stop_gradient(other[0])
    place = (index - (index.max() >= len(vector)).astype(index.dtype)).astype("int32")
    picked = jnp.take_along_axis(vector, place[None], axis=0, mode="clip")[0]
    return jnp.where(jnp.all(index % 1 == 0), picked, 0)


def legendre(u: Array, degree: int) -> list[Array]:
    """The Legendre polynomials on [-1, 1], from the first to this degree."""
    found = [jnp.ones_like(u), u]
    for k in range(1, degree):
        found.append(((2 * k + 1) * u * found[-1] - k * found[-2]) / (k + 1))
    return found[1:]


def factors(x: Float[Array, "n"], degree: int) -> tuple[Float[Array, "n"], Float[Array, "degree n"]]:
    """A standardised coordinate's rank in [0, 1], and orthonormal functions of it with the plainest first.

    The coordinate and its square reach into the tails, normal scores undo a long tail, and polynomials in the rank
    resolve the bulk whatever its distribution. A variable with L values gets L - 1 functions, and then zeros.
    """
    known = stop_gradient(x[:: -(-len(x) // (2**14 if degree > 12 else 2**10))])  # low degrees need only rough ranks
    knots = jnp.sort(known)[np.rint(_KNOTS * (len(known) - 1)).astype(int)]
    widths = jnp.maximum(jnp.diff(knots), 1e-30)
    ramps = jnp.clip((x[None] - knots[:-1, None]) / widths[:, None], 0, 1)
    rank, score = matmul(jnp.asarray(np.diff([_KNOTS, _SCORES]), x.dtype), ramps)
    score = jnp.where(jnp.mean(known**4) > 4.5, score + float(_SCORES[0]), 0)
    middle, spread = knots[len(knots) // 2], knots[-4] - knots[3]
    # A few wild draws must not get functions of their own, which other folds would then extrapolate.
    near = jnp.where(spread > 0, jnp.clip(x - middle, -3 * spread, 3 * spread), x)
    candidates = standardise(jnp.stack([near, score, score**2, near**2, *legendre(2 * rank - 1, degree)]))
    gram = stop_gradient(matmul(candidates, candidates.T)) / len(x)
    return rank, matmul(_orthonormaliser(gram, degree), candidates)


def _orthonormaliser(gram: Array, count: int) -> Array:
    """Gram-Schmidt in the given order, except that a candidate which adds little waits until the end."""
    floor = float(jnp.finfo(gram.dtype).eps) ** 0.5

    def step(left: Array, _: None) -> tuple[Array, Array]:
        novelty = jnp.sum(matmul(left, gram) * left, axis=1)
        pick = jnp.argmax(jnp.minimum(novelty, 0.01))
        unit = jnp.where(novelty[pick] > floor, left[pick] * jax.lax.rsqrt(novelty[pick]), 0)
        return left - jnp.outer(matmul(left, matmul(gram, unit)), unit), unit

    return jax.lax.scan(step, jnp.eye(len(gram), dtype=gram.dtype), length=count)[1]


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
