"""Finds the newest sound checkpoint and loads it. Every worker takes the same path through this."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from absl import logging

from distribute.checkpoint import entries, folders, manifest, matching, stores, together
from distribute.checkpoint.manifest import DamagedCheckpointError
from xla_py.cluster.job import Job


@dataclasses.dataclass(frozen=True)
class Loaded:
    """
    Attributes:
      values: what `entries.load` returned.
      passed_over: the later steps that have a folder.
    """

    step: int
    saved: manifest.Manifest
    match: matching.Match
    values: dict[str, Any]
    passed_over: list[int]


def newest(job: Job, directory: Path, state: dict[str, Any], wanted: int | None) -> Loaded | None:
    """With a `wanted` step, there is no falling back."""
    warn = logging.warning if job.worker_id == 0 else logging.debug
    faults: dict[str, str] = {}
    listing = functools.partial(_list, directory)
    while True:  # List anew each time: another job may be saving here, and deleting.
        names, unfinished = together.on_chief(job, "listing checkpoints", listing)
        steps = [step for step, _ in names]
        left = [(n, name) for n, name in names if name not in faults and wanted in (None, n)]
        if not left:
            break
        step, name = left[-1]
        try:
            loaded = _load(job, directory / name, step, state)
        except DamagedCheckpointError as error:
            faults[name] = f"{name}: {error}"
            continue
        for fault in faults.values():
            warn("Resuming from step %d, because a checkpoint is damaged. %s.", step, fault)
        if wanted is None and max(unfinished, default=0) > step:
            warn("Resuming from step %d: saving step %d did not finish.", step, unfinished[-1])
        return Loaded(step, *loaded, [n for n in steps if n > step])
    if faults:
        raise DamagedCheckpointError(
            "\n  ".join([f"Cannot restore from {directory}. Damaged:", *faults.values()])
            + "\nPut back a good copy, or move them away to start afresh."
        )
    if wanted is not None:
        raise FileNotFoundError(f"{directory} has no step {wanted}. It has {steps}.")
    if unfinished:
        warn("Starting afresh: saving step %d did not finish.", unfinished[-1])
    return None


def _list(directory: Path) -> tuple[list[tuple[int, str]], list[int]]:
    if folders.is_checkpoint(directory):
        raise ValueError(
            f"{directory} is one checkpoint. Pass the directory that holds it, and its step to "
            "restore()."
        )
    names = [(step, path.name) for step, path in folders.complete(directory).items()]
    return names, folders.unfinished(directory)


def _load(
    job: Job, folder: Path, step: int, state: dict[str, Any]
) -> tuple[manifest.Manifest, matching.Match, dict[str, Any]]:
    saved: manifest.Manifest = {}
    values: dict[str, Any] = {}
    matches: list[matching.Match] = []

    def verify() -> None:
        folders.require_shared(folder.parent)
        saved.update(manifest.read(folder))
        if saved["step"] != step:
            raise DamagedCheckpointError(f"it holds step {saved['step']}")
        matches.append(matching.match(folder, saved, state, job.num_workers))
        manifest.verify(folder, saved, job.worker_id, job.num_workers)

    def load() -> None:
        items = matches[0].items
        try:
            if any(saved["entries"][path].get("by_worker") for path in items):
                saved.update(manifest.with_own(folder, job.worker_id, saved))
            values.update(entries.load(folder, saved, items))
        except Exception:
            manifest.read(folder)  # If another job has just deleted it, a newer one is there.
            stores.check(folder, saved["arrays"])
            raise

    # One after the other, so that Orbax never parses a damaged file.
    together.in_job(job, "verifying a checkpoint", verify)
    together.in_job(job, "loading a checkpoint", load)
    return saved, matches[0], values
