"""Saves a job's state in the background, and restores it on any number of workers."""

import functools
import os
import secrets
import weakref
from typing import Any, Self

import jax

from distribute import arguments
from distribute.checkpoint import (
    claims,
    contents,
    entries,
    folders,
    manifest,
    moments,
    preemption,
    restoring,
    saving,
    stopping,
    storage,
    together,
)
from distribute.checkpoint.contents import VARIABLE
from distribute.dtensor import agreement
from xla_py.cluster import job as cluster

_ALL_MUST_SAVE = "CheckpointManager.save({}): all workers must call save, not the chief alone"

# The run that each directory has for a model, so that a new manager of that model continues it.
_runs: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()
# By job and directory, the step that was restored and the directories that have gone on from it.
# A start from nothing is step -1, and is kept by variable, since it says nothing of other models.
_resumes: weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, set[Any]]]] = (
    weakref.WeakKeyDictionary()
)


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
        self._unrestored: list[str] = []  # Keys that the restored run had added as it went.
        self._run: str | None = None
        self._claim: claims.Claim | None = None  # Only the chief has one.
        self._serial: int | None = None  # From the first call of `save` until `close`.
        self._calls, self._recorder = stopping.Calls(), moments.Recorder()
        # These mistakes must not wait for the first save, an hour from now.
        storage.orbax()
        found = self._find()
        self._from_code, self._is_new = entries.Start(frozenset(found.keys)), True
        self._from_code.note_keys(found.items)
        self._from_code.note_form(found)
        # A reader may lack the right to write, but then there is something to read, or will be.
        with cluster.current_or_alone().busy("opening the checkpoints"):
            if not (os.path.exists(self.directory / claims.FILE) or self.steps()):
                claims.require_writable(self.directory)

    def save(self, step: int, *, every: int = 1) -> bool:
        """Starts to save the state as it is now, and returns whether it did.

        If any worker has had SIGTERM since the first call, all save with every manager in use,
        whatever `every` is, and exit with status 143. That happens at the next call, or at the
        next batch of a dataset if the variables are still as the last call saw them.

        Args:
          every: save only if `step` is a multiple of it. Other calls cost microseconds.

        Raises:
          OSError: if the save before this one failed. The first call also raises it if another
            job saves in the directory, or if that cannot be written.
        """
        step, every = arguments.whole("step", step, 0), arguments.whole("every", every, 1)
        arguments.require_on_host("CheckpointManager.save")
        job = cluster.current_or_alone()
        if self._unrestored:
            raise ValueError(
                f"Cannot save: the run in {self.directory} added the keys {self._unrestored} as it "
                "went, and they were not restored, because the state lacked them. Put them in the "
                "state before restore(). To go on without them, save with a new manager."
            )
        if self._serial is None:
            job.exchange(_ALL_MUST_SAVE.format(step))
            together.on_chief(job, "saving", self._take_claim)
            self._recorder.watch(self.state, self._note_start())
            self._serial = stopping.enter(self)
        preemption.hold(self, job)
        stopping.note_call(self._calls, step)
        self._recorder.forget()
        if job.stop_requested():
            stopping.at_call(job, self)
        if step % every == 0:
            self._start(step)
            self._calls.saved = True
        self._recorder.record(self.state)
        return self._calls.saved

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
        items = self._note_start()
        self._from_code.note_form(self._find())
        loaded = restoring.newest(job, self.directory, self.state, step)
        for owner in [job] if loaded else _cells(items):
            resume = loaded.step if loaded else -1, {self.directory}
            _resumes.setdefault(owner, {})[self.directory] = resume
        if loaded is None:
            return None
        match = loaded.match
        entries.apply(
            self.state, loaded.saved, match.items, match.added, loaded.values, self._from_code
        )
        self._from_code.note_form(self._find())
        self._unrestored = match.late
        self._calls.step, self._calls.saved = loaded.step, True
        self._recorder.watch(self.state, items)
        job.step, self._passed_over = loaded.step, loaded.passed_over
        if not match.is_part:
            job.has_diverged = False
            self._set_run(items, manifest.run_of(loaded.saved))
        return loaded.step

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first. It needs no other worker."""
        with cluster.current_or_alone().busy("listing checkpoints"):
            return list(folders.complete(self.directory))

    def close(self) -> None:
        """Waits for the last save, and gives up the directory and SIGTERM."""
        try:
            self.wait()
        finally:
            if self._serial is not None:
                stopping.leave(self._serial)
            self._claim = self._serial = None
            self._recorder.forget()
            preemption.release(self)

    def __enter__(self) -> Self:
        self._will_close = True
        return self

    def __exit__(self, *_: object) -> None:
        self._will_close = False
        self.close()

    def _find(self) -> contents.Contents:
        found = contents.find(self.state)
        if not found.items:
            raise ValueError("The state is empty. Pass a dict such as {'params': params}.")
        for path, item in found.items.items():
            if item.kind == VARIABLE:
                holders = agreement.job_of(item.node.layout.mesh).num_workers
                if holders != jax.process_count():
                    raise ValueError(
                        f"{path} is on this worker alone, but a checkpoint belongs to the whole "
                        "job. Create it in the scope of a strategy that spans all the workers."
                    )
        return found

    def _take_claim(self) -> None:
        self._claim = claims.take(self.directory)

    def _set_run(self, items: dict[str, contents.Item], run: str | None) -> str:
        """Takes the name `run`, or the one that this process has for the model, or a new one."""
        model = next(iter(_cells(items)), None)
        runs = _runs.setdefault(model or CheckpointManager, {})
        key = self.directory, None if model else frozenset(self.state)
        self._run = runs[key] = run or runs.get(key) or secrets.token_hex(8)
        return self._run

    def _note_start(self) -> dict[str, contents.Item]:
        """Until the first `save` or `restore`, the program is still building its state."""
        items = self._find().items
        if self._is_new:
            self._from_code.note_keys(items)
            self._is_new = False
        return items

    def _start(self, step: int, then: moments.View | None = None, prune: bool = True) -> None:
        """Starts to save the state as it is now, or as it was `then`."""
        job = cluster.current_or_alone()
        found = then.found if then else self._find()
        items = found.items
        # Waits for the step and for the input are not saving, so they count toward the limit.
        jax.block_until_ready([x.node.cell.value for x in items.values() if x.kind == VARIABLE])
        self.wait()
        saving.join_all(self.directory)
        exchange = functools.partial(job.exchange, _ALL_MUST_SAVE.format(step))
        exchange()
        if job.has_diverged:  # As when the error was caught, or this is a `finally` block.
            raise RuntimeError(
                "Cannot save: the workers computed different things earlier, so their variables "
                "may differ. Restore a checkpoint first, or start the job again."
            )
        arrays = storage.Arrays()
        held: dict[str, Any] = {}
        described: list[Any] = []
        resumes = [x for owner in (job, *_cells(items)) for x in _resumes.get(owner, {}).values()]

        def fingerprint() -> Any:
            self._from_code.require_restorable(found)
            held.update((then or moments.view(found)).held)
            return entries.fingerprint(found, held, self._from_code, job.num_workers)

        def describe() -> None:
            start = self._from_code
            described.extend(entries.describe(found, held, start, by_worker, chiefs, arrays))

        def begin() -> str:
            self._take_claim()  # The directory may have been removed since.
            steps = (x for x, gone_on in resumes if x <= step and self.directory not in gone_on)
            resumed = max(steps, default=None)
            return folders.begin(self.directory, step, described[0], self._passed_over, resumed)

        by_worker, chiefs = entries.differing(together.run(exchange, fingerprint))
        together.run(exchange, describe)
        partial = self.directory / together.on_chief(job, "saving", begin)
        self._passed_over = []
        for _, gone_on in resumes:
            gone_on.add(self.directory)
        together.in_job(job, "saving", functools.partial(folders.require_shared, partial))
        fields = {"step": step, "run": self._set_run(items, self._run), "entries": described[0]}
        keep = self._max_to_keep if prune else None
        self._pending = saving.Save(job, partial, fields, described[1], arrays, keep, self._claim)
        if not then:
            self._recorder.watch(self.state, items)
        if not (saving.CAN_FINISH_AT_EXIT or self._will_close):
            self._pending.join()


def _cells(items: dict[str, contents.Item]) -> list[Any]:
    return [item.node.cell for item in items.values() if item.kind == VARIABLE]
