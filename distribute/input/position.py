"""Follows the loops over a dataset, to know where a resumed run must go on."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from distribute.input import callers
from distribute.input.sources import Place, Source
from distribute.input.steps import Step
from xla_py import prefetch
from xla_py.cluster.job import Job

PREFETCHED_STEPS = 2


class Pass:
    """One pass over a source. Dropping it stops its thread.

    Attributes:
      number, position, marks: the place after the last batch taken.
      is_partial: it began within an epoch.
      taken: how many batches were taken.
      path: the calls that began the loop.
      caller: who took the last batch.
      holder: gives the user's iterator, while that exists.
      aside: it is within another loop over the dataset, which keeps the position.
      counted: the dataset's epoch includes it.
      ended: its end was asked for.
    """

    def __init__(self, job: Job, source: Source, start: Place) -> None:
        self.number, self.position, self.marks = start
        self.is_partial, self.taken = bool(start.position), 0
        self.path: callers.Path = ()
        self.caller: callers.Caller | None = None
        self.holder: Callable[[], object] = lambda: None
        self.aside = self.counted = self.ended = False
        self._job = job
        self._channel = job.channel("input")
        weakref.finalize(self, self._channel.close)
        steps = source.read(self._channel, start)
        self._steps: Iterator[Step] = (
            steps if source.instant else prefetch.Prefetcher(steps, PREFETCHED_STEPS)
        )
        self._ahead: Step | None = None
        self._failure: str | None = None
        self._unseen: list[Exception] = []

    def peek(self) -> Step:
        """The next step. The last one has no batch, and stays."""
        if self._unseen:
            raise self._unseen.pop()
        if self._failure:
            raise RuntimeError(f"To go on would skip rows: reading failed with {self._failure}.")
        if self._ahead is None:
            try:
                with self._job.waiting_for(self._channel):
                    self._ahead = next(self._steps, Step(None, 0))
            except Exception as error:  # Its traceback would keep the callers' locals.
                self._failure = repr(error)
                raise
        return self._ahead

    def take(self) -> Any:
        step = self.peek()
        if step.batch is not None:
            self._ahead, self.marks = None, step.marks
            self.position += step.advance
            self.taken += 1
        return step.batch

    def settle(self) -> None:
        """Waits until its thread has stopped reading ahead."""
        if not self.is_drained and isinstance(self._steps, prefetch.Prefetcher):
            with self._job.waiting_for(self._channel):
                self._steps.settle()

    def close(self) -> None:
        self._channel.close()

    @property
    def is_drained(self) -> bool:
        try:
            return not self._failure and self.peek().batch is None
        except Exception as error:  # It comes in its turn, and does not stop a save.
            self._unseen.append(error)
            return False

    @property
    def is_looping(self) -> bool:
        return bool(not self.ended and self.holder() and self.caller and self.caller.is_looping)

    @property
    def following(self) -> Place:
        return Place(self.number + 1, 0, self.peek().marks if self.is_drained else None)


class Position:
    """The position in a source that each loop reads anew.

    A loop takes the position over with its second batch, or its end. Until then it may be a look,
    as `next(iter(dataset))` is, and the next loop begins at the same place.
    """

    def __init__(self, source: Source, begin: Callable[[Place], Pass]) -> None:
        self._source, self._begin = source, begin
        self.restores = 0  # An iterator from before the last one must begin again.
        self._epoch = 0
        self._next = Place(0)
        self._current: Pass | None = None
        self._unsure: dict[callers.Path, Pass] = {}
        self._looks = 0  # Looks that had to have another order than the one before.
        self._cut = 0  # Where the last epoch stopped, if its loop left batches.
        # The restored epoch has no batch left, but its loop had yet to find that out.
        self.is_end_owed = False
        # The program counts that epoch as not over: it has read `epoch`, or keeps its own count.
        self.is_epoch_known = False
        self.unread: callers.Path | None = None  # Where an iterator was last made and not read.

    @property
    def epoch(self) -> int:
        reader = self._current
        return self._epoch + bool(reader and not reader.counted and self._is_over(reader))

    def begin(self, path: callers.Path) -> Pass:
        current, last = self._current, self._unsure.pop(path, None)
        begun = filter(None, (current, last, *self._unsure.values()))
        within = any(each.caller and each.caller.is_for and each.is_looping for each in begun)
        again = last is not None
        if not within:
            if last and self._may_be_loop(last) and self._is_over(last):
                self._confirm(current := last)
                again = False
            # A loop that left batches was an epoch if the same line begins the next one.
            if current and not current.counted and (current.path == path or self._is_over(current)):
                self.end(current)
            if self._source.stream and self._source.stream.has_state:
                for look in self._unsure.values():  # The source is about to be moved back.
                    look.settle()
        self._looks += within or again
        start = Place(self._next.number + self._looks) if within or again else self._next
        reader = self._begin(start)
        reader.path, reader.aside = path, within
        if not within:
            self._unsure[path] = reader
        return reader

    def took(self, reader: Pass) -> None:
        if reader.taken > 1 and not reader.aside and not reader.counted:
            self._confirm(reader)

    def end(self, reader: Pass) -> None:
        if not reader.aside and not reader.counted:
            self._confirm(reader)
            reader.counted = True
            self._epoch, self._next = self._epoch + 1, reader.following
            self._cut = 0 if reader.is_drained else reader.position

    def end_restored_epoch(self) -> None:
        self._epoch += self.is_end_owed
        self.is_end_owed = False

    def get_state(self) -> dict[str, Any]:
        reader = self._leader()
        epoch = self._epoch + bool(reader and self.is_end_owed)
        if reader is None:
            state = _state(epoch, self._next, self.is_end_owed)
        elif self._is_over(reader):
            state = _state(epoch + 1, reader.following, False)
        elif reader.is_drained:
            state = _state(epoch, reader.following, True)
        else:
            state = _state(epoch, Place(reader.number, reader.position, reader.marks), False)
        return state | {"cut": self._cut, "looks": self._looks}

    def set_state(self, state: Mapping[str, Any]) -> None:
        start = Place(state["pass"], state["position"], state.get("marks"))
        if state["exhausted"] and start.position:  # As the first release wrote it.
            start = Place(start.number + 1)
        for reader in self._current, *self._unsure.values():
            if reader:
                reader.close()
        if not start.position and state["of"] == self._source.settings:
            self._source.set_between_epochs(start.marks)
        self.restores += 1
        self._epoch, self._next, self._current, self._unsure = state["epoch"], start, None, {}
        self._cut, self._looks = state.get("cut", 0), state.get("looks", 0)
        self.is_end_owed, self.unread = state["exhausted"], None
        self.is_epoch_known = state.get("own_count", False)

    def _confirm(self, reader: Pass) -> None:
        if reader is not self._current:
            self.end_restored_epoch()
            self._current = reader
            self._next = Place(max(reader.number + 1, self._next.number))
        self._unsure.clear()

    def _leader(self) -> Pass | None:
        """The unfinished loop whose place is the position, if there is one."""
        current = self._current if self._current and not self._current.counted else None
        for reader in reversed(self._unsure.values()):
            if reader.is_looping:
                return reader
        if current and current.holder():
            return current
        return next(filter(self._may_be_loop, reversed(self._unsure.values())), current)

    def _may_be_loop(self, reader: Pass) -> bool:
        """Whether its one batch went to an iterator that is kept, a loop, or an epoch's end."""
        if not reader.caller or callers.is_look(reader.caller, reader.path):
            return False
        return bool(reader.holder() or reader.caller.expects_end or self._is_over(reader))

    def _is_over(self, reader: Pass) -> bool:
        """Whether it has given all that its loop will ask for."""
        return not reader.is_looping and (reader.position == self._cut or reader.is_drained)


class GeneratorPosition:
    """The position in an iterator, which each loop takes up where the last one left it."""

    restores = 0
    is_end_owed = is_epoch_known = False
    unread: callers.Path | None = None

    def __init__(self, source: Source, begin: Callable[[Place], Pass]) -> None:
        self._source, self._begin = source, begin
        self._epoch = 0
        self._next = Place(0)
        self._counted = False  # The restored epoch includes the restored pass.
        self._current: Pass | None = None

    @property
    def epoch(self) -> int:
        reader = self._current
        over = reader and reader.caller and not reader.is_looping and reader.is_drained
        return self._epoch + bool(over and not self._counted)

    def begin(self, path: callers.Path) -> Pass:
        if self._current and self._current.ended:
            raise RuntimeError(
                "This dataset reads a generator or an iterator, which is used up, so this epoch "
                "would be empty. Distribute a list or an object with __iter__, or a new generator."
            )
        self._current = self._current or self._begin(self._next)
        return self._current

    def took(self, reader: Pass) -> None:
        pass

    def end(self, reader: Pass) -> None:
        self._epoch, self._counted = self._epoch + (not self._counted), True

    def end_restored_epoch(self) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        place, epoch = self._next, self.epoch
        if reader := self._current:
            if reader.ended:
                return _state(epoch, Place(reader.number + 1), False)
            place = Place(reader.number, reader.position, reader.marks)
        return _state(epoch, place, False) | {"counted": self._counted or epoch > self._epoch}

    def set_state(self, state: Mapping[str, Any]) -> None:
        start = Place(state["pass"], state["position"], state.get("marks"))
        if (reader := self._current) and self._source.can_seek(start.marks):
            reader.close()
            self._current = None
            self.restores += 1
        elif reader:
            if reader.position > start.position:
                raise RuntimeError("Cannot move a generator backwards. Distribute a new one first.")
            while reader.position < start.position and reader.take() is not None:
                pass
            self._source.check(start.marks, reader.marks)
        self._epoch, self._next, self._counted = state["epoch"], start, state.get("counted", False)


def _state(epoch: int, place: Place, exhausted: bool) -> dict[str, Any]:
    return {
        "epoch": epoch,
        "pass": place.number,
        "position": place.position,
        "marks": place.marks,
        "exhausted": exhausted,
    }
