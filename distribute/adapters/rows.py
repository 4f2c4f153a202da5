"""Runs a model on each row by itself, which makes its random numbers independent of the split."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distribute import combining, scopes
from distribute.training import statistics
from distribute.training.random_stream import RandomStream
from xla_py.collectives import ops
from xla_py.rows import proof
from xla_py.tracing import frames, placement

_AXIS = "distribute_rows"


def map_rows(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    batch: Any,
    random: RandomStream | None = None,
    *,
    takes_batches: bool = False,
) -> tuple[Any, Any]:
    """Vectorizes `outputs, state = fn(key, row)`, where a row is a batch of length 1.

    The outputs are joined. The state must be the same for all rows, and comes once. Without
    `random` the key is None. A `fn` that takes longer batches must be proved to give the same
    for the global batch.
    """
    leaves, structure = jax.tree.flatten(batch)
    columns = _columns(leaves)

    def call(key: jax.Array | None, *values: jax.Array) -> tuple[Any, Any]:
        given = dict(zip(columns, values, strict=True))
        rows = structure.unflatten(given.get(i, x) for i, x in enumerate(leaves))
        return fn(key, rows) if key is None else fn(*rekeyed((key, rows), key))

    def on_row(key: jax.Array | None, row: list[jax.Array]) -> tuple[Any, Any]:
        outputs, state = call(key, *(x[None] for x in row))
        outputs, state = jax.tree.map(_only_row, outputs), _shared(state)
        if takes_batches:
            _prove(call, key, [*columns.values()])
        return outputs, state

    keys = random.per_row(columns) if random else None
    with scopes.setting(scopes.rows_axis, _AXIS):
        return jax.vmap(on_row, out_axes=(0, None), axis_name=_AXIS)(keys, [*columns.values()])


def moments(x: Any, axes: Sequence[int], mask: Any = None) -> tuple[jax.Array, jax.Array]:
    """Inside `map_rows`, the mean and variance along `axes` and over all rows of all replicas."""
    axes = (0, *(axis + 1 for axis in axes))
    return statistics.moments(combining.widened(x)[None], axes, where=mask)


def other_axes(x: Any, features: int | Sequence[int]) -> list[int]:
    return sorted(set(range(x.ndim)) - set((np.atleast_1d(features) % x.ndim).tolist()))


def rekeyed(tree: Any, key: jax.Array) -> Any:
    """`tree` with keys derived from `key` in place of its own."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        jax.random.split(jax.random.fold_in(key, i), x.shape) if placement.is_key(x) else x
        for i, x in enumerate(leaves)
    )


def has_rows(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and x.ndim > 0 and not placement.is_key(x)


def _columns(leaves: list[Any]) -> dict[int, Any]:
    """The leaves that have a value for each row."""
    arrays = {i: x for i, x in enumerate(leaves) if has_rows(x)}
    lengths = {len(x) for x in arrays.values()}
    if not lengths or len(lengths - {1}) > 1:
        raise ValueError(
            "The model needs arrays with one number of rows, but got the shapes "
            f"{[x.shape for x in arrays.values()]}. Give an array that all rows share a first axis "
            "of length 1."
        )
    return {i: x for i, x in arrays.items() if len(x) == max(lengths)}


def _prove(call: Callable[..., tuple[Any, Any]], key: Any, columns: list[Any]) -> None:
    """Refuses `call` unless one row at a time gives what the global batch would."""

    def trace(lengths: Sequence[int]) -> Any:
        types = [
            jax.ShapeDtypeStruct((length, *x.shape[1:]), jax.typeof(x).dtype)
            for length, x in zip(lengths, columns, strict=True)
        ]
        return jax.make_jaxpr(call, return_shape=True)(key, *types)

    own = len(columns[0])
    replica = frames.replica()
    if replica and replica.rows and replica.all_rows:
        length = max(own * replica.all_rows // replica.rows, 2)
    else:
        length = max(own * combining.num_active(), 2)
    single, (outputs, _) = trace([1] * len(columns))
    failures = []
    for shared in _guesses(len(columns)) if own == 1 else [()]:
        try:
            whole, _ = trace([1 if i in shared else length for i in range(len(columns))])
            proof.prove(whole, single, length, len(jax.tree.leaves(outputs)))
        except (proof.Unproved, TypeError, ValueError) as error:
            failures.append(error)
            continue
        for i in shared if replica else ():
            ops.agreed(jnp.asarray(columns[i]), _refusal(failures[0]))
        return
    if isinstance(failures[0], proof.Unproved):
        raise ValueError(_refusal(failures[0])) from None
    failures[0].add_note(f"This is the model's own call on a batch of {length} rows.")
    raise failures[0]


def _guesses(count: int) -> list[tuple[int, ...]]:
    """Which arrays all rows might share. On a replica with one row they look like the others."""
    others = range(1, count)
    few = (each for size in range(count - 1) for each in itertools.combinations(others, size))
    return [*itertools.islice(few, 16), tuple(others)]


def _refusal(cause: Exception) -> str:
    return (
        "As far as can be proved, the model mixes the rows of its batch or depends on their "
        f"number, by {cause}. In apply it sees one row at a time, and a scalar result must be a "
        "mean over the rows. Use distribute.moments, or return the rows and combine them after "
        "apply."
    )


def _only_row(output: Any) -> Any:
    if jnp.ndim(output) and len(output) != 1:
        raise ValueError(
            f"For a batch of one row the model returned shape {output.shape}. Each output must be "
            "a scalar, or have the rows along its first axis."
        )
    return output[0] if jnp.ndim(output) else output


@jax.custom_batching.custom_vmap
def _same(leaf: jax.Array) -> jax.Array:
    return leaf


@_same.def_vmap
def _refuse(size: int, batched: list[bool], leaf: jax.Array) -> Any:
    raise ValueError(
        f"A layer writes state of shape {leaf.shape[1:]} that depends on a single row, so it "
        "would depend on how the batch is split. Only batch norm's statistics can be shared. "
        "Return such a value as an output."
    )


def _shared(state: Any) -> Any:
    return jax.tree.map(_same, jax.lax.stop_gradient(state))
