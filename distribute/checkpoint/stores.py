"""The TensorStore database under a checkpoint's arrays: how to reach it, and whether it is whole.

It imports neither JAX nor Orbax, so verifying needs no devices.
"""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from distribute.checkpoint import extra, manifest
from distribute.checkpoint.manifest import DamagedCheckpointError

PART = "ocdbt.process_"
_INDEX = "manifest.ocdbt"
_READ_BYTES = 64 << 20


class Alias:
    """Another path to a folder, with none of the characters that the user chose.

    Orbax takes a path for a glob pattern, and TensorStore takes a backslash for a slash.
    """

    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self.path = Path(f"/proc/self/fd/{self._descriptor}")

    def close(self) -> None:
        os.close(self._descriptor)


@contextlib.contextmanager
def aliased(folder: Path) -> Iterator[Path]:
    with contextlib.closing(Alias(folder)) as alias:
        yield alias.path


@contextlib.contextmanager
def for_reading(folder: Path) -> Iterator[Path]:
    """A path to the arrays of the checkpoint in `folder`, which stays unchanged."""
    arrays = folder / manifest.ARRAYS
    if (arrays / _INDEX).exists():
        with aliased(arrays) as path:
            yield path
        return
    # Release 0.1 wrote no joint index under a path with a bracket or a backslash.
    with tempfile.TemporaryDirectory() as scratch, aliased(Path(scratch)) as path:
        parts = list(arrays.glob(f"{PART}*")) or _strayed_parts(folder)
        for source in [arrays / "_METADATA", *parts]:
            (path / source.name).symlink_to(source)
        context = _context()  # Databases can refer to each other's files only if they share one.
        index = _database(path, context)
        for part in parts:
            _database(path / part.name, context).experimental_copy_range_to(index).result()
        yield path


def check(folder: Path, records: Mapping[str, Any], *, read: bool = False) -> None:
    """Raises unless every array opens with its shape and all its chunks. `read` reads them too."""
    stored = {name: record for name, record in records.items() if "base64" not in record}
    if not stored:
        return
    name = next(iter(stored))
    try:
        with for_reading(folder) as path:
            database = _database(path, _context())
            for name, record in stored.items():
                array = _tensorstore().open({"driver": "zarr3"}, kvstore=database / f"{name}/")
                _check_array(array.result(), record, read)
    except (ValueError, FileNotFoundError) as error:
        cause = str(error).partition(" [")[0]  # The rest is TensorStore's source lines.
        raise DamagedCheckpointError(f"the array {name} cannot be read: {cause}") from error


def _check_array(array: Any, record: Mapping[str, Any], read: bool) -> None:
    shape = list(array.shape)
    if (array.dtype.name, shape) != (record["dtype"], record["shape"]):
        raise ValueError(f"it is {array.dtype.name}{shape}, not {record['dtype']}{record['shape']}")
    if not array.storage_statistics(query_fully_stored=True).result().fully_stored:
        raise ValueError("some of its chunks are missing")
    for block in _blocks(array) if read else ():
        block.read().result()


def _blocks(array: Any, axis: int = 0) -> Iterator[Any]:
    """Cuts an array, between its chunks, into parts that fit in memory."""
    size = math.prod(array.shape) * array.dtype.numpy_dtype.itemsize
    if size <= _READ_BYTES or axis == array.ndim:
        yield array
        return
    length, stride = array.shape[axis], array.chunk_layout.read_chunk.shape[axis]
    for start in range(0, length, stride):
        cut = (*[slice(None)] * axis, slice(start, min(start + stride, length)))
        yield from _blocks(array[cut], axis + 1)


def _strayed_parts(folder: Path) -> list[Path]:
    """Under a path with backslashes, release 0.1 left the data at the same path with slashes."""
    if "\\" not in str(folder):
        return []
    twin = Path(str(folder.parent).replace("\\", "/"))
    finished = (folder / manifest.FILE).stat().st_mtime
    attempts = twin.glob(f"step_{manifest.read(folder)['step']}.*.partial")
    # A step may have been saved again. Ours is the last attempt before the manifest.
    earlier = sorted((time, x) for x in attempts if (time := x.stat().st_mtime) <= finished)
    return list(earlier[-1][1].glob(f"{manifest.ARRAYS}/{PART}*")) if earlier else []


def _database(path: Path, context: Any) -> Any:
    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}
    return _tensorstore().KvStore.open(spec, context=context).result()


def _context() -> Any:
    return _tensorstore().Context({"cache_pool": {"total_bytes_limit": _READ_BYTES}})


def _tensorstore() -> Any:
    return extra.load("tensorstore")
