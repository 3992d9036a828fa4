"""Plots on matplotlib. Each takes a `Decomposition` or a sweep's Dataset, draws on `ax`, and returns it.

A variable keeps one colour throughout, and estimates show two standard errors. `at` maps the dimensions that a plot
does not show to the coordinates to hold them at. By default each is held at its middle, and the title says where.
"""

from ._curves import curves
from ._lattice import lattice
from ._maps import dominant, heatmap
from ._orderings import orderings
from ._overview import overview
from ._sensitivities import sensitivities
from ._shapley import shapley
from ._style import colours

__all__ = ["colours", "curves", "dominant", "heatmap", "lattice", "orderings", "overview", "sensitivities", "shapley"]
