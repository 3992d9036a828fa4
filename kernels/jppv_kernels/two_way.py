"""A balanced two-way layout of random effects.

The posterior splits into three independent parts: the rows' contrasts, the columns' contrasts, and the pair of mean
effects, of which the data see only the sum.
"""

import jax.numpy as jnp
from jax import Array

from .normal_hierarchy import level_term
from .ratios import posterior_variance


def two_way(
    rows: Array, columns: Array, precision: Array, row_sd: Array, column_sd: Array, means: tuple[Array, Array, Array]
) -> tuple[Array, ...]:
    """The predictive mean and explained variance, then T(row), T(row | column), T(column) and T(column | row).

    `precision` is that of one cell's mean. `means` are the data's: overall, in Y's row and in Y's column.
    """
    overall, in_row, in_column = means
    row_mean, column_mean, whole = row_sd**2 / rows, column_sd**2 / columns, rows * columns * precision
    row = posterior_variance(row_sd**2, columns * precision)
    column = posterior_variance(column_sd**2, rows * precision)
    both = posterior_variance(row_mean + column_mean, whole)
    row_contrast, column_contrast = (rows - 1) / rows * row, (columns - 1) / columns * column
    # A single row has no contrast, whatever mean is claimed for it.
    by_row = jnp.where(rows > 1, row * columns * (in_row - overall), 0)
    by_column = jnp.where(columns > 1, column * rows * (in_column - overall), 0)
    mean = both * whole * overall + precision * (by_row + by_column)
    row_alone = row_contrast + level_term(column_mean, row_mean, whole)
    column_alone = column_contrast + level_term(row_mean, column_mean, whole)
    return mean, row_contrast + column_contrast + both, row_alone, row, column_alone, column
