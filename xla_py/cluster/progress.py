"""Where a worker is in the numbered sequence of operations that all workers share."""

import dataclasses
import sys
import threading
import traceback
import zlib
from typing import Any, NamedTuple

import jax

from xla_py.cluster import effort, plain_jax

# How many past operations are remembered. XLA lets 32 programs be in flight on a device, so
# the one that blocks is always among them.
HISTORY = 128
# The value of `Progress.result` while the newest operation has not returned.
RUNNING = object()
# The kind of long work in which the program's own Python runs.
TRACING = "tracing"


class Operation:
    """Something that every worker must do at the same point in its program.

    Attributes:
      description: what error messages show. Workers agree when their descriptions are equal.
      tag: a 31-bit hash of the description.
      is_step: whether it counts as a training step in messages.
    """

    __slots__ = ("description", "is_step", "tag")

    def __init__(self, description: str, is_step: bool = False) -> None:
        self.description = description
        self.is_step = is_step
        self.tag = zlib.crc32(description.encode(errors="backslashreplace")) & 0x7FFFFFFF


class HostOperation(Operation):
    """An exchange through the store, which finds out by itself if it meets another one."""

    __slots__ = ()


class Entry(NamedTuple):
    """One operation in a worker's history."""

    number: int
    step: int
    description: str
    on_host: bool


@dataclasses.dataclass
class ChannelState:
    rounds: int = 0
    closed: bool = False
    thread: int | None = None


@dataclasses.dataclass
class Status:
    """What a worker tells the chief at each heartbeat."""

    number: int = 0  # Operations begun.
    step: int = 0  # Training steps finished.
    inside: bool = False  # The newest operation has not finished.
    operation: str = ""  # The start of its description.
    limit: float | None = None  # Its own time limit, if it has one.
    in_jax: int = 0  # Numbers a call of plain JAX on arrays that span workers, while it blocks.
    busy: str | None = None
    waiting_for: str | None = None  # The channel on which the main thread waits.
    spell: int = 0  # Changes when either of those two begins or ends.
    effort: int = 0  # Changes while the process computes, reads or writes.
    rounds: dict[str, int] = dataclasses.field(default_factory=dict)  # Begun, for each channel.
    closed: list[str] = dataclasses.field(default_factory=list)
    failed: int = 0  # The newest operation that raised here.
    error: str = ""  # What it raised.
    exiting: bool = False
    exit_status: int = 0
    comparing: bool = False  # It has yet to prove, as it exits, that all workers agree.
    preempted: bool = False
    polls: int | None = None  # Calls of stop_requested, once the chief has asked for them.
    profile: dict[str, float] | None = None
    history: list[Entry] = dataclasses.field(default_factory=list)
    stack: str = ""


class Progress:
    """Written by the thread that trains, with no lock, and read by the watchdog."""

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.number = 0
        self.steps = 0  # Begun, unlike Status.step.
        self.operations = [Operation("")] * HISTORY
        self.result: Any = None
        self.limit: float | None = None
        self.busy: list[str] = []
        self.waiting_for: str | None = None
        self.spell = 0
        self.channels: dict[str, ChannelState] = {}
        self.failed = 0
        self.error = ""
        self.exiting = False
        self.exit_status = 0
        self.comparing = False
        self.preempted = False
        self.polls = 0
        self.polls_when_asked: int | None = None
        self.stop_at = 0
        self.profile: dict[str, float] | None = None
        self.stop_agreed = threading.Event()
        self._thread = threading.get_ident()
        self._last_seen = 0
        self._last_reported = 0
        self._effort = effort.Meter()
        self._jax = plain_jax.Watch(self._thread)

    def begin(self, activity: str) -> None:
        self.spell += 1
        self.busy.append(activity)

    def end(self, activity: str) -> None:
        self.busy.remove(activity)
        self.spell += 1

    def status(self, with_stack: bool = False) -> Status:
        """A snapshot. It has the history only when the worker stands still, so speed is free."""
        number, steps, result = self.number, self.steps, self.result
        still = number == self._last_seen or self.exiting
        self._last_seen = number
        inside = result is RUNNING or (still and self._on_device(result))
        newest = self.operations[number % HISTORY]
        channels = self.channels.copy()
        if still:
            self._effort.look(min(self.timeout_seconds / 4, 2))
        else:
            self._effort.moved()
        return Status(
            number=number,
            step=steps - (inside and newest.is_step),
            inside=inside,
            operation=newest.description[:300],
            limit=self.limit,
            in_jax=self._jax.blocked_call(still and not inside, self._effort.idle),
            busy=next(iter(self.busy[-1:]), None),
            waiting_for=self.waiting_for,
            spell=self.spell,
            effort=self._effort.spans,
            rounds={name: state.rounds for name, state in channels.items()},
            closed=[name for name, state in channels.items() if state.closed],
            failed=self.failed,
            error=self.error,
            exiting=self.exiting,
            exit_status=self.exit_status,
            comparing=self.comparing,
            preempted=self.preempted,
            polls=self.polls_when_asked,
            profile=self.profile,
            history=self._history(number, steps) if still else [],
            stack=self._stack() if with_stack else "",
        )

    def _on_device(self, result: Any) -> bool:
        """Whether a program that has returned is still running. Lets go of it once it is not."""
        arrays: list[Any] = [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)]
        if any(not array.is_deleted() and not array.is_ready() for array in arrays):
            return True
        if self.result is result:
            self.result = None
        return False

    def _history(self, newest: int, steps: int) -> list[Entry]:
        operations = self.operations.copy()
        if self.number != newest:
            return []
        entries = []
        # The oldest slot may already hold the next operation.
        for number in range(newest, max(self._last_reported, newest - HISTORY + 1), -1):
            operation = operations[number % HISTORY]
            steps -= operation.is_step
            on_host = isinstance(operation, HostOperation)
            entries.append(Entry(number, steps, operation.description, on_host))
        self._last_reported = newest
        return entries[::-1]

    def _stack(self) -> str:
        """The stack of the thread that trains, then those of the threads that feed it."""
        frames = sys._current_frames()
        threads = {self._thread: "main thread"}
        for name, state in self.channels.copy().items():
            if state.thread is not None and not state.closed:
                threads.setdefault(state.thread, "input thread")
            elif name == self.waiting_for:  # Its thread has yet to use it, so it is a new one.
                for thread in threading.enumerate()[-3:]:
                    if thread.ident and thread is not threading.current_thread():
                        threads.setdefault(thread.ident, f"thread {thread.name!r}")
        return "".join(
            f"  Its {name}:\n" + "".join(traceback.format_stack(frames[thread], limit=12))
            for thread, name in threads.items()
            if thread in frames
        )
