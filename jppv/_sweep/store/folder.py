"""A Zarr store that is filled block by block, and that no reader can open before it is whole.

While it is unfinished, the group's metadata waits in a folder inside it, beside the writers' locks. Finishing is one
rename. Zarr writes each chunk under another name and then renames it, so the chunks themselves say what is done.

Only what jppv wrote is ever deleted. A sweep that is to replace another is computed inside that folder, and takes the
other's place once it is whole.
"""

import errno
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from filelock import FileLock, Timeout
from zarr.codecs import BloscCodec

from jppv._base import interrupts
from jppv._base.files import replacing
from jppv._protocol import Corner
from jppv._result.dataset import FORMAT

UNFINISHED = "jppv-unfinished"
_GROUP = "zarr.json"
_ZARRS = re.compile(r"zarr\.json|c(/\d+)*(\.\w+\.partial)?")  # within an array's folder
_RUN = 2**20  # values of a coordinate in one chunk
_DIFFERENCES = {f"jppv_{name}": name for name in ("model", "inputs", "grid", "dtype")}
_DIFFERENCES |= {"jppv_reduce": "`reduce`", "jppv_seed": "key", "jppv_versions": "library versions"}


def _metadata(file: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return dict(json.loads(file.read_text()))
    return {}


class Store:
    """The folder at `path`, as a place for the sweep that has these attributes."""

    def __init__(self, path: Any, attrs: Mapping[str, Any]) -> None:
        if "://" in str(path):
            raise ValueError(f"`store` must be a folder on a file system, which has locks; got {path}.")
        self.path, self.attrs = Path(path).expanduser().resolve(), attrs
        self.ledger = self.path / UNFINISHED
        self.waiting = self.ledger / "group.json"
        self.manifest = self.ledger / "arrays.json"  # names the arrays while no group does
        self.arrays: dict[str, Any] = {}

    def lock(self, process: int) -> FileLock:
        """The lock that a process holds while it writes. The system releases it if the process dies."""
        return FileLock(self.ledger / f"process-{process}.lock", blocking=False)

    def replacement(self) -> "Store":
        """Where this sweep is computed, if it is to replace another."""
        return Store(self.ledger / f"replacement-{self.attrs['jppv_fingerprint'][:16]}", self.attrs)

    def recorded(self) -> dict[str, Any]:
        """The attributes of the sweep that is there, finished or not."""
        found = (_metadata(self.waiting) or _metadata(self.path / _GROUP)).get("attributes", {})
        return found if "jppv_variables" in found else {}

    def is_finished(self) -> bool:
        """Whether readers can open it."""
        return (self.path / _GROUP).exists() and not self.waiting.exists()

    def is_ours(self) -> bool:
        """Whether it holds this sweep."""
        return bool(self.recorded().get("jppv_fingerprint") == self.attrs["jppv_fingerprint"])

    def must_replace(self, *, overwrite: bool) -> bool:
        """Whether it holds results that are to be replaced. Raises if it holds what may not be."""
        if not (found := self.recorded()):
            unfinished = self.ledger.is_dir() and not (self.path / _GROUP).exists()
            if self.path.is_file() or (self.path.is_dir() and any(self.path.iterdir()) and not unfinished):
                raise ValueError(f"{self.path} is not a sweep's store, so it is never replaced. Choose another.")
            return False
        if self.is_ours():
            return overwrite and self.is_finished()
        roots = (self.path / name / "c" for name in json.loads(found["jppv_variables"]))
        has_chunks = any(root.is_file() or any(root.glob("[0-9]*")) for root in roots)  # a scalar's one chunk is `c`
        results = self.is_finished() or has_chunks or any(self.ledger.glob("*.npz"))
        if overwrite or not results:
            return results
        changed = [words for name, words in _DIFFERENCES.items() if found.get(name) != self.attrs[name]]
        what = f"holds another sweep, which differs in its {', '.join(changed) or 'data or functions'}"
        what = "was written by a newer jppv" if found["jppv_format"] > FORMAT else what
        raise ValueError(f"{self.path} {what}. Choose another name, or replace it with overwrite=True (--overwrite).")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the first process's lock, unless a process of another run holds its own. Leaves no empty ledger."""
        existed, mine = self.path.exists(), self.lock(0)
        self.ledger.mkdir(parents=True, exist_ok=True)
        try:
            mine.acquire()
            for file in set(self.ledger.glob("*.lock")) - {Path(mine.lock_file)}:
                with FileLock(file, blocking=False):
                    pass
        except Timeout:
            mine.release()
            raise ValueError(f"Another run is writing {self.path}. Wait for it to end, or stop it.") from None
        try:
            yield
        finally:
            if not any((*self.ledger.glob("*.json"), *self.ledger.glob(f"*/{UNFINISHED}/{self.waiting.name}"))):
                shutil.rmtree(self.ledger, ignore_errors=True)
            mine.release()
            if not existed and not any(self.path.iterdir()):
                self.path.rmdir()

    def _written(self) -> set[str]:
        """The arrays that jppv wrote here. It writes no link, and version 0.1 no `jppv_coordinates`."""
        found = self.recorded()
        variables = json.loads(found.get("jppv_variables", "[]"))
        dims = [dim for name in variables for dim in _metadata(self.path / name / _GROUP).get("dimension_names") or ()]
        dims += json.loads(found.get("jppv_grid", "{}")).get("values", ())
        coordinates = json.loads(found.get("jppv_coordinates", "null")) or dims
        names = {*variables, *coordinates, *json.loads(self.manifest.read_text() if self.manifest.exists() else "[]")}
        return {x.name for x in self.path.iterdir() if x.name in names and x.is_dir() and not x.is_symlink()}

    def require_free(self, names: set[str]) -> None:
        """Raise if a file that is not jppv's stands where one of these arrays would."""
        for name in names - self._written():
            if os.path.lexists(self.path / name):
                raise ValueError(f"{self.path / name} is in the way of the sweep's array of that name. Move it.")

    def clear(self, coming: set[str]) -> None:
        """Remove the sweep that is there. Whatever a kill then leaves of it, or of the `coming` arrays, is known."""
        written = self._written()
        with replacing(self.manifest) as draft:
            draft.write_text(json.dumps([*written, *coming]))
        for file in (self.path / _GROUP, self.waiting, *self.ledger.glob("*.npz")):
            file.unlink(missing_ok=True)
        for folder in (self.path / name for name in written):
            ours = (x for x in folder.rglob("*") if _ZARRS.fullmatch(x.relative_to(folder).as_posix()))
            for entry in (*sorted(ours, reverse=True), folder):
                if entry.is_symlink() or entry.is_file():
                    entry.unlink()
                elif not any(entry.iterdir()):
                    entry.rmdir()
        if not coming:
            self.manifest.unlink()

    def adopt(self, folder: Path, group: Path) -> None:
        """Move in the arrays of another folder, with this metadata, in place of the sweep that is there."""
        names = set(os.listdir(folder)) - {_GROUP, UNFINISHED}
        self.require_free(names)
        self.clear(names)
        for file in [file for name in names for file in (folder / name).rglob("*") if file.is_file()]:
            (place := self.path / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            file.rename(place)
        group.rename(self.waiting)
        self.manifest.unlink()

    def create(self, frame: xr.Dataset, long: Mapping[str, Any], blank: xr.Dataset, sizes: Any, block: Any) -> None:
        """Start afresh, with the coordinates of `frame` and the `long` ones, and variables like those of `blank`.

        `sizes` and `block` map the grid's dimensions to their lengths in the store and in a chunk.
        """
        shapes = {name: [sizes.get(dim, n) for dim, n in x.sizes.items()] for name, x in blank.data_vars.items()}
        # Compressing costs several times as much as writing and saves little, except where values repeat.
        repeats = {name for name, x in blank.items() if 0 in np.array(x.values.strides)[np.array(x.shape) > 1]}
        needed = sum(prod(shapes[name]) * blank[name].dtype.itemsize for name in shapes.keys() - repeats)
        self.ledger.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self.path).free):
            words = f"The store needs {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} are free"
            raise OSError(errno.ENOSPC, words, str(self.path).partition(UNFINISHED)[0])

        draft, coordinates = self.ledger / "draft", sorted(map(str, (*frame.coords, *long)))
        further = [name for name in coordinates if name not in (*frame.dims, *sizes) and " " not in name]
        layout = {"jppv_block": block, "jppv_variables": [*shapes], "jppv_coordinates": coordinates}
        attrs = {**frame.attrs, **self.attrs, **{name: json.dumps(value) for name, value in layout.items()}}
        text = {name: x.astype(str).astype(object) for name, x in frame.variables.items() if x.dtype.kind in "OU"}
        frame.assign_coords(text).reset_coords().to_zarr(draft, mode="w", zarr_format=3, consolidated=False)
        group = zarr.open_group(draft, mode="r+")
        group.update_attributes(attrs | ({"coordinates": " ".join(further)} if further else {}))
        for name, (dims, column) in long.items():
            options = {"chunks": (min(_RUN, len(column)),), "dimension_names": dims, "compressors": None}
            array = group.create_array(name, shape=column.shape, dtype=column.dtype, **options)
            for start in range(0, len(column), _RUN):
                interrupts.check()
                array[start : start + _RUN] = np.asarray(column[start : start + _RUN])
        for name in map(str, blank.data_vars):
            x = blank.variables[name]
            is_text = x.dtype.kind in "OU"
            group.create_array(
                name,
                shape=tuple(shapes[name]),
                dtype=str if is_text else x.dtype,
                chunks=tuple(block.get(dim, max(n, 1)) for dim, n in x.sizes.items()),
                dimension_names=list(map(str, x.dims)),
                compressors=BloscCodec(cname="lz4", clevel=1) if is_text or name in repeats else None,
                fill_value=np.nan if x.dtype.kind == "f" else None,
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata")  # without it, xarray warns every reader
            zarr.consolidate_metadata(draft)
        self.adopt(draft, draft / _GROUP)

    def reopen(self) -> None:
        """Make it unfinished, if it is not, and clear away the chunks that a kill left half written."""
        if not self.waiting.exists():
            (self.path / _GROUP).rename(self.waiting)
        for file in (file for name in self._written() for file in (self.path / name).rglob("*.partial")):
            if re.fullmatch(r"(c|\d+)\.\w+\.partial", file.name):
                file.unlink()

    def load(self) -> dict[str, int]:
        """Open the variables, and return the lengths of a block."""
        if not (found := self.recorded()):
            raise ValueError(f"This process cannot see {self.path}. All processes need one shared file system.")
        with zarr.config.set({"array.write_empty_chunks": True}):
            names = json.loads(found["jppv_variables"])
            self.arrays = {name: zarr.open_array(self.path / name, mode="r+") for name in names}
        return dict(json.loads(found["jppv_block"]))

    def has(self, box: Mapping[str, slice]) -> bool:
        """Whether every variable's chunk for this block is there, and not cut short by a machine that went down."""
        for name, array in self.arrays.items():
            dims, chunks = array.metadata.dimension_names or (), array.chunks
            index = tuple(box[d].start // n if d in box else 0 for d, n in zip(dims, chunks))
            key = array.metadata.encode_chunk_key(index)
            file = self.path / name / key
            least = 1 if array.compressors else prod(chunks) * array.dtype.itemsize
            if prod(array.shape) and (not file.exists() or file.stat().st_size < least):
                return False
        return True

    def write(self, name: str, box: Mapping[str, slice], variable: xr.Variable) -> None:
        """Write one variable's chunk."""
        where: Corner = tuple(box.get(str(dim), slice(None)) for dim in variable.dims)
        self.arrays[name][where] = variable.values.astype(str) if variable.dtype == object else variable.values

    def finish(self) -> None:
        """Let readers in."""
        self.waiting.replace(self.path / _GROUP)
        shutil.rmtree(self.ledger, ignore_errors=True)

    def dataset(self, long: Mapping[str, Any]) -> xr.Dataset:
        """The finished store, read lazily. An index would load an axis that is `long`, so then there are none."""
        indexed = not any(dims == (name,) and len(column) > 4 * _RUN for name, (dims, column) in long.items())
        ds = xr.open_zarr(self.path, chunks=None, create_default_indexes=indexed)
        return ds[json.loads(ds.attrs["jppv_variables"])].assign_coords(ds.coords)


def require_storable(names: Any) -> None:
    """Raise unless each name can be that of a folder in a store."""
    for name in names:
        if not isinstance(name, str) or {"/", "\\"} & {*name} or not name.strip(".") or name in (_GROUP, UNFINISHED):
            raise ValueError(f"{name!r} cannot name an array in a Zarr store. Use text without slashes.")
