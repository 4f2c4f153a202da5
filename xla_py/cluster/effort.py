"""Tells a process that is slow from one that does nothing."""

import contextlib
import time

import psutil

# A process that only waits, with XLA's threads polling, uses about a hundredth of a core.
_CORES = 0.05
_BYTES_A_SECOND = 1 << 16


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
        own = psutil.Process()
        used = {own.pid: _own_use(own)}
        for child in own.children(recursive=True):
            with contextlib.suppress(psutil.Error):  # It has ended, or changed its user.
                used[child.pid] = sum(child.cpu_times()[:4]), _bytes(child)
        seconds, moved = (
            sum(use[i] - before.get(pid, (0, 0))[i] for pid, use in used.items()) / (now - began)
            for i in range(2)
        )
        self.idle = seconds < _CORES and moved < _BYTES_A_SECOND
        self.spans += not self.idle
        self._start = now, used | {own.pid: _own_use(own)}  # Finding the children reads files.


def _own_use(process: psutil.Process) -> tuple[float, int]:
    ended_children = sum(process.cpu_times()[2:4])
    return time.process_time() - time.thread_time() + ended_children, _bytes(process)


def _bytes(process: psutil.Process) -> int:
    try:
        counters = process.io_counters()
    except (AttributeError, OSError, psutil.Error):  # Some kernels do not count.
        return 0
    return int(counters.read_chars + counters.write_chars)
