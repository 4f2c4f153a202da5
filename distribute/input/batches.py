"""Batches of a source that can be read in any order."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from distribute import arguments
from distribute.dtensor import host_batch


class Batches:
    """Global batches of `source`. Once distributed, each worker reads only its own rows.

    Args:
      source: a dict or tuple of arrays or memory maps with equally many rows, or one such array.
        A pandas or Arrow table is a matrix, and one of its columns a vector. Or a list, or anything
        else with `len` and indexing, such as a Hugging Face dataset, whose items are examples.
      global_batch_size: the rows in each step, over all replicas.
      shuffle: take a new order in each epoch. It depends only on `seed` and the epoch.
      drop_remainder: leave out a last batch that is short.
      transform: applied to the rows that a worker has read, as a tree of NumPy arrays. It must keep
        their number. A leaf whose examples differ in shape comes as an array of objects, to pad.
        If it needs a second argument, that is a list with a NumPy generator for each row, which
        depends only on `seed`, the epoch and the row.
    """

    def __init__(
        self,
        source: Any,
        global_batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_remainder: bool = False,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        self.global_batch_size = arguments.whole("global_batch_size", global_batch_size, least=1)
        self._seed = arguments.whole("seed", seed, least=0)
        self._shuffle, self._drop_remainder, self._transform = shuffle, drop_remainder, transform
        self._takes_generators = transform is not None and _needs_two_arguments(transform)
        if not hasattr(source, "__len__") and not jax.tree_util.is_tree_node(type(source)):
            raise TypeError(
                f"Batches needs arrays, or something with len and indexing, got a "
                f"{type(source).__name__}. If it yields batches, distribute it as it is."
            )
        if isinstance(source, Mapping):
            source = dict(source)
        # A list holds examples, at any depth. Other containers hold columns.
        pairs, self._tree = jax.tree.flatten_with_path(source, is_leaf=lambda x: type(x) is list)
        names = ["source" + jax.tree_util.keystr(path) for path, _ in pairs]
        columns = [host_batch.as_rows(column) for _, column in pairs]
        self.columns = dict(zip(names, columns, strict=True))
        self.num_rows = host_batch.count_rows(names, columns)
        self.reading = _Lock()
        self._epoch = 0

    def __len__(self) -> int:
        full, rest = divmod(self.num_rows, self.global_batch_size)
        return full + bool(rest and not self._drop_remainder)

    def __iter__(self) -> Iterator[Any]:
        """Yields one epoch of whole batches, as trees of NumPy arrays."""
        self._epoch += 1
        yield from self.epoch(self._epoch - 1)

    def epoch(self, number: int, pipeline: int = 0) -> Iterator[Any]:
        """The batches of one epoch. The rows of each input pipeline get their own randomness."""
        for rows in self.rows(number, 0):
            leaves, tree = self.transformed(self.take(rows), rows + (pipeline << 48), number)
            yield tree.unflatten(leaves)

    @property
    def is_regular(self) -> bool:
        """Whether all rows are known to have one shape, so that any worker knows the others'."""
        columns = self.columns.values()
        plain = all(isinstance(c, np.ndarray) and not c.dtype.hasobject for c in columns)
        return plain and self._transform is None

    @property
    def is_in_memory(self) -> bool:
        return self.is_regular and not any(isinstance(c, np.memmap) for c in self.columns.values())

    @property
    def has_transform(self) -> bool:
        return self._transform is not None

    def rows(self, epoch: int, start: int) -> Iterator[np.ndarray]:
        """The row numbers of each batch, from place `start` in the epoch's order."""
        # NumPy keeps RandomState's stream fixed, so a saved position holds after an upgrade.
        words = self._seed_words(epoch)
        order = np.random.RandomState(words).permutation(self.num_rows) if self._shuffle else None
        for first in range(start, self.num_rows, self.global_batch_size):
            last = min(first + self.global_batch_size, self.num_rows)
            if last - first == self.global_batch_size or not self._drop_remainder:
                yield np.arange(first, last) if order is None else order[first:last]

    def read(self, rows: np.ndarray, epoch: int) -> tuple[list[np.ndarray], Any]:
        """The leaves and the tree of these rows. The leaves share no memory with the source."""
        return self.transformed(self.take(rows), rows, epoch)

    def take(self, rows: np.ndarray) -> Any:
        with self.reading:
            return self._tree.unflatten([_take(column, rows) for column in self.columns.values()])

    def transformed(self, batch: Any, rows: np.ndarray, epoch: int) -> tuple[list[np.ndarray], Any]:
        if self._transform is None:
            return host_batch.convert(batch)
        more = [self._generators(rows, epoch)] if self._takes_generators else []
        leaves, tree = host_batch.convert(self._transform(batch, *more))
        if len(leaves[0]) != len(rows):
            raise ValueError(
                f"transform turned {len(rows)} rows into {len(leaves[0])}. It must keep their "
                "number: filter the source first, or return a weight for each row."
            )
        return [leaf.copy() for leaf in leaves], tree

    def settings(self) -> dict[str, Any]:
        """What decides the order of the rows."""
        return {"rows": self.num_rows, "seed": self._seed if self._shuffle else None}

    def agreement(self) -> dict[str, Any]:
        """The settings that must be equal on all workers."""
        return self.settings() | {
            "global_batch_size": self.global_batch_size,
            "drop_remainder": self._drop_remainder,
            "kind of transform": self._transform and 1 + self._takes_generators,
        }

    def _seed_words(self, epoch: int) -> list[int]:
        return [*divmod(self._seed % 2**64, 2**32), epoch]

    def _generators(self, rows: np.ndarray, epoch: int) -> list[np.random.Generator]:
        words = self._seed_words(epoch)
        return [np.random.default_rng([*words, *divmod(row, 2**32)]) for row in rows.tolist()]


class _Lock(threading.Condition):
    """A source is read by one thread at a time. A copy of its Batches gets a new lock."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lock, ()


def _needs_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return False
    try:
        signature.bind(None)
    except TypeError:
        return True
    return False


def _take(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    if hasattr(column, "__getitems__") and hasattr(column, "column_names"):
        return host_batch.stack(column.__getitems__(rows.tolist()))  # Hugging Face's fast way.
    return host_batch.stack([column[row] for row in rows.tolist()])
