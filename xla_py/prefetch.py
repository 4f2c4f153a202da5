"""Reads ahead from an iterator on another thread."""

import atexit
import collections
import threading
import weakref
from collections.abc import Iterator
from typing import Generic, Self, TypeVar

import jax

T = TypeVar("T")

_EXIT_SECONDS = 2.0


class _Reader(threading.Thread, Generic[T]):
    """Holds no reference to its Prefetcher, so that dropping that one stops the thread."""

    def __init__(self, source: Iterator[T], depth: int) -> None:
        super().__init__(name="prefetch", daemon=True)
        self.source, self.depth = source, depth
        self.items: collections.deque[T] = collections.deque()
        self.ended = False
        self.error: BaseException | None = None
        self.changed = threading.Condition()
        # It is set for each thread.
        self._x64 = jax.enable_x64(jax.config.values["jax_enable_x64"])

    def run(self) -> None:
        with self._x64:
            self._read()

    def _read(self) -> None:
        try:
            for item in self.source:
                with self.changed:
                    self.items.append(item)
                    self.changed.notify_all()
                    self.changed.wait_for(lambda: len(self.items) < self.depth or self.ended)
                if self.ended:
                    return
            self.stop()
        except BaseException as error:
            self.stop(error)

    def stop(self, error: BaseException | None = None) -> None:
        with self.changed:
            if not self.ended:
                self.ended, self.error = True, error
            self.changed.notify_all()

    def take_error(self) -> BaseException:
        error, self.error = self.error, None
        return error or StopIteration()


class Prefetcher(Generic[T]):
    """Yields what `source` yields, and then raises what it raised. It reads `depth` items ahead."""

    def __init__(self, source: Iterator[T], depth: int) -> None:
        self._reader = _Reader(source, depth)
        self._reader.start()
        weakref.finalize(self, self._reader.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        reader = self._reader
        with reader.changed:
            reader.changed.wait_for(lambda: reader.items or reader.ended)
            if reader.items:
                reader.changed.notify_all()
                return reader.items.popleft()
        # Once raised, an exception holds the frames of all callers, so none may stay here.
        raise reader.take_error()

    def settle(self) -> None:
        """Returns when the source will not be read again until an item is taken."""
        reader = self._reader
        with reader.changed:
            reader.changed.wait_for(lambda: len(reader.items) >= reader.depth or reader.ended)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside XLA when the interpreter ends would abort the process."""
    readers = [thread for thread in threading.enumerate() if isinstance(thread, _Reader)]
    for reader in readers:
        reader.stop()
    for reader in readers:
        reader.join(_EXIT_SECONDS)
