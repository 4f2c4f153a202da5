"""Mutable state: a plain array between calls, and a JAX ref while a program is traced."""

import re
import threading
import weakref
import zlib
from typing import Any

import jax
from jax._src import core
from jax._src.state import types

from xla_py.cluster import job
from xla_py.tracing import frames, jaxprs

# Held while a program takes cells' arrays, so that no other thread sees a donated one.
dispatching = threading.RLock()
_owners: weakref.WeakValueDictionary[int, "Cell"] = weakref.WeakValueDictionary()


class Cell:
    """Holds one array that programs update in place, so nothing else may refer to that array.

    Inside a replica, `read` and `write` see that replica's block of it.
    """

    __slots__ = ("__weakref__", "_refs", "name", "origin", "type", "value")

    def __init__(self, value: jax.Array, name: str) -> None:
        self.value = value
        self.name = name
        # Says which cell this is, alike on every worker. One that has no name is numbered, but
        # that number counts the variables that a worker made alone too.
        origin = job.current_or_alone().number, re.sub(r"variable_\d+", "", name)
        self.origin = zlib.crc32(ascii(origin).encode())
        self.type = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=value.sharding)
        self._refs: dict[Any, Any] = {}

    @property
    def sharding(self) -> jax.sharding.NamedSharding:
        return self.type.sharding

    def split(self, axis: str) -> int | None:
        """The dimension that is split along a mesh axis, if one is."""
        spec = tuple(self.sharding.spec)
        return spec.index(axis) if axis in spec else None

    def block(self, axis: str) -> jax.ShapeDtypeStruct:
        """The type of what one replica along `axis` holds."""
        shape = list(self.type.shape)
        if (split := self.split(axis)) is not None:
            shape[split] //= self.sharding.mesh.shape[axis]
        return jax.ShapeDtypeStruct(tuple(shape), self.type.dtype)

    def read(self) -> jax.Array:
        """Outside a trace this is the held array itself: copy it before handing it out."""
        if frames.current() is not None:
            return self._ref()[...]
        if frames.compiling():
            raise self.outside_function("read")
        return self.value

    def write(self, value: jax.Array) -> None:
        if frames.current() is not None:
            self._ref()[...] = jax.lax.stop_gradient(value)
        elif frames.compiling() or isinstance(value, core.Tracer):
            raise self.outside_function("written")
        else:
            self.value = value

    def outside_function(self, verb: str) -> RuntimeError:
        return RuntimeError(
            f"Variable {self.name!r} was {verb} under a JAX transformation (jit, scan, cond, ...) "
            "that does not track variables. Put @distribute.function on the outermost function, "
            "in place of jax.jit."
        )

    def _ref(self) -> Any:
        """A ref with no buffer, which marks this cell among a jaxpr's constants.

        It never changes, so the jaxprs that JAX caches for a user's `jit` stay valid.
        """
        replica = frames.replica()
        if replica is not None and replica.mesh != self.sharding.mesh:
            raise ValueError(
                f"Variable {self.name!r} lives on {self.sharding.mesh}, but the replicas that use "
                f"it run on {replica.mesh}. Create it in the scope of the strategy that runs them."
            )
        view = replica.axis if replica else None
        if view not in self._refs:
            seen = self.type if view is None else self.block(view)
            # With this kind, jax.checkpoint neither repeats a write nor reads again.
            aval = types.AbstractRef(jaxprs.aval_here(seen), kind=_NO_GRAD)
            self._refs[view] = core.Ref(aval, None)
            _owners[id(self._refs[view])] = self
        return self._refs[view]


_NO_GRAD = "no_grad_no_remat"


def owner(constant: object) -> Cell | None:
    """The cell that a jaxpr's constant marks, if it marks one."""
    cell = _owners.get(id(constant))
    return cell if cell and any(ref is constant for ref in cell._refs.values()) else None
