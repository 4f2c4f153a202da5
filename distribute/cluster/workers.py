"""A set of worker processes that leaves nothing behind, even if the launcher is killed."""

import collections
import contextlib
import dataclasses
import os
import pathlib
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from distribute.cluster import output

# Runs beside the workers. The kernel closes its input when the launcher dies, however it dies.
_GUARDIAN = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    try:
        os.killpg(group, 9)
    except OSError:
        pass
"""
# A program may answer these and go on, for which it needs the loaders that it has started.
_REQUESTS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to start one worker."""

    worker_id: int
    env: Mapping[str, str]
    cores: Sequence[int]


class Workers:
    """Each worker leads a process group, which ends with it.

    Attributes:
      statuses: the exit status of each worker that has ended, in the order in which they did.
    """

    def __init__(self, console: output.Console, log_dir: pathlib.Path | None) -> None:
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self.statuses: dict[int, int] = {}
        self._console = console
        self._log_dir = log_dir
        self._relays: list[output.Relay] = []
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARDIAN],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, command: Sequence[str], plan: Plan) -> None:
        log = self._log_dir and self._log_dir / f"worker-{plan.worker_id}.log"
        relays = [output.Relay(self._console, fd, plan.worker_id, log) for fd in (1, 2)]
        # A child inherits this thread's cores, so it never runs a moment on any others.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, plan.cores)
        try:
            process = subprocess.Popen(
                command,
                env=plan.env,
                stdin=subprocess.DEVNULL if plan.worker_id else None,
                stdout=relays[0].worker_end,
                stderr=relays[1].worker_end,
                start_new_session=True,
            )
            self.running[plan.worker_id] = process
            self._toggle_guard(process.pid)
        finally:
            os.sched_setaffinity(0, own_cores)
            for relay in relays:
                relay.start()
            self._relays += relays

    def _toggle_guard(self, group: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._guardian.stdin.fileno(), b"%d\n" % group)  # type: ignore[union-attr]

    def reap(self) -> None:
        for worker_id, process in list(self.running.items()):
            # Until it is waited for, its number cannot pass to another process.
            if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._finish(worker_id)

    def _finish(self, worker_id: int) -> None:
        process = self.running.pop(worker_id)
        os.killpg(process.pid, signal.SIGKILL)
        self._toggle_guard(process.pid)
        self.statuses[worker_id] = process.wait()

    def signal(self, number: int) -> None:
        for process in self.running.values():
            if number not in _REQUESTS:
                os.killpg(process.pid, number)
                continue
            for pid in _programs(process.pid):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)

    def close(self) -> None:
        """Kills whatever still runs, and waits for its last output."""
        self.signal(signal.SIGKILL)
        for worker_id in list(self.running):
            self._finish(worker_id)
        self._guardian.communicate()
        for relay in self._relays:
            relay.finish()


def _programs(leader: int) -> list[int]:
    """A worker's Python program and any wrappers around it, but not what the program started."""
    children = collections.defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.getpgid(int(pid)) == leader:
                fields = pathlib.Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2]
                children[int(fields.split()[1])].append(int(pid))
    found = [leader]
    for member in found:
        with contextlib.suppress(OSError):
            if not pathlib.Path(f"/proc/{member}/exe").readlink().name.startswith("python"):
                found += children[member]
    return found
