"""Turns a batch, as an input library yields it, into a tree of NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from xla_py.tracing import placement

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)


def is_column(node: Any) -> bool:
    """A list of numbers, however nested, is one array. A list of arrays is a container."""
    first = node
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(node, range) or (
        isinstance(node, list) and isinstance(first, (*_SCALARS, list))
    )


def is_table(source: Any) -> bool:
    """Whether it is a table or a column of pandas or Arrow, which do not index or yield rows."""
    marks = "iloc", "__arrow_c_stream__", "__arrow_c_array__"
    return hasattr(source, "__array__") and any(hasattr(type(source), mark) for mark in marks)


def as_rows(source: Any) -> Any:
    """Something whose items are the rows of `source`."""
    # Indexing a device array takes a round trip for each row.
    if is_table(source) or hasattr(source, "__dlpack__") or isinstance(source, range):
        return np.asanyarray(source)
    return on_host(source)


def on_host(source: Any) -> Any:
    """Hugging Face's JAX format puts rows on the job's first device, which is another worker's."""
    form = getattr(source, "format", None)
    if hasattr(source, "with_format") and isinstance(form, dict) and form["type"] == "jax":
        options = {key: value for key, value in form["format_kwargs"].items() if key != "device"}
        return source.with_format("numpy", form["columns"], form["output_all_columns"], **options)
    return source


def flatten(batch: Any) -> tuple[list[str], list[Any], Any]:
    """The name of each leaf, the leaves, and the tree."""
    pairs, tree = jax.tree.flatten_with_path(batch, is_leaf=is_column)
    return ["batch" + jax.tree_util.keystr(path) for path, _ in pairs], [x for _, x in pairs], tree


def convert(batch: Any) -> tuple[list[np.ndarray], Any]:
    """The leaves, which are numbers with equally many rows, and the tree."""
    names, leaves, tree = flatten(batch)
    arrays = [as_numbers(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
    count_rows(names, arrays)
    return arrays, tree


def as_numbers(name: str, leaf: Any) -> np.ndarray:
    try:
        if type(leaf) is not np.ndarray and is_table(leaf):
            leaf = np.asarray(leaf)
        if type(leaf) is np.ndarray and leaf.dtype.hasobject:
            leaf = _nested(leaf)
        return placement.as_numpy(leaf)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not a rectangular array of numbers: {error} Pad its rows to one length, "
            "or drop or encode it. If it holds several columns, make it a dict or a tuple."
        ) from None


def _nested(node: Any) -> Any:
    """A table holds a column of vectors, or columns of several types, as objects."""
    if isinstance(node, np.ndarray) and node.dtype.hasobject:
        return [_nested(child) for child in node] if node.ndim else node.item()
    return node


def count_rows(names: Sequence[str], leaves: Sequence[Any]) -> int:
    if not leaves:
        raise ValueError("Expected a batch with at least one array, got an empty one.")
    for name, leaf in zip(names, leaves, strict=True):
        if isinstance(leaf, _SCALARS) or getattr(leaf, "shape", None) == ():
            raise ValueError(
                f"{name} is a scalar, but every leaf of a batch needs a first axis of rows. "
                "If these are single examples, batch them with distribute.Batches."
            )
        if len(leaf) != len(leaves[0]):
            raise ValueError(
                f"{names[0]} has {len(leaves[0])} rows but {name} has {len(leaf)}. Every leaf of "
                "a batch must have the same number of rows."
            )
    return len(leaves[0])


def stack(examples: Sequence[Any]) -> Any:
    """Joins examples into a batch. A leaf whose shape varies becomes an array of objects."""

    def join(*leaves: Any) -> Any:
        arrays = [np.asarray(leaf) for leaf in leaves]
        if len({array.shape for array in arrays}) == 1:
            return np.stack(arrays)
        return np.fromiter(arrays, object)

    return jax.tree.map(join, *examples, is_leaf=is_column)
