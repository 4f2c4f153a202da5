"""The three kinds of input, each as a way to read an epoch's steps from some position."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from distribute.input import samples, steps, streams
from distribute.input.batches import Batches
from distribute.input.steps import Local, Step
from xla_py.cluster.job import Job
from xla_py.cluster.store import Channel
from xla_py.collectives.group import Group


class Place(NamedTuple):
    """
    Attributes:
      number: of the pass, which seeds its order.
      position: in the pass.
      marks: what shows that the data is the same. For an iterable it is each worker's mark, or
        between epochs its source's own state.
    """

    number: int
    position: int = 0
    marks: list[Any] | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    """
    Attributes:
      read: gives the steps from a place on, with a channel of their own.
      settings: what a saved position depends on.
      agreement: what must be equal on all workers.
      length: the steps in an epoch, if that is known.
      instant: reading takes less time than handing over to another thread would.
      sampler: compares the rows of a source that is indexed.
      first: reads the leaves and the tree of a global batch, without the other workers.
      stream: the iterable that it reads, if any, and `worker` this worker's index among the marks.
    """

    read: Callable[[Channel, Place], Iterator[Step]]
    settings: dict[str, Any]
    agreement: Callable[[], dict[str, Any]] = dict
    length: int | None = None
    instant: bool = False
    sampler: samples.Sampler | None = None
    first: Callable[[], tuple[list[np.ndarray], Any] | None] | None = None
    stream: streams.Stream | None = None
    worker: int = 0

    @property
    def one_pass(self) -> bool:
        """It is an iterator, and cannot start again."""
        return bool(self.stream and self.stream.one_pass)

    def can_seek(self, marks: list[Any] | None) -> bool:
        return bool(marks and all(mark.get("start") for mark in marks))

    def check(self, saved: list[Any] | None, now: list[Any] | None) -> None:
        """Raises unless the same rows came before both places."""
        if self.stream and (mark := _own(saved, self.worker)):
            self.stream.check(mark, _own(now, self.worker))

    def set_between_epochs(self, states: list[Any] | None) -> None:
        if self.stream:
            self.stream.set_between_epochs(_own(states, self.worker))


def indexed(group: Group, job: Job, batches: Batches) -> Source:
    """Positions count rows, so they hold for any batch size and any number of workers."""
    replicas, sampler = sorted(set(group.local_replicas)), samples.Sampler(job, batches)

    def own_rows(rows: np.ndarray) -> dict[int, slice]:
        bounds = steps.bounds(len(rows), group.size)
        return {r: slice(bounds[r], bounds[r + 1]) for r in replicas if bounds[r] < len(rows)}

    def read_own(rows: np.ndarray, epoch: int) -> tuple[Local, list[np.ndarray]]:
        own = {r: rows[part] for r, part in own_rows(rows).items()}
        if not own and not batches.is_regular:
            return Local({}, None), []
        leaves, tree = batches.read(np.concatenate([rows[:0], *own.values()]), epoch)
        cuts = itertools.pairwise(itertools.accumulate(map(len, own.values()), initial=0))
        pieces = {r: [x[a:b] for x in leaves] for r, (a, b) in zip(own, cuts, strict=True)}
        return Local(pieces, tree), leaves

    def read_all(rows: np.ndarray, epoch: int) -> Local:
        if not (own := own_rows(rows)):
            return Local({}, None)
        leaves, tree = batches.read(rows, epoch)
        return Local({r: [x[part] for x in leaves] for r, part in own.items()}, tree)

    def regular(rows: np.ndarray) -> Step:
        local, like = read_own(rows, 0)
        return Step(steps.place_rows(group, len(rows), like, local), len(rows))

    @functools.cache
    def needs_whole() -> bool:
        possible = job.num_workers > 1 and batches.has_transform and len(batches)
        return bool(possible and sampler.needs_whole_batches())

    def read(channel: Channel, start: Place) -> Iterator[Step]:
        if start.position and start.marks:
            sampler.require_identity(start.marks[0])
        order = batches.rows(start.number, start.position)
        if batches.is_regular:
            return map(regular, order)
        whole = needs_whole()

        def irregular(rows: np.ndarray) -> tuple[Local, int]:
            # A transform that pads to the longest row gives one device's shapes only on all rows.
            def from_whole() -> Local:
                nonlocal whole
                whole = True
                return read_all(rows, start.number)

            local = read_all(rows, start.number) if whole else read_own(rows, start.number)[0]
            return dataclasses.replace(local, from_whole=from_whole), len(rows)

        return steps.place_unknown(group, channel, map(irregular, order))

    return Source(
        read,
        batches.settings(),
        batches.agreement,
        len(batches),
        instant=batches.is_in_memory,
        sampler=sampler,
        first=lambda: next((batches.read(rows, 0) for rows in batches.rows(0, 0)), None),
    )


def global_batches(group: Group, job: Job, iterable: Iterable[Any]) -> Source:
    """Every worker reads every batch, and they compare checksums. Positions count batches."""
    stream = streams.Stream(iterable)

    def cut(batch: streams.Batch) -> Any:
        leaves = batch.leaves
        bounds = steps.bounds(rows := len(leaves[0]), group.size)
        own = {
            r: [x[bounds[r] : bounds[r + 1]].copy() for x in leaves] for r in group.local_replicas
        }
        return steps.place_rows(group, rows, leaves, Local(own, batch.tree))

    def compared(channel: Channel, batches: Iterator[streams.Batch], start: int) -> Iterator[Step]:
        marks = steps.Marks(None)
        made = ((cut(b), (steps.checksum(b.leaves), marks.news(b.mark))) for b in batches)
        for number, (own, told) in enumerate(steps.in_step(channel, made, lambda x: x[1]), start):
            sums = [each and each[0] for each in told]
            for worker, other in enumerate(sums):
                if other != sums[0]:
                    raise ValueError(_different(number, worker, sums[0], other))
            assert own is not None
            yield Step(own[0], 1, marks.update([news for _, news in told]))

    def read(channel: Channel, start: Place) -> Iterator[Step]:
        batches = _batches(stream, job, channel, start, 1)
        if group.mesh.is_multi_process:
            yield from compared(channel, batches, start.position)
        else:
            yield from (Step(cut(batch), 1, [batch.mark]) for batch in batches)
        yield _end(stream, channel)

    first = None if stream.one_pass else stream.first
    return Source(
        read, {"reads": "global batches"}, first=first, stream=stream, worker=job.worker_id
    )


def replica_batches(group: Group, job: Job, iterable: Iterable[Any], pipeline: int) -> Source:
    """Each worker reads its own batches, one for each of its replicas. Positions count steps."""
    stream, replicas = streams.Stream(iterable), sorted(set(group.local_replicas))

    def dealt(batches: Iterator[streams.Batch]) -> Iterator[tuple[Local, int]]:
        copies = (batch._replace(leaves=[x.copy() for x in batch.leaves]) for batch in batches)
        while taken := list(itertools.islice(copies, len(replicas))):
            if len(trees := {batch.tree for batch in taken}) > 1:
                raise ValueError(f"The batches must have one structure, got {list(trees)}.")
            own = dict(zip(replicas, (batch.leaves for batch in taken), strict=False))
            yield Local(own, trees.pop(), taken[-1].mark), 1

    def read(channel: Channel, start: Place) -> Iterator[Step]:
        own = stream
        if isinstance(iterable, Batches):  # Its own count of epochs is not in a checkpoint.
            own = streams.Stream(iterable.epoch(start.number, pipeline))
        remaining = dealt(_batches(own, job, channel, start, len(replicas)))
        marks = steps.Marks(start.marks if start.position else None)
        yield from steps.place_unknown(group, channel, remaining, marks)
        yield _end(stream, channel)

    settings = {"reads": f"a stream for each worker, with the replicas {group.replicas_by_worker}"}
    return Source(read, settings, stream=stream, worker=job.worker_id)


def _batches(
    stream: streams.Stream, job: Job, channel: Channel, start: Place, per_step: int
) -> Iterator[streams.Batch]:
    mark = _own(start.marks, job.worker_id) if start.position else None
    return stream.read(start.number, mark, start.position * per_step, lambda: channel.state.closed)


def _end(stream: streams.Stream, channel: Channel) -> Step:
    own = json.dumps(stream.state_between_epochs()).encode()
    states = [json.loads(part) for part in channel.exchange(own)]
    return Step(None, 0, states if any(states) else None)


def _own(marks: list[Any] | None, worker: int) -> Any:
    """A worker that the saved job did not have reads what all of those did."""
    return marks[worker % len(marks)] if marks else None


def _different(number: int, worker: int, first: Any, other: Any) -> str:
    if first is None or other is None:
        how = f"worker {worker if first else 0} has run out of them"
    else:
        types = [", ".join(f"{dtype}{shape}" for dtype, shape, _ in x) for x in (first, other)]
        how = "their values differ" if types[0] == types[1] else f"they have {' and '.join(types)}"
    return (
        f"Workers 0 and {worker} must read the same global batches, but at batch {number} {how}. "
        "Give any shuffle the same seed on all workers, or use distribute.Batches. If each worker "
        "has data of its own, use distribute_datasets_from_function."
    )
