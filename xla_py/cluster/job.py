"""This process's membership of a job: the operations that it shares with the other workers."""

import collections
import contextlib
import itertools
import numbers
import re
import signal
import sys
import time
import traceback
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from xla_py.cluster import diagnosis, time_split
from xla_py.cluster.ledger import Call, DisagreementError, Ledger
from xla_py.cluster.progress import HISTORY, RUNNING, HostOperation, Operation, Progress
from xla_py.cluster.store import Channel, Store

DEFAULT_TIMEOUT_SECONDS = 600.0
# Workers compare their ledgers at these runs of an operation, and once in so many operations.
_EARLY_RUNS, _PERIOD = frozenset({1, 4, 32, 256}), 2048
# How long a transport error waits for the watchdog to find its cause.
_DIAGNOSIS_SECONDS = 4.0
_TRANSPORT_ERROR = re.compile(r"xla_py collective|gloo|nccl|^UNAVAILABLE|/CoordinationS", re.I)

T = TypeVar("T")

_current: "Job | None" = None


def current() -> "Job | None":
    """The job that this process has joined, if any."""
    return _current


def current_or_alone() -> "Job":
    """The same, with a job of one worker for a process that has joined none."""
    return _current or _ALONE


def set_current(job: "Job") -> None:
    global _current
    _current = job


def check_timeout(seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ValueError(f"timeout_seconds must be a positive number, not {seconds!r}.")
    return float(seconds)


def summarize(error: BaseException) -> str:
    """An exception's type and text, and the line that raised it."""
    text = "".join(traceback.format_exception_only(error)).strip()[:4000]
    frames = traceback.extract_tb(error.__traceback__, limit=-1)
    return text + "".join(f" ({frame.filename}:{frame.lineno})" for frame in frames)


def await_diagnosis(error: BaseException) -> None:
    """Gives the watchdog time to end the job with the cause, if `error` is only a symptom."""
    from_xla = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
    if from_xla and _TRANSPORT_ERROR.search(str(error)) and not hasattr(error, "_undiagnosed"):
        time.sleep(_DIAGNOSIS_SECONDS)
        error._undiagnosed = True  # type: ignore[attr-defined]


class Job:
    """A set of workers that run one program. `Job()` is a job of one worker.

    `run` and `exchange` form one numbered sequence, which must be the same on every worker and
    come from one thread at a time. When a worker dies, leaves that sequence or holds it up for
    `timeout_seconds`, every worker prints the cause and exits with status 1.
    """

    def __init__(
        self,
        worker_id: int = 0,
        num_workers: int = 1,
        progress: Progress | None = None,
        store: Store | None = None,
    ) -> None:
        self.worker_id = worker_id
        self.num_workers = num_workers
        self._progress = progress or Progress(DEFAULT_TIMEOUT_SECONDS)
        self._store = store
        self._ledger = None if store is None else Ledger(store, worker_id)
        self._runs: dict[int, int] = {}  # By tag, which workers agree on.
        self._channels: list[Channel] = []
        self._channel_counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

    @property
    def timeout_seconds(self) -> float:
        return self._progress.timeout_seconds

    @timeout_seconds.setter
    def timeout_seconds(self, seconds: float) -> None:
        self._progress.timeout_seconds = check_timeout(seconds)

    @property
    def step(self) -> int:
        """How many steps have run, for messages. Set it when training resumes part-way."""
        return self._progress.steps

    @step.setter
    def step(self, step: int) -> None:
        self._progress.steps = int(step)

    @property
    def number(self) -> int:
        """How many shared operations have begun."""
        return self._progress.number

    def note(self, call: Call) -> None:
        """Notes what the next `run` computes, which must be the same on every worker.

        If it is not, all raise DisagreementError at that or a later `run`, or at the next
        `exchange`, or they fail as they exit.
        """
        if self._ledger is not None:
            self._ledger.calls.append((self._progress.steps, call))

    @property
    def has_diverged(self) -> bool:
        """Whether the workers' variables may differ. Clear it once they are all replaced."""
        return self._ledger is not None and self._ledger.has_diverged

    @has_diverged.setter
    def has_diverged(self, value: bool) -> None:
        if self._ledger is not None:
            self._ledger.has_diverged = value

    def compare_at_exit(self) -> None:
        """A worker that leaves too early meets nobody here, and the watchdog says so."""
        if self._ledger is not None:
            self._ledger.all_gather(f"exit/{self.number}")

    def run(self, operation: Operation, fn: Callable[..., T], *args: Any) -> T:
        """Calls `fn(*args)`, a program that holds collectives, as the next numbered operation."""
        progress = self._progress
        if self._ledger is None:
            progress.steps += operation.is_step
            return fn(*args)
        # No call separates these lines, so the watchdog's thread sees all of them or none.
        number = progress.number + 1
        progress.operations[number % HISTORY] = operation
        progress.steps += operation.is_step
        progress.result = RUNNING
        progress.number = number
        try:
            runs = self._runs[operation.tag] = self._runs.get(operation.tag, 0) + 1
            if runs in _EARLY_RUNS or not number % _PERIOD:
                self._meet(self._ledger, operation, fn, args)
            progress.result = result = fn(*args)
        except BaseException as error:
            self._failed(operation, error)
            raise
        return result

    def _meet(self, ledger: Ledger, operation: Operation, fn: Any, args: tuple[Any, ...]) -> None:
        """Compiles the program if it is new, and compares ledgers once all workers are there.

        Gloo connects each new group of devices under a fixed limit of 30 s, which one worker's
        slow compiler or slow input would otherwise pass.
        """
        if isinstance(fn, jax.stages.Wrapped):
            with self.busy("compiling"):
                fn.lower(*args).compile()
        ledger.all_gather(f"meeting/{self.number}-{operation.tag}")

    def _failed(self, operation: Operation, error: BaseException) -> None:
        progress = self._progress
        try:
            await_diagnosis(error)
        finally:
            progress.error = summarize(error)
            progress.failed = progress.number
            progress.steps -= operation.is_step
            progress.operations[progress.number % HISTORY] = type(operation)(operation.description)
            progress.result = None
            # The others may still be in this operation. If the caller carries on, its next
            # program must wait for them, and not be paired with this one.
            self._runs.clear()

    def exchange(
        self, what: str, payload: bytes = b"", *, timeout_seconds: float | None = None
    ) -> list[bytes]:
        """Returns every worker's payload, in worker order, once all have called it.

        Args:
          what: says what the exchange is for, and must be the same on every worker.
          payload: this worker's part.
          timeout_seconds: how long the others may take to arrive, in place of the job's limit.

        Raises:
          DisagreementError: on every worker, if they differ on `what` or on an earlier `note`.
        """
        limit = None if timeout_seconds is None else check_timeout(timeout_seconds)
        if self._ledger is None:
            return [bytes(payload)]
        progress, operation = self._progress, HostOperation(what)
        # 0xFF is not UTF-8, so it ends the label.
        labelled = b"\xff".join([what.encode(errors="backslashreplace"), payload])
        number = progress.number + 1
        progress.operations[number % HISTORY] = operation
        progress.limit = limit
        progress.result = RUNNING
        progress.number = number
        try:
            with jax.profiler.TraceAnnotation(time_split.WAITING):
                parts = self._ledger.all_gather(f"exchange/{number}", labelled)
        except BaseException as error:
            self._failed(operation, error)
            raise
        finally:
            progress.result = progress.limit = None
        labels, payloads = zip(*(part.split(b"\xff", 1) for part in parts), strict=True)
        for worker, label in enumerate(labels):
            if label != labels[0]:
                sides = {0: labels[0].decode(), worker: label.decode()}
                raise DisagreementError(diagnosis.both_sides(progress.steps, sides))
        return list(payloads)

    def channel(self, name: str) -> Channel:
        """A sequence of exchanges outside the numbered one, for a background thread.

        The nth channel that a worker opens under a name meets the others' nth of that name.
        """
        full_name = f"{urllib.parse.quote(name, safe='')}-{next(self._channel_counts[name])}"
        channel = Channel(full_name, self._store)
        if self._store is None:
            return channel
        states = self._progress.channels
        for old in list(self._channels):
            if old.state.closed and not old.in_use.locked():
                self._channels.remove(old)
                self._store.release(f"channel/{old.name}")
        # The chief needs to know of a closed channel only while another worker may still use it.
        for closed in [key for key, state in states.items() if state.closed][:-8]:
            del states[closed]
        self._channels.append(channel)
        states[full_name] = channel.state
        return channel

    @contextlib.contextmanager
    def waiting_for(self, channel: Channel) -> Iterator[None]:
        """Marks the main thread as waiting for the thread that uses `channel`."""
        self._progress.spell += 1
        self._progress.waiting_for = channel.name
        try:
            yield
        finally:
            self._progress.waiting_for = None

    def close_channels(self) -> None:
        """Brings background threads out of the store, where the interpreter's exit aborts them."""
        for channel in self._channels:
            channel.close()
        for channel in self._channels:
            if channel.in_use.acquire(timeout=2):
                channel.in_use.release()

    @contextlib.contextmanager
    def busy(self, activity: str) -> Iterator[None]:
        """Marks time, such as "compiling" or "saving", that has the longer limits of long work."""
        self._progress.begin(activity)
        try:
            yield
        finally:
            self._progress.end(activity)

    def report_profile(self, profile: dict[str, float]) -> None:
        """Sends this worker's row of the table that the chief prints once it has them all."""
        self._progress.profile = profile
        if self._store is None:
            sys.stderr.write(time_split.table({0: profile}))

    def handle_preemption(self) -> None:
        """Makes SIGTERM a request to stop, which `stop_requested` reports. Main thread only."""
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, *_: object) -> None:
        self._progress.preempted = True

    def stop_requested(self) -> bool:
        """Whether to save and exit now, because some worker has had SIGTERM.

        Every worker must call it at the same points, such as once a step. It turns true at the
        same call on all of them, and stays true. Until a signal comes it involves no other worker.
        """
        progress = self._progress
        if self._store is None:
            return progress.preempted
        progress.polls += 1
        if progress.polls_when_asked is None:
            return False
        # Each watchdog has told the chief how many calls were answered, and the next is chosen.
        progress.stop_agreed.wait()
        return progress.polls >= progress.stop_at


_ALONE = Job()
