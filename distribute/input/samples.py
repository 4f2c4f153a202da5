"""Compares indexable sources by a sample of their rows, among workers and with a saved run."""

import copy
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from distribute.dtensor import agreement, host_batch
from distribute.input.batches import Batches
from xla_py.cluster.job import Job

# The checksum of each sampled row, by the name of the leaf.
Sums = dict[str, list[int]]

_HELD_ROWS = 32
_COMPUTED_ROWS = 16  # Each may take a file and a decoder.
_REREADS = 2
_TRIED_ROWS = 64


class Sampler:
    """A leaf that changes when it is read again is augmented at random, and is not compared."""

    def __init__(self, job: Job, batches: Batches) -> None:
        self._job, self._batches = job, batches
        self._random: set[str] = set()
        self._own: Sums = {}
        self._identities: dict[int, dict[str, int]] = {}

    def summary(self) -> dict[str, int]:
        self._own = self._read()
        return {name: _checksum(np.array(rows)) for name, rows in self._own.items()}

    def require_same_rows(self, summaries: list[dict[str, int]]) -> None:
        """Raises on every worker unless all have the same rows in the same places."""
        chief, *others = summaries
        differing = {
            name: worker
            for worker, other in enumerate(others, 1)
            for name in sorted(chief | other)
            if name not in self._random and chief.get(name) != other.get(name)
        }
        if differing:
            self._find_random(self._own)
            found = agreement.exchange(self._job, "the rows of a source", sorted(self._random))
            self._random.update(*found)
        for name, worker in differing.items():
            if name not in self._random:
                raise ValueError(
                    f"Workers 0 and {worker} must read the same global batches, but differ in "
                    f"their checksum of sampled rows of {name}. Give them the same data, and the "
                    "same seed for any shuffle or split of it."
                )

    def needs_whole_batches(self) -> bool:
        """Whether the transform looks across rows, or draws the same numbers on every worker."""
        batches = self._batches
        rows = np.arange(min(batches.num_rows, batches.global_batch_size, _TRIED_ROWS))
        given = batches.take(rows)

        def tried(part: np.ndarray) -> list[np.ndarray]:
            batch = copy.deepcopy(jax.tree.map(lambda leaf: leaf[part], given))
            return batches.transformed(batch, part, 0)[0]

        first, second = tried(rows), tried(rows)
        sums = [[_checksum(leaf) for leaf in leaves] for leaves in (first, second)]
        # Backwards, so that sorting shows on rows that are in order.
        parts = filter(len, (rows[::-2], rows[-2::-2]))
        mixes = any(
            once == again and not _is_close(whole[part], leaf)
            for part in parts
            for once, again, whole, leaf in zip(*sums, first, tried(part), strict=False)
        )
        replies = agreement.exchange(self._job, "a trial of a transform", [sums, mixes])
        chief, *others = (sums for sums, _ in replies)
        return any(mixes for _, mixes in replies) or (chief[0] != chief[1] and chief in others)

    def identity(self, epoch: int) -> dict[str, int]:
        """What a saved position holds of the rows. It is read once in an epoch."""
        if epoch not in self._identities:
            self._identities = {epoch: self._identity()}
        return self._identities[epoch]

    def require_identity(self, saved: dict[str, int]) -> None:
        """One leaf is enough, so that features may be scaled anew or files may have moved."""
        now = self._identity()
        shared = [name for name in saved if name in now]
        if shared and all(saved[name] != now[name] for name in shared):
            raise ValueError(
                "Cannot resume this epoch: rows would be skipped or repeated. The saved run had "
                f"other rows in {shared[0]}, or had them in another order. Seed any shuffle or "
                "split of the source. To start the epoch again, leave the dataset out of what is "
                "restored."
            )

    def _identity(self) -> dict[str, int]:
        """A checksum for each leaf that tells rows apart, the same on all workers."""
        # Workers could disagree on which computed leaves are random.
        sums = self._read(computed=self._job.num_workers == 1)
        self._find_random(sums, computed=self._job.num_workers == 1)
        return {
            name: _checksum(np.array(rows))
            for name, rows in sums.items()
            if name not in self._random and len(set(rows)) > 1
        }

    def _find_random(self, first: Sums, computed: bool = True) -> None:
        for _ in range(_REREADS):
            again = self._read(computed)
            self._random.update(name for name in first if first[name] != again.get(name))

    def _read(self, computed: bool = True) -> Sums:
        sums: Sums = {}
        batches = self._batches
        for name, column in batches.columns.items():
            if isinstance(column, np.ndarray) and not column.dtype.hasobject:
                sums[name] = [zlib.crc32(row.tobytes()) for row in column[self._rows(_HELD_ROWS)]]
                continue
            if isinstance(column, np.ndarray | list):
                self._add(sums, name, column.__getitem__, _HELD_ROWS)
                continue
            # PyTorch's Subset has these. They show a split even if every leaf is random.
            indices = getattr(column, "indices", None)
            if isinstance(indices, np.ndarray | list) and len(indices) == batches.num_rows:
                self._add(sums, f"{name}.indices", indices.__getitem__, _HELD_ROWS)
            if computed:
                with batches.reading:
                    self._add(sums, name, column.__getitem__, _COMPUTED_ROWS)
        return sums

    def _rows(self, count: int) -> list[int]:
        total = self._batches.num_rows
        return np.linspace(0, total - 1, min(total, count)).astype(int).tolist()

    def _add(self, sums: Sums, name: str, example: Callable[[int], Any], count: int) -> None:
        for row in self._rows(count):
            pairs, _ = jax.tree.flatten_with_path(example(row), is_leaf=host_batch.is_column)
            for path, leaf in pairs:
                sums.setdefault(name + jax.tree_util.keystr(path), []).append(_checksum(leaf))


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype.kind not in "fc":
        return np.array_equal(a, b)
    # A matrix product rounds otherwise on another number of rows.
    return np.allclose(a, b, atol=1e-6 * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)


def _checksum(leaf: Any) -> int:
    try:
        array = np.asarray(leaf)
    except ValueError:  # Lists of unequal lengths.
        array = np.fromiter(leaf, object)
    if not array.dtype.hasobject:
        return zlib.crc32(array.tobytes())
    # The bytes of an object are an address.
    return _checksum([_checksum(x) for x in array.flat]) if array.ndim else 0
