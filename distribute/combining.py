"""Sums, means and joins over the replicas, as each replica computes them inside `run`.

Only replicas that have rows in this step take part. Outside `run` there is one replica.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from distribute.enums import ReduceOp
from xla_py.collectives import ops
from xla_py.tracing import frames

Axes = int | Sequence[int] | None


def num_active() -> int:
    replica = frames.replica()
    return len(replica.active) if replica else 1


def total(tree: Any) -> Any:
    return ops.all_reduce(tree) if frames.replica() else tree


def total_size(size: int) -> int | jax.Array:
    """The sum of a number that depends only on shapes. With equal shapes nothing is sent."""
    replica = frames.replica()
    if replica is None or replica.even:
        return size * num_active()
    return ops.total_size(size)


def widened(x: Any) -> jax.Array:
    """`x` as floats of at least 32 bits, in which to add it up."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.inexact) and x.itemsize >= 4:
        return x
    return x.astype(jnp.float64 if x.itemsize == 8 else jnp.float32)


def like(result: jax.Array, x: jax.Array) -> jax.Array:
    """Undoes `widened`, except that the mean of integers stays a float."""
    return result.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else result


def checked_axes(axis: Axes, x: Any) -> tuple[int, ...]:
    axes = () if axis is None else axis if isinstance(axis, Sequence) else (axis,)
    return tuple(ops.checked_axis(each, x) for each in axes)


def reduce(op: ReduceOp, tree: Any, axis: Axes) -> Any:
    """Reduces over the replicas and along `axis`, as if they had been joined along it."""
    tree = jax.tree.map(jnp.asarray, tree)

    def partial(x: jax.Array) -> jax.Array:
        # A replica's part of a sum may not fit the type that the whole does.
        x = widened(x) if op is ReduceOp.MEAN or jnp.issubdtype(x.dtype, jnp.inexact) else x
        return x if axis is None and x.itemsize >= 4 else x.sum(checked_axes(axis, x))

    def finished(summed: jax.Array, x: jax.Array) -> jax.Array:
        if op is ReduceOp.SUM:
            return like(summed, x)
        size = math.prod(x.shape[each] for each in checked_axes(axis, x))
        return like(summed / (num_active() if axis is None else total_size(size)), x)

    return jax.tree.map(finished, total(jax.tree.map(partial, tree)), tree)


def gather(tree: Any, axis: int) -> Any:
    """Joins the replicas' leaves along `axis`, in which their lengths may differ."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    axes = [ops.checked_axis(axis, x) for x in leaves]
    if (replica := frames.replica()) is None:
        return structure.unflatten(leaves)
    lengths = replica.survey(tuple(x.shape[a] for x, a in zip(leaves, axes, strict=True)))
    by_leaf = list(zip(leaves, axes, zip(*lengths, strict=True), strict=True))
    padded = structure.unflatten([_padded(x, a, max(sizes)) for x, a, sizes in by_leaf])
    joined = jax.tree.leaves(ops.all_gather(padded, axis))
    return structure.unflatten(
        [_trimmed(y, a, sizes) for y, (_, a, sizes) in zip(joined, by_leaf, strict=True)]
    )


def _padded(x: jax.Array, axis: int, length: int) -> jax.Array:
    if x.shape[axis] == length:
        return x
    missing = (*x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :])
    return lax.concatenate([x, jnp.zeros(missing, x.dtype)], axis)


def _trimmed(joined: jax.Array, axis: int, sizes: Sequence[int]) -> jax.Array:
    if min(sizes) == (step := max(sizes)):
        return joined
    parts = [
        lax.slice_in_dim(joined, i * step, i * step + n, axis=axis) for i, n in enumerate(sizes)
    ]
    return lax.concatenate(parts, axis)
