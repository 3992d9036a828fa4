"""Zarr stores, within one process."""

import errno
import json
import shutil
from contextlib import suppress
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
import zarr

import jppv
from jppv._sweep.store import blocks
from jppv._sweep.store.folder import Store
from tests.helpers import assert_same, files, hierarchy

GRID = {"n": range(7), "level_sd.mu": [0.5, 1, 2]}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 400)
    return tmp_path / "a.zarr"


def interrupt(patch, after, error):
    """Make writing fail after so many chunks, and return the list of those written."""
    written, write = [], Store.write

    def failing(self, name, box, variable):
        if len(written) >= after:
            raise error
        write(self, name, box, variable)
        written.append((name, str(box)))

    patch.setattr(Store, "write", failing)
    return written


SITES = xr.DataArray([1.0, 2, 3], {"site": list("xyz")})
KINDS = jppv.from_function(lambda n, kind: hierarchy(n=n * len(kind)), {"n": 1.0, "kind": "a"})


@pytest.mark.parametrize(
    ("model", "grid", "options"),
    [
        (hierarchy(), GRID, {"dtype": "float32"}),
        (hierarchy(7, ybar=SITES), {"n": [1, 2]}, {}),
        (hierarchy(), pd.DataFrame({"n": [1, 5], "ybar": [2.0, 0.5]}, index=["p", "q"]), {}),
        (hierarchy(), jppv.Design({"n": (1, 9), "ybar": (0, 1)}, 20), {}),
        (hierarchy(ybar=SITES), GRID, {"output": lambda d: {"effects": d.shapley(), "is low": d.total < 2.9}}),
        (hierarchy(ybar=SITES), GRID, {"reduce": "n"}),
        (KINDS, {"kind": ["a", "bb"], "n": [1, 2]}, {}),
        (KINDS, {"kind": ["a", "bb"], "n": [1, 2]}, {"reduce": "kind"}),
        (hierarchy(), {}, {}),
    ],
)
def test_plain_xarray_reads_what_memory_would_hold(model, grid, options, store):
    expected = jppv.sweep(model, grid, **options)
    returned, opened = jppv.sweep(model, grid, store=store, **options), xr.open_zarr(store)
    assert list(returned) == list(expected) and expected.attrs.items() <= opened.attrs.items()
    for ds in (returned, opened):
        assert set(ds.coords) == set(expected.coords) and set(ds) == set(expected)
        for name, x in expected.variables.items():
            assert ds[name].dims == x.dims
            if x.dtype.kind in "OU":
                assert ds[name].values.tolist() == x.values.tolist()
            else:
                assert ds[name].dtype == x.dtype
                np.testing.assert_allclose(ds[name], x, rtol=1e-6 if x.dtype == np.float32 else 1e-13)
    if not options:
        assert_same(*map(jppv.Decomposition.from_xarray, (opened, expected)))


def test_the_record(store):
    attrs = jppv.sweep(hierarchy(), GRID, store=store, key=jax.random.key(7), dtype="float32").attrs
    assert (attrs["jppv_format"], attrs["jppv_dtype"], json.loads(attrs["jppv_seed"])) == (1, "float32", [0, 7])
    assert json.loads(attrs["jppv_model"]) == {"class": "NormalHierarchy", "levels": ["mu", "nu"]}
    assert json.loads(attrs["jppv_inputs"])["level_sd"] == {"mu": 2, "nu": 3}
    assert json.loads(attrs["jppv_grid"])["values"]["level_sd.mu"] == [0.5, 1, 2]
    assert json.loads(attrs["jppv_versions"])["jax"] == jax.__version__


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_resuming_does_only_the_rest(store, error):
    whole = jppv.sweep(hierarchy(), GRID, store=store.with_name("whole.zarr")).load()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(type(error)):
        first = interrupt(patch, 2 * len(whole), error)
        jppv.sweep(hierarchy(), GRID, store=store)
    with pytest.raises((FileNotFoundError, ValueError)):
        xr.open_zarr(store)
    before = files(store)
    with pytest.raises(ValueError, match="differs in its inputs"):
        jppv.sweep(hierarchy(ybar=1), GRID, store=store)
    assert files(store) == before
    with pytest.MonkeyPatch.context() as patch:
        second = interrupt(patch, np.inf, None)
        xr.testing.assert_identical(jppv.sweep(hierarchy(), GRID, store=store, overwrite=True), whole)
    assert second and not set(first) & set(second)
    assert files(store).keys() == files(store.with_name("whole.zarr")).keys()


def test_a_finished_store_is_only_read_unless_it_is_damaged(store):
    whole, before = jppv.sweep(hierarchy(), GRID, store=store).load(), files(store)
    xr.testing.assert_identical(jppv.sweep(hierarchy(), GRID, store=str(store)), whole)
    assert files(store) == before
    (store / "total/c/0/0").write_bytes(b"")
    (store / "residual/c/1/0").unlink()
    xr.testing.assert_identical(jppv.sweep(hierarchy(), GRID, store=store), whole)


def test_another_sweep_is_refused(store):
    data = np.linspace(0, 1, 2000)

    def call(fn=jnp.sin, y=data, grid=GRID, output=lambda d: {"x": d.total * 2}, **options):
        def build(n, level_sd, y):
            return hierarchy(n=n, level_sd=level_sd, ybar=fn(y).sum(), noise_sd=1 + jnp.asarray(data).sum())

        model = jppv.from_function(build, {"n": 1.0, "level_sd": {"mu": 1.0, "nu": 1.0}, "y": y.copy()})
        return jppv.sweep(model, grid, output=output, store=store, **options)

    first, before = call().load(), files(store)
    xr.testing.assert_identical(call(), first)  # although the functions are new objects
    for changes in [
        {"fn": jnp.cos},
        {"y": np.where(np.arange(2000) == 1000, 9, data)},
        {"grid": GRID | {"level_sd.mu": [0.5, 1, 2.5]}},
        {"grid": GRID | {"level_sd.mu": {"a": 0.5, "b": 1, "c": 2}}},
        {"output": lambda d: {"x": d.total * 3}},
        {"output": lambda d: {"y": d.total * 2}},
        {"dtype": "float32"},
        {"reduce": "n"},
        {"key": jax.random.key(1)},
    ]:
        with pytest.raises(ValueError, match="holds another sweep"):
            call(**changes)
    assert files(store) == before
    np.testing.assert_allclose(call(output=lambda d: {"y": d.total}, overwrite=True).y, first.x / 2)
    assert not (store / "x").exists()


def test_data_changed_in_place_under_the_same_function_is_noticed(store):
    data = np.ones(3)
    model = jppv.from_function(lambda n: hierarchy(n=n, ybar=jnp.sum(n * data)), {"n": 1.0})
    jppv.sweep(model, {"n": [1, 2]}, store=store)
    data[1] = 5
    with pytest.raises(ValueError, match="data or functions"):
        jppv.sweep(model, {"n": [1, 2]}, store=store)
    found = jppv.sweep(model, {"n": [1, 2]}, store=store, overwrite=True).predictive_mean
    np.testing.assert_allclose(found, jppv.decompose(hierarchy(n=[1, 2], ybar=[7, 14])).mean)


def test_prior_families_are_told_apart(store):
    def call(family):
        model = jppv.from_function(lambda x: hierarchy(ybar=family(1.0).log_prob(x)), {"x": 1.0})
        return jppv.sweep(model, {"x": [1, 2]}, store=store)

    call(dist.HalfNormal)
    with pytest.raises(ValueError, match="holds another sweep"):
        call(dist.HalfCauchy)


@pytest.mark.parametrize("overwrite", [False, True])
def test_what_jppv_did_not_write_is_never_replaced(tmp_path, overwrite):
    (tmp_path / "notes").mkdir()
    for file in ("notes/a.txt", "file.zarr"):
        (tmp_path / file).write_text("precious")
    xr.Dataset({"x": 1}).to_zarr(tmp_path / "other.zarr", consolidated=False)
    before = files(tmp_path)
    for name in ("notes", "file.zarr", "other.zarr"):
        with pytest.raises(ValueError, match="not a sweep's store"):
            jppv.sweep(hierarchy(), GRID, store=tmp_path / name, overwrite=overwrite)
    assert files(tmp_path) == before


@pytest.mark.parametrize("first", ["finished", "interrupted", "without a block"])
def test_the_users_files_in_a_store_are_kept(tmp_path, monkeypatch, first):
    monkeypatch.chdir(tmp_path)
    with pytest.MonkeyPatch.context() as patch, suppress(OSError):
        interrupt(patch, {"finished": np.inf, "interrupted": 1, "without a block": 0}[first], OSError())
        jppv.sweep(hierarchy(), GRID, store=".")
    mine = [
        Path(name)
        for name in ("script.py", "a.partial", "figures/c/0", "total/notes.txt", "total/c/notes.txt", "n/notes.txt")
    ]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    for _ in range(2):
        ds = jppv.sweep(hierarchy(), {"ybar": [1, 2]}, store=".", overwrite=first != "without a block")
        xr.testing.assert_allclose(ds, jppv.sweep(hierarchy(), {"ybar": [1, 2]}))
    assert all(file.read_text() == "mine" for file in mine)
    assert not Path("level_sd.mu").exists() and list(Path("n").iterdir()) == [mine[-1]]


def test_nothing_is_written_or_deleted_through_a_link(store):
    other = store.with_name("other.zarr")
    for path in (store, other):
        jppv.sweep(hierarchy(), GRID, store=path)
    shutil.rmtree(store / "total")
    (store / "total").symlink_to(other / "total")
    before = files(store.parent)
    with pytest.raises(ValueError, match="total is in the way"):
        jppv.sweep(hierarchy(noise_sd=9), GRID, store=store, overwrite=True)
    assert files(store.parent) == before


def test_an_array_that_the_user_added_is_kept(store):
    jppv.sweep(hierarchy(), GRID, store=store)
    zarr.create_array(store / "mine", data=np.arange(3))
    jppv.sweep(hierarchy(), {"n": [1]}, store=store, overwrite=True)
    assert zarr.open_array(store / "mine")[:].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"n": [-1]}, {}, "`n` must be"),
        ({"level_sd.mu": [*range(1, 90), np.inf]}, {}, "At level_sd.mu = inf"),
        ({"level_sd.mu": [*range(1, 90), np.inf], "n": [1, 2]}, {"reduce": "n"}, "At level_sd.mu = inf"),
        ({"n": range(10**9), "level_sd.mu": range(10**6)}, {}, "The store needs"),
        ({"n": [1]}, {"output": lambda d: {"notes": d.total}}, "in the way"),
    ],
)
def test_a_refused_sweep_leaves_the_store_as_it_was(store, grid, options, message):
    if "output" not in options:
        with pytest.raises((ValueError, OSError), match=message):
            jppv.sweep(hierarchy(), grid, store=store, **options)
        assert not store.exists()
    jppv.sweep(hierarchy(), GRID, store=store)
    (store / "notes").write_text("mine")
    before = files(store), set(store.rglob("*"))
    with pytest.raises((ValueError, OSError), match=message):
        jppv.sweep(hierarchy(), grid, store=store, overwrite=True, **options)
    assert (files(store), set(store.rglob("*"))) == before


def test_a_store_stays_readable_until_its_replacement_is_whole_and_that_resumes(store):
    old = jppv.sweep(hierarchy(), GRID, store=store).load()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        first = interrupt(patch, 2 * len(old), KeyboardInterrupt())
        jppv.sweep(hierarchy(ybar=9), GRID, store=store, overwrite=True)
    xr.testing.assert_identical(jppv.sweep(hierarchy(), GRID, store=store), old)
    with pytest.raises(ValueError, match=r"At level_sd.mu = inf"):
        jppv.sweep(hierarchy(), {"level_sd.mu": [1, np.inf]}, store=store, overwrite=True)
    with pytest.MonkeyPatch.context() as patch:
        second = interrupt(patch, np.inf, None)
        new = jppv.sweep(hierarchy(ybar=9), GRID, store=store, overwrite=True)
    xr.testing.assert_allclose(new, jppv.sweep(hierarchy(ybar=9), GRID))
    assert second and not set(first) & set(second) and not (store / "jppv-unfinished").exists()


@pytest.mark.parametrize("renames", [0, 1, 6, 16])
def test_a_kill_while_one_sweep_takes_anothers_place_leaves_a_store_that_can_be_finished(store, renames):
    jppv.sweep(hierarchy(), GRID, store=store)
    done, rename = [], Path.rename

    def dying(source, target):
        if "replacement-" not in str(target):
            if len(done) == renames:
                raise SystemExit
            done.append(target)
        return rename(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "rename", dying)
        jppv.sweep(hierarchy(), {"ybar": [1, 2]}, store=store, overwrite=True)
    with pytest.raises((FileNotFoundError, ValueError)):
        xr.open_zarr(store)
    ds = jppv.sweep(hierarchy(), {"n": [1]}, store=store)
    assert {entry.name for entry in store.iterdir()} == {*ds.variables, "zarr.json"}


def test_an_invalid_point_is_named_and_blocks_no_correction(store):
    with pytest.raises(ValueError, match=r"At n = 0, level_sd.mu = inf"):
        jppv.sweep(hierarchy(), GRID | {"level_sd.mu": [1, np.inf]}, store=store)
    assert jppv.sweep(hierarchy(), GRID, store=store).total.notnull().all()


def test_bad_stores_and_devices(store):
    for options, message in [
        ({"store": 3}, "path of a folder"),
        ({"store": "s3://bucket/a.zarr"}, "file system"),
        ({"store": store, "output": lambda d: {"../x": d.total}}, "without slashes"),
        ({"store": store, "output": lambda d: {"n": d.total}}, "names both"),
        ({"devices": 999}, "`devices` must be from 1"),
        ({"devices": "gpu"}, "`devices` must be a count"),
        ({"devices": jax.devices()[:1] * 2}, "distinct"),
    ]:
        with pytest.raises(ValueError, match=message):
            jppv.sweep(hierarchy(), GRID, **options)
    assert not store.exists()
