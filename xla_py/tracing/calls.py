"""Notes each call of a shared program, so that workers can prove that they computed the same.

Tracing proves that the replicas of one program agree. But each worker traces its own program and
passes its own arguments. Variables start equal, so they stay so if all of that is equal too.
"""

import collections
import hashlib
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from xla_py.tracing import jaxprs, outline
from xla_py.tracing.cells import Cell

# A prime, so that the rows of an array do not line up with those of the table that is summed.
_WIDTH = 1021
_origin = operator.attrgetter("origin")
_unread: collections.deque["_OnDevice"] = collections.deque()


class _Program(NamedTuple):
    name: str
    outline: outline.Outline
    types: list[Any]  # Of the arguments that matter.


class Notary:
    """Describes the calls of one program, which takes the written cells, the read ones and more.

    Args:
      variables: the positions of the variables among the written cells. What reaches them must be
        equal, and the rest is the worker's own to print or log. A program that writes none is held
        to its results.
    """

    def __init__(
        self,
        name: str,
        jaxpr: jaxprs.Jaxpr,
        written: Sequence[Cell],
        num_cells: int,
        variables: list[int],
    ) -> None:
        body = jaxprs.bare(jaxpr)
        if variables:
            split = {i: not written[i].value.is_fully_replicated for i in variables}
            one_axis = len(written[0].sharding.mesh.axis_names) == 1
            found = outline.of_state(jaxpr, split, own_noise=one_axis)
        else:
            found = outline.of_global_code(jaxpr, range(len(written), len(body.outvars)))
        self._cells = variables + [i for i in found.inputs if i < num_cells]
        self._positions = [i - num_cells for i in found.inputs if i >= num_cells]
        types = [body.invars[num_cells + i].aval for i in self._positions]
        self._program = _Program(name, found, types)
        # A loop that holds its own state passes back results, which are proved equal already.
        self._trusts_devices = not variables
        # Most calls are like the last one, which these find out quickly.
        self._last_call: _Call | None = None
        self._last_cells: list[int] = []
        self._last_origins = 0
        self._skipped: list[Any] = [object()] * len(self._positions)  # Shardings.
        self._known: dict[int, tuple[weakref.ref[jax.Array], bytes | _OnDevice]] = {}

    def describe(self, written: Sequence[Cell], read: Sequence[Cell], args: list[Any]) -> "_Call":
        if self._cells and (origins := [*map(_origin, (*written, *read))]) != self._last_cells:
            self._last_cells, self._last_call = origins, None
            self._last_origins = hash(tuple(origins[i] for i in self._cells))
        values: list[Any] = []
        for at in self._positions:
            i = len(values)
            is_skipped = getattr(args[at], "sharding", None) is self._skipped[i]
            values.append(b"" if is_skipped else self._of(i, args[at]))
        if self._last_call is None or values != self._last_call.values:
            self._last_call = _Call(self._program, self._last_origins, values)
        return self._last_call

    def _of(self, index: int, value: Any) -> "bytes | _OnDevice":
        if not hasattr(value, "sharding"):
            return summary(np.asarray(value, self._program.types[index].dtype))
        if (known := self._known.get(index)) and known[0]() is value:
            return known[1]
        array = getattr(value, "_base_array", value)  # The integers behind random keys.
        is_whole = array.is_fully_replicated
        if not array.is_fully_addressable and (self._trusts_devices or not is_whole):
            self._skipped[index] = value.sharding
            return b""
        if next(iter(array.sharding.device_set)).platform == "cpu":
            found: bytes | _OnDevice = summary(np.asarray(array))
        else:
            found = _OnDevice(array.addressable_data(0) if is_whole else array)
        self._known[index] = weakref.ref(value), found
        return found


class _Call:
    __slots__ = ("_key", "_origins", "_program", "values")

    def __init__(self, program: _Program, origins: int, values: list[Any]) -> None:
        self._program, self._origins, self.values = program, origins, values
        self._key = b""

    @property
    def name(self) -> str:
        return self._program.name

    def key(self) -> bytes:
        if not self._key:
            values = b"".join(map(bytes, self.values))
            self._key = b"%b%d%b" % (self._program.outline.digest, self._origins, values)
        return self._key

    def facts(self) -> list[str]:
        program = self._program
        facts = [f"has {line}" for line in program.outline.lines]
        facts += [f"is the program with hash {program.outline.digest.hex()}"]
        facts += [f"uses the variables with hash {self._origins % 2**64:x}"]
        for kind, data in zip(program.types, map(bytes, self.values), strict=True):
            is_number = data and not kind.shape and isinstance(kind.dtype, np.dtype)
            value = np.frombuffer(data, kind.dtype)[0] if is_number else f"with hash {data.hex()}"
            facts.append(f"is given the {kind.dtype}{list(kind.shape)} {value!s}")
        return [*facts, f"is the call {self.key().hex()}"]  # Two NaNs may differ, and print alike.


def summary(array: np.ndarray) -> bytes:
    """A few bytes that stand for an array, found about as fast as memory can be read."""
    data = array.tobytes() if array.size <= _WIDTH else _folded(array.ravel(), np).tobytes()
    return _shortened(data)


def _shortened(data: bytes) -> bytes:
    return data if len(data) <= 16 else hashlib.blake2b(data, digest_size=16).digest()


def _folded(flat: Any, library: Any) -> Any:
    """Lays the bits out as a table, and sums each row and each column."""
    words = flat.view(f"uint{8 * min(flat.dtype.itemsize, 4)}")
    whole = words.size - words.size % _WIDTH
    table = words[:whole].reshape(-1, _WIDTH)
    sums = [table.sum(axis, dtype=np.uint32) for axis in range(2)]
    return library.concatenate([*sums, words[whole:].astype(np.uint32)])


@jax.jit
def _folded_on_device(array: jax.Array) -> jax.Array:
    return jnp.copy(array) if array.size <= _WIDTH else _folded(array.ravel(), jnp)


class _OnDevice:
    """The summary of an array on an accelerator, which is read once that needs no waiting."""

    def __init__(self, array: jax.Array) -> None:
        self._data: Any = _folded_on_device(array)
        self._data.copy_to_host_async()
        while _unread and _unread[0]._is_ready():
            bytes(_unread.popleft())
        _unread.append(self)

    def _is_ready(self) -> bool:
        return isinstance(self._data, bytes) or self._data.is_ready()

    def __bytes__(self) -> bytes:
        if not isinstance(self._data, bytes):
            self._data = _shortened(np.asarray(self._data).tobytes())
        return self._data
