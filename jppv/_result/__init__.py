"""The `Decomposition`, and its text, xarray and pandas forms."""

from .decomposition import Decomposition
from .derivative import Derivative, Sensitivities, elasticity
from .describe import EVERY_ORDER
from .layout import ZERO, Chain, Dense, Halved, Layout, Listed, all_columns, edges, term_labels
from .report import Rows, as_text, number, percent, symbol, with_error
from .values import Captions, Evidence, Step, Term
