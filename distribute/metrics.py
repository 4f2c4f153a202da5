"""Sums and means over all the rows that the replicas have seen."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distribute import combining, context, weighting
from distribute.dtensor import dvariable
from distribute.dtensor.layout import Layout
from distribute.variable import Variable
from xla_py.tracing import cells, frames, placement

__all__ = ["Mean", "Sum"]


class Sum:
    """The weighted sum of everything passed to `update`. Make it in a strategy's scope.

    A step's floats are added up in at least 32 bits, and its integers exactly. The total is kept to
    about 48 bits, so counts stay exact far past float32's 2**24. Under x64 it has float64's range.

    Attributes:
      variables: its state, for checkpoints.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name or type(self).__name__.lower()
        dvariable.require_untraced(self.name)
        strategy = context.get_strategy()
        # The columns are the sum and the weight. Each is the first row plus the second.
        zeros, layout = placement.as_numpy(np.zeros((2, 2))), Layout.replicated(strategy.mesh, 2)
        self._totals = Variable.placed(strategy, zeros, layout, self.name)
        self.variables = {"totals": self._totals}

    def update(self, values: Any, weights: Any = None) -> None:
        """Inside `run`, adds this replica's values. Outside, adds global ones."""
        values = jax.lax.stop_gradient(jnp.asarray(placement.as_array(values)))
        if weights is None:
            count: Any = np.float32(values.size), np.uint32(values.size % 2**32)
        else:
            weights = jax.lax.stop_gradient(weighting.aligned(weights, values, "weights"))
            count = _sums(weights)
            values = weighting.weighted(_wide(values), _wide(weights))
        totals = combining.total((_sums(values), count))
        parts = jnp.stack([_exact(self._totals.dtype, *sums) for sums in totals], 1)
        self._totals.assign(_added(_added(self._totals.value(), parts[0]), parts[1]))

    def result(self) -> Any:
        """The global result: a NumPy float64, or an array in a trace. It needs no other worker."""
        return self._read()[0]

    def reset(self) -> None:
        self._totals.assign(np.zeros((2, 2), np.float32))

    def _read(self) -> Any:
        if frames.transforming():
            return self._totals.value().sum(0)
        with cells.dispatching:
            return np.array(self._totals.cell.read(), np.float64).sum(0)


class Mean(Sum):
    """The weighted mean of everything passed to `update`, or zero if nothing was."""

    def result(self) -> Any:
        total, weight = self._read()
        return total / (weight + (weight == 0))

    def count(self) -> Any:
        """The number of values so far, or the sum of their weights."""
        return self._read()[1]


def _wide(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return combining.widened(x)
    return x if x.itemsize >= 4 else x.astype(jnp.int32)


def _sums(x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The rounded sum, and for integers also the last 32 bits of the exact one."""
    exact = (
        None if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.uint32).sum(dtype=jnp.uint32)
    )
    return combining.widened(x).sum(), exact


def _exact(dtype: Any, rounded: jax.Array, last_bits: jax.Array | None) -> jax.Array:
    """The rounded sum, and what rounding took from it."""
    if last_bits is None or rounded.dtype == jnp.float64:
        high = rounded.astype(dtype)
        return jnp.stack(
            [high, jnp.where(jnp.isfinite(high), rounded - high, 0).astype(high.dtype)]
        )
    magnitude = jnp.fmod(jnp.abs(rounded), np.float32(2**32)).astype(jnp.uint32)
    error = last_bits - jnp.where(rounded < 0, -magnitude, magnitude)
    return jnp.stack([rounded, error.astype(jnp.int32).astype(jnp.float32)]).astype(dtype)


def _added(totals: jax.Array, term: jax.Array) -> jax.Array:
    """Knuth's two-sum: the second row collects what the first one rounds away."""
    high, low = totals
    rounded = high + term
    taken = rounded - high
    low = jnp.where(jnp.isfinite(rounded), low + ((high - (rounded - taken)) + (term - taken)), 0)
    high = rounded + low
    return jnp.stack([high, jnp.where(jnp.isfinite(high), low - (high - rounded), 0)])
