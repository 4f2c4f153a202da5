"""Tells a process that is slow from one that does nothing."""

import contextlib
import os
import time

import psutil

# A process that only waits, with XLA's threads polling, uses about a hundredth of a core.
_CORES = 0.05
_BYTES_A_SECOND = 1 << 16
# The process has ended or is another user's, or this kernel does not count.
_HIDDEN = (psutil.Error, OSError, AttributeError, ValueError)


class Meter:
    """Watches this process and its children, all but the one thread that calls `look`.

    Attributes:
      spans: counts the spans of time in which they computed, read or wrote.
      idle: whether they did none of that in the last span.
    """

    def __init__(self) -> None:
        self.spans = 0
        self.idle = False
        self._start: tuple[float, dict[int, tuple[float, int]]] | None = None

    def moved(self) -> None:
        """Notes progress that the caller has seen. It costs less than a look."""
        self.spans += 1
        self.idle, self._start = False, None

    def look(self, span_seconds: float) -> None:
        now = time.monotonic()
        if self._start is None:
            self._start = now, {}
        began, before = self._start
        if now - began < span_seconds:
            return
        # Finding the children reads files, so it falls between two spans.
        used = {0: _own_use()} | _childrens_use()
        seconds, moved = (
            sum(use[i] - before.get(pid, (0, 0))[i] for pid, use in used.items()) / (now - began)
            for i in range(2)
        )
        self.idle = seconds < _CORES and moved < _BYTES_A_SECOND
        self.spans += not self.idle
        self._start = now, used | {0: _own_use()}


def _own_use() -> tuple[float, int]:
    times = os.times()
    seconds = time.process_time() - time.thread_time() + times.children_user + times.children_system
    return seconds, _bytes(os.getpid())


def _childrens_use() -> dict[int, tuple[float, int]]:
    used = {}
    with contextlib.suppress(*_HIDDEN):
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(*_HIDDEN):
                used[child.pid] = sum(child.cpu_times()[:4]), _bytes(child.pid)
    return used


def _bytes(pid: int) -> int:
    with contextlib.suppress(*_HIDDEN):
        counters = psutil.Process(pid).io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0
