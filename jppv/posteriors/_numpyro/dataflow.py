"""Which inputs of a traced program each of its outputs is computed from. It may list too many, and never too few."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

Sources = frozenset[Hashable]
Rule = Callable[[Any, list[Sources]], Sources]  # for an operation that holds no program to follow
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


def _union(eqn: Any, operands: list[Sources]) -> Sources:
    return frozenset().union(*operands)


def sources(
    jaxpr: Any, inputs: Sequence[Sources], named: Mapping[Any, Hashable] | None = None, rule: Rule = _union
) -> tuple[list[Sources], dict[Hashable, Sources]]:
    """For each output. A `named` variable stands for its own sources from there on, and those come back by name."""
    known, behind = dict(zip(jaxpr.invars, inputs)), {}

    def read(variables: Any) -> list[Sources]:
        return [frozenset() if isinstance(var, Literal) else known.get(var, frozenset()) for var in variables]

    for eqn in jaxpr.eqns:
        for var, used in zip(eqn.outvars, _through(eqn, read(eqn.invars), rule)):
            if named and var in named:
                behind[named[var]], used = used, frozenset([named[var]] if used else [])
            known[var] = used
    return read(jaxpr.outvars), behind


def _through(eqn: Any, operands: list[Sources], rule: Rule) -> list[Sources]:
    name, inner = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
    if name == "cond":
        return [
            operands[0].union(*each) for each in zip(*(sources(branch, operands[1:], rule=rule)[0] for branch in inner))
        ]
    if len(inner) == 1 and (len(inner[0].invars), len(inner[0].outvars)) == (len(operands), len(eqn.outvars)):
        if name in _CALLS:
            return sources(inner[0], operands, rule=rule)[0]
        if name == "scan":
            return _through_scan(eqn, inner[0], operands, rule)
    return [rule(eqn, operands)] * len(eqn.outvars)


def _through_scan(eqn: Any, body: Any, operands: list[Sources], rule: Rule) -> list[Sources]:
    """The carry is what has no axis for the steps: the first outputs, and the last of such inputs."""
    carried = sum(outer.aval.shape == own.aval.shape for outer, own in zip(eqn.outvars, body.outvars))
    end = sum(outer.aval.shape == own.aval.shape for outer, own in zip(eqn.invars, body.invars))
    while True:
        results = sources(body, operands, rule=rule)[0]
        carry = [before | after for before, after in zip(operands[end - carried : end], results)]
        if carry == operands[end - carried : end]:
            return carry + results[carried:]
        operands = operands[: end - carried] + carry + operands[end:]
