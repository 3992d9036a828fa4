"""Reading a NumPyro program."""

from .checks import require_suitable
from .density import Point, Target, Trace, candidates, join, recentred
from .families import get_sites, placeholder
from .flow import compiled, repeat
from .program import Program, Role, Site
from .reading import read_program
