"""The columns that every subset's regression takes its own from, and their Gram matrix in each fold.

They are a constant, every element, what each vector makes with another variable, squares, and products of functions of
a few coordinates (`basis`). Unless a long vector has to be reduced to indices, they do not depend on the target.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import permutations
from operator import mul, or_
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from . import basis
from .arrays import each, held, matmul, namespace, summed
from .cholesky import inverse_root
from .estimate import BLOCKS

FOLDS = 4
_LEVELS = (0, 0.15, 0.28, 0.45, 0.7, 1)  # nested dictionaries, by their products' cost as a share of the greatest
_COORDINATES = 8  # beyond these, the longest vectors enter products through two indices each
_MOST_STORED = 2**24  # numbers in a dictionary that NumPy keeps whole


class Design(NamedTuple):
    """What shapes alone decide."""

    reduced: tuple[bool, ...]  # for each variable, whether indices stand for it
    owners: tuple[int, ...]  # each coordinate's variable, as a bit
    pairs: tuple[tuple[int, int], ...]  # a vector, and another variable
    squares: np.ndarray  # the elements whose squares are columns
    products: np.ndarray  # the rows of the table of factors that make up each product
    degree: int
    linear: int  # how many of the columns come before the squares
    needs: np.ndarray  # each column's variables, as a mask
    levels: np.ndarray  # of each column


@cache
def design_for(sizes: tuple[int, ...], subsets: tuple[int, ...], draws: int, rich: bool) -> Design:
    """For variables with these numbers of elements."""
    reduced = [False] * len(sizes)
    for i in np.argsort(sizes)[::-1]:
        reduced[i] = sizes[i] > 2 and sum(2 if r else size for r, size in zip(reduced, sizes)) > _COORDINATES
    elements = np.repeat(1 << np.arange(len(sizes)), sizes)
    squares = np.flatnonzero(np.repeat(reduced, sizes) & (2 * len(elements) <= min(draws // 8, 1000)))
    every = permutations(range(len(sizes)), 2)
    pairs = tuple((i, j) for i, j in every if sizes[i] > 2 and sizes[j] and (sizes[i] != sizes[j] or i < j))
    elements = np.append(elements, np.array([1 << i | 1 << j for i, j in pairs], int))
    owners = tuple(1 << i for i, size in enumerate(sizes) for _ in range(2 if reduced[i] else size))
    products = basis.products(owners, subsets, min(draws // 12, 640 if rich else 120), 48 if rich else 9)
    degree = max((degree for product in products for _, degree in product), default=1)
    rows = np.zeros((len(products), max(map(len, products), default=1)), int)
    for row, product in zip(rows, products):
        row[: len(product)] = [1 + at * degree + power - 1 for at, power in product]

    needs = np.array([0, *elements, *elements[squares], *(reduce(or_, (owners[at] for at, _ in p)) for p in products)])
    costs = np.array([*map(basis.cost, products)])
    costs = costs / costs.max(initial=1)
    costs = np.concatenate([np.zeros(1 + len(elements)), np.full(len(squares), _LEVELS[2]), costs])
    levels = np.unique(np.searchsorted(_LEVELS if rich else _LEVELS[2::3], costs), return_inverse=True)[1]
    return Design(tuple(reduced), owners, pairs, squares, rows, degree, 1 + len(elements), needs, levels)


def ridged(gram: Any, extra: Any = 0, linear: Any = False) -> Any:
    """Positive definite, whatever columns repeat or vanish.

    `linear` columns get only what rounding needs: a date as a predictor leaves all that matters in 1e-10 of a variance.
    """
    xp, eps, size = namespace(gram), float(np.finfo(gram.dtype).eps), gram.shape[-1]
    share = xp.where(linear, min(30 * eps * size**0.5, eps**0.6), eps**0.6).astype(gram.dtype)
    added = share * (xp.diagonal(gram, axis1=-2, axis2=-1) + 1e-3) + extra
    return gram + added[..., None] * xp.eye(size, dtype=gram.dtype)[(None,) * (gram.ndim - 2)]


def least_squares(gram: Any, moments: Float[Any, "targets columns"]) -> Any:
    """The coefficients of linear columns."""
    white = inverse_root(ridged(gram, 0, True))
    return matmul(matmul(moments, white.T), white)


def in_pieces(x: Any, pieces: int = BLOCKS // FOLDS) -> Any:
    """The last axis cut into folds and their pieces, which go first."""
    cut = x.reshape(*x.shape[:-1], FOLDS, pieces, x.shape[-1] // FOLDS // pieces)
    return namespace(x).moveaxis(cut, (-3, -2), (0, 1))


def by_fold(fn: Callable[[Any], Any], pieces: Any) -> Any:
    """The sum of `fn` over each fold's pieces."""
    return each(partial(summed, fn), pieces)


class Dictionary(NamedTuple):
    """Its columns are `stored`, and then the `products` of the `factors`."""

    stored: Float[Any, "FOLDS pieces columns n"]
    factors: Any  # likewise, or None
    products: np.ndarray
    gram: Float[Any, "FOLDS columns columns"]
    kept: np.ndarray  # which of the design's columns these are
    ranks: Float[Any, "coordinates draws"]

    def _columns(self, piece: tuple[Any, Any]) -> Any:
        if piece[1] is None:
            return piece[0]
        # Made anew on each pass, a piece at a time: that costs less than reading the whole of it from memory.
        return namespace(piece).concatenate([piece[0], reduce(mul, (piece[1][rows] for rows in self.products.T))])

    def moments(self, weighted: Float[Any, "targets draws"]) -> Float[Any, "FOLDS targets columns"]:
        """The inner products with the columns."""
        pieces = (self[:2], in_pieces(weighted, self.stored.shape[1]))
        return by_fold(lambda x: matmul(x[1], self._columns(x[0]).T), pieces)

    def fitted(self, coefficients: Float[Any, "FOLDS fits columns"]) -> Float[Any, "fits draws"]:
        """At each fold's draws, by that fold's coefficients."""
        if self.factors is None:
            whole = np.empty((coefficients.shape[1], FOLDS, self.stored.shape[-1]), coefficients.dtype)
            np.matmul(coefficients, self.stored[:, 0], out=whole.swapaxes(0, 1))
            return whole.reshape(len(whole), -1)
        found = each(lambda x: each(lambda piece: matmul(x[0], self._columns(piece)), x[1]), (coefficients, self[:2]))
        return namespace(found).moveaxis(found, 2, 0).reshape(found.shape[2], -1)

    def narrowed(self, wanted: np.ndarray) -> "Dictionary":
        """With only these of the columns."""
        kept, stored = np.flatnonzero(wanted), self.stored.shape[2]
        return self._replace(
            stored=self.stored[:, :, kept[kept < stored]],
            products=self.products[kept[kept >= stored] - stored],
            gram=self.gram[:, kept[:, None], kept],
            kept=kept,
        )


class Elements:
    """The columns that are no products, from variables shaped (size, draws)."""

    def __init__(self, design: Design, raw: Sequence[Any], weights: Float[Any, "draws"]) -> None:
        self.design, self.weights, xp = design, weights, namespace(raw, weights)
        self.variables = list(map(basis.standardise, raw))
        pairs = (basis.standardise(basis.paired(raw[i], raw[j]))[None] for i, j in design.pairs)
        self.linear = xp.concatenate([xp.ones_like(weights)[None], *self.variables, *pairs])
        self.columns = xp.concatenate([self.linear, basis.standardise(self.linear[1 + design.squares] ** 2)])
        self.gram = by_fold(lambda x: matmul(x[0] * x[1][None], x[0].T), (in_pieces(self.columns), in_pieces(weights)))

    def _coordinates(self, target: Any) -> Any:
        """Each element of a short variable. For a long one, its linear and its quadratic part in a fit on them all."""
        design, xp = self.design, namespace(self.columns)
        if not any(design.reduced):
            return xp.concatenate(self.variables)
        coefficients = held(least_squares(self.gram.sum(0), matmul(self.columns, self.weights * target)[None])[0])
        owners, found = np.repeat(np.arange(len(self.variables)), [len(x) for x in self.variables]), []
        for i, x in enumerate(self.variables):
            parts = (1 + np.flatnonzero(owners == i), design.linear + np.flatnonzero(owners[design.squares] == i))
            indices = (matmul(coefficients[rows], self.columns[rows]) for rows in parts)
            found.append(xp.stack(list(indices)) if design.reduced[i] else x)
        return basis.standardise(xp.concatenate(found))

    def dictionary(self, target: Any = None) -> Dictionary:
        """With the products. The target is needed only if the design reduces a variable."""
        design, xp, plain = self.design, namespace(self.columns), len(self.columns)
        ranks, factors = each(partial(basis.factors, degree=design.degree), self._coordinates(target))
        factors = xp.concatenate([self.columns[:1], factors.reshape(-1, len(self.weights))])
        every = np.arange(len(design.needs))
        found = Dictionary(in_pieces(self.columns), in_pieces(factors), design.products, None, every, ranks)
        if xp is np and len(every) * len(self.weights) <= _MOST_STORED:
            return self._whole(found, factors)

        def with_products(piece: tuple[Any, Any]) -> Any:
            columns = found._columns(piece[0])
            return matmul(columns[plain:] * piece[1][None], columns.T)

        # The elements' own part stands apart, so that predictions which differ only in their products can share it.
        lower = by_fold(with_products, (found[:2], in_pieces(self.weights)))
        return found._replace(gram=xp.block([[self.gram, lower[..., :plain].mT], [lower]]))

    def _whole(self, dictionary: Dictionary, factors: np.ndarray) -> Dictionary:
        """With the products stored too."""
        whole = np.empty((len(dictionary.kept), len(self.weights)), factors.dtype)
        whole[: len(self.columns)] = self.columns
        for row, product in zip(whole[len(self.columns) :], self.design.products):
            row[:] = reduce(mul, (factors[at] for at in product if at))

        def gram(piece: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            return (scaled := piece[0] * np.sqrt(piece[1])) @ scaled.T  # which NumPy sees to be symmetric

        grams = by_fold(gram, (in_pieces(whole, 4), in_pieces(self.weights, 4)))
        return dictionary._replace(stored=in_pieces(whole, 1), factors=None, gram=grams)
