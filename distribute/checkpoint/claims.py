"""Lets one job at a time save in a directory.

A claim is a lock on a file there, which the kernel drops when the process ends, however it ends.
"""

import contextlib
import errno
import fcntl
import os
import socket
import tempfile
import weakref
from pathlib import Path

from absl import logging

FILE = ".distribute-claim"

# By the file's device and inode. The managers of one process share a claim.
_held: weakref.WeakValueDictionary[tuple[int, int], "Claim"] = weakref.WeakValueDictionary()


class Claim:
    """Lasts as long as something refers to it."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.descriptor = descriptor
        self.release = weakref.finalize(self, _release, path, descriptor)


def take(directory: Path) -> Claim:
    """Makes the directory if need be. Raises OSError if another job has it, or we cannot write."""
    path = directory / FILE
    require_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    while (claim := _held.get(_identity(path))) is None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, descriptor)
            _lock(directory, descriptor)
            if _identity(path) == _identity(descriptor):  # Or the last holder has just removed it.
                with contextlib.suppress(OSError):  # Whoever may write here may take it over.
                    os.fchmod(descriptor, directory.stat().st_mode & 0o666)
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                undo.pop_all()
                claim = _held[_identity(descriptor)] = Claim(path, descriptor)
                break
    return claim


def require_writable(directory: Path) -> None:
    """Tries a write in the directory, or where it would be made, and leaves nothing behind."""
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise type(error)(
            f"Cannot save checkpoints in {directory}: {error.strerror}: {nearest}. Choose a "
            "folder that every worker can write to."
        ) from None


def _lock(directory: Path, descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(descriptor, 200).decode(errors="replace") or "just starting"
        raise BlockingIOError(
            f"Another job ({holder}) is saving in {directory}, and two would spoil each other's "
            "checkpoints. End that job, or use another directory."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        logging.warning("%s has no file locks, so a second job there is not noticed.", directory)


def _identity(file: Path | int) -> tuple[int, int]:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return 0, 0
    return status.st_dev, status.st_ino


def _release(path: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        if _identity(path) == _identity(descriptor):
            path.unlink()
    os.close(descriptor)


def _forget() -> None:
    """A forked loader shares the lock, and would keep it after the job has died."""
    for claim in list(_held.values()):
        if claim.release.detach():
            os.close(claim.descriptor)
    _held.clear()


os.register_at_fork(after_in_child=_forget)
