"""pdb for the workers of a job, which take turns at the terminal of the process that began it."""

import fcntl
import json
import os
import pdb
import sys
from typing import Any

from distribute.cluster import terminal


class _Lines:
    """Reads no further than a line, since the next may be meant for another worker."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def readline(self) -> str:
        line = b""
        while not line.endswith(b"\n") and (byte := os.read(self._fd, 1)):
            line += byte
        return line.decode(errors="replace")


class Debugger(pdb.Pdb):
    """Holds the terminal from a stop until the worker runs again, so a step may wait for peers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_rawinput = False
        self.prompt = f"(Pdb worker {json.loads(os.environ['TF_CONFIG'])['task']['index']}) "

    def interaction(self, *args: Any) -> None:
        owner = os.environ[terminal.VARIABLE]
        keys = os.open(f"{owner}/fd/0", os.O_RDONLY | os.O_NOCTTY)
        screen = os.open(f"{owner}/fd/1", os.O_WRONLY | os.O_NOCTTY | os.O_APPEND)
        with open(keys), open(screen, "w", buffering=1) as output:
            fcntl.flock(keys, fcntl.LOCK_EX)
            before = self.stdout
            self.stdin, self.stdout = _Lines(keys), output  # type: ignore[assignment]
            try:
                super().interaction(*args)
            finally:
                self.stdout = before


def set_trace() -> None:
    """What `breakpoint()` calls."""
    Debugger().set_trace(sys._getframe(1))
