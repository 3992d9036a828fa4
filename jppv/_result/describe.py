"""What is said of a `Decomposition` and of its derivatives, when they are printed or shown in a notebook."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from .report import Rows, Section, number, percent, symbol, with_error
from .terms import Terms

EVERY_ORDER = 4  # up to this many variables, every order is printed
_POOR_FIT = 0.05
_CHECKS = (
    ("draws", np.min, "{:,.0f} draws"),
    ("ess", np.min, "effective size {:,.0f}"),
    ("r_hat", np.max, "R-hat {:.3f}"),
    ("divergences", np.max, "{:,.0f} divergences"),
    ("inner_autocorrelation", np.max, "inner autocorrelation {:.2f}"),
    ("lack_of_fit", np.max, "lack of fit {:.1%}"),
    ("pareto_k", np.max, "Pareto k {:.2f}"),
)


def describe(d: Terms) -> list[Section]:
    """The model's own order in plain words, then how much the order matters."""
    if d.total.size == 0:
        return [[f"An empty batch of decompositions, shaped {d.total.shape}."]]
    with np.errstate(invalid="ignore", divide="ignore"):
        sections = _batch(d) if d.total.ndim else [_headline(d), _own_order(d), _other_orders(d)]
        return [_on_the_prior(d), *sections, _order_matters(d), _method(d)]


def describe_derivatives(found: Mapping[str, Any]) -> list[Section]:
    """For the model's own order, each input's derivatives and elasticities."""
    d = next(iter(found.values())).value
    symbols = [term for _, term, _ in _own_terms(d)]

    def members(derivative: Any) -> np.ndarray:
        return np.concatenate([derivative.expansion().terms, [derivative.residual, derivative.total]])

    def table(derivatives: Mapping[str, Any]) -> Rows:
        rows = [("input", "at", *symbols, "total")]
        for name, derivative in derivatives.items():
            values, errors = members(derivative), derivative.stderr(members)
            for at in np.ndindex(*values.shape[1:]):
                cells = map(with_error, values[:, *at], errors[:, *at])
                rows.append((f"{name}{list(at) or ''}", f"{derivative.at[at]:.4g}", *cells))
        return Rows(rows, 1)

    values = "; ".join(f"{term} = {number(value)}" for _, term, value in _own_terms(d))
    return [
        _on_the_prior(d),
        [f"{values}; total = {number(d.total)}."],
        ["Derivatives: the change in each for a unit change in the input.", table(found)],
        ["Elasticities: the same in percent, for a change of 1%.", table({k: x.elasticity for k, x in found.items()})],
        _method(d),
    ]


def _on_the_prior(d: Terms) -> list[str]:
    said = "This is a prior predictive: the model has no observed site. If you meant to fit it, pass its data."
    return [said] if "prior_predictive" in d.measures else []


def _own_terms(d: Terms) -> list[tuple[str, str, np.ndarray]]:
    order, terms = d.captions.order, d.expansion().terms
    symbols = [symbol(name, order[:i] if i <= 3 else (order[0], "...", order[i - 1])) for i, name in enumerate(order)]
    return [*zip(d.captions.phrases, symbols, np.moveaxis(terms, -1, 0)), (d.captions.residual, "residual", d.residual)]


def _lead(d: Terms) -> str:
    return "Where the variance comes from" + (", taking the variables in turn:" if len(d.variables) > 1 else ":")


def _headline(d: Terms) -> Section:
    lower, upper = d.interval(0.95)
    mean, total = map(with_error, (d.mean, d.total), d.stderr(lambda d: (d.mean, d.total)))
    return [
        f"Predictive mean {mean}, variance {total} (sd {number(np.sqrt(d.total))}).",
        f"95% prediction interval, by normal theory: {number(lower)} to {number(upper)}.",
    ]


def _own_order(d: Terms) -> Section:
    errors = d.stderr(lambda d: [value for _, _, value in _own_terms(d)])
    terms = zip(_own_terms(d), errors)
    rows = [(phrase, term, with_error(x, error), percent(x / d.total)) for (phrase, term, x), error in terms]
    return [_lead(d), Rows([("source", "term", "variance", "share"), *rows], 2)]


def _other_orders(d: Terms) -> Section:
    names = d.captions.order
    if len(names) == 1:
        return []
    if len(names) <= EVERY_ORDER:
        every, errors = d.orderings(), d.stderr(lambda d: d.orderings().terms)
        rows = [
            (", ".join(order), *(with_error(terms[i], error[i]) for i in map(order.index, names)))
            for order, terms, error in zip(every.order, every.terms, errors)
            if order != names
        ]
        lead = "Each term is the variance that learning a variable removes, once those before it are known."
        return [lead, "In the other orders the same total splits as:", Rows([("order", *names), *rows], 1)]
    effects, errors, (least, greatest) = d.shapley(), d.stderr(Terms.shapley), d.term_range()
    shares, ranked = map(percent, effects / d.total), np.argsort(-effects, kind="stable")
    cells = list(zip(d.variables, map(with_error, effects, errors), shares, map(number, least), map(number, greatest)))
    rows = [cells[i] for i in ranked]
    lead = "A variable's term depends on which others come first. Over all orders (the mean is its Shapley effect):"
    return [lead, Rows([("variable", "mean", "share", "least", "greatest"), *rows], 1)]


def _batch(d: Terms) -> list[Section]:
    shape = d.total.shape
    over = ", ".join(f"{dim} ({size})" for dim, size in zip(d.dims, shape))
    headline = [f"{prod(shape):,} decompositions over {over}."]
    if empty := np.isnan(d.total).sum():
        headline.append(f"{empty:,} of them are NaN, and are left out below.")
    mean, total = (f"{number(np.fmin.reduce(x, None))} to {number(np.fmax.reduce(x, None))}" for x in (d.mean, d.total))
    headline.append(f"Predictive mean {mean}, variance {total}.")
    rows: list[tuple[str, ...]] = [("source", "term", "least share", "median", "greatest")]
    for phrase, term, values in _own_terms(d):
        shares = (values / d.total)[np.isfinite(d.total) & (d.total > 0)]
        rows.append((phrase, term, *map(percent, np.quantile(shares, [0, 0.5, 1]) if shares.size else [np.nan] * 3)))
    return [headline, [_lead(d), Rows(rows, 2)]]


def _order_matters(d: Terms) -> list[str]:
    if len(d.variables) == 1:
        return []
    least, greatest = d.term_range()
    with np.errstate(invalid="ignore", divide="ignore"):
        gaps = ((greatest - least) / d.total[..., None]).reshape(-1, len(d.variables))
    if not np.isfinite(gaps).all(axis=1).any():
        return []
    gaps = gaps[np.isfinite(gaps).all(axis=1)].max(axis=0)
    if gaps.max() < 1e-12:
        return ["The order makes no difference."]
    return [f"The order moves a term by up to {percent(gaps.max())} of the variance ({d.variables[gaps.argmax()]}'s)."]


def _method(d: Terms) -> list[str]:
    error = d.measures.get("error")
    bound = (
        ""
        if error is None or not error.any()
        else f"; estimated error at most {error.max():.0e} of the explained variance"
    )
    lines = [f"Method: {d.method}{bound}."]
    if d.deviations is not None:
        worst = np.sqrt(np.sum(d.deviations[..., 3:] ** 2, axis=-2)).max(axis=-1)
        # A sample of replicates may well explain nothing.
        whole, words = (d.explained(), "explained") if "draws" in d.measures else (d.total, "total")
        share = percent(np.fmax.reduce(worst / np.where(worst > 0, whole, 1), None))
        lines.append(f"Standard errors (+-) are at most {share} of the {words} variance.")
        if checks := [form.format(pick(d.measures[name])) for name, pick, form in _CHECKS if name in d.measures]:
            lines.append("; ".join(checks) + ".")
    if "own_variance" in d.measures and np.max(d.measures["lack_of_fit"]) > _POOR_FIT:
        at = np.unravel_index(np.argmax(d.measures["lack_of_fit"]), d.total.shape)
        lines.append(
            f"The regression may be incomplete, which the errors allow for. Of a residual of {number(d.residual[at])}, "
            f"only {number(d.measures['own_variance'][at])} is surely Y's own variance. If the variables fix Y's mean, "
            "give `mean` as a function of them; for every term, give the model to from_numpyro."
        )
    return lines
