"""One save, from the snapshot to the commit."""

import atexit
import concurrent.futures.thread  # noqa: F401 (See the end of this file.)
import datetime
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import logging

from distribute.checkpoint import folders, manifest, storage, stores, together
from xla_py.cluster.job import Job

# These releases start no thread after the program's last line, and Orbax needs several.
CAN_FINISH_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)

_unreported: list["Save"] = []


class Save:
    """Writes in the background. Once it is constructed, the arrays are free to change."""

    def __init__(
        self,
        job: Job,
        partial: Path,
        fields: dict[str, Any],
        own: manifest.Manifest,
        arrays: storage.Arrays,
        max_to_keep: int | None,
        claim: object,
    ) -> None:
        self._own = own
        self._claim = claim  # The manager may be dropped first.
        self._job, self._partial, self._max_to_keep = job, partial, max_to_keep
        self._step: int = fields["step"]
        self._fields: dict[str, Any] = fields | {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "workers": job.num_workers,
            "arrays": arrays.records,
        }
        self._error: Exception | None = None
        self._written: Callable[[], None] = lambda: None
        try:
            with job.busy("saving"):
                self._written = arrays.start_writing(partial)
        except Exception as error:  # The other workers are waiting to hear of it.
            self._error = error
        self._channel = job.channel("checkpoint")
        self._thread = threading.Thread(target=self._run, name="checkpoint", daemon=True)
        self._thread.start()
        _unreported.append(self)

    def join(self) -> None:
        """Returns once the save has succeeded or failed."""
        with self._job.busy("saving"):
            while True:
                self._thread.join(min(self._job.timeout_seconds, threading.TIMEOUT_MAX))
                if not self._thread.is_alive():
                    return
                logging.warning("Still saving step %d in %s.", self._step, self._partial.parent)

    def wait(self) -> None:
        """Returns once the checkpoint is committed. Raises on every worker if it failed on any."""
        self.join()
        if self in _unreported:
            _unreported.remove(self)
            if self._error:
                raise OSError(
                    f"Saving step {self._step} in {self._partial.parent} failed, and earlier "
                    f"checkpoints are unchanged: {self._error}"
                ) from self._error

    def _run(self) -> None:
        is_chief = self._job.worker_id == 0
        try:
            parts = together.run(self._channel.exchange, self._write)
            together.run(self._channel.exchange, lambda: self._commit(parts) if is_chief else None)
        except Exception as error:
            self._error = error
            if is_chief:
                folders.abandon(self._partial)
        finally:
            self._channel.close()
            self._claim = None

    def _write(self) -> manifest.Files:
        if self._error:
            raise self._error
        self._written()
        files = manifest.write_own(self._partial, self._job.worker_id, self._own)
        return files | manifest.seal(self._partial, storage.own_part(self._partial))

    def _commit(self, parts: list[manifest.Files]) -> None:
        partial = self._partial
        files = {name: found for part in parts for name, found in part.items()}
        storage.join_parts(partial, self._fields["arrays"])
        files |= manifest.seal(partial, partial / manifest.ARRAYS, files)
        manifest.write(partial, self._fields | {"files": files})
        stores.check(partial, self._fields["arrays"])
        folders.commit(partial, self._step, self._fields["run"], self._max_to_keep)


def join_all(directory: Path) -> None:
    """Lets the saves of every manager of this directory end. Each reports its own failure."""
    for save in list(_unreported):
        if save._partial.parent.resolve() == directory.resolve():
            save.join()


def _finish_at_exit() -> None:
    failed = False
    for save in list(_unreported):
        try:
            save.wait()
        except OSError:
            traceback.print_exc()
            failed = True
    if failed:  # Python gives an exit handler no other way to set the status.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


# By the time of `atexit`, the thread pools that Orbax needs refuse work. These hooks run earlier,
# last first, so this one comes before that of `concurrent.futures.thread`.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_unreported.clear)
