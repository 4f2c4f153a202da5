"""The folders of a checkpoint directory. A kill at any point leaves it usable.

step_N               a complete checkpoint, if it has our files; any others in it are the user's
step_N.K.saved       the same, where step_N was taken; it counts before step_N and any lower K
step_N.X.partial     being written, or left by a job that died
step_N.set-aside     in a run's way, but not that run's to delete; never read or deleted

A name proves nothing. We delete only the files that a sound manifest of the same run lists, and
only if the new checkpoint holds all that it does.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from distribute.checkpoint import manifest

_NUMBER = "(0|[1-9][0-9]*)"
# Release 0.1 renamed the old step_N to step_N.replaced while a new one took its name.
_COMPLETE = re.compile(rf"step_{_NUMBER}(?:\.([0-9]+)\.saved|(\.replaced))?")
_PARTIAL = re.compile(rf"step_{_NUMBER}\.[0-9a-f]+\.partial")
# The manifest's name while its files are being deleted.
_DOOMED = "manifest.deleted"


def local_path(path: str | os.PathLike[str]) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", os.fspath(path)):
        raise ValueError(
            f"Expected a path in a local or network file system, got the URL {os.fspath(path)!r}. "
            "Save to a mounted folder, and copy finished checkpoints from there."
        )
    return Path(os.path.expanduser(path)).absolute()


def complete(directory: Path) -> dict[int, Path]:
    """The folder of each step, oldest first. It may be damaged."""
    return {step: folder for step, _, folder in _checkpoints(directory)}


def is_checkpoint(folder: Path) -> bool:
    """Whether some of our files are there."""
    return manifest.is_in(folder) and not (folder / _DOOMED).exists()


def unfinished(directory: Path) -> list[int]:
    return sorted({int(match[1]) for match in _matching(directory, _PARTIAL)})


def require_shared(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(
            f"The chief has the folder {folder.name}, but there is no {folder} here. Give all "
            "workers the same directory, on a file system that they share."
        )


def begin(
    directory: Path,
    step: int,
    entries: Mapping[str, Any],
    set_aside: Iterable[int],
    resumed: int | None = None,
) -> str:
    """Clears what dead jobs left, and returns the name of a new folder to write `entries` in.

    Args:
      resumed: a step, no later than `step`, that the job took up from another directory.
    """
    passed_over, present = set(set_aside), complete(directory)
    newest = max(present.keys() - passed_over, default=0)
    if step < newest and resumed is not None:
        passed_over |= {old for old in present if old > resumed}
    elif step < newest:
        raise ValueError(
            f"Cannot save step {step}: {directory} already holds step {newest}, which a "
            "restart would resume from. Call restore() first, or use another directory."
        )
    replaced = _read(present[step]) if step in present.keys() - passed_over else None
    if replaced and (lost := manifest.lost(replaced["entries"], entries)):
        raise ValueError(
            f"Cannot save step {step}: {present[step]} holds {manifest.shortened(lost)}, which "
            "this state lacks. Save in another directory, or under a later step."
        )
    for match in _matching(directory, _PARTIAL):
        abandon(directory / match[0])
    for match in _matching(directory, _COMPLETE):
        _finish_deleting(directory / match[0])
    for old, _, folder in _checkpoints(directory):
        if old in passed_over:
            _set_aside(folder, old)
    # A name of its own keeps out the writes of an earlier job's last worker.
    partial = directory / f"step_{step}.{secrets.token_hex(4)}.partial"
    (partial / manifest.ARRAYS).mkdir(parents=True)
    return partial.name


def abandon(partial: Path) -> None:
    """Deletes what a save writes."""
    if not partial.is_symlink():
        shutil.rmtree(partial / manifest.ARRAYS, ignore_errors=True)
        _remove(partial, [manifest.FILE, manifest.CHECKSUM_FILE])


def commit(partial: Path, step: int, run: str, max_to_keep: int | None) -> None:
    """Makes `partial` the checkpoint of `step`, and only then deletes the run's old ones."""
    directory = partial.parent
    entries = manifest.read(partial)["entries"]

    def is_superseded(folder: Path, old: int) -> bool:
        saved = _read(folder)
        if (
            not saved
            or folder.is_symlink()
            or (manifest.run_of(saved), saved["step"]) != (run, old)
        ):
            return False
        return not manifest.lost(saved["entries"], entries)

    manifest.sync(partial)
    ranks = [_rank(match) for match in _matching(directory, _COMPLETE) if int(match[1]) == step]
    plain = directory / f"step_{step}"
    ranked = directory / f"step_{step}.{max([0, *ranks]) + 1}.saved"
    if ranks or not _moved(partial, plain):
        partial.rename(ranked)
    manifest.sync(directory)
    counting = complete(directory)
    for old, _, folder in _checkpoints(directory):
        if folder != counting[old]:
            _delete(folder) if is_superseded(folder, old) else _set_aside(folder, old)
    if ranks and _moved(ranked, plain):
        manifest.sync(directory)
    if max_to_keep is not None:
        own = [folder for old, folder in complete(directory).items() if is_superseded(folder, old)]
        for folder in own[:-max_to_keep]:
            _delete(folder)


def _checkpoints(directory: Path) -> list[tuple[int, int, Path]]:
    """The step, rank and folder of each, in that order."""
    while True:
        matches = _matching(directory, _COMPLETE)
        named = ((int(m[1]), _rank(m), directory / m[0]) for m in matches)
        found = sorted(each for each in named if is_checkpoint(each[2]))
        # Meanwhile another job may have added a checkpoint, and deleted the ones that we saw.
        if [m[0] for m in matches] == [m[0] for m in _matching(directory, _COMPLETE)]:
            return found


def _rank(match: re.Match[str]) -> int:
    return -1 if match[3] else int(match[2] or 0)


def _moved(source: Path, target: Path) -> bool:
    """A rename replaces nothing but an empty folder, whenever the user has made the target."""
    try:
        source.rename(target)
    except OSError:
        return False
    return True


def _read(folder: Path) -> manifest.Manifest | None:
    try:
        return manifest.read(folder)
    except (OSError, ValueError):
        return None


def _set_aside(folder: Path, step: int) -> None:
    target = folder.with_name(f"step_{step}.set-aside")
    while os.path.lexists(target):
        target = folder.with_name(f"step_{step}.{secrets.token_hex(2)}.set-aside")
    folder.rename(target)


def _delete(folder: Path) -> None:
    (folder / manifest.FILE).rename(folder / _DOOMED)
    _finish_deleting(folder)


def _finish_deleting(folder: Path) -> None:
    if folder.is_symlink():
        return
    try:
        files = json.loads((folder / _DOOMED).read_bytes())["files"]
    except (OSError, ValueError):
        return
    _remove(folder, [*files, manifest.CHECKSUM_FILE])
    # On NFS, a file that a reader has open outlasts this. The next save tries again.
    if not (folder / manifest.ARRAYS).exists():
        _remove(folder, [_DOOMED])


def _remove(folder: Path, names: Iterable[str]) -> None:
    """Removes these files, and the folders that this leaves empty. It follows no link."""
    files = {folder / name for name in names}
    above = {parent for file in files for parent in file.parents} | {folder / manifest.ARRAYS}
    for root, _, found in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            for file in files.intersection(Path(root, name) for name in found):
                file.unlink()
            if Path(root) in above:
                os.rmdir(root)


def _matching(directory: Path, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:
        return []
    return [match for match in map(pattern.fullmatch, names) if match]
