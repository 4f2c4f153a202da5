"""What one checkpoint holds, and the checksums of its files. docs/checkpoints.md has the format.

It imports neither JAX nor Orbax, so listing and verifying need no devices.
"""

import concurrent.futures
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FORMAT = "xla-distribute checkpoint"
# Raise it for any change that an older release would misread, and go on reading the old versions.
VERSION = 2
FILE = "manifest.json"
ARRAYS = "arrays"
CHECKSUM_FILE = "manifest.crc32"

_BLOCK_BYTES = 1 << 18  # Stays in a core's cache between the read and the sum.
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

Manifest = dict[str, Any]
Files = dict[str, dict[str, int]]


class DamagedCheckpointError(OSError):
    """A checkpoint's files are missing or are not as they were written."""


def write(folder: Path, fields: Mapping[str, Any]) -> None:
    data = json.dumps({"format": FORMAT, "version": VERSION, **fields}).encode()
    for name, content in ((FILE, data), (CHECKSUM_FILE, _checksum(data))):
        (folder / name).write_bytes(content)
        sync(folder / name)


def read(folder: Path) -> Manifest:
    try:
        data, checksum = (folder / FILE).read_bytes(), (folder / CHECKSUM_FILE).read_bytes()
    except _ABSENT as error:
        raise DamagedCheckpointError(f"{Path(error.filename).name} is missing") from None
    if checksum != _checksum(data):
        raise DamagedCheckpointError(f"{FILE} does not match {CHECKSUM_FILE}")
    manifest: Manifest = json.loads(data)
    if manifest["version"] > VERSION:
        raise ValueError(
            f"{folder} has format version {manifest['version']}, and this release reads up to "
            f"version {VERSION}. Upgrade xla-distribute."
        )
    return manifest


def write_own(folder: Path, worker: int, own: Manifest) -> Files:
    """Writes the entries that differ by worker, if there are any."""
    if not own["entries"]:
        return {}
    (path := _own_file(folder, worker)).write_text(json.dumps(own))
    return seal(folder, path)


def with_own(folder: Path, worker: int, manifest: Manifest) -> Manifest:
    """The manifest as this worker is to see it."""
    own = json.loads(_own_file(folder, worker).read_bytes())
    entries = {path: x | own["entries"].get(path, {}) for path, x in manifest["entries"].items()}
    return manifest | {"entries": entries, "arrays": manifest["arrays"] | own["arrays"]}


def _own_file(folder: Path, worker: int) -> Path:
    return folder / ARRAYS / f"worker_{worker}.json"


def is_in(folder: Path) -> bool:
    """Whether the folder has a file that only we write, even if the others are lost."""
    if (folder / CHECKSUM_FILE).exists():
        return True
    try:
        with (folder / FILE).open("rb") as file:
            return FORMAT.encode() in file.read(100)
    except _ABSENT:
        # Orbax's own checkpointer, unlike its handler, also writes _CHECKPOINT_METADATA.
        return (folder / ARRAYS / "_METADATA").exists() and not any(
            (parent / "_CHECKPOINT_METADATA").exists() for parent in (folder, folder / ARRAYS)
        )


def run_of(manifest: Manifest) -> str:
    """What the checkpoints of one run share. Where no name was recorded, it is their variables."""
    if "run" in manifest:
        return str(manifest["run"])
    types = {path: x["shape"] for path, x in manifest["entries"].items() if "shape" in x}
    return f"{zlib.crc32(json.dumps(types, sort_keys=True).encode()):08x}"


def lost(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The paths of the entries `old` that have no successor among the entries `new`."""

    def follows(path: str, entry: Mapping[str, Any]) -> bool:
        if entry["kind"] != "value":
            return path in new and new[path]["kind"] == entry["kind"]
        # A run may take back a plain value that it added, or come to hold it in more or less parts.
        related = (f"{x}/".startswith(f"{path}/") or path.startswith(f"{x}/") for x in new)
        return path in new or "added" in entry or any(related)

    return [path for path, entry in old.items() if not follows(path, entry)]


def seal(folder: Path, within: Path, known: Iterable[str] = ()) -> Files:
    """Flushes the files under `within` that are not `known`, and returns their checksums."""
    paths = [within, *sorted(within.rglob("*"))] if within.exists() else []
    names = {path.relative_to(folder).as_posix(): path for path in paths}
    new = {name: names[name] for name in sorted(names.keys() - set(known))}
    files = [name for name, path in new.items() if path.is_file()]
    for path in new.values():
        sync(path)
    return dict(zip(files, _measure_all(folder, files), strict=True))  # type: ignore[arg-type]


def verify(folder: Path, manifest: Manifest, part: int = 0, parts: int = 1) -> None:
    """Checks one of `parts` shares of the files, which are about equal in size."""
    files = manifest["files"]
    names = sorted(files, key=lambda name: (files[name]["bytes"], name))[part::parts]
    faults = []
    for name, found in zip(names, _measure_all(folder, names), strict=True):
        if found is None:
            faults.append(f"{name} is missing")
        elif found["bytes"] != files[name]["bytes"]:
            faults.append(f"{name} has {found['bytes']:,} bytes, not {files[name]['bytes']:,}")
        elif found["crc32"] != files[name]["crc32"]:
            faults.append(f"{name} does not match its checksum")
    if faults:
        raise DamagedCheckpointError("; ".join(shortened(faults)))


def shortened(lines: list[str], limit: int = 12) -> list[str]:
    return lines if len(lines) <= limit else [*lines[:limit], f"and {len(lines) - limit} more"]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(data: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(data)


def _measure_all(folder: Path, names: list[str]) -> list[dict[str, int] | None]:
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(pool.map(_measure, (folder / name for name in names)))


def _measure(path: Path) -> dict[str, int] | None:
    size = crc = 0
    block = memoryview(bytearray(_BLOCK_BYTES))
    try:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(block):
                size, crc = size + count, zlib.crc32(block[:count], crc)
    except _ABSENT:
        return None
    return {"bytes": size, "crc32": crc}
