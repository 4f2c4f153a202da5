"""Turns what a worker has read into per-replica values, in agreement with the other workers."""

import collections
import dataclasses
import functools
import itertools
import json
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from distribute import encoding, values
from xla_py.cluster.store import Channel
from xla_py.collectives.group import Group
from xla_py.replicas import pieces as pieces_lib

T = TypeVar("T")

# An exchange takes about a millisecond, so one covers all that can be read in a few.
_WINDOW_STEPS = 128
_WINDOW_SECONDS = 0.015
_name = functools.cache(str)  # NumPy takes microseconds to name a dtype.


@dataclasses.dataclass(frozen=True)
class Local:
    """One step's leaves for each of this worker's replicas that has rows.

    Attributes:
      from_whole: reads them again as parts of the whole batch, if the workers' shapes differ.
    """

    leaves: dict[int, list[np.ndarray]]
    tree: Any
    mark: dict[str, Any] | None = None
    from_whole: Callable[[], "Local"] | None = None


class Step(NamedTuple):
    batch: Any  # A tree of per-replica values, or None at the end.
    advance: int  # How far it moves the position in the epoch.
    marks: list[Any] | None = None  # What each worker needs in order to go on from there.


class Marks:
    """Every worker's mark. Only what has changed is sent, since a source's state may be large."""

    def __init__(self, start: list[Any] | None) -> None:
        self._sent: dict[str, Any] = {}
        self._all = dict(enumerate(start or ()))

    def news(self, mark: dict[str, Any] | None) -> dict[str, Any] | None:
        if mark is None:
            return None
        sent, self._sent = self._sent, mark
        return {key: value for key, value in mark.items() if value is not sent.get(key)}

    def update(self, news: Sequence[dict[str, Any] | None]) -> list[Any]:
        self._all = {i: self._all.get(i, {}) | (each or {}) for i, each in enumerate(news)}
        return list(self._all.values())


@functools.lru_cache(maxsize=256)
def bounds(rows: int, replicas: int) -> tuple[int, ...]:
    """Replica i takes the rows from `bounds[i]` to `bounds[i + 1]`."""
    each, extra = divmod(rows, replicas)
    return tuple(i * each + min(i, extra) for i in range(replicas + 1))


def place_rows(group: Group, rows: int, like: Sequence[np.ndarray], local: Local) -> Any:
    """Places pieces of a global batch of `rows` rows, each row of which is like those of `like`."""
    placed = [
        values.from_host(
            group,
            _even_pieces(rows, group.size, leaf.shape[1:]),
            leaf.dtype,
            {replica: leaves[i] for replica, leaves in local.leaves.items()},
        )
        for i, leaf in enumerate(like)
    ]
    return local.tree.unflatten(placed)


@functools.lru_cache(maxsize=1024)
def _even_pieces(rows: int, replicas: int, row_shape: tuple[int, ...]) -> pieces_lib.Pieces:
    lengths = [end - start for start, end in itertools.pairwise(bounds(rows, replicas))]
    return pieces_lib.of([(n, *row_shape) if n else None for n in lengths], is_batch=True)


def checksum(leaves: Sequence[np.ndarray]) -> list[Any]:
    return [
        [_name(x.dtype), x.shape, zlib.crc32(np.ascontiguousarray(x).view(np.uint8).data)]
        for x in leaves
    ]


def place_unknown(
    group: Group, channel: Channel, steps: Iterator[tuple[Local, int]], marks: Marks | None = None
) -> Iterator[Step]:
    """Places steps whose shapes the other workers cannot know, until all have run out."""
    shared = len(set(group.replicas_by_worker)) < len(group.replicas_by_worker)

    def describe(step: tuple[Local, int]) -> Any:
        local = step[0]
        replicas = [
            [r, [[_name(x.dtype), x.shape] for x in leaves], shared and checksum(leaves)]
            for r, leaves in local.leaves.items()
        ]
        mark = marks and marks.news(local.mark)
        return replicas and {"tree": _skeleton(local.tree), "replicas": replicas, "mark": mark}

    known = {}  # Trees by their skeletons, for the steps in which this worker has no rows.
    for step, descriptions in in_step(channel, steps, describe):
        local, advance = step or (Local({}, None), 1)
        present = [each for each in descriptions if each]
        types = _agreed_types(present)
        if local.from_whole and len({str([s[1:] for _, s in each]) for each in types.values()}) > 1:
            local = local.from_whole()
            replies = channel.exchange(json.dumps(describe((local, advance))).encode())
            types = _agreed_types(list(filter(None, map(json.loads, replies))))
        key = json.dumps(present[0]["tree"])
        if local.leaves:
            known[key] = local.tree
        elif key not in known:
            known[key] = _tree(present[0]["tree"])
        placed = []
        for i, (dtype, _) in enumerate(next(iter(types.values()))):
            shapes = [types[r][i][1] if r in types else None for r in range(group.size)]
            own = {replica: leaves[i] for replica, leaves in local.leaves.items()}
            placed.append(values.from_host(group, pieces_lib.of(shapes, is_batch=True), dtype, own))
        news = [each["mark"] if each else None for each in descriptions]
        yield Step(known[key].unflatten(placed), advance, marks.update(news) if marks else None)


def _agreed_types(descriptions: list[Any]) -> dict[int, Any]:
    """The dtype and shape of each leaf, for each replica that has rows."""
    entries: dict[int, Any] = {}
    for description in descriptions:
        for replica, *entry in description["replicas"]:
            if entries.setdefault(replica, entry) != entry:
                raise ValueError(
                    f"The workers that share replica {replica} read different rows for it. Choose "
                    "the rows by input_pipeline_id, and seed anything random."
                )
    kinds = {
        json.dumps([each["tree"], [f"{dtype} of rank {len(shape)}" for dtype, shape in types]])
        for each in descriptions
        for _, types, _ in each["replicas"]
    }
    if len(kinds) > 1:
        raise ValueError(
            "The replicas' batches must have one structure, and the same dtypes and ranks, but are "
            + " and ".join(sorted(kinds)[:2])
        )
    return {replica: types for replica, (types, _) in entries.items()}


@functools.lru_cache(maxsize=64)
def _skeleton(tree: Any) -> Any:
    try:
        return encoding.encode(tree.unflatten(range(tree.num_leaves)), [])
    except TypeError:  # A custom container. Only a worker that has had no batch must rebuild it.
        return f"a custom container of {tree.num_leaves} arrays"


def _tree(skeleton: Any) -> Any:
    if isinstance(skeleton, str):
        raise ValueError(
            f"This worker has no rows, and cannot rebuild the others' batch, which is {skeleton}. "
            "Use dicts, lists or tuples of arrays."
        )
    return jax.tree.structure(encoding.decode(skeleton, []))


def in_step(
    channel: Channel, items: Iterator[T], describe: Callable[[T], Any]
) -> Iterator[tuple[T | None, list[Any]]]:
    """Yields this worker's next item and every worker's description of its own.

    Either is None for a worker that has run out. It ends when all have.
    """
    pending: collections.deque[T] = collections.deque()
    queues: dict[int, collections.deque[Any]] = collections.defaultdict(collections.deque)
    ended = False
    while True:
        news, deadline = [], time.monotonic() + _WINDOW_SECONDS
        while not ended and (
            not pending or (len(pending) < _WINDOW_STEPS and time.monotonic() < deadline)
        ):
            item = next(items, None)
            if not (ended := item is None):
                pending.append(item)
                news.append(describe(item))
        replies = [json.loads(x) for x in channel.exchange(json.dumps([news, ended]).encode())]
        for worker, (descriptions, _) in enumerate(replies):
            queues[worker].extend(descriptions)
        going = [queues[worker] for worker, (_, done) in enumerate(replies) if not done]
        while any(queues.values()) and all(going):
            own = pending.popleft() if pending else None
            yield own, [queue.popleft() if queue else None for queue in queues.values()]
        if not going:
            return
