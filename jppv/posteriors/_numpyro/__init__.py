"""Reading a NumPyro program."""

from .agreement import agreeing
from .arguments import data_inputs, settle, stored
from .checks import is_suitable, require_suitable
from .density import Target, Trace, recentred
from .flow import compiled, repeat
from .labelled import matched, plate_labels, prediction_labels
from .linearity import Collapse, collapse_of, collapsed
from .program import FIT, NEW, Program, Request, Role, Site, places
from .reading import read_program
from .starts import candidates
from .visitor import Point, join, split
