"""A Zarr store that is filled block by block, and that no reader can open before it is whole.

While it is unfinished, the group's metadata waits in a folder inside it, beside the writers' locks. Finishing is one
rename. Zarr writes each chunk under another name and then renames it, so the chunks themselves say what is done.
"""

import errno
import json
import shutil
import warnings
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from filelock import FileLock, Timeout
from zarr.codecs import BloscCodec

from ._chunks import Corner
from ._dataset import FORMAT

UNFINISHED = "jppv-unfinished"
_GROUP = "zarr.json"
_ZARR_FILES = (_GROUP, ".zgroup", ".zarray")
_RUN = 2**20  # values of a coordinate in one chunk
_DIFFERENCES = {
    "jppv_model": "model",
    "jppv_inputs": "inputs",
    "jppv_grid": "grid",
    "jppv_reduce": "`reduce`",
    "jppv_dtype": "dtype",
    "jppv_seed": "key",
    "jppv_versions": "library versions",
}


class Store:
    """The folder at `path`, as a place for the sweep that has these attributes."""

    def __init__(self, path: Any, attrs: Mapping[str, Any]) -> None:
        if "://" in str(path):
            raise ValueError(f"`store` must be a folder on a file system, which has locks; got {path}.")
        self.path, self.attrs = Path(path).expanduser().resolve(), attrs
        self.ledger = self.path / UNFINISHED
        self.waiting = self.ledger / "group.json"
        self.arrays: dict[str, Any] = {}

    def lock(self, process: int) -> FileLock:
        """The lock that a process holds while it writes. The system releases it if the process dies."""
        return FileLock(self.ledger / f"process-{process}.lock", blocking=False)

    def recorded(self) -> dict[str, Any] | None:
        """The attributes of the Zarr store that is there, finished or not."""
        for file in (self.waiting, self.path / _GROUP):
            try:
                return dict(json.loads(file.read_text()).get("attributes", {}))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (ValueError, AttributeError):
                return {}
        return {} if any((self.path / name).exists() for name in _ZARR_FILES) else None

    def is_finished(self) -> bool:
        """Whether readers can open it."""
        return (self.path / _GROUP).exists() and not self.waiting.exists()

    def is_ours(self, *, overwrite: bool) -> bool:
        """Whether it holds this sweep, to be kept. Raises if it holds anything else that may not be replaced."""
        found = self.recorded()
        if found is None:
            if self.path.is_dir() and not self.ledger.is_dir() and any(self.path.iterdir()):
                raise ValueError(f"{self.path} is a folder of other files, which is never replaced. Choose another.")
            if not self.path.exists() or self.path.is_dir() or overwrite:
                return False
        elif found.get("jppv_fingerprint") == self.attrs["jppv_fingerprint"]:
            return not (overwrite and self.is_finished())
        elif overwrite or (self.waiting.exists() and not self._has_results(found)):
            return False
        what = "is not a sweep's store"
        if found and found.get("jppv_format", FORMAT) > FORMAT:
            what = "was written by a newer jppv"
        elif found and "jppv_fingerprint" in found:
            changed = [words for name, words in _DIFFERENCES.items() if found.get(name) != self.attrs[name]]
            what = f"holds another sweep, which differs in its {', '.join(changed) or 'data or functions'}"
        raise ValueError(f"{self.path} {what}. Choose another name, or replace it with overwrite=True (--overwrite).")

    def _has_results(self, found: dict[str, Any]) -> bool:
        chunks = (self.path / name / "c" for name in json.loads(found.get("jppv_variables", "[]")))
        return any(self.ledger.glob("*.npz")) or any(folder.exists() for folder in chunks)

    def claim(self) -> FileLock:
        """Take the first process's lock, unless any process of another run still holds its own."""
        if self.path.is_file():
            self.path.unlink()
        self.ledger.mkdir(parents=True, exist_ok=True)
        mine = self.lock(0)
        try:
            mine.acquire()
            for file in set(self.ledger.glob("*.lock")) - {Path(mine.lock_file)}:
                with FileLock(file, blocking=False):
                    pass
        except Timeout:
            mine.release()
            raise ValueError(f"Another run is writing {self.path}. Wait for it to end, or stop it.") from None
        return mine

    def _clear(self, needed: int) -> None:
        """Remove all but the locks, unless even that would not make room for so many bytes."""
        used = sum(file.lstat().st_size for file in self.path.rglob("*") if file.is_file())
        if needed > (free := shutil.disk_usage(self.path).free + used):
            words = f"The store needs {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} are free"
            raise OSError(errno.ENOSPC, words, str(self.path))
        for file in (self.path / _GROUP, self.waiting):  # first, so that what a kill leaves is no sweep's
            file.unlink(missing_ok=True)
        for entry in (*self.path.iterdir(), *self.ledger.iterdir()):
            if entry != self.ledger and not (entry.parent == self.ledger and entry.suffix == ".lock"):
                shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()

    def create(self, frame: xr.Dataset, long: Mapping[str, Any], blank: xr.Dataset, sizes: Any, block: Any) -> None:
        """Start afresh, with the coordinates of `frame` and the `long` ones, and variables like those of `blank`.

        `sizes` and `block` map the grid's dimensions to their lengths in the store and in a chunk.
        """
        shapes = {name: [sizes.get(dim, n) for dim, n in x.sizes.items()] for name, x in blank.data_vars.items()}
        # Compressing costs several times as much as writing and saves little, except where values repeat.
        repeats = {
            name for name, x in blank.data_vars.items() if 0 in np.array(x.values.strides)[np.array(x.shape) > 1]
        }
        self._clear(sum(prod(shapes[name]) * blank[name].dtype.itemsize for name in shapes.keys() - repeats))

        draft = self.ledger / "draft"
        further = [
            name for name in (*frame.coords, *long) if name not in (*frame.dims, *sizes) and " " not in str(name)
        ]
        attrs = {**frame.attrs, **self.attrs, "jppv_block": json.dumps(block), "jppv_variables": json.dumps([*shapes])}
        text = {
            name: x.astype(str).astype(object) for name, x in frame.coords.variables.items() if x.dtype.kind in "OU"
        }
        frame.assign_coords(text).reset_coords().to_zarr(draft, mode="w", zarr_format=3, consolidated=False)
        group = zarr.open_group(draft, mode="r+")
        group.update_attributes(attrs | ({"coordinates": " ".join(map(str, further))} if further else {}))
        for name, (dims, column) in long.items():
            options = {"chunks": (min(_RUN, len(column)),), "dimension_names": dims, "compressors": None}
            array = group.create_array(name, shape=column.shape, dtype=column.dtype, **options)
            for start in range(0, len(column), _RUN):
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
        for entry in draft.iterdir():
            if entry.name != _GROUP:
                entry.rename(self.path / entry.name)
        (draft / _GROUP).rename(self.waiting)

    def reopen(self) -> None:
        """Make it unfinished, if it is not, and clear away the chunks that a kill left half written."""
        if not self.waiting.exists():
            (self.path / _GROUP).rename(self.waiting)
        for file in self.path.rglob("*.partial"):
            if file.is_file():
                file.unlink()

    def load(self) -> dict[str, int]:
        """Open the variables, and return the lengths of a block."""
        if (found := self.recorded()) is None:
            raise ValueError(f"This process cannot see {self.path}. All processes need one shared file system.")
        with zarr.config.set({"array.write_empty_chunks": True}):
            names = json.loads(found["jppv_variables"])
            self.arrays = {name: zarr.open_array(self.path / name, mode="r+") for name in names}
        return dict(json.loads(found["jppv_block"]))

    def has(self, box: Mapping[str, slice]) -> bool:
        """Whether every variable's chunk for this block is there, and not cut short by a machine that went down."""
        for name, array in self.arrays.items():
            dims, chunks = array.metadata.dimension_names or (), array.chunks
            key = array.metadata.encode_chunk_key(
                tuple(box[d].start // n if d in box else 0 for d, n in zip(dims, chunks))
            )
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
        if self.waiting.exists():
            self.waiting.replace(self.path / _GROUP)
        shutil.rmtree(self.ledger, ignore_errors=True)

    def dataset(self, long: Mapping[str, Any]) -> xr.Dataset:
        """The finished store, read lazily. An index would load an axis that is `long`, so then there are none."""
        indexed = not any(dims == (name,) and len(column) > 4 * _RUN for name, (dims, column) in long.items())
        ds = xr.open_zarr(self.path, chunks=None, create_default_indexes=indexed)
        return ds[[*self.arrays]].assign_coords(ds.coords)


def require_storable(names: Any) -> None:
    """Raise unless each name can be that of a folder in a store."""
    for name in names:
        if not isinstance(name, str) or {"/", "\\"} & {*name} or not name.strip(".") or name in (_GROUP, UNFINISHED):
            raise ValueError(f"{name!r} cannot name an array in a Zarr store. Use text without slashes.")
