"""Iterables of per-replica batches that know their position."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from distribute.dtensor import agreement, host_batch
from distribute.input import callers, sources
from distribute.input.batches import Batches
from distribute.input.position import GeneratorPosition, Pass, Position
from xla_py.cluster import profile
from xla_py.cluster.job import Job
from xla_py.collectives.group import Group
from xla_py.tracing import frames

# Every worker calls these before it hands out each batch, while the position has not yet moved.
# A dataset that one of several workers reads alone calls none.
before_batch: list[Callable[[], object]] = []
# These follow them before the first batch of a pass.
before_pass: list[Callable[[], object]] = []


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


class DistributedDataset:
    """Yields trees of per-replica values. Each loop over it is an epoch; every worker must make it.

    After `set_state`, the next loop goes on from the saved position. Otherwise it starts afresh,
    unless the source is a generator, which goes on from where it is.
    """

    def __init__(self, job: Job, source: sources.Source) -> None:
        self._job, self._source = job, source
        kind = GeneratorPosition if source.one_pass else Position
        self._position = kind(source, functools.partial(_begin, job, source))
        self._spec: Any = None

    @property
    def epoch(self) -> int:
        """How many epochs are complete. Resume with `for epoch in range(dataset.epoch, total)`."""
        self._position.is_epoch_known = True
        return self._position.epoch

    def __len__(self) -> int:
        if self._source.length is None:
            raise TypeError("Only a dataset made from distribute.Batches knows its length.")
        return self._source.length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "DistributedIterator":
        _require_untraced("iter(dataset)")
        return DistributedIterator(self, callers.path())

    @property
    def element_spec(self) -> Any:
        """The dtype and shape of a replica's batch, with None for its rows. It consumes nothing.

        Of a generator, or a stream for each worker, all must ask until a batch has been taken.
        """
        if self._spec is None and self._source.first and (first := self._source.first()):
            leaves, tree = first
            self._spec = tree.unflatten(ElementSpec((None, *x.shape[1:]), x.dtype) for x in leaves)
        if self._spec is None:
            self._job.exchange("dataset.element_spec")
            if self._source.one_pass:
                reader = self._position.begin(())
            else:
                reader = _begin(self._job, self._source, sources.Place(0))
            if (batch := reader.peek().batch) is None:
                raise ValueError("The dataset is empty, so its elements have no type.")
            self._spec = _spec_of(batch)
        return self._spec

    def get_state(self) -> dict[str, Any]:
        """The position after the last batch taken, as JSON data. Prefetching does not count."""
        state = self._position.get_state()
        if state["position"] and self._source.sampler:
            state["marks"] = [self._source.sampler.identity(state["pass"])]
        return state | {"of": self._source.settings}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state["position"] and state["of"] != self._source.settings:
            raise ValueError(
                f"The saved position is within an epoch of {state['of']}, but this dataset "
                f"has {self._source.settings}, so rows would be skipped or repeated. Use the same "
                "data, or leave the dataset out of what is restored."
            )
        self._position.set_state(state)


def _begin(job: Job, source: sources.Source, start: sources.Place) -> Pass:
    if job.num_workers > 1:
        own = source.agreement() | {"epoch and position": [start.number, start.position]}
        rows = source.sampler and source.sampler.summary()
        replies = agreement.exchange(job, "the start of an epoch", [own, rows])
        chief, *others = (settings for settings, _ in replies)
        for (worker, other), key in itertools.product(enumerate(others, 1), chief):
            if other.get(key) != chief[key]:
                raise ValueError(
                    f"Workers 0 and {worker} must read the same global batches, but differ in "
                    f"their {key}: {chief[key]} and {other.get(key)}. Give them the same data, "
                    "and the same seed for any shuffle or split of it."
                )
        if source.sampler:
            source.sampler.require_same_rows([rows for _, rows in replies])
    return Pass(job, source, start)


@dataclasses.dataclass(frozen=True)
class ElementSpec:
    shape: tuple[int | None, ...]
    dtype: np.dtype


def _spec_of(batch: Any) -> Any:
    return jax.tree.map(lambda x: ElementSpec((None, *x.shapes[0][1:]), x.dtype), batch)


class DistributedIterator:
    """One epoch of a DistributedDataset."""

    def __init__(self, dataset: DistributedDataset, path: callers.Path) -> None:
        self._dataset, self._path, self._position = dataset, path, dataset._position
        self._pass: Pass | None = None
        self._restores, self._ended = self._position.restores, False
        if self._position.unread == path:  # As `zip` leaves all but the first that ends.
            self._position.end_restored_epoch()
        self._position.unread = path
        if not self._position.is_end_owed:
            self._begin()

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        _require_untraced("next(iterator)")
        caller, reader, self._position.unread = callers.caller(), self._pass, None
        if not self._ended and (reader is None or self._restores != self._position.restores):
            reader = None if self._ends_restored_epoch(caller) else self._begin()
        if reader and before_batch and self._dataset._job.num_workers == jax.process_count():
            with profile.reading_input():
                coming = reader.peek().batch is not None
            callbacks = before_batch + ([] if reader.taken else before_pass)
            for callback in callbacks if coming else ():
                callback()
        if reader:
            with profile.reading_input():
                batch = reader.take()
            if batch is not None:
                reader.caller = caller
                self._position.took(reader)
                if self._dataset._spec is None:
                    self._dataset._spec = _spec_of(batch)
                return batch
            if reader.is_partial and callers.is_cycled(self):
                raise RuntimeError(
                    "itertools.cycle would repeat only the rest of the resumed epoch. Use "
                    "itertools.chain.from_iterable(itertools.repeat(dataset))."
                )
            reader.ended = True
            self._position.end(reader)
        self._pass, self._ended = None, True
        raise StopIteration("The epoch has no more batches. A resumed one has only those left.")

    get_next = __next__

    def _begin(self) -> Pass:
        self._pass, self._restores = self._position.begin(self._path), self._position.restores
        self._pass.holder = weakref.ref(self)
        return self._pass

    def _ends_restored_epoch(self, caller: callers.Caller) -> bool:
        # A run saved in a loop goes on in it even if no batch is left, and so runs the code
        # after it. A reader that is not ready for the end gets the next epoch's batches.
        if not self._position.is_end_owed:
            return False
        whole = caller.expects_end or callers.is_in(caller, self._path)
        look = caller.asks_once or callers.is_look(caller, self._path)
        if not whole or look or callers.is_cycled(self):
            return False
        # So does a program that counts by its steps. What only the chief has logged is no count.
        known = self._position.is_epoch_known
        if ends := all(agreement.exchange(self._dataset._job, "a resumed epoch", known)):
            self._position.end_restored_epoch()
        return ends


def of_global_batches(group: Group, job: Job, dataset: Iterable[Any]) -> DistributedDataset:
    if isinstance(dataset, Batches):
        return DistributedDataset(job, sources.indexed(group, job, dataset))
    return DistributedDataset(job, sources.global_batches(group, job, _checked(dataset)))


def of_replica_batches(
    group: Group, job: Job, dataset_fn: Callable[[InputContext], Iterable[Any]]
) -> DistributedDataset:
    # Workers that hold parts of the same replicas are one pipeline.
    pipelines = sorted(set(group.replicas_by_worker))
    own = pipelines.index(tuple(sorted(set(group.local_replicas))))
    iterable = _checked(dataset_fn(InputContext(len(pipelines), own, group.size)))
    return DistributedDataset(job, sources.replica_batches(group, job, iterable, own))


def _checked(dataset: Any) -> Iterable[Any]:
    iterable = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    whole = isinstance(dataset, Mapping | str | np.ndarray | jax.Array | DistributedDataset)
    if not iterable or whole or host_batch.is_table(dataset):
        raise TypeError(
            f"Expected an iterable of batches, got a {type(dataset).__name__}. To cut arrays into "
            "batches, pass distribute.Batches(arrays, global_batch_size)."
        )
    return host_batch.on_host(dataset)


def _require_untraced(call: str) -> None:
    if frames.transforming():
        raise ValueError(
            f"{call} inside a function or run would fix one batch into the program. Call it "
            "outside and pass the batch in, as in train_step(next(iterator))."
        )
