"""Saves a job's state in the background, and restores it on any number of workers."""

import functools
import os
import secrets
import sys
import weakref
from typing import Any, Self

import jax
from absl import logging

from distribute import arguments
from distribute.checkpoint import (
    claims,
    contents,
    entries,
    folders,
    manifest,
    preemption,
    restoring,
    saving,
    storage,
    together,
)
from distribute.checkpoint.contents import VARIABLE
from distribute.dtensor import agreement
from xla_py.cluster import job as cluster

_ALL_MUST_SAVE = "CheckpointManager.save({}): all workers must call save, not the chief alone"

# The run that each directory has for a model, so that a new manager of that model continues it.
_runs: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()


class CheckpointManager:
    """Keeps the newest checkpoints of `state` in a directory. Every worker makes every call.

    Args:
      directory: a folder that all workers see.
      state: a dict of trees of variables, optimizers, metrics, random streams, distributed
        datasets and plain values. `save` reads this dict as it is then, and `restore` writes
        plain values back into it.
      max_to_keep: how many checkpoints to keep. None keeps all.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: dict[str, Any],
        *,
        max_to_keep: int | None = 3,
    ) -> None:
        self.directory = folders.local_path(directory)
        self.state = state
        self._max_to_keep = (
            None if max_to_keep is None else arguments.whole("max_to_keep", max_to_keep, 1)
        )
        self._will_close = False
        self._pending: saving.Save | None = None
        self._passed_over: list[int] = []  # Steps after the one that this run resumed from.
        self._run: str | None = None
        self._claim: claims.Claim | None = None  # Only the chief has one.
        self._saving = False  # From the first call of `save` until `close`.
        # These mistakes must not wait for the first save, an hour from now.
        storage.orbax()
        self._items()
        # A reader may lack the right to write, but then there is something to read, or will be.
        if not (os.path.exists(self.directory / claims.FILE) or self.steps()):
            claims.require_writable(self.directory)

    def save(self, step: int, *, every: int = 1) -> bool:
        """Starts to save the state as it is now, and returns whether it did.

        If any worker has had SIGTERM since the first call, all save at the same call, whatever
        `every` is, and exit with status 143.

        Args:
          every: save only if `step` is a multiple of it. Other calls cost about a microsecond.

        Raises:
          OSError: if the save before this one failed. The first call also raises it if another
            job saves in the directory, or if that cannot be written.
        """
        step, every = arguments.whole("step", step, 0), arguments.whole("every", every, 1)
        arguments.require_on_host("CheckpointManager.save")
        job = cluster.current_or_alone()
        if not self._saving:
            job.exchange(_ALL_MUST_SAVE.format(step))
            together.on_chief(job, "saving", self._take_claim)
            self._saving = True
        preemption.hold(self, job)
        stop = job.stop_requested()
        if step % every and not stop:
            return False
        self._start(job, step)
        if stop:
            self.wait()
            if job.worker_id == 0:
                logging.warning("Stopping on SIGTERM. Step %d is in %s.", step, self.directory)
            sys.exit(preemption.EXIT_STATUS)
        return True

    def wait(self) -> None:
        """Returns when the last save is on disk, or raises OSError if it failed."""
        if self._pending:
            self._pending.wait()
            self._pending = None

    def restore(self, step: int | None = None) -> int | None:
        """Loads the newest sound checkpoint, or that of `step`. If it raises, nothing has changed.

        Returns:
          The checkpoint's step, or None if the directory has none.

        Raises:
          DamagedCheckpointError: if there are checkpoints, and all are damaged.
          ValueError: if the state does not match the checkpoint.
        """
        step = None if step is None else arguments.whole("step", step, 0)
        arguments.require_on_host("CheckpointManager.restore")
        job = cluster.current_or_alone()
        self.wait()
        saving.join_all(self.directory)
        job.exchange(f"CheckpointManager.restore({step}): all workers must call restore")
        items = self._items()
        loaded = restoring.newest(job, self.directory, items, step)
        if loaded is None:
            return None
        entries.apply(self.state, items, loaded.values)
        job.step, self._passed_over = loaded.step, loaded.passed_over
        self._set_run(items, manifest.run_of(loaded.saved))
        return loaded.step

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first. It needs no other worker."""
        return list(folders.complete(self.directory))

    def close(self) -> None:
        """Waits for the last save, and gives up the directory and SIGTERM."""
        try:
            self.wait()
        finally:
            self._claim, self._saving = None, False
            preemption.release(self)

    def __enter__(self) -> Self:
        self._will_close = True
        return self

    def __exit__(self, *_: object) -> None:
        self._will_close = False
        self.close()

    def _items(self) -> dict[str, contents.Item]:
        items = contents.find(self.state)
        if not items:
            raise ValueError("The state is empty. Pass a dict such as {'params': params}.")
        for path, item in items.items():
            if item.kind == VARIABLE:
                holders = agreement.job_of(item.node.layout.mesh).num_workers
                if holders != jax.process_count():
                    raise ValueError(
                        f"{path} is on this worker alone, but a checkpoint belongs to the whole "
                        "job. Create it in the scope of a strategy that spans all the workers."
                    )
        return items

    def _take_claim(self) -> None:
        self._claim = claims.take(self.directory)

    def _set_run(self, items: dict[str, contents.Item], run: str | None) -> str:
        """Takes the name `run`, or the one that this process has for the model, or a new one."""
        variables = (item.node.cell for item in items.values() if item.kind == VARIABLE)
        model = next(variables, None)
        runs = _runs.setdefault(model or CheckpointManager, {})
        key = self.directory, None if model else frozenset(self.state)
        self._run = runs[key] = run or runs.get(key) or secrets.token_hex(8)
        return self._run

    def _start(self, job: cluster.Job, step: int) -> None:
        items = self._items()
        # Waits for the step and for the input are not saving, so they count toward the limit.
        jax.block_until_ready([x.node.cell.value for x in items.values() if x.kind == VARIABLE])
        self.wait()
        saving.join_all(self.directory)
        exchange = functools.partial(job.exchange, _ALL_MUST_SAVE.format(step))
        exchange()
        arrays = storage.Arrays()
        described: dict[str, entries.Entry] = {}

        def describe() -> Any:
            described.update(entries.describe(items, arrays))
            return entries.fingerprint(described)

        entries.require_same(together.run(exchange, describe))

        def begin() -> str:
            self._take_claim()  # The directory may have been removed since.
            return folders.begin(self.directory, step, self._passed_over)

        partial = self.directory / together.on_chief(job, "saving", begin)
        self._passed_over = []
        together.in_job(job, "saving", functools.partial(folders.require_shared, partial))
        run = self._set_run(items, self._run)
        self._pending = saving.Save(
            job, partial, step, run, described, arrays, self._max_to_keep, self._claim
        )
        if not (saving.CAN_FINISH_AT_EXIT or self._will_close):
            self._pending.join()
