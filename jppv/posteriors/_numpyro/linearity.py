"""Which latent sites are jointly Gaussian given the rest and the data, proven from the traced program.

They are if the log density is a polynomial of degree 2 in their coordinates. A bound on each array's degree is carried
through the program, as the set {1, ..., degree}, so that the union of two is the greater.
"""

import dataclasses
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jppv._protocol import priors
from jppv_kernels.pointwise import LAPACK, uses
from . import dataflow
from .density import Target
from .program import Program, Site
from .reading import abstract
from .visitor import Point, join, split

_ANY = 3  # the degree of what may be no quadratic
# Linear in all their floating-point operands together. An index or a flag that depends on a site has the degree `_ANY`.
_LINEAR = """add add_any broadcast_in_dim concatenate copy cumsum dynamic_slice dynamic_update_slice gather neg pad
    reduce_sum reduce_window_sum reshape rev scatter scatter-add select_n slice split squeeze stack sub tile transpose
    unstack"""
_KINKS = "abs ceil clamp floor max min rem round sign"
_COMPARISONS = ("ge", "gt", "le", "lt")  # which NumPyro makes of each site, with the bounds of its support
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")


class Collapse(NamedTuple):
    """A division of the latent sites, whose coordinates then follow one another in this order."""

    gaussian: tuple[Site, ...]
    rest: tuple[Site, ...]
    linear: tuple[str, ...]  # those of the variables' sites that are affine in the Gaussian ones
    width: int  # of the largest site
    factorises: bool  # whether the model does
    kinks: frozenset[Any]  # "some", if it has any in the other sites; and "many", if it has one for each of many rows

    @property
    def size(self) -> int:
        """The number of Gaussian coordinates."""
        return sum(site.size for site in self.gaussian)

    @property
    def dimension(self) -> int:
        """The number of the others."""
        return sum(site.size for site in self.rest)


class Conditional(NamedTuple):
    """What a run gives at some coordinates."""

    log_density: Array
    mean: Array
    variance: Array
    limits: Array
    values: dict[str, Array]  # of the variables' sites, flat


def at_sites(target: Target, coordinates: dict[str, Array]) -> Conditional:
    """With each latent site's coordinates apart."""
    names = [name for sites in target.program.members for name in sites]
    apart = dataclasses.replace(target.program, members=tuple(zip(names)))
    trace = Target(apart, target.inputs, target.n).trace(Point(jnp.zeros(0), coordinates))
    return Conditional(trace.log_density, trace.mean, trace.variance, trace.limits, dict(zip(names, trace.variables)))


def collapsed(target: Target, collapse: Collapse, rest: Array, gaussian: Array) -> tuple[Array, ...]:
    """The log density, Y's means and variances, and the elements of the `linear` sites."""
    found = at_sites(target, split(collapse.rest, rest) | split(collapse.gaussian, gaussian))
    return found.log_density, found.mean, found.variance, join([found.values[name] for name in collapse.linear])


def _literal(var: Any) -> Any:
    return np.asarray(var.val) if isinstance(var, Literal) else np.nan


def _degree(eqn: Any, degrees: list[int]) -> int:
    name, most = eqn.primitive.name, max(degrees)
    if name in _LINEAR.split() or (name == "convert_element_type" and eqn.outvars[0].aval.dtype.kind == "f"):
        return most
    if name in _PRODUCTS:
        return sum(degrees)
    if name in ("square", "integer_pow", "pow"):
        power = _literal(eqn.invars[1]) if name == "pow" else eqn.params.get("y", 2)
        return int(power) * most if power in (1, 2) else _ANY
    # Of a division or a solve, these operands must be constant.
    fixed = {"div": degrees[1:], "triangular_solve": degrees[:1], "custom_linear_solve": degrees[: -len(eqn.outvars)]}
    if name in fixed and not any(fixed[name]):
        return most
    # NumPyro checks that a real number is finite, as a polynomial is.
    endless = name in ("eq", "ne") and (eqn.invars[0] is eqn.invars[1] or np.isinf(_literal(eqn.invars[1])))
    return 0 if (endless or name == "is_finite") and most < _ANY else _ANY


def _rule(eqn: Any, operands: list[dataflow.Sources]) -> dataflow.Sources:
    degrees = list(map(len, operands))
    return frozenset(range(min(_degree(eqn, degrees), _ANY) if any(degrees) else 0))


def _kinks(eqn: Any, operands: list[dataflow.Sources]) -> dataflow.Sources:
    found, name = frozenset().union(*operands), eqn.primitive.name
    if found and (name in _KINKS.split() or name in _COMPARISONS) and eqn.outvars[0].aval.size > 4:
        return found | {"some", "many"}
    return found | {"some"} if found and name in _KINKS.split() else found


@lru_cache(maxsize=64)
def _collapse(program: Program, structure: Any, shapes: tuple[Any, ...], x64: bool) -> Collapse:
    sites = program.continuous()
    coordinates = [jax.ShapeDtypeStruct(site.coordinates, jnp.result_type(float)) for site in sites]

    def run(coordinates: list[Array], fields: dict[str, Any]) -> Conditional:
        return at_sites(Target(program, **fields), {site.name: x for site, x in zip(sites, coordinates)})

    with priors.lenient():
        closed, like = jax.make_jaxpr(run, return_shape=True)(coordinates, structure.unflatten(shapes))

    def degrees(chosen: set[str]) -> Any:
        found = dataflow.sources(closed.jaxpr, [frozenset(range(site.name in chosen)) for site in sites], rule=_rule)[0]
        return jax.tree.unflatten(jax.tree.structure(like), map(len, found))

    chosen = set[str]()
    # Jacobians are taken in forward mode, which a rule for reverse mode alone forbids.
    for site in () if uses(closed.jaxpr, {"custom_vjp_call"}) else sorted(sites, key=lambda site: -site.size):
        found = degrees(chosen | {site.name})
        if found.log_density <= 2 and max(found.mean, *found.values.values()) <= 1 and not any(found[2:4]):
            chosen.add(site.name)
    rest = [frozenset([] if site.name in chosen else [None]) for site in sites]
    return Collapse(
        tuple(site for site in sites if site.name in chosen),
        tuple(site for site in sites if site.name not in chosen),
        tuple(name for name, degree in degrees(chosen).values.items() if degree),
        max(prod(site.whole) for site in program.sites if site.name in program.needed),
        uses(closed.jaxpr, LAPACK),
        frozenset[Any]().union(*dataflow.sources(closed.jaxpr, rest, rule=_kinks)[0]) - {None},
    )


def collapse_of(target: Target) -> Collapse:
    """For a program whose latent sites are all continuous. The largest are the first to be tried as Gaussian."""
    shapes, structure = jax.tree.flatten(abstract({"inputs": target.inputs, "n": target.n}))
    return _collapse(target.program, structure, tuple(shapes), jax.enable_x64.value)
