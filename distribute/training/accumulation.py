"""Adds up the gradients of several batches, each weighted by its count."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distribute.dtensor.layout import Layout
from distribute.enums import VariableAggregation
from distribute.training import losses
from distribute.training.weights import Weights
from distribute.variable import Variable
from xla_py.collectives import ops
from xla_py.tracing import frames

Arrays = list[jax.Array]


class Window:
    """Its methods work inside `run`.

    Each replica adds up its own gradients, and they are combined once, at the end. With sharded
    weights that would take a whole model's memory, so there each batch's are combined at once.
    """

    def __init__(self, weights: Weights, combine: Callable[[Arrays], Arrays]) -> None:
        strategy = weights.strategy
        self._combine = combine
        self._at_once = any(not v.layout.is_fully_replicated() for v in weights.variables)
        scalar = Layout.replicated(strategy.mesh, 0)
        self.batches = Variable.placed(strategy, np.int32(0), scalar, "optimizer/window/batches")
        self._count = Variable.placed(strategy, np.float32(0), scalar, "optimizer/window/count")
        self._sums = []
        for variable, layout in zip(weights.variables, weights.layouts, strict=True):
            dtype = jnp.promote_types(variable.dtype, jnp.float32)
            zeros = np.broadcast_to(np.zeros((), dtype), variable.shape)
            how = VariableAggregation.NONE if self._at_once else VariableAggregation.SUM
            name = f"optimizer/window/{variable.name}"
            self._sums.append(
                Variable.placed(
                    strategy, zeros, layout if self._at_once else None, name, False, how
                )
            )
        self.variables = {
            "batches": self.batches,
            "count": self._count,
            "sums": weights.as_tree(self._sums),
        }

    def add(self, gradients: Arrays, count: Any) -> None:
        if count is None and (rows := frames.inside_replica().rows) is not None:
            count = ops.divisor(rows, ops.WEIGHT)
        if count is None:
            raise ValueError(
                "The arguments of this step show no single number of rows, so the weight of its "
                "gradients in the window is unclear. Pass count= to apply_gradients."
            )
        weight = losses.global_count(count).astype(jnp.float32)
        terms = self._combine(gradients) if self._at_once else gradients
        for total, term in zip(self._sums, terms, strict=True):
            total.write_block(total.read_block() + term.astype(total.dtype) * weight)
        self._count.assign_add(weight)
        self.batches.assign_add(1)

    def take(self) -> Arrays:
        """Returns the combined gradients of the whole window, and starts the next."""
        count = self._count.value()
        means = [total.read_block() / jnp.where(count > 0, count, 1) for total in self._sums]
        for variable in (*self._sums, self._count, self.batches):
            variable.write_block(jnp.zeros_like(variable.read_block()))
        return means if self._at_once else self._combine(means)
