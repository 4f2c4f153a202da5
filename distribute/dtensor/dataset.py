"""Feeds global batches to a mesh as DTensors."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from distribute.dtensor import agreement, arrays, host_batch
from distribute.dtensor.layout import Layout
from distribute.dtensor.mesh import UNSHARDED, Mesh
from xla_py import prefetch as prefetch_lib


class DTensorDataset:
    """Yields trees of global DTensors. Every worker must pass the same data in the same order.

    A short last batch is yielded if the layouts can split it, and is an error if not.

    Args:
      dataset: an iterable of examples, or of batches.
      layouts: a tree like a batch, with a Layout for each leaf.
      dataset_already_batched: `dataset` yields batches, each of `global_batch_size` rows or of one
        replica's share of them.
      batch_dim: the mesh dimension that splits the rows, if one does.
      prefetch: how many batches to read ahead.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        *,
        mesh: Mesh,
        layouts: Any,
        global_batch_size: int,
        dataset_already_batched: bool = False,
        batch_dim: str | None = None,
        prefetch: int | None = None,
    ) -> None:
        self._layouts: list[Layout] = jax.tree.leaves(layouts)
        for layout in self._layouts:
            if layout.mesh != mesh or layout.sharding_specs[:1] != [batch_dim or UNSHARDED]:
                raise ValueError(
                    f"Expected layouts on {mesh} whose first axis is {batch_dim or UNSHARDED!r} "
                    f"(from batch_dim), got {layout}."
                )
        shares = mesh.dim_size(batch_dim) if batch_dim else 1
        if global_batch_size < 1 or global_batch_size % shares:
            raise ValueError(
                f"global_batch_size is {global_batch_size}, not a positive multiple of {shares}."
            )
        self._dataset, self._mesh, self._size = dataset, mesh, global_batch_size
        self._batched, self._prefetch = dataset_already_batched, prefetch or 2

    def __iter__(self) -> Iterator[Any]:
        for leaves, tree in prefetch_lib.Prefetcher(self._batches(), self._prefetch):
            if len(leaves) != len(self._layouts):
                raise ValueError(f"Got {len(self._layouts)} layouts for a batch like {tree}.")
            names = [f"leaf {i}" for i in range(len(leaves))]
            if agreement.differing(self._mesh, "a batch of a DTensorDataset", names, leaves):
                raise ValueError(
                    "The workers read different batches. Seed any shuffle alike on all."
                )
            yield tree.unflatten(map(arrays.relayout, leaves, self._layouts))

    def _batches(self) -> Iterator[tuple[list[np.ndarray], Any]]:
        table = host_batch.is_table(self._dataset)
        source = iter(np.asarray(self._dataset) if table else host_batch.on_host(self._dataset))
        if not self._batched:
            while examples := list(itertools.islice(source, self._size)):
                yield host_batch.convert(host_batch.stack(examples))
            return
        parts: list[list[np.ndarray]] = []
        for leaves, tree in map(host_batch.convert, source):
            parts.append([leaf.copy() for leaf in leaves])
            if (rows := sum(len(part[0]) for part in parts)) > self._size:
                raise ValueError(f"Batches add up to {rows} rows, not to {self._size}.")
            if rows == self._size:
                yield [np.concatenate(column) for column in zip(*parts, strict=True)], tree
                parts = []
        if parts:
            yield [np.concatenate(column) for column in zip(*parts, strict=True)], tree
