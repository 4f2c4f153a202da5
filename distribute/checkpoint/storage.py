"""Named arrays in a checkpoint. Orbax holds the data, and the manifest has a record of each.

We call Orbax's handler and not its checkpointer: the handler has no barriers, so every wait for
another worker is one that the watchdog sees.
"""

import asyncio
import base64
import concurrent.futures
import copy
import functools
import math
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distribute.checkpoint import extra, manifest, stores
from xla_py.tracing import placement

# A reader with another layout loads whole chunks, and files are checksummed in parallel.
_CHUNK_BYTES = 8 << 20
_LEAST_CHUNK_BYTES = 64 << 10
_FILE_BYTES = 64 << 20
# Orbax takes a millisecond for any array, which a long list of losses would feel.
_INLINE_BYTES = 256
_HOST_BATCH_BYTES = 1 << 30

Record = dict[str, Any]


def orbax() -> Any:
    return extra.load("orbax.checkpoint")


class Arrays:
    """The arrays for one save.

    Args:
      inline: whether the records are to hold the data of all, however large.

    Attributes:
      records: the manifest's record of each, by name.
    """

    def __init__(self, inline: bool = False) -> None:
        self._inline = inline
        self.records: dict[str, Record] = {}
        self._stored: dict[str, Any] = {}

    def add(self, path: str, array: Any, index: int | None = None) -> str:
        """Returns the name for a variable's array, or for the one at `index` in a plain value."""
        name = urllib.parse.quote(path, safe="/").replace(".", "%2E").replace("/", ".")
        name += "" if index is None else f"+{index}"
        record = self.records[name] = {}
        if placement.is_key(array):
            record["key"] = str(jax.random.key_impl(array))
            array = jax.random.key_data(array)
        if not (jax.dtypes.issubdtype(array.dtype, np.number) or array.dtype == bool):
            raise TypeError(f"Cannot save {path}, an array of {array.dtype}. Make it a list.")
        record |= {"dtype": array.dtype.name, "shape": list(array.shape)}
        if array.size == 0:
            array = np.zeros(array.shape, array.dtype)
        small = array.nbytes <= _INLINE_BYTES and (index is not None or array.size == 0)
        if self._inline and not placement.is_local(array):
            raise TypeError(f"{path} differs by worker, and has a sharded array. Keep them apart.")
        if (small or self._inline) and placement.is_local(array):
            data = np.asarray(array, record["dtype"]).tobytes()
            record["base64"] = base64.b64encode(data).decode()
            return name
        # Orbax takes no array that is on one of several workers alone. It also shares out the
        # writing of a replicated one, but a plain value may be the chief's alone.
        if not isinstance(array, jax.Array) or (
            jax.process_count() > 1
            and (array.is_fully_addressable or (index is not None and array.is_fully_replicated))
        ):
            array = np.array(array, record["dtype"], order="C")
        self._stored[name] = array
        return name

    def start_writing(self, folder: Path) -> Callable[[], None]:
        """Takes this worker's shards off the devices, and returns a function that awaits the disk.

        On a CPU nothing is copied here: XLA does not donate a buffer that the host is reading.
        """
        stored, self._stored = self._stored, {}
        if not stored:
            return lambda: None
        ocp = orbax()
        limits = {name: _chunk_limit(array) for name, array in stored.items()}
        args = ocp.args.PyTreeSave(
            stored,
            save_args={name: ocp.SaveArgs(chunk_byte_size=n) for name, n in limits.items()},
            ocdbt_target_data_file_size=max(_FILE_BYTES, *limits.values()),  # It limits chunks too.
        )
        # After a failure it stays open: Orbax may still write, and the number would be reused.
        alias = stores.Alias(folder / manifest.ARRAYS)
        starting = _handler().async_save(_epath(alias.path), args=args)
        # In a notebook, the calling thread already runs an event loop.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            futures = pool.submit(asyncio.run, starting).result()

        def finish() -> None:
            while futures:
                futures.pop().result()
            alias.close()

        return finish


def own_part(folder: Path) -> Path:
    """Where Orbax puts this worker's shards."""
    return folder / manifest.ARRAYS / f"{stores.PART}{jax.process_index()}"


def join_parts(folder: Path, records: Mapping[str, Record]) -> None:
    """On the chief, once all workers have written, makes one index of their parts."""
    if any("base64" not in record for record in records.values()):
        with stores.aliased(folder / manifest.ARRAYS) as path:
            _handler().finalize(_epath(path))


def read_shards(
    folder: Path, records: Mapping[str, Record], shardings: Mapping[str, Any]
) -> dict[str, jax.Array]:
    """Loads each named array with its sharding. A worker reads only what its devices hold."""
    args = {
        name: orbax().ArrayRestoreArgs(sharding=sharding, global_shape=(*records[name]["shape"],))
        for name, sharding in shardings.items()
    }
    return {
        name: with_keys(records[name], x)
        if isinstance(x, jax.Array)
        else place(records[name], x, shardings[name])
        for name, x in _read(folder, records, args).items()
    }


def read_whole(
    folder: Path, records: Mapping[str, Record], names: Sequence[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Loads arrays on the host, a few at a time. Keys come as their data."""
    batch, size = {}, 0
    for name in names:
        batch[name] = orbax().RestoreArgs(restore_type=np.ndarray)
        size += math.prod(records[name]["shape"]) * jnp.dtype(records[name]["dtype"]).itemsize
        if size > _HOST_BATCH_BYTES or name == names[-1]:
            yield from _read(folder, records, batch).items()
            batch, size = {}, 0


def place(record: Record, whole: np.ndarray, sharding: Any) -> jax.Array:
    """Gives each local device its block of an array from `read_whole`."""
    data = jax.make_array_from_callback(whole.shape, sharding, lambda at: np.array(whole[at]))
    return with_keys(record, data)


def with_keys(record: Record, data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=record["key"]) if "key" in record else data


def _read(folder: Path, records: Mapping[str, Record], args: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {name: _inline(records[name]) for name in args if "base64" in records[name]}
    if stored := {name: arg for name, arg in args.items() if name not in arrays}:
        request = orbax().args.PyTreeRestore(
            dict.fromkeys(stored, 0), restore_args=stored, partial_restore=True
        )
        with stores.for_reading(folder) as path:
            arrays |= _handler().restore(_epath(path), args=request)
    return arrays


def _inline(record: Record) -> np.ndarray:
    data = bytearray(base64.b64decode(record["base64"]))
    return np.frombuffer(data, jnp.dtype(record["dtype"])).reshape(record["shape"])


def _chunk_limit(array: Any) -> int:
    """Orbax cuts a shard by factors of its shape, so a prime length ends in single elements."""
    shape = array.sharding.shard_shape(array.shape) if isinstance(array, jax.Array) else array.shape
    size = math.prod(shape) * array.dtype.itemsize
    if size <= _CHUNK_BYTES:
        return _CHUNK_BYTES
    return int(min(size, max(_CHUNK_BYTES, max(map(_largest_factor, shape)) * _LEAST_CHUNK_BYTES)))


def _largest_factor(n: int) -> int:
    """The largest prime that divides `n`."""
    factor = 2
    while factor * factor <= n:
        n, factor = (n, factor + 1) if n % factor else (n // factor, factor)
    return n


def _epath(path: Path) -> Any:
    return extra.load("etils.epath").Path(path)


@functools.cache
def _stop_leaks() -> None:
    """TensorStore 0.1.87 never frees the JSON that it hands to Python, so ask it for less.

    Orbax asks for its counters in each save, only to log them, and for one spec for each array.
    """
    helpers = extra.load("orbax.checkpoint._src.serialization.tensorstore_utils")
    helpers.get_tensorstore_raw_bytes = lambda *_, **__: 0
    kind = extra.load("tensorstore").KvStore.Spec
    to_json, known = kind.to_json, {}

    def remembered(spec: Any, *args: Any, **options: Any) -> Any:
        if args or options or "'/proc/self/fd/" not in (text := repr(spec)):  # Not one of ours.
            return to_json(spec, *args, **options)
        if text not in known:
            known[text] = to_json(spec)
        return copy.deepcopy(known[text])

    kind.to_json = remembered


def _handler() -> Any:
    ocp = orbax()
    _stop_leaks()
    handlers = ocp.type_handlers
    # With no file of shardings, nothing in a checkpoint refers to the devices that saved it.
    on_devices = handlers.ArrayHandler(
        enable_write_sharding_file=False,
        use_replica_parallel=False,
        balance_arrays_across_replicas=True,
    )
    registry = handlers.create_type_handler_registry(
        (jax.Array, on_devices), (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False))
    )
    # Trained weights are nearly random bits, so compression costs much and saves little.
    return ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, type_handler_registry=registry
    )
