"""Variables that stand for one or more sites."""

from collections.abc import Mapping
from typing import Any

from .._limits import TooLargeError
from .._names import as_names, distinct_names

Groups = tuple[tuple[str, tuple[str, ...]], ...]  # each variable's name, and its sites

MAX_VARIABLES = 10


def read_groups(variables: Any) -> Groups:
    """From site names, tuples of them, (name, sites) pairs, or a mapping from names to sites."""
    if isinstance(variables, set | frozenset):
        distinct_names("variables", variables)
    if isinstance(variables, Mapping):
        variables = [{name: sites} for name, sites in variables.items()]
    groups = []
    for entry in as_names(variables):
        if isinstance(entry, Mapping):
            groups += [(name, distinct_names("variables", sites)) for name, sites in entry.items()]
        elif isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], tuple | list):
            groups.append((entry[0], distinct_names("variables", entry[1])))
        else:
            sites = distinct_names("variables", entry)
            groups.append(("+".join(sites), sites))
    distinct_names("variables", [name for name, _ in groups])
    distinct_names("variables", [site for _, sites in groups for site in sites])
    if len(groups) > MAX_VARIABLES:
        raise TooLargeError(
            f"{len(groups)} variables have {2 ** len(groups):,} subsets to estimate; the limit is {MAX_VARIABLES} "
            'variables. Group some sites, as in variables=("mu", ("a", "b")).'
        )
    return tuple(groups)
