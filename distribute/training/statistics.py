"""Statistics of the global batch, for batch normalization."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from distribute import combining, scopes
from xla_py.rows import graph


@jax.named_scope(graph.ALL_ROWS)
def moments(
    x: Any, axis: combining.Axes, *, keepdims: bool = False, where: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The mean and the population variance along `axis`, as one device would compute them.

    `x` is this replica's rows. If `axis` includes 0, or is None, the results are global: they are
    over the rows of all replicas. They are differentiable.

    Args:
      where: which elements count, broadcast as in NumPy. The moments of no elements are zero.
    """
    x = jnp.asarray(x)
    axes = tuple(range(x.ndim)) if axis is None else combining.checked_axes(axis, x)
    kept = None if where is None else jnp.broadcast_to(where, x.shape).astype(bool)
    if 0 in axes and (name := scopes.rows_axis.get()):
        x, kept = jax.lax.all_gather((x, kept), name, tiled=True)  # Under vmap, only a reshape.

    def masked(terms: jax.Array) -> jax.Array:
        return terms if kept is None else jnp.where(kept, terms, 0)

    def total(terms: jax.Array) -> jax.Array:
        own = terms.sum(axes, keepdims=True)
        return combining.total(own) if 0 in axes else own

    wide = combining.widened(x)
    if kept is None:
        size = math.prod(x.shape[each] for each in axes)
        count = combining.total_size(size) if 0 in axes else size
    else:
        count = jnp.maximum(total(combining.widened(kept)), 1)
    # Two passes, because the mean of the squares loses a small variance around a large mean.
    center = total(masked(wide)) / count
    # Any fixed point gives the same function. With one, the backward sums can travel together.
    fixed = jax.lax.stop_gradient(center)
    variance = total(_square(masked(wide - fixed))) / count - _square(center - fixed)
    if not keepdims:
        center, variance = center.squeeze(axes), variance.squeeze(axes)
    return combining.like(center, x), combining.like(variance, x).real


def _square(x: jax.Array) -> jax.Array:
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)
