"""A DTensor that can be assigned to."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from distribute.dtensor import agreement, arrays
from distribute.dtensor.layout import Layout
from distribute.dtensor.mesh import Mesh
from distribute.dtensor.operators import Operators
from xla_py.collectives import ops
from xla_py.tracing import frames, placement
from xla_py.tracing.cells import Cell, dispatching

# Combines the old value with the one given. None replaces it.
Update = Callable[[Any, Any], Any] | None

_numbers = itertools.count()


class DVariable(Operators):
    """A mutable global array with a fixed shape, dtype and layout.

    With several workers, all must create it together, and it starts from the chief's value.

    Args:
      initial_value: an array, or a function that returns one.
      layout: by default that of `initial_value`, which must then be a DTensor.
      trainable: whether an optimizer updates it. By default, whether its dtype is inexact.
    """

    narrowed = False  # It was made of 64-bit integers, and holds 32.

    def __init__(
        self,
        initial_value: Any,
        *,
        dtype: Any = None,
        layout: Layout | None = None,
        name: str | None = None,
        trainable: bool | None = None,
    ) -> None:
        given = initial_value() if callable(initial_value) else initial_value
        value, self.narrowed = as_initial(given, dtype), is_narrowed(given, dtype)
        layout = layout or arrays.fetch_layout(value)
        (value,) = chiefs_values(layout.mesh, [name or "a variable"], [value])
        self._start(value, layout, name, trainable)

    def _start(self, value: Any, layout: Layout, name: str | None, trainable: bool | None) -> None:
        self.name = name or f"variable_{next(_numbers)}"
        self.layout = layout
        self.shape: tuple[int, ...] = value.shape
        self.dtype = value.dtype
        inexact = bool(jax.dtypes.issubdtype(value.dtype, np.inexact))
        if trainable and not inexact:
            raise ValueError(f"Variable {self.name!r} is {self.dtype}, so it cannot be trainable.")
        self.trainable = inexact if trainable is None else trainable
        self.cell = self._new_cell(value)

    def _new_cell(self, value: Any) -> Cell:
        return Cell(arrays.copy_to_mesh(value, self.layout), self.name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def value(self, dtype: Any = None) -> jax.Array:
        """The whole value, which later writes leave alone. Reading needs no other worker.

        Inside `run` a sharded variable is gathered, after the cast to `dtype` if one is given.
        """
        with dispatching:
            held = self.cell.read()
            value = held if dtype is None else held.astype(dtype)
            if frames.current() is None:
                return jnp.copy(value)
        if (replica := frames.replica()) and (axis := self.cell.split(replica.axis)) is not None:
            return ops.all_gather(value, axis, everyone=True, label=self.name)
        return value

    def __jax_array__(self) -> jax.Array:
        return self.value()

    def numpy(self) -> np.ndarray:
        """The whole value on the host. All workers must call it if it is sharded among them."""
        return arrays.to_host(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Self:
        update_all([self], [value], None)
        return self

    def assign_add(self, delta: Any) -> Self:
        update_all([self], [delta], operator.add)
        return self

    def assign_sub(self, delta: Any) -> Self:
        update_all([self], [delta], operator.sub)
        return self

    def _checked(self, value: Any, update: Update) -> Any:
        """`value` with this variable's shape and dtype. Raises if the write cannot be made."""
        value = placement.as_array(value, self.dtype)
        if update and self.narrowed:
            self._require_room(value, update)
        if value.shape != self.shape and (update is None or value.shape):
            raise ValueError(
                f"Variable {self.name!r} has shape {self.shape}, but got a value of shape "
                f"{value.shape}. A variable's shape is fixed: reshape or broadcast the value."
            )
        one_is_key = placement.is_key(self) != placement.is_key(value)
        if one_is_key or _kind(value.dtype) > _kind(self.dtype):
            raise TypeError(
                f"Variable {self.name!r} is {self.dtype}, and cannot hold a {value.dtype} value. "
                "Cast the value, or create the variable with the other dtype."
            )
        if frames.current() is not None:
            value = jax.lax.stop_gradient(jnp.asarray(value))
        if value.dtype != self.dtype or getattr(value, "weak_type", False):
            value = value.astype(self.dtype)
        library = jnp if isinstance(value, jax.Array) else np
        return value if value.shape == self.shape else library.broadcast_to(value, self.shape)

    def _require_room(self, value: Any, update: Callable[[Any, Any], Any]) -> None:
        if not frames.transforming():
            placement.as_numpy(update(self.numpy().astype(np.int64), arrays.to_host(value)))
        elif placement.is_tracer(value) or np.abs(value).max(initial=0) > 1:  # Steps do fit.
            raise OverflowError(
                f"Variable {self.name!r} was made of 64-bit integers, but JAX holds it as "
                f"{self.dtype}, which a count can overflow. Count with metrics.Sum, set "
                f"JAX_ENABLE_X64=1, or make it of {self.dtype} if that is enough."
            )

    def _update(self, value: Any, update: Update) -> None:
        if replica := frames.replica():
            if (axis := self.cell.split(replica.axis)) is not None:
                value = ops.block(ops.agreed(value, self._disagreement()), axis)
            self.write_block(update(self.read_block(), value) if update else value)
            return
        if frames.current():
            value = update(self.cell.read(), value) if update else value
            value = arrays.relayout(value, self.layout)
        elif update:
            value = _updater(update, self.cell.sharding)(
                self.cell.read(), arrays.relayout(value, self.layout)
            )
        else:
            value = arrays.copy_to_mesh(value, self.layout)
        self.cell.write(value)

    def read_block(self) -> jax.Array:
        """Inside `run`, the part that this replica holds."""
        return self.cell.read()

    def write_block(self, block: jax.Array) -> None:
        """Inside `run`, replaces the part that this replica holds."""
        if self.cell.split(frames.inside_replica().axis) is None:
            block = ops.agreed(block, self._disagreement())
        self.cell.write(block)

    def _disagreement(self) -> str:
        return (
            f"Variable {self.name!r} is the same on all replicas, but the value written to it can "
            "differ among them. Reduce the value with all_reduce first, or create a Variable with "
            'an aggregation: "SUM", "MEAN" or "ONLY_FIRST_REPLICA".'
        )

    def __copy__(self) -> Self:
        """A new variable with the same value."""
        require_untraced(self.name)
        clone = type(self).__new__(type(self))
        vars(clone).update(vars(self), cell=Cell(jnp.copy(self.cell.value), self.name))
        return clone

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else repr(self)

    def _refuse_in_place(self, _: Any) -> NoReturn:
        raise TypeError(
            f"An operator such as += would rebind the name and leave variable {self.name!r} as it "
            "is. Use assign, assign_add or assign_sub."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __ipow__ = _refuse_in_place

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.dtype}{list(self.shape)} {self.layout}>"


def update_all(variables: Sequence[DVariable], values: Sequence[Any], update: Update) -> None:
    """Writes to all the variables, or raises and writes to none."""
    values = [v._checked(x, update) for v, x in zip(variables, values, strict=True)]
    if frames.current() is None:
        if frames.compiling() or any(map(placement.is_tracer, values)):
            raise variables[0].cell.outside_function("written")
        for mesh in dict.fromkeys(variable.layout.mesh for variable in variables):
            _require_equal(
                mesh, [p for p in zip(variables, values, strict=True) if p[0].layout.mesh == mesh]
            )
    for variable, value in zip(variables, values, strict=True):
        variable._update(value, update)


def _require_equal(mesh: Mesh, writes: list[tuple[DVariable, Any]]) -> None:
    names = [f"value {i}" for i in range(len(writes))]
    values = [value for _, value in writes]
    for index, worker in agreement.differing(mesh, "a write to variables", names, values).items():
        raise ValueError(
            f"Workers 0 and {worker} wrote different values to {writes[index][0].name!r}, so its "
            "copies would differ. Take the chief's value first, with strategy.broadcast."
        )


def require_untraced(name: str) -> None:
    if frames.transforming():
        raise RuntimeError(
            f"A variable ({name}) was created inside a traced function, which would make it anew "
            "in each trace. Create variables, optimizers and metrics once, outside."
        )


def chiefs_values(mesh: Mesh, names: Sequence[str], values: Sequence[Any]) -> list[Any]:
    """The initial values for new variables. Only those that differ among workers are sent."""
    require_untraced(names[0] if names else "a tree")
    result = list(values)
    indices = sorted(agreement.differing(mesh, "the creation of variables", names, values))
    for i, value in zip(
        indices, agreement.from_chief(mesh, [values[i] for i in indices]), strict=True
    ):
        result[i] = value
    return result


def as_initial(value: Any, dtype: Any = None) -> Any:
    array = placement.as_array(value, dtype)
    if placement.is_key(array):
        return array
    wanted = array.dtype if dtype is None else np.dtype(dtype)
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise ValueError(f"JAX has no {wanted} by default. Set JAX_ENABLE_X64=1, or use 32 bits.")
    # The cast also drops a weak type, which would change after the first step and force a compile.
    return (
        array.astype(wanted) if array.dtype != wanted or getattr(array, "weak_type", 0) else array
    )


def is_narrowed(value: Any, dtype: Any = None) -> bool:
    if dtype is not None or not isinstance(value, np.ndarray | np.integer):
        return False
    return value.dtype.kind in "iu" and value.itemsize > jax.dtypes.result_type(value).itemsize


def _kind(dtype: Any) -> int:
    kinds = (np.bool_, np.integer, np.floating, np.complexfloating)
    return next((i for i, kind in enumerate(kinds) if jax.dtypes.issubdtype(dtype, kind)), -1)


@functools.cache
def _updater(update: Callable[[Any, Any], Any], sharding: jax.sharding.Sharding) -> Any:
    return jax.jit(update, out_shardings=sharding)
