import dataclasses
import io
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot as plt
from matplotlib.collections import LineCollection, QuadMesh
from matplotlib.colors import to_hex
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.contour import ContourSet
from matplotlib.text import Text

import jppv
from jppv import plot
from tests.helpers import covariance, edges, hierarchy

GRID = {"n": [100, 1, 10, 1000, 3, 30], "level_sd.mu": np.geomspace(0.01, 10, 40)}
ODD = ("$x", "y$ <b>", "=1+1", r"_$\bad{$", "a_very_long_name_for_a_variable_indeed", "another quite long name")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def swept():
    return jppv.sweep(hierarchy(), GRID)


def uncertain(d, size=0.1):
    """An estimate whose terms each have a standard error of `size` times themselves."""
    step = np.concatenate([np.zeros((*np.shape(d.total), 3)), size * np.concatenate(d.parts, axis=-1)], axis=-1)
    return dataclasses.replace(d, deviations=step[..., None, :])


def bars(ax):
    return [[bar.get_width() for bar in group] for group in ax.containers if isinstance(group, BarContainer)]


def half_widths(ax):
    groups = [group.lines[2][0].get_segments() for group in ax.containers if isinstance(group, ErrorbarContainer)]
    return [[np.ptp(segment, axis=0).max() / 2 for segment in group] for group in groups]


def texts(artist):
    return [text.get_text() for text in artist.figure.findobj(Text) if text.get_visible()]


def test_orderings_stack_every_order_and_cut_a_long_residual():
    d = jppv.decompose(hierarchy(noise_sd=1))
    ax = plot.orderings(d)
    for row, order in zip(bars(ax), [("nu", "mu"), ("mu", "nu")], strict=True):
        np.testing.assert_allclose(row[:-1], d.expansion(order).terms, atol=1e-15)
        assert row[-1] < d.explained() / 4 < d.residual
    assert "residual, cut short" in texts(ax)
    d = jppv.decompose(hierarchy(n=0))
    assert bars(plot.orderings(d, ["nu"], share=True)) == [pytest.approx([d.share("nu"), 1 - d.share("nu")])]


def test_estimates_show_two_standard_errors(swept):
    d = uncertain(jppv.decompose(hierarchy()))
    np.testing.assert_allclose(half_widths(plot.orderings(d))[0], 0.2 * d.expansion().terms)
    np.testing.assert_allclose(half_widths(plot.shapley(d))[0], 0.2 * d.shapley())
    batch = uncertain(jppv.Decomposition.from_xarray(swept.isel({"level_sd.mu": 5}).sortby("n")))
    np.testing.assert_allclose(half_widths(plot.curves(batch))[0], 0.2 * batch.term("nu"))
    assert "too close to call" in texts(plot.dominant(uncertain(jppv.Decomposition.from_xarray(swept))))
    assert "too close to call" not in texts(plot.dominant(swept))


def test_curves_are_sorted_and_say_where_other_inputs_are_held(swept):
    ax = plot.curves(swept, at={"level_sd.mu": 1.02})
    expected = swept.sel({"level_sd.mu": 1}, method="nearest").sortby("n")
    for line, name in zip(ax.lines, ["nu|", "mu|nu", "residual"], strict=True):
        np.testing.assert_allclose(line.get_xydata().T, [expected.n, expected[name]])
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_title("left")) == ("log", "log", "at level_sd.mu = 1")
    assert plot.curves(swept, "level_sd.mu").get_title("left") == "at n = 30"
    assert "nu (0 throughout)" in texts(plot.curves(swept, order=("mu", "nu")))


@pytest.mark.parametrize("x", GRID)
@pytest.mark.parametrize("read", [xr.Dataset.copy, jppv.Decomposition.from_xarray], ids=["Dataset", "Decomposition"])
def test_maps_hold_the_shares_and_the_winner(swept, read, x):
    ds = swept.sortby("n").transpose(..., x)
    (mesh,) = plot.heatmap(read(swept), "mu", "nu", x=x).findobj(QuadMesh)[:1]
    np.testing.assert_allclose(mesh.get_array(), ds["mu|nu"] / ds.total)
    (mesh,) = plot.dominant(read(swept), x=x).findobj(QuadMesh)
    np.testing.assert_array_equal(mesh.get_array(), ds["mu|nu"] > ds["nu|"])


def test_the_contour_lies_where_a_term_is_negligible():
    ds = jppv.sweep(hierarchy(), {"n": np.geomspace(1, 1000, 60), "level_sd.mu": GRID["level_sd.mu"]})
    (contour,) = (found for found in plot.heatmap(ds, negligible=0.02).findobj(ContourSet) if not found.filled)
    n, sd = contour.get_paths()[0].vertices[3:-3].T
    np.testing.assert_allclose(jppv.decompose(hierarchy(n=n, level_sd={"mu": sd, "nu": 3})).share("nu"), 0.02, 0.02)


def test_the_lattice_has_every_term_its_zeros_and_its_implications():
    model = hierarchy(3)
    d, structure = jppv.decompose(model), jppv.structure(model)
    ax = plot.lattice(d, structure)
    (lines,) = ax.findobj(LineCollection)
    dotted = sum(dashes is not None for _, dashes in lines.get_linestyle())
    assert (len(lines.get_segments()), dotted) == (12, sum(structure.is_zero(*edge) for edge in edges(d.variables)))
    assert len(ax.patches) == len(structure.implications()) > 0


def test_sensitivities_of_every_term_a_batch_and_a_function():
    found = jppv.sensitivity(hierarchy(n=xr.DataArray([2, 9], {"site": ["a", "b"]})), ("n", "noise_sd"))
    expected = [found[name].elasticity.term("nu")[0] for name in found]
    assert bars(plot.sensitivities(found, at={"site": "a"}))[0] == pytest.approx(expected)
    found = jppv.sensitivity(hierarchy(), "n", of=lambda d: d.total)
    assert bars(plot.sensitivities(found, elasticity=False)) == [[pytest.approx(found["n"])]]


def test_a_variable_keeps_its_colour_and_given_axes_are_used(swept):
    d, (_, panels) = jppv.decompose(hierarchy()), plt.subplots(3)
    assert [plot.orderings(d, ax=panels[0]), plot.curves(swept, ax=panels[1])] == list(panels[:2])
    plot.shapley(d, ax=panels[2])
    found = panels[0].patches[0].get_facecolor(), panels[1].lines[0].get_color(), panels[2].patches[1].get_facecolor()
    assert set(map(to_hex, found)) == {plot.colours(d)["nu"].lower()} and len(plt.get_fignums()) == 1


def test_six_long_names_stay_text_and_inside_the_figure():
    model = hierarchy(levels=ODD, level_sd=dict.fromkeys(ODD, 1.0))
    d, ds = jppv.decompose(model), jppv.sweep(model, {"level_sd.$x": {"$a$": 1, "$\\b{$": 2}, "n": range(9)})
    for ax in [
        *(draw(d) for draw in (plot.orderings, plot.lattice, plot.shapley)),
        *(draw(ds) for draw in (plot.curves, plot.dominant)),
        plot.heatmap(ds, "$x", ODD[1:]),
        plot.sensitivities(jppv.sensitivity(model, "level_sd")),
    ]:
        ax.figure.savefig(io.BytesIO(), dpi=50)
        marked = [text for text in ax.figure.findobj(Text) if "$" in text.get_text().replace("$\\mathdefault", "")[:-1]]
        assert marked and not any(text.get_parse_math() for text in marked)
        box = ax.figure.get_tightbbox().padded(-0.05)
        assert ax.figure.bbox_inches.contains(*box.min) and ax.figure.bbox_inches.contains(*box.max)


def test_the_overview_follows_the_shape(swept):
    points = jppv.sweep(hierarchy(), jppv.Design({"n": (1, 100), "level_sd.mu": (0.1, 10)}, 64))
    for result, panels in [(swept, 3), (points, 3), (swept.isel(n=[0, 1]), 2), (swept.isel(n=0), 1)]:
        assert len(plot.overview(result).axes) == panels
    assert len(bars(plot.overview(swept, at={"n": 1, "level_sd.mu": 1}).axes[0])) == 2


def test_a_long_axis_is_thinned_and_keeps_its_ends():
    (x, _), *_ = (line.get_data() for line in plot.curves(jppv.sweep(hierarchy(), {"n": range(100_000)})).lines)
    assert len(x) < 6000 and list(x[[0, 1, 2, -1]]) == [0, 1, 2, 99_999]


def test_dates_lie_on_a_line_and_zeros_are_named():
    days = np.array(["2020-03-01", "2020-01-01", "2020-02-01"], "datetime64[s]")
    d = jppv.decompose(hierarchy(level_sd={"mu": xr.DataArray([1, 0, 2], {"time": days}), "nu": 1}))
    ax = plot.curves(d, log=True)
    assert list(np.diff(ax.lines[0].get_xdata())) == [31, 29] and "mu (0 in places)" in texts(ax)
    assert plot.shapley(d, at={"time": "2020-02-02"}).get_title("left").endswith("at time = 2020-02-01")


def test_infinite_variances():
    model = jppv.models.NormalGamma(prior_mean=0, prior_count=1, prior_shape=0.5, prior_rate=1, n=0, ybar=0, yvar=1)
    with pytest.raises(ValueError, match="infinite"):
        plot.orderings(jppv.decompose(model))
    ds = jppv.sweep(model, {"n": range(8), "prior_rate": np.arange(1, 8)})
    assert any("infinite" in text for text in texts(plot.curves(ds)))
    assert any("grey: infinite" in text for text in texts(plot.overview(ds)))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ds: plot.curves(ds, "m"), "Unknown axis 'm'"),
        (lambda ds: plot.curves(ds, at={"n": 5000}), "n runs from 1 to 1000"),
        (lambda ds: plot.curves(ds, "n", at={"n": 1}), "both plotted along and held"),
        (lambda ds: plot.heatmap(ds.isel(n=0)), "needs 2 swept"),
        (lambda ds: plot.heatmap(ds, "nuu"), "Did you mean 'nu'"),
        (lambda ds: plot.heatmap(ds, negligible=5), "fraction"),
        (lambda ds: plot.curves(ds.drop_attrs()), "no decomposition"),
        (lambda ds: plot.lattice(ds, hierarchy()), "jppv.structure"),
        (lambda _: plot.lattice(jppv.decompose(hierarchy(8))), "too dense"),
        (lambda _: plot.shapley(hierarchy()), "jppv.decompose"),
    ],
)
def test_mistakes(swept, draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(swept)


def test_the_notebook_display_is_the_printed_table_and_keeps_names_as_text():
    class Reader(HTMLParser):
        handle_data = (data := []).append
        handle_starttag = staticmethod(lambda tag, _: tags.add(tag))

    model, tags = jppv.Gaussian(covariance(3), ("<b>", "$x$")), set()
    Reader().feed((d := jppv.decompose(model))._repr_html_())
    assert "".join(Reader.data).replace(" ", "") == "".join(str(d).split())
    assert "table" in tags and "b" not in tags and "$x$" not in d._repr_html_()
    assert "<table>" in jppv.sensitivity(hierarchy(), "n")._repr_html_()
    assert jax.eval_shape(jppv.decompose, model)._repr_html_() is None


def test_the_tidy_frame(swept):
    d = uncertain(jppv.Decomposition.from_xarray(swept))
    frame = d.to_dataframe()
    assert list(frame) == [*GRID, "variable", "given", "variance", "share", "stderr"] and len(frame) == 240 * 5
    rows = frame.query("variable == 'mu' and given == 'nu'").set_index(list(GRID)).to_xarray().sel(n=GRID["n"])
    np.testing.assert_allclose([rows.variance, rows.share * d.total, 10 * rows.stderr], [swept["mu|nu"]] * 3)
    one = jppv.decompose(hierarchy(3)).to_dataframe(["nu", ("mu", "level2")])
    assert list(one.variable) == ["nu", "mu,level2", "residual"] and list(one.given[:2]) == ["", "nu"]
    assert one.share.sum() == pytest.approx(1)
