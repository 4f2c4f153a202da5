"""Notes each call of a shared program, so that workers can prove that they computed the same.

Tracing proves that the replicas of one program agree. But each worker traces its own program and
passes its own arguments. Variables start equal, so they stay so if all of that is equal too.
"""

import collections
import hashlib
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xla_py.tracing import jaxprs, outline
from xla_py.tracing.cells import Cell

# A prime, so that the rows of an array do not line up with those of the table that is summed.
_WIDTH = 1021
_ORIGIN = operator.attrgetter("origin")
_unread: collections.deque["_OnDevice"] = collections.deque()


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
            self.outline = outline.of_state(jaxpr, split, own_noise=one_axis)
        else:
            self.outline = outline.of_global_code(jaxpr, range(len(written), len(body.outvars)))
        self.name = name
        self._cells = variables + [i for i in self.outline.inputs if i < num_cells]
        self._positions = [i - num_cells for i in self.outline.inputs if i >= num_cells]
        self.types = [body.invars[num_cells + i].aval for i in self._positions]
        # A loop that holds its own state passes back results, which are proved equal already.
        self._trusts_devices = not variables
        self._last: dict[int, tuple[weakref.ref[jax.Array], Any]] = {}

    def describe(self, cells: list[Cell], args: list[Any]) -> "_Call":
        origins = tuple(map(_ORIGIN, map(cells.__getitem__, self._cells)))
        values = [self._summary(i, args[position]) for i, position in enumerate(self._positions)]
        return _Call(self, hash(origins), values)

    def _summary(self, index: int, value: Any) -> "bytes | _OnDevice":
        if not isinstance(value, jax.Array):
            return summary(np.asarray(value, self.types[index].dtype))
        if (last := self._last.get(index)) and last[0]() is value:
            return last[1]  # type: ignore[no-any-return]
        array = getattr(value, "_base_array", value)  # The integers behind random keys.
        if not array.is_fully_addressable and (
            self._trusts_devices or not array.is_fully_replicated
        ):
            return b""
        if next(iter(array.sharding.device_set)).platform == "cpu":
            found: bytes | _OnDevice = summary(np.asarray(array))
        else:
            found = _OnDevice(array.addressable_data(0) if array.is_fully_replicated else array)
        self._last[index] = weakref.ref(value), found
        return found


class _Call:
    __slots__ = ("_notary", "_origins", "_values")

    def __init__(self, notary: Notary, origins: int, values: list[Any]) -> None:
        self._notary, self._origins, self._values = notary, origins, values

    @property
    def name(self) -> str:
        return self._notary.name

    def key(self) -> bytes:
        return b"%b%d%b" % (self._notary.outline.digest, self._origins, b"".join(self._summaries()))

    def _summaries(self) -> list[bytes]:
        return [*map(bytes, self._values)]

    def facts(self) -> list[str]:
        notary = self._notary
        facts = [f"has {line}" for line in notary.outline.lines]
        facts += [f"is the program with hash {notary.outline.digest.hex()}"]
        facts += [f"uses the variables with hash {self._origins % 2**64:x}"]
        for kind, data in zip(notary.types, self._summaries(), strict=True):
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
        return self._data  # type: ignore[no-any-return]
