"""The paper's theorems as properties of random models, and `structure` against the numbers."""

from itertools import combinations, islice, permutations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jppv
from tests.helpers import FAMILIES, edges, hierarchy, schools

SEEDS = st.integers(0, 10**6)
TINY = 1e-13


def network(graph, variables, seed, mean_depends_on=None, axes=None):
    """A random discrete model on this graph, given that the node "D" is 0. `axes` orders its table's axes."""
    rng, graph = np.random.default_rng(seed), nx.DiGraph(graph)
    graph.add_nodes_from([*variables, "D", "Y"])
    nodes = [*variables, *(node for node in graph if node not in {*variables, "Y"})]

    def random_over(parents):
        return rng.uniform(0.05, 1, [3 if node in parents else 1 for node in nodes])

    joint = np.ones([3] * len(nodes))
    for axis, node in enumerate(nodes):
        chances = random_over({node, *graph.predecessors(node)}) ** 3
        joint *= chances / chances.sum(axis, keepdims=True)
    joint *= np.indices(joint.shape)[nodes.index("D")] == 0
    parents = set(graph.predecessors("Y"))
    mean, variance = random_over(parents if mean_depends_on is None else mean_depends_on), random_over(parents)
    latent = tuple(range(len(variables), len(nodes)))
    weights = joint.sum(latent)
    centre = (joint * mean).sum(latent, keepdims=True) / joint.sum(latent, keepdims=True)
    spread = (joint * (variance + (mean - centre) ** 2)).sum(latent) / weights
    order = [variables.index(name) for name in axes or variables]
    tables = (x.transpose(order) for x in (weights, centre.squeeze(latent), spread))
    return jppv.decompose(jppv.Table(*tables, axes or variables))


def proofs_for(graph, variables, **options):
    return jppv.structure(graph=graph, variables=variables, data="D", **options)


def assert_equal_expansions(d, order, shorter):
    long, short = d.expansion(order), d.expansion(shorter)
    kept = dict(zip(shorter, short.terms))
    np.testing.assert_allclose(
        [*long.terms, long.residual], [*(kept.get(v, 0) for v in order), short.residual], atol=TINY
    )


CHAIN = [("v2", "v1"), ("v1", "D"), ("v1", "Y")]  # Assumption 1
APART = [("v1", "D"), ("v1", "Y"), ("v2", "Y")]  # Assumption 2
PAIR = ("v1", "v2")


@given(seed=SEEDS)
def test_theorem_3_1(seed):
    d, proofs = network(CHAIN, PAIR, seed), proofs_for(CHAIN, PAIR)
    assert d.term("v2", "v1") < TINY and "Theorem 3.1" in proofs.explain("v2", "v1")
    assert proofs.reduce(PAIR) == ("v1",)
    assert_equal_expansions(d, PAIR, ("v1",))


@given(seed=SEEDS, spreads=st.tuples(*[st.floats(0.01, 100)] * 2), n=st.integers(0, 1000))
def test_theorem_3_2_with_and_without_normality(seed, spreads, n):
    normal = hierarchy(levels=PAIR, level_sd=dict(zip(PAIR, spreads)), n=n)
    for d in (jppv.decompose(normal), network(CHAIN, PAIR, seed)):
        assert d.expansion("v2").residual >= d.expansion("v1").residual and d.term("v1") >= d.term("v2")


@given(seed=SEEDS)
def test_theorem_3_3(seed):
    d = network(APART, PAIR, seed, mean_depends_on={"v1"})
    assert d.term("v2", "v1") < TINY and d.term("v2") < TINY
    proofs = proofs_for(APART, PAIR, mean_depends_on="v1")
    assert proofs.is_zero("v2") and proofs.implied("v2", "v1") == (("v2", ()),)
    # Y's spread still depends on v2, as in (3.12).
    assert not proofs.is_irrelevant("v2", "v1") and "cannot be dropped" in proofs.explain("v2", "v1")


@given(seed=SEEDS)
def test_theorem_3_4(seed):
    d = network(APART[:2], PAIR, seed)
    proofs = jppv.structure(independences=[("v1", "v2"), ("Y", "v2", "v1")], variables=PAIR)
    assert d.term("v2", "v1") < TINY and d.term("v2") < TINY and "Theorem 3.4" in proofs.explain("v2")
    for order in permutations(PAIR):
        assert proofs.reduce(order) == ("v1",) and proofs.is_irrelevant("v2")
        assert_equal_expansions(d, order, ("v1",))


@given(seed=SEEDS)
def test_theorem_4_1(seed):
    order, upper = ("a", "b", "c", "d"), [("d", "c"), ("d", "a"), ("c", "a"), ("c", "b"), ("a", "b")]
    d = network([*upper, ("a", "D"), ("b", "D"), ("a", "Y"), ("b", "Y")], order, seed)
    proofs = jppv.structure(independences=[(("Y", "D"), ("c", "d"), ("a", "b"))], variables=order, data="D")
    assert proofs.reduce(order) == ("a", "b") and "Theorem 4.1" in proofs.explain("d", order[:3])
    assert_equal_expansions(d, order, ("a", "b"))


@given(seed=SEEDS)
def test_theorem_4_2(seed):
    names, graph = ("a", "b", "c"), [("a", "b"), ("a", "D"), ("b", "D"), ("a", "Y"), ("b", "Y"), ("c", "Y")]
    d = network(graph, names, seed)
    # The last term is the same in either order, also when each comes from a table that is laid out in that order.
    other = network(graph, names, seed, axes=("b", "a", "c"))
    assert d.expansion(names).terms[2] == pytest.approx(other.expansion(("b", "a", "c")).terms[2], rel=1e-9, abs=TINY)
    bounded = proofs_for(graph, names).implied("c", ("a", "b"))
    assert len(bounded) == 3 and all(d.term(*term) <= d.term("c", ("a", "b")) for term in bounded)
    flat = network(graph, names, seed, mean_depends_on={"a", "b"})
    assert all(flat.term(*term) < TINY for term in bounded)


def test_example_4_1():
    names = ("v1", "v2", "v3")
    proofs = jppv.structure(independences=[(v, [w for w in names if w != v]) for v in names], variables=names)
    slots = [(order, i) for order in permutations(names) for i in range(3)]

    def term(order, i):
        return order[i], tuple(sorted(order[:i]))

    arrows = {(a, b) for a in slots for b in slots if (term(*a), term(*b)) in proofs.implications()}
    # Theorem 4.2's condition: the same variable, moved earlier, behind only variables that it was behind before.
    assert arrows == {((p, i), (q, j)) for p, i in slots for q, j in slots if p[i] == q[j] and set(q[:j]) < set(p[:i])}
    assert len(proofs.implications()) == 15


def test_examples_3_3_and_3_4():
    for name, vanishes in [("SemiConjugateNormal", False), ("NormalGamma", True)]:
        model = FAMILIES[name](1.0)
        d, proofs = jppv.decompose(model), jppv.structure(model)
        assert d.term("precision", "mu") == 0 and proofs.is_zero("precision", "mu")
        assert (d.term("precision") == 0) == proofs.is_zero("precision") == vanishes
        assert proofs.implied("precision", "mu") == () and not proofs.is_irrelevant("precision", "mu")


@pytest.mark.parametrize("name", FAMILIES)
def test_built_in_models_prove_exactly_their_zeros(name):
    model = FAMILIES[name](2.0)
    d = jppv.decompose(model)
    for proofs in map(jppv.structure, (model, jppv.from_function(FAMILIES[name], {"x": 2.0}))):
        for edge in edges(d.variables):
            assert proofs.is_zero(*edge) == (d.term(*edge) == 0) == (d.share(*edge) < TINY), proofs.explain(*edge)
        assert all(d.term(*low) <= d.term(*high) * (1 + 1e-12) for high, low in proofs.implications())


@given(seed=SEEDS, free=st.booleans())
def test_proofs_hold_on_random_graphs(seed, free):
    rng, names = np.random.default_rng(seed), ("a", "b", "c", "d")
    graph = nx.DiGraph(
        pair
        for pair in combinations([*map(str, rng.permutation([*names, "latent", "D"])), "Y"], 2)
        if rng.random() < 0.4
    )
    graph.add_nodes_from([*names, "latent", "D", "Y"])
    mean = set(list(graph.predecessors("Y"))[1:]) if free else None
    d, proofs = network(graph, names, seed, mean), proofs_for(graph, names, mean_depends_on=mean)
    assert all(d.term(*edge) < TINY for edge in edges(names) if proofs.is_zero(*edge))
    assert all(d.term(*low) <= d.term(*high) + TINY for high, low in proofs.implications())
    for order in permutations(names):
        assert_equal_expansions(d, order, proofs.reduce(order))


def test_a_zero_term_does_not_let_its_variable_go():
    xor = jppv.structure(independences=[("a", "Y"), ("b", "Y"), ("a", "b")], variables=("a", "b"))
    assert xor.is_zero("a") and not xor.is_zero("a", "b") and "not proven" in xor.explain("a", "b")
    assert xor.reduce(("a", "b")) == ("a", "b") and xor.reduce("a") == ()
    new = jppv.structure(schools(group=None))
    assert new.reduce(("mu", "tau", "theta")) == ("mu", "theta") and new.reduce(("tau", ("mu", "theta"))) == (
        "tau",
        ("theta",),
    )
    assert jppv.structure(hierarchy(60)).reduce(hierarchy(60).variables) == ("mu",)
    assert jppv.structure(jppv.Table(1, np.ones((1, 3)), 0, ("one", "b"))).is_zero("one", "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(graph=[("a", "Y"), ("Y", "a")]), "cycle"),
        (dict(graph=[("a", "y")]), "Unknown node 'Y'. Did you mean 'y'"),
        (dict(graph=nx.Graph([("a", "Y")])), "DiGraph"),
        (dict(independences=[("A", "Y")]), "Did you mean 'a'"),
        (dict(independences=[("a", "a")]), "no name repeated"),
        (dict(graph=[("a", "Y")], data="a"), "only one of"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        jppv.structure(variables="a", **options)


def test_scope():
    for k, size in enumerate([1, 5, 25, 149, 1081], 1):
        assert len(set(jppv.scope(tuple("abcde"[:k])))) == len(jppv.scope(tuple("abcde"[:k]))) == size
    d = jppv.decompose(schools())
    for order in jppv.scope(d.variables):
        np.testing.assert_allclose(d.expansion(order).terms.sum() + d.expansion(order).residual, d.total)
    huge = jppv.scope([f"v{i}" for i in range(30)])
    assert huge.size > 10**36 and next(huge) == ("v0",) and len(list(islice(huge, 100))) == 100
