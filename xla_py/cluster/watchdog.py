"""A thread on each worker that ends the process, with a reason, when the job cannot go on.

Each worker keeps one TCP connection to the chief and sends its status over it, as lines of JSON.
The kernel closes that connection the moment a process dies, so death needs no time limit, and a
worker that is merely slow is never taken for dead. XLA's own heartbeats can do neither, and they
end the survivors with an abort.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import fcntl
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from xla_py.cluster.progress import Progress, Status
from xla_py.cluster.tls import Tls

MAX_MESSAGE_BYTES = 1 << 26
# Workers must agree on this. Raise the number when the messages change.
VERSION = f"jax {jax.__version__} with protocol 2"
Message = dict[str, Any]


def write(text: str) -> None:
    """Writes to the real standard error, taking no lock that a stuck thread could hold."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="replace"))


def say(worker_id: int, level: str, text: str) -> None:
    write(f"{level} (seen by worker {worker_id}): {text}\n")


def exit_now() -> NoReturn:
    """Ends the process although its main thread may be blocked in a collective."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    with contextlib.suppress(RuntimeError):  # No new threads once the interpreter is exiting.
        flusher = threading.Thread(target=flush, daemon=True)
        flusher.start()
        flusher.join(0.3)
    os._exit(1)


@dataclasses.dataclass
class Link:
    """One end of a connection between a worker and the chief."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def __post_init__(self) -> None:
        fcntl.fcntl(self.writer.get_extra_info("socket"), fcntl.F_SETOWN, os.getpid())

    def ask_for_stack(self) -> None:
        """Urgent data makes the other end's kernel send it SIGURG, which needs no Python."""
        if not self.writer.is_closing():
            with contextlib.suppress(OSError), self.writer.get_extra_info("socket").dup() as raw:
                raw.send(b"!", socket.MSG_OOB | socket.MSG_DONTWAIT)

    def send(self, **message: Any) -> None:
        if not self.writer.is_closing():
            self.writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Message | None:
        """The next message, or None if the other end has gone or is not one of ours."""
        try:
            message = json.loads(await self.reader.readline())
        except (OSError, ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None


class Watchdog:
    """What the chief's watchdog and the others' have in common.

    Attributes:
      formed: gives the host and port of XLA's coordination service once all workers are there.
      released: set when an exiting worker may go.
    """

    def __init__(
        self,
        progress: Progress,
        worker_id: int,
        addresses: Sequence[str],
        identity: str,
        tls: Tls | None,
    ) -> None:
        self.formed: concurrent.futures.Future[tuple[str, int]] = concurrent.futures.Future()
        self.released = threading.Event()
        self._progress = progress
        self._worker_id = worker_id
        self._addresses = addresses
        self._identity = identity
        self._tls = tls
        self._ssl = tls.context if tls else None
        # The chief handles at most 250 reports a second, however large the job.
        self._period = max(0.2, len(addresses) / 250)
        self._now = 0.0
        self._links: dict[int, Link] = {}
        self._suspects: list[int] = []
        self._loop = asyncio.new_event_loop()
        self._wake = asyncio.Event()
        self._may_close: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._run, name="xla_py watchdog", daemon=True)

    def start(self) -> None:
        os.register_at_fork(after_in_child=self._drop_sockets)
        self._thread.start()

    def report_now(self) -> None:
        self._loop.call_soon_threadsafe(self._wake.set)

    def fail(self, text: str) -> NoReturn:
        """Ends the whole job with this message. For threads other than the watchdog's."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._raise_fault, text)
            self._thread.join(2)
        say(self._worker_id, "ERROR", text)
        exit_now()

    def close(self) -> None:
        """Leaves the job after `released`. The chief returns once all the others have left."""
        self._may_close.set_result(None)
        self._thread.join()

    async def _watch(self) -> None:
        raise NotImplementedError

    def _raise_fault(self, text: str) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._watch())
            for link in self._links.values():
                link.writer.transport.abort()
            for task in asyncio.all_tasks(self._loop):
                task.cancel()
            self._loop.run_until_complete(asyncio.sleep(0.001))  # Lets both take effect.
            self._loop.close()
        except BaseException:  # A job without its watchdog could hang.
            say(self._worker_id, "ERROR", f"the watchdog failed.\n{traceback.format_exc()}")
            exit_now()

    async def _tick(self) -> None:
        """Waits one heartbeat, and moves the clock.

        The clock skips time in which this process did not run, so a job that is suspended as a
        whole does not find all its limits passed when it resumes.
        """
        before = time.monotonic()
        timer = self._loop.call_later(self._period, self._wake.set)
        await self._wake.wait()
        timer.cancel()
        self._wake.clear()
        self._now += min(time.monotonic() - before, self._period + 1)

    def _trusts(self, link: Link) -> bool:
        return self._tls is None or self._tls.accepts(link.writer.get_extra_info("peercert"))

    def _status(self) -> Status:
        return self._progress.status(with_stack=self._worker_id in self._suspects)

    def _obey(self, message: Message) -> None:
        """Acts on what the chief tells everyone."""
        progress = self._progress
        self._suspects = message.get("suspects", [])
        if message.get("warning"):
            say(self._worker_id, "WARNING", message["warning"])
        if message.get("count_polls") and progress.polls_when_asked is None:
            # From the first of these two lines on, stop_requested waits for the agreed point.
            progress.polls_when_asked = 0
            progress.polls_when_asked = progress.polls
            self._wake.set()
        if message.get("stop_at"):
            progress.stop_at = message["stop_at"]
            progress.stop_agreed.set()
        if message.get("finished"):
            self.released.set()

    def _sockets(self) -> list[socket.socket]:
        return [link.writer.get_extra_info("socket") for link in self._links.values()]

    def _drop_sockets(self) -> None:
        """Keeps a forked child, such as a data loader, from hiding its parent's death."""
        with open(os.devnull) as null:
            for connection in self._sockets():
                if connection is not None and connection.fileno() >= 0:
                    os.dup2(null.fileno(), connection.fileno(), inheritable=False)
