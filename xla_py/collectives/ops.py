"""Collectives as a replica's code calls them. Each takes and returns per-replica values.

They only record a primitive. `xla_py.replicas` later merges the calls that can share a round and
hands them to a transport, so nothing here depends on how the data moves.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import ad_checkpoint, lax
from jax.extend import core
from jax.interpreters import ad, batching

from xla_py.tracing import frames, placement

# kind: one of a transport's Round, or a marker that moves no data: "agree" claims that all replicas
#   hold the same value, "own" keeps each replica's own, and "share" claims that the replicas'
#   values add up to what one device would compute.
# everyone: the operand is state, which replicas that sit the step out hold too.
collective_p = core.Primitive("xla_py_collective")
MARKERS = ("agree", "own", "share")
ROWS = "a count of rows"
# The names of divisors: the rows of all replicas, a count of something else, the replicas' number,
# and the rows as the weight of a gradient that is accumulated.
TOTAL, COUNT, REPLICAS, WEIGHT = "all rows", "a global count", "all replicas", "weight by rows"


def all_reduce(tree: Any, op: str = "sum", *, everyone: bool = False) -> Any:
    """Combines each leaf over the replicas with "sum", "max" or "min". All get the same bits."""
    if op == "sum":
        return _each(tree, lambda x, label: _call(_countable(x), "sum", label, everyone=everyone))
    if op not in ("max", "min"):
        raise ValueError(f'Unknown reduction {op!r}; expected "sum", "max" or "min".')
    stacked = all_gather(jax.tree.map(lambda x: jnp.asarray(x)[None], tree), everyone=everyone)
    return jax.tree.map(lambda x: getattr(x, op)(axis=0), stacked)


def total_size(size: int) -> jax.Array:
    """The sum over the replicas of a number that depends only on shapes."""
    return _call(jnp.float32(size), "sum", ROWS)


def all_gather(tree: Any, axis: int = 0, *, everyone: bool = False, label: str = "") -> Any:
    """Joins the replicas' leaves, which must have equal shapes, along `axis`."""

    def gather(x: jax.Array, path: str) -> jax.Array:
        return _call(x, "gather", label + path, axis=checked_axis(axis, x), everyone=everyone)

    return _each(tree, gather)


def gather_into(old: jax.Array, part: jax.Array, axis: int) -> jax.Array:
    """Joins every replica's `part` along `axis`, in the memory of `old` if that is used no more.

    XLA then computes `part` in its place, which saves copying it. It has no derivative.
    """
    start = replica_id() * part.shape[axis]
    whole = lax.dynamic_update_slice_in_dim(old, part, start, axis, allow_negative_indices=False)
    return _call(lax.stop_gradient(whole), "fill", "", axis=axis, everyone=True)


def reduce_scatter(tree: Any, axis: int = 0, *, everyone: bool = False) -> Any:
    """Sums each leaf over the replicas, and gives each replica its block along `axis`."""

    def scatter(x: jax.Array, path: str) -> jax.Array:
        dim, size = checked_axis(axis, x), frames.inside_replica().size
        if x.shape[dim] % size:
            raise ValueError(f"Cannot split axis {axis} of shape {x.shape} among {size} replicas.")
        return _call(_countable(x), "scatter", path, axis=dim, everyone=True)

    # Replicas that sit the step out get their blocks in either case.
    return _each(tree if everyone else own(tree), scatter)


def broadcast(tree: Any, root: int | None = None) -> Any:
    """Gives every replica the leaves of replica `root`, by default the first that has data."""
    active = frames.inside_replica().active
    source = active[0] if root is None else root
    if source not in active:
        raise ValueError(f"Cannot broadcast from replica {root}; those with data are {active}.")
    return _each(tree, lambda x, label: _call(x, "broadcast", label, root=source))


def agreed(x: jax.Array, complaint: str) -> jax.Array:
    """Returns `x`. The step is refused with `complaint` if `x` could differ among the replicas."""
    return _call(x, "agree", complaint)


def require_share(gradient: jax.Array, name: str) -> None:
    """The step is refused if a sum over the replicas would count `gradient` once for each."""
    _call(gradient, "share", name)


def divisor(x: Any, name: str) -> jax.Array:
    """Returns `x`, which the check of `require_share` then knows by one of the names above."""
    return ad_checkpoint.checkpoint_name(x, name)


def own(tree: Any) -> Any:
    """Returns `tree`, with zeros on replicas that sit the step out, for an update that all take."""
    if frames.inside_replica().uniform:
        return tree
    return _each(tree, lambda x, label: _call(x, "own", label))


def replica_id() -> jax.Array:
    return lax.axis_index(frames.inside_replica().axis)


def block(x: jax.Array, axis: int) -> jax.Array:
    """This replica's block of `x` along `axis`."""
    return block_at(x, axis, replica_id(), frames.inside_replica().size)


def block_at(x: jax.Array, axis: int, index: jax.Array, count: int) -> jax.Array:
    size = x.shape[axis] // count
    return lax.dynamic_slice_in_dim(x, index * size, size, axis, allow_negative_indices=False)


def checked_axis(axis: int, x: Any) -> int:
    if isinstance(axis, bool) or not -x.ndim <= axis < x.ndim:
        hint = " A scalar needs an axis first: pass value[None]." if x.ndim == 0 else ""
        raise ValueError(f"Axis {axis} does not exist in a value of shape {x.shape}.{hint}")
    return int(axis % x.ndim)


def kind_of(eqn: core.JaxprEqn) -> str | None:
    """Which of our collectives or markers an equation is, if it is one."""
    return eqn.params["kind"] if eqn.primitive is collective_p else None


def translate(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    """Applies the counterpart of one of `jax.lax`'s collectives, if it has one."""
    name, params = eqn.primitive.name, eqn.params
    axes = params.get("axes", params.get("axis_name"))
    if axes != (frames.inside_replica().axis,) or params.get("axis_index_groups"):
        return None
    (x,) = args
    if name in ("psum", "pmax", "pmin"):
        return [all_reduce(x, name[1:])]
    if name == "all_gather":
        axis = params["all_gather_dimension"]
        return [all_gather(x if params["tiled"] else jnp.expand_dims(x, axis), axis)]
    if name == "reduce_scatter":
        x = _call(x, "scatter", "", axis=params["scatter_dimension"])
        return [x if params["tiled"] else x.squeeze(params["scatter_dimension"])]
    return None


def _each(tree: Any, fn: Callable[[jax.Array, str], jax.Array]) -> Any:
    # The path goes into the tag that workers compare, so dictionaries must agree on their keys.
    return jax.tree.map_with_path(lambda p, x: fn(jnp.asarray(x), jax.tree_util.keystr(p)), tree)


def _countable(x: jax.Array) -> jax.Array:
    return x.astype(jnp.int32) if x.dtype == bool else x


def _call(
    x: jax.Array, kind: str, label: str, *, axis: int = 0, root: int = 0, everyone: bool = False
) -> jax.Array:
    replica = frames.inside_replica()
    if replica.size == 1:
        return x
    if placement.is_key(x):
        data = _call(jax.random.key_data(x), kind, label, axis=axis, root=root, everyone=everyone)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    size = replica.size if everyone else len(replica.active)
    return collective_p.bind(
        x, kind=kind, label=label, axis=axis, root=root, everyone=everyone, size=size
    )


def result_shape(x: Any, kind: str, axis: int, size: int) -> tuple[int, ...]:
    """The shape that a collective among `size` replicas makes of `x`."""
    shape = list(x.shape)
    if kind in ("gather", "scatter"):
        shape[axis] = shape[axis] * size if kind == "gather" else shape[axis] // size
    return tuple(shape)


@collective_p.def_abstract_eval
def _result_type(x: Any, *, kind: str, axis: int, size: int, **_: Any) -> Any:
    return x.update(shape=result_shape(x, kind, axis, size), weak_type=False)


def _transpose(cotangent: Any, _: Any, *, kind: str, **params: Any) -> list[Any]:
    if kind in MARKERS:
        return [cotangent]
    reverse = {"gather": "scatter", "scatter": "gather"}.get(kind, "sum")
    result = collective_p.bind(cotangent, kind=reverse, **params)
    if kind == "broadcast":
        result = jnp.where(replica_id() == params["root"], result, jnp.zeros_like(result))
    return [result]


def _batch(args: Any, dims: Any, *, axis: int, **params: Any) -> tuple[Any, int]:
    return collective_p.bind(jnp.moveaxis(args[0], dims[0], 0), axis=axis + 1, **params), 0


ad.deflinear2(collective_p, _transpose)
batching.primitive_batchers[collective_p] = _batch
