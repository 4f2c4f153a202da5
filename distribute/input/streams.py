"""Reads an iterable of batches from a saved place, and checks that it is the same place."""

import contextlib
import itertools
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from distribute.dtensor import host_batch
from distribute.input import own_state

# JSON data for a place in a pass. It has how many `batches` came before it, and their `sums`: the
# number of rows and then a checksum for each leaf. The rest are the source's own states: `start`
# before the pass, `opened` once it has an iterator, and `anchor` at a recent place, with that
# place's batches and sums.
Mark = dict[str, Any]

_SUMMED_BYTES = 1 << 11  # Of each leaf of a batch. Another order shows in the first rows.
_STATE_BYTES_PER_BATCH = 1 << 10  # A larger state is taken less often.
_ANCHOR_ROWS = 4  # So many must follow an anchor, since one or two could match by chance.
_KEPT_LABELS = 256
_TELLING_CHANGES = 16
_KEPT_ORDERS = 1000


class Batch(NamedTuple):
    leaves: list[np.ndarray]
    tree: Any
    mark: Mark  # The place after it.


class Stream:
    """A source's own state is a short cut, and is believed only if the right batches follow.

    Some lose rows, as a shuffle buffer does. Without one, the batches taken are read again.
    """

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable
        self.one_pass = isinstance(iterable, Iterator)
        # A PyTorch DataLoader has no state, but the generator that shuffles for it has.
        keepers = iterable, getattr(iterable, "generator", None)
        self._keeper = next(filter(own_state.exists, keepers), None)
        self.has_state = self._keeper is not None
        # The thread of a dropped pass may still be reading when a state is loaded.
        self._lock = threading.RLock() if self.has_state else contextlib.nullcontext()
        self._began: tuple[int, str | None] = -1, None  # A pass's number, and the state before it.
        self._unloaded: str | None = None  # The state before any was loaded.
        self._reread: list[int] | None = None  # The sums of the first batch after loading one.
        self._labels: dict[int, list[Any]] = {}
        # A checksum of each pass's first batch, if that is a new one, here and in the saved run.
        self._orders: list[int] = []
        self._saved_orders: list[int] = []

    def read(
        self, number: int, saved: Mark | None, skip: int, dropped: Callable[[], bool]
    ) -> Iterator[Batch]:
        """The batches of a pass after `saved`. Without a mark, it skips `skip` of them on trust."""
        with self._lock:
            if dropped():
                return
            if saved:
                batches = self._resume(saved)
            else:
                if number == self._began[0]:  # A look has moved the source on.
                    self._load(self._began[1])
                self._began = number, self._own_state()
                batches = itertools.islice(self._afresh(), skip, None)
        while True:
            with self._lock:
                batch = None if dropped() else next(batches, None)
            if batch is None:
                return
            yield batch

    def first(self) -> tuple[list[np.ndarray], Any] | None:
        """The leaves and the tree of a pass's first batch. A source with a state is moved back."""
        with self._lock:
            state, batch = self._own_state(), next(self._open(), None)
            self._load(state)
        return batch[:2] if batch else None

    def state_between_epochs(self) -> str | list[int] | None:
        return self._own_state() if self.has_state or self.one_pass else self._orders

    def set_between_epochs(self, state: str | list[int] | None) -> None:
        if isinstance(state, list):
            self._saved_orders = state
        else:
            self._load(state)

    def check(self, saved: Mark, now: Mark | None) -> None:
        if not self._matches(saved, now):
            raise ValueError(_refusal(saved, now))

    def _own_state(self) -> str | None:
        # With set_epoch, it is the caller who chooses each epoch's order.
        if self.one_pass or hasattr(self._iterable, "set_epoch"):
            return None
        with self._lock:
            return own_state.get(self._keeper)

    def _load(self, state: str | None) -> None:
        if state and self.has_state:
            with self._lock:
                self._unloaded = self._unloaded or own_state.get(self._keeper)
                own_state.put(self._keeper, state)
                self._began = -1, None

    def _afresh(self) -> Iterator[Batch]:
        # A generator that has begun may yet be moved on to a saved place.
        batches = self._open(_KEPT_LABELS if self.one_pass else 0)
        if saved := self._saved_orders:
            # A source that shuffles for itself starts over in a new process. Its passes are begun
            # and dropped for as long as they are those that the saved run had.
            self._saved_orders, known = [], -1
            head = list(itertools.islice(batches, 1))
            while known < len(self._orders) and self._orders == saved[: len(self._orders)]:
                known, batches = len(self._orders), self._open()
                head = list(itertools.islice(batches, 1))
            yield from head
        elif self._unloaded:
            # Some sources begin every later pass at the state that they were once given.
            first = next(batches, None)
            if first is None or first.mark["sums"] == self._reread:
                self._load(self._unloaded)
                self._unloaded = self._reread = None
                batches = self._open()
            else:
                yield first
        yield from batches

    def _resume(self, saved: Mark) -> Iterator[Batch]:
        """Goes on from the anchor, or else from the first state that gives the same batches."""
        self._unloaded = self._unloaded or own_state.get(self._keeper)
        if saved.get("anchor"):
            try:
                batches = self._open(saved["batches"], saved)
                if self._matches(saved, self._skip(batches, saved, saved["anchor"][1])):
                    return batches
            except ValueError:  # The source refuses its state, as Grain's does for a new repr.
                pass
        now = None
        for state in dict.fromkeys([saved.get("start"), self._unloaded, saved.get("opened")]):
            self._load(state)
            batches, self._reread = self._open(saved["batches"]), None
            if self._matches(saved, now := self._skip(batches, saved, 0)):
                return batches
        raise ValueError(_refusal(saved, now))

    def _skip(self, batches: Iterator[Batch], saved: Mark, done: int) -> Mark | None:
        mark = None
        for batch in itertools.islice(batches, saved["batches"] - done):
            if mark is None and done:
                self._reread = _summed([], batch.leaves)
            mark = batch.mark
        return mark

    def _open(self, labelled: int = 0, saved: Mark | None = None) -> Iterator[Batch]:
        """The source's batches that have rows, from its start or from the anchor of `saved`.

        It keeps the labels of the first `labelled` batches of the pass.
        """
        self._labels, count, sums = {}, 0, []
        if saved:
            state, count, sums = saved["anchor"]
            self._load(state)
        mark = saved or {"start": own_state.get(self._keeper)}
        iterator = iter(self._iterable)
        mark = saved or mark | {"opened": own_state.get(self._keeper)}
        if saved and not self.has_state:
            own_state.put(iterator, state)
        anchors = _Anchors(self._keeper, 1) if self.has_state else _Anchors(iterator, 0)
        while True:
            if anchor := anchors.before(count, sums):
                mark = mark | {"anchor": anchor}
            try:
                leaves, tree = host_batch.convert(next(iterator))
            except StopIteration:
                return
            if len(leaves[0]):
                count, sums = count + 1, _summed(sums, leaves)
                mark = mark | {"batches": count, "sums": sums}
                if count == 1 and len(self._orders) < _KEPT_ORDERS:
                    order = zlib.crc32(repr(sums).encode())
                    self._orders += [order] if self._orders[-1:] != [order] else []
                if count <= labelled:
                    self._keep_labels(leaves)
                yield Batch(leaves, tree, mark)

    def _keep_labels(self, leaves: list[np.ndarray]) -> None:
        for i, leaf in enumerate(leaves, 1):
            if (
                leaf.size == len(leaf)
                and len(kept := self._labels.setdefault(i, [])) < _KEPT_LABELS
            ):
                kept.extend(leaf.ravel()[:_KEPT_LABELS].tolist())

    def _matches(self, saved: Mark, now: Mark | None) -> bool:
        """Whether the same rows were read. If they are augmented at random, labels can show it."""
        if not now or _extent(now) != _extent(saved) or len(now["sums"]) != len(saved["sums"]):
            return False
        return now["sums"] == saved["sums"] or any(
            now["sums"][i] == saved["sums"][i] and _is_telling(labels)
            for i, labels in self._labels.items()
        )


class _Anchors:
    """Takes the state of a source now and then, for as long as it follows the position."""

    def __init__(self, keeper: Any, first: int) -> None:
        self._keeper = keeper
        # Before its first batch, an iterable may still report the end of the pass before.
        self._due = first if own_state.exists(keeper) else None
        self._waiting: list[Any] | None = None

    def before(self, count: int, sums: list[int]) -> list[Any] | None:
        """A new anchor, if there is one, for the batch that follows `count` of them."""
        waiting = self._waiting
        if self._due is None or count < self._due:
            return None
        if waiting and waiting[1] and sums[0] - waiting[2][0] < _ANCHOR_ROWS:
            return None
        state = own_state.get(self._keeper)
        if state is None or (waiting and state == waiting[0]):
            self._due = None
            return None
        self._due = count + 1 + (len(state) // _STATE_BYTES_PER_BATCH if waiting else 0)
        self._waiting = [state, count, sums]
        return waiting if count else self._waiting


def _summed(sums: list[int], leaves: list[np.ndarray]) -> list[int]:
    rows = len(leaves[0])
    if len(sums) != len(leaves) + 1:
        sums = (sums + [0] * (len(leaves) + 1))[: len(leaves) + 1]
    result = [sums[0] + rows]
    for leaf, before in zip(leaves, sums[1:], strict=True):
        if leaf.nbytes > _SUMMED_BYTES:
            leaf = leaf[: 1 + _SUMMED_BYTES * rows // leaf.nbytes]
        result.append(zlib.crc32(leaf.tobytes(), before))
    return result


def _extent(mark: Mark) -> tuple[int, int]:
    return mark["batches"], mark["sums"][0]


def _is_telling(labels: list[Any]) -> bool:
    """Whether another order of the rows would hardly give these labels."""
    changes = sum(a != b for a, b in itertools.pairwise(labels))
    repeats = any(labels[n:] == labels[:-n] for n in range(1, len(labels) // 2 + 1))
    return changes >= _TELLING_CHANGES and not repeats


def _refusal(saved: Mark, now: Mark | None) -> str:
    batches, rows = _extent(saved)
    if not now or now["batches"] < batches:
        how = f"it now has only {now['batches'] if now else 0}"
    elif now["sums"][0] != rows:
        how = f"they now hold {now['sums'][0]} rows and not {rows}, as with another batch size"
    else:
        how = "they now hold other values, as after a new shuffle"
    return (
        f"Cannot resume this epoch: rows would be skipped or repeated. The saved run had taken "
        f"{batches} batches from the iterable, but {how}. Keep the batch size and make the order "
        "depend only on the epoch, give the iterable state_dict and load_state_dict, or use "
        "distribute.Batches. To start the epoch again, leave the dataset out of what is restored."
    )
