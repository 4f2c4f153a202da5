"""Variables that belong to a strategy."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from distribute import combining, context, running, scopes, values
from distribute.dtensor import arrays, dvariable
from distribute.dtensor.dvariable import DVariable, Update
from distribute.dtensor.layout import Layout
from distribute.enums import ReduceOp
from distribute.enums import VariableAggregation as Aggregation
from distribute.enums import VariableSynchronization as Synchronization
from distribute.strategy import Strategy
from xla_py.collectives import ops
from xla_py.collectives.group import Group
from xla_py.replicas import pieces
from xla_py.tracing import frames
from xla_py.tracing.cells import Cell
from xla_py.tracing.compiled_function import Function


class Variable(DVariable):
    """A mutable array in the current strategy's scope. Every worker starts from the chief's value.

    Outside `run` it is one global value. Inside `run`:

    - With synchronization ON_WRITE, the default, a write combines the replicas' values by
      `aggregation`. With aggregation NONE they must be the same on all replicas.
    - With ON_READ each replica has a copy of its own. A read outside `run` combines the copies by
      `aggregation`, and so every worker must make it.

    Args:
      initial_value: an array, or a function that returns one.
      trainable: whether an optimizer updates it. By default, if it is inexact and not ON_READ.
    """

    def __init__(
        self,
        initial_value: Any,
        *,
        trainable: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
        synchronization: Synchronization | str = Synchronization.AUTO,
        aggregation: Aggregation | str = Aggregation.NONE,
    ) -> None:
        strategy = context.get_strategy()
        given = initial_value() if callable(initial_value) else initial_value
        value = dvariable.as_initial(given, dtype)
        self.narrowed = dvariable.is_narrowed(given, dtype)
        (value,) = dvariable.chiefs_values(strategy.mesh, [name or "a variable"], [value])
        on_read = Synchronization(synchronization) is Synchronization.ON_READ
        if on_read and trainable:
            raise ValueError(
                "An ON_READ variable cannot be trainable: its copies would drift apart."
            )
        layout = None if on_read else layout_for(strategy, name or "", value, trainable)
        trainable = False if on_read else trainable
        self._join(strategy, value, layout, name, trainable, Aggregation(aggregation), on_read)

    @classmethod
    def placed(
        cls,
        strategy: Strategy,
        value: Any,
        layout: Layout | None,
        name: str,
        trainable: bool | None = False,
        aggregation: Aggregation = Aggregation.NONE,
    ) -> Self:
        """A variable from a value that the workers are known to agree on."""
        self = cls.__new__(cls)
        self._join(strategy, value, layout, name, trainable, aggregation, False)
        return self

    def _join(
        self,
        strategy: Strategy,
        value: Any,
        layout: Layout | None,
        name: str | None,
        trainable: bool | None,
        aggregation: Aggregation,
        on_read: bool,
    ) -> None:
        inexact = jax.dtypes.issubdtype(value.dtype, np.inexact)
        if aggregation is Aggregation.MEAN and not inexact:
            raise ValueError(f"A MEAN variable needs a float dtype, got {value.dtype}.")
        if layout is None and not on_read and aggregation is Aggregation.NONE:
            aggregation = Aggregation.MEAN if inexact else Aggregation.ONLY_FIRST_REPLICA
        self.strategy, self.aggregation = strategy, aggregation
        self.synchronization = Synchronization.ON_READ if on_read else Synchronization.ON_WRITE
        self.has_copies = layout is None
        self._start(value, layout or Layout.replicated(strategy.mesh, value.ndim), name, trainable)
        strategy._variables[self] = None

    def _new_cell(self, value: Any) -> Cell:
        if not self.has_copies:
            return super()._new_cell(value)
        return Cell(self._as_copies(value), self.name)

    @property
    def values(self) -> tuple[jax.Array, ...]:
        """The value on each of this worker's replicas."""
        group = self.strategy.group
        if not self.has_copies:
            return (self.value(),) * len(set(group.local_replicas))
        return tuple(jnp.copy(copy[0]) for copy in _per_replica(group, self.cell.read()).values)

    def value(self, dtype: Any = None) -> jax.Array:
        """The whole value, which later writes leave alone. Inside `run`, this replica's."""
        self._check_strategy()
        if not self.has_copies:
            return super().value(dtype)
        if scopes.in_run():
            value = self.read_block()
        elif self.aggregation is Aggregation.NONE:
            raise ValueError(
                f"Variable {self.name!r} is ON_READ with aggregation NONE, so it has no value "
                "outside run. Give it an aggregation, or read its copies from `values`."
            )
        elif frames.replica():
            value = _combined(self.aggregation, self.cell.read())
        else:
            value = _combine_copies(self.strategy.group, self.aggregation, self.cell.read())
        return value if dtype is None else value.astype(dtype)

    def read_block(self) -> jax.Array:
        self._check_strategy()
        return self.cell.read()[0] if self.has_copies else self.cell.read()

    def write_block(self, block: jax.Array) -> None:
        super().write_block(block[None] if self.has_copies else block)

    def _checked(self, value: Any, update: Update) -> Any:
        self._check_strategy()
        summed = self.has_copies and self.aggregation is Aggregation.SUM
        if summed and update and not scopes.in_run():
            raise ValueError(
                f"Variable {self.name!r} is ON_READ with aggregation SUM, so it can be added to "
                "inside run only. Outside, use assign."
            )
        return super()._checked(value, update)

    def _update(self, value: Any, update: Update) -> None:
        if not self.has_copies:
            super()._update(self._aggregated(value) if scopes.in_run() else value, update)
        elif frames.replica():
            if self.aggregation is Aggregation.SUM and scopes.merging.get():
                value = jnp.where(ops.replica_id() == 0, value, jnp.zeros_like(value))
            value = self._for_idle_replicas_too(value, update)
            self.write_block(update(self.read_block(), value) if update else value)
        else:
            copies = self._as_copies(value)
            self.cell.write(update(self.cell.read(), copies) if update else copies)

    def _for_idle_replicas_too(self, value: jax.Array, update: Update) -> jax.Array:
        """Gives a replica with no rows what leaves the aggregate as the others alone make it."""
        replica = frames.inside_replica()
        if len(replica.active) == replica.size:
            return value
        if self.aggregation in (Aggregation.MEAN, Aggregation.ONLY_FIRST_REPLICA):
            neutral = self._aggregated(value)
        elif self.aggregation is Aggregation.NONE and not update:
            neutral = self.read_block()
        else:
            return ops.own(value)
        return jnp.where(
            jnp.isin(ops.replica_id(), np.array(replica.active)), ops.own(value), neutral
        )

    def __copy__(self) -> Self:
        clone = super().__copy__()
        self.strategy._variables[clone] = None
        return clone

    def _aggregated(self, value: jax.Array) -> Any:
        if self.aggregation is Aggregation.NONE:
            return value
        if self.aggregation is Aggregation.ONLY_FIRST_REPLICA:
            return ops.broadcast(value)
        return combining.reduce(ReduceOp(self.aggregation), value, None).astype(self.dtype)

    def _as_copies(self, value: Any) -> jax.Array:
        whole = arrays.relayout(value, self.layout)
        return _spread(self.strategy.group, self.aggregation is Aggregation.SUM, whole)

    def _check_strategy(self) -> None:
        replica = frames.replica()
        if replica and replica.owner is not self.strategy:
            raise ValueError(
                f"Variable {self.name!r} belongs to {self.strategy}, but {replica.owner} runs this "
                "step. Create it inside `with strategy.scope():` of the strategy that uses it."
            )


def layout_for(strategy: Strategy, name: str, value: Any, trainable: bool | None) -> Layout | None:
    other = scopes.colocated.get()
    if other is not None and other.ndim == value.ndim:
        return None if other.has_copies else other.layout
    if trainable is None:
        trainable = bool(jax.dtypes.issubdtype(value.dtype, np.inexact))
    return strategy.variable_layout(name, value.shape, value.dtype, trainable)


def _per_replica(group: Group, copies: jax.Array) -> values.PerReplica:
    return values.wrap(group, pieces.of([(1, *copies.shape[1:])] * group.size), copies)


@functools.partial(Function, static_argnums=1)
def _spread(group: Group, summed: bool, value: jax.Array) -> jax.Array:
    copies = jnp.broadcast_to(value, (group.size, *value.shape))
    if summed:  # The first replica holds it all, so that it counts once and exactly.
        copies = jnp.pad(value[None], [(0, group.size - 1)] + [(0, 0)] * value.ndim)
    return jax.lax.with_sharding_constraint(copies, group.by_replica)


@Function
def _combine_copies(group: Group, aggregation: Aggregation, copies: jax.Array) -> Any:
    args = aggregation, _per_replica(group, copies)
    return running.run(group, None, _combined, args, {}, mirrored_results=True)


def _combined(aggregation: Aggregation, copy: jax.Array) -> jax.Array:
    if aggregation is Aggregation.ONLY_FIRST_REPLICA:
        return ops.all_gather(copy, everyone=True)[0]
    total = ops.all_reduce(copy[0], everyone=True)
    return total if aggregation is Aggregation.SUM else total / frames.inside_replica().size
