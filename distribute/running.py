"""Runs a function on a group's replicas, and combines what they return."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distribute import combining, values
from distribute.dtensor import agreement, host_batch
from distribute.dtensor.mesh import Mesh
from distribute.enums import ReduceOp
from distribute.replica_context import Merged
from distribute.values import PerReplica
from xla_py.collectives.group import Group
from xla_py.replicas import runner
from xla_py.tracing import frames, placement
from xla_py.tracing.compiled_function import Function


def run(
    group: Group,
    owner: Hashable,
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    *,
    mirrored_results: bool = False,
) -> Any:
    """Each replica sees its own piece of a PerReplica, and every other argument as it is."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced: dict[int, Any] = {}
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, PerReplica):
            traced[i] = values.unwrap(group, leaf)
        elif isinstance(leaf, jax.Array):
            traced[i] = leaf, None
        elif isinstance(leaf, np.ndarray | np.number | np.bool_):
            traced[i] = placement.as_numpy(leaf), None

    def call(*tracers: jax.Array) -> Any:
        given = dict(zip(traced, tracers, strict=True))
        args, kwargs = tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return fn(*args, **kwargs)

    call.__name__ = getattr(fn, "__name__", "run")
    arrays, pieces = [x for x, _ in traced.values()], [p for _, p in traced.values()]
    results = runner.run(group, owner, call, arrays, pieces, mirrored_results=mirrored_results)
    if mirrored_results:
        return results.tree.unflatten(results.arrays)
    wrapped = map(functools.partial(values.wrap, group), results.pieces, results.arrays)
    return results.tree.unflatten(wrapped)


def reduce(group: Group, op: ReduceOp, value: Any, axis: combining.Axes) -> Any:
    def of_equal_copies(x: jax.Array) -> jax.Array:
        if op is ReduceOp.MEAN:
            return combining.like(combining.widened(x).mean(combining.checked_axes(axis, x)), x)
        if axis is None and group.size > 1:
            raise ValueError(
                "Cannot SUM a value that is not per replica with axis=None: it is unclear whether "
                "to count it once or for each replica. Reduce what strategy.run returned."
            )
        return x.sum(combining.checked_axes(axis, x)) * group.size

    axes = tuple(axis) if isinstance(axis, list) else axis
    return _combine(group, value, op, axes, of_equal_copies)


def gather(group: Group, value: Any, axis: int) -> Any:
    return _combine(group, value, None, axis, lambda x: x)


def _combine(
    group: Group, value: Any, op: ReduceOp | None, axis: Any, plain: Callable[[Any], Any]
) -> Any:
    """Reduces with `op`, or gathers if it is None. `plain` takes what all replicas share."""
    pairs, tree = jax.tree.flatten_with_path(value, is_leaf=host_batch.is_column)
    results: dict[str, Any] = {}
    on_host: dict[str, Any] = {}
    # Leaves that the same replicas have travel together. Their paths go into the workers' check.
    together: dict[Hashable, dict[str, PerReplica]] = collections.defaultdict(dict)
    for path, leaf in pairs:
        name = jax.tree_util.keystr(path)
        if isinstance(leaf, PerReplica):
            results[name] = None
            together[values.unwrap(group, leaf)[1].absent][name] = leaf
            _check_shapes(name, leaf, axis)
        elif isinstance(leaf, Merged):
            results[name] = _on_replica(op, leaf.own, axis)
        else:
            array = placement.as_array(leaf)
            results[name] = plain(jnp.asarray(array))
            if not placement.is_tracer(array) and getattr(array, "is_fully_addressable", True):
                on_host[name or "a value"] = array
    if on_host and group.mesh.is_multi_process and not frames.transforming():
        _require_equal(group, on_host)
    for leaves in together.values():
        results.update(_across(group, op, axis, leaves))
    return tree.unflatten(results.values())


def _require_equal(group: Group, named: dict[str, Any]) -> None:
    """A plain value stands for one that all replicas share, which a worker's own may not be."""
    mesh, names = Mesh.from_jax(group.mesh), list(named)
    found = agreement.differing(mesh, "a reduce or gather", names, list(named.values()))
    for index, worker in found.items():
        raise ValueError(
            f"Cannot combine {names[index]}: it is not per replica, but workers 0 and {worker} "
            "differ in it. Give each replica its part with "
            "strategy.experimental_distribute_values_from_function, and combine that."
        )


@functools.partial(Function, static_argnums=2)
def _across(group: Group, op: ReduceOp | None, axis: Any, leaves: dict[str, PerReplica]) -> Any:
    return run(group, None, _on_replica, (op, leaves, axis), {}, mirrored_results=True)


def _on_replica(op: ReduceOp | None, tree: Any, axis: Any) -> Any:
    return combining.reduce(op, tree, axis) if op else combining.gather(tree, axis)


def _check_shapes(name: str, leaf: PerReplica, axis: combining.Axes) -> None:
    shapes = set(leaf._facts.pieces.present.values())
    if len(shapes) > 1:
        free = combining.checked_axes(axis, jax.ShapeDtypeStruct(min(shapes), leaf.dtype))
        if len({tuple(np.delete(shape, free)) for shape in shapes}) > 1:
            raise ValueError(
                f"Cannot combine {name or 'a value'} with axis={axis}: it has {leaf._facts}. "
                "Only the length along `axis` may differ, so pass the axis of the rows."
            )
