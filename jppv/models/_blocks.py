"""What the Gaussian models share: variables as blocks of a covariance, and the checks on that covariance."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np

from jppv._base.labels import index_of
from jppv._base.limits import require_listable, require_memory
from jppv._base.precision import is_float, is_traced

Sizes = Sequence[int] | Mapping[str, int] | int | None
MOST_ROUNDING = 0.01  # of the explained variance
ILL_CONDITIONED = (
    f"`covariance` is so nearly singular that its rounding moves a term by over {MOST_ROUNDING:.0%} of the explained "
    "variance, or else its entries overflow. Add a jitter to its diagonal, or give `LinearGaussian` its `scale_tril`."
)


def block_sizes(variables: tuple[str, ...], sizes: Sizes) -> tuple[int, ...]:
    """The length of each variable."""
    require_listable(len(variables), "Group related variables into vectors with `sizes`.")
    if isinstance(sizes, Mapping):
        listed: Any = [sizes.get(name, 1) for name in variables] if set(sizes) <= set(variables) else ()
    else:
        listed = [1] * len(variables) if sizes is None else np.atleast_1d(sizes)
    if len(listed) != len(variables) or not all(isinstance(size, int | np.integer) and size > 0 for size in listed):
        raise ValueError(f"`sizes` must give a positive whole number for each of {variables}; got {sizes!r}.")
    return tuple(map(int, listed))


def labelled_order(variables: tuple[str, ...], sizes: tuple[int, ...], labelled: Mapping[str, Any]) -> tuple[Any, str]:
    """The order in which labels are to stand, and whose it is; or None if these inputs have none on their last axes.

    It is that of the first input, unless the labels name the variables. One label more is then Y's.
    """
    indexes = ((name, index) for name, x in labelled.items() if (index := index_of(x, -1)) is not None)
    name, index = next(indexes, ("", None))
    if index is None:
        return None, ""
    if max(sizes) == 1 and index.is_unique and set(variables) <= set(index):
        return index.take([*index.get_indexer(variables), *np.flatnonzero(~index.isin(variables))]), f"`{name}`"
    for variable, end, size in zip(variables, accumulate(sizes), sizes):
        if variable in index and variable not in index[end - size : end]:
            raise ValueError(
                f"`{name}` has the label {variable!r} in another place than `variables` and `sizes` give it. Put the "
                "labels in the order of the variables."
            )
    return index, f"`{name}`"


def require_room(sizes: tuple[int, ...]) -> None:
    """Raise if the block kernel's projections cannot fit."""
    subsets = (2**j * sum(sizes[j:]) for j in range(len(sizes)))
    size = 8 * sum(sizes) * (3 * max(subsets) + 3 * 2 ** len(sizes))
    mend = "Merge some, or list the longest first."
    require_memory(size, f"Projecting on every subset of {len(sizes)} vectors", mend)


def slack(matrix: Any) -> float:
    """How far a correlation matrix may stray from symmetric and semi-definite: half the digits that it came with."""
    dtype = matrix.dtype if hasattr(matrix, "dtype") and is_float(matrix) else np.float64
    return float(jnp.finfo(dtype).eps) ** 0.5


def check_square(name: str, matrix: Any, size: int, why: str) -> None:
    """Raise unless the last two axes have this size."""
    if matrix.shape[-2:] != (size, size):
        raise ValueError(f"`{name}` must end in two axes of length {size} ({why}); got shape {matrix.shape}.")


def check_covariance(matrix: Any, allowed: float) -> None:
    """Raise, saying what is wrong, unless a concrete matrix is a covariance. See `is_covariance`."""
    if is_traced(matrix):
        return
    matrix = np.asarray(matrix, np.float64)
    variances = np.diagonal(matrix, axis1=-2, axis2=-1)
    if (variances < 0).any():
        raise ValueError(f"`covariance` is not positive semi-definite: it holds the variance {variances.min()}.")
    scale = 1 / np.sqrt(np.maximum(variances, 1e-150))
    correlation = matrix * scale[..., None] * scale[..., None, :]
    if (abs(correlation - correlation.mT) > allowed).any():
        raise ValueError("`covariance` is not symmetric. Pass the whole matrix, and not a triangle or a factor of it.")
    try:
        np.linalg.cholesky(correlation + allowed * np.eye(matrix.shape[-1]))
    except np.linalg.LinAlgError:
        raise ValueError(
            "`covariance` is not positive semi-definite: as correlations, its least eigenvalue is "
            f"{np.linalg.eigvalsh(correlation).min():.3g}. Check the entries, or pass them unrounded."
        ) from None
