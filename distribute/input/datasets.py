"""Iterables of per-replica batches that know their position."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from distribute.dtensor import agreement
from distribute.input import sources
from distribute.input.batches import Batches
from distribute.input.steps import Step
from xla_py import prefetch
from xla_py.cluster import profile
from xla_py.cluster.job import Job
from xla_py.collectives.group import Group
from xla_py.tracing import frames

PREFETCHED_STEPS = 2
# Every worker calls these before it hands out each batch, while the position has not yet moved.
before_batch: list[Callable[[], object]] = []


@dataclasses.dataclass(frozen=True)
class InputContext:
    """Says which part of the data a worker is to read."""

    num_input_pipelines: int = 1
    input_pipeline_id: int = 0
    num_replicas_in_sync: int = 1

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        if global_batch_size % self.num_replicas_in_sync:
            raise ValueError(
                f"A global batch of {global_batch_size} cannot be split evenly among "
                f"{self.num_replicas_in_sync} replicas. Choose a multiple, or use Batches."
            )
        return global_batch_size // self.num_replicas_in_sync


class _Pass:
    """One pass over a source. Dropping it stops its thread."""

    def __init__(self, job: Job, source: sources.Source, number: int, position: int) -> None:
        self.number, self.position = number, position
        self.ended = False
        self._job = job
        self._channel = job.channel("input")
        weakref.finalize(self, self._channel.close)
        steps = source.read(self._channel, number, position)
        self._steps = steps if source.instant else prefetch.Prefetcher(steps, PREFETCHED_STEPS)
        self._ahead: list[Step | None] = []

    def peek(self) -> Step | None:
        if not self._ahead:
            with self._job.waiting_for(self._channel):
                self._ahead.append(next(self._steps, None))
        return self._ahead[0]

    def take(self) -> Step | None:
        if step := self.peek():
            self._ahead.clear()
            self.position += step.advance
        return step


class DistributedDataset:
    """Yields trees of per-replica values. Each loop over it is an epoch; every worker must make it.

    After `set_state`, the next loop goes on from the saved position. Otherwise it starts afresh,
    unless the source is a generator, which goes on from where it is.
    """

    def __init__(self, job: Job, source: sources.Source) -> None:
        self._job, self._source = job, source
        self._epoch = 0  # Passes that reached their end.
        self._next = 0, 0  # The number of the next pass, which seeds its order, and its position.
        self._current: _Pass | None = None
        self._spec: Any = None
        self._may_skip = False  # The restored pass has no batch left, and nobody has asked.

    @property
    def epoch(self) -> int:
        """How many epochs are complete. Resume with `for epoch in range(dataset.epoch, total)`."""
        # A loop that starts from here runs a restored epoch's remainder even if that is empty, and
        # so runs the code after it. Any other loop expects batches, and gets the next epoch's.
        self._may_skip = False
        return self._epoch

    def __len__(self) -> int:
        if self._source.length is None:
            raise TypeError("Only a dataset made from distribute.Batches knows its length.")
        return self._source.length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "DistributedIterator":
        _require_untraced("iter(dataset)")
        if self._source.one_pass and self._current and self._current.ended:
            raise RuntimeError(
                "This dataset reads a generator or an iterator, which is used up, so this epoch "
                "would be empty. Distribute a list or an object with __iter__, or a new generator."
            )
        if self._may_skip:
            self._epoch, self._next, self._may_skip = self._epoch + 1, (self._next[0] + 1, 0), False
        if not (self._source.one_pass and self._current):
            self._current = self._start(*self._next)
            self._next = self._current.number + 1, 0
        return DistributedIterator(self, self._current)

    @property
    def element_spec(self) -> Any:
        """The dtype and shape of a replica's batch, with None for its rows. It consumes nothing.

        Until a batch has been taken, every worker must ask for it.
        """
        if self._spec is None:
            self._job.exchange("dataset.element_spec")
            reader = iter(self)._pass if self._source.one_pass else self._start(0, 0)
            if (step := reader.peek()) is None:
                raise ValueError("The dataset is empty, so its elements have no type.")
            self._spec = _spec_of(step.batch)
        return self._spec

    def get_state(self) -> dict[str, Any]:
        """The position after the last batch taken, as JSON data. Prefetching does not count."""
        (number, position), exhausted = self._next, self._may_skip
        if (reader := self._current) and not reader.ended:
            number, position, exhausted = reader.number, reader.position, not reader.peek()
        state = {"epoch": self._epoch, "pass": number, "position": position}
        return state | {"exhausted": exhausted, "of": self._source.settings}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state["position"] and state["of"] != self._source.settings:
            raise ValueError(
                f"The saved position is within an epoch of {state['of']}, but this dataset "
                f"has {self._source.settings}, so rows would be skipped or repeated. Use the same "
                "data, or leave the dataset out of what is restored."
            )
        if self._source.one_pass and self._current:
            self._skip_to(self._current, state["position"])
        else:
            self._current, self._next = None, (state["pass"], state["position"])
        self._epoch = state["epoch"]
        self._may_skip = state["exhausted"] and not self._source.one_pass

    def _skip_to(self, reader: _Pass, position: int) -> None:
        if reader.position > position:
            raise RuntimeError("Cannot move a generator backwards. Distribute a new one first.")
        while reader.position < position and reader.take():
            pass

    def _start(self, number: int, position: int) -> _Pass:
        if self._job.num_workers > 1:
            own = self._source.agreement() | {"epoch and position": [number, position]}
            chief, *others = agreement.exchange(self._job, "the start of an epoch", own)
            for (worker, other), key in itertools.product(enumerate(others, 1), chief):
                if other.get(key) != chief[key]:
                    raise ValueError(
                        f"Workers 0 and {worker} must read the same global batches, but differ in "
                        f"their {key}: {chief[key]} and {other.get(key)}. Give them the same data, "
                        "and the same seed for any shuffle or split of it."
                    )
        return _Pass(self._job, self._source, number, position)


@dataclasses.dataclass(frozen=True)
class ElementSpec:
    shape: tuple[int | None, ...]
    dtype: np.dtype


def _spec_of(batch: Any) -> Any:
    return jax.tree.map(lambda x: ElementSpec((None, *x.shapes[0][1:]), x.dtype), batch)


class DistributedIterator:
    """One epoch of a DistributedDataset."""

    def __init__(self, dataset: DistributedDataset, reader: _Pass) -> None:
        self._dataset, self._pass = dataset, reader

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        _require_untraced("next(iterator)")
        if before_batch:
            with profile.reading_input():
                coming = self._pass.peek()
            for callback in tuple(before_batch) if coming else ():
                callback()
        with profile.reading_input():
            if step := self._pass.take():
                if self._dataset._spec is None:
                    self._dataset._spec = _spec_of(step.batch)
                return step.batch
        if not self._pass.ended:
            self._pass.ended = True
            self._dataset._epoch += 1
        raise StopIteration

    get_next = __next__


def of_global_batches(group: Group, job: Job, dataset: Iterable[Any]) -> DistributedDataset:
    if isinstance(dataset, Batches):
        return DistributedDataset(job, sources.indexed(group, dataset))
    return DistributedDataset(job, sources.global_batches(group, _checked(dataset)))


def of_replica_batches(
    group: Group, job: Job, dataset_fn: Callable[[InputContext], Iterable[Any]]
) -> DistributedDataset:
    # Workers that hold parts of the same replicas are one pipeline.
    pipelines = sorted(set(group.replicas_by_worker))
    own = pipelines.index(tuple(sorted(set(group.local_replicas))))
    iterable = _checked(dataset_fn(InputContext(len(pipelines), own, group.size)))
    return DistributedDataset(job, sources.replica_batches(group, iterable))


def _checked(dataset: Any) -> Iterable[Any]:
    iterable = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    if not iterable or isinstance(
        dataset, Mapping | str | np.ndarray | jax.Array | DistributedDataset
    ):
        raise TypeError(
            f"Expected an iterable of batches, got a {type(dataset).__name__}. To cut arrays into "
            "batches, pass distribute.Batches(arrays, global_batch_size)."
        )
    return dataset


def _require_untraced(call: str) -> None:
    if frames.transforming():
        raise ValueError(
            f"{call} inside a function or run would fix one batch into the program. Call it "
            "outside and pass the batch in, as in train_step(next(iterator))."
        )
