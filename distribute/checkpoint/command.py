"""List, verify or export checkpoints. It needs no cluster and no devices.

PATH is a directory of checkpoints, or one checkpoint in it.

examples:
  distribute checkpoint list runs/a
  distribute checkpoint list runs/a/step_100      (every variable's type)
  distribute checkpoint verify runs/a
  distribute checkpoint export runs/a model.safetensors --key params
"""

import argparse
import json
import sys
from pathlib import Path

from distribute import tables
from distribute.checkpoint import folders, manifest, stores
from distribute.checkpoint.manifest import DamagedCheckpointError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, title="actions", metavar="ACTION")
    for name, action, summary in [
        ("list", _list, "show a directory's checkpoints, or what one checkpoint holds"),
        ("verify", _verify, "check every file and read every array; the status is 1 on damage"),
        ("export", _export, "write the weights of the newest sound checkpoint as safetensors"),
    ]:
        command = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("path", metavar="PATH", help="a directory, or one checkpoint")
        command.set_defaults(action=action)
    command.add_argument("output", metavar="FILE", help="the safetensors file to write")
    command.add_argument(
        "--key", help="export the variables under this key or path, and leave it out of their names"
    )


def run(args: argparse.Namespace) -> int:
    path = folders.local_path(args.path)
    if not path.is_dir():
        raise ValueError(f"There is no directory {args.path}.")
    is_one = folders.is_checkpoint(path)
    found = [path] if is_one else list(folders.complete(path).values())
    if not found:
        raise ValueError(f"{args.path} has no complete checkpoint. Those are folders named step_N.")
    return int(args.action(args, path, found))


def _list(_: argparse.Namespace, path: Path, found: list[Path]) -> int:
    if found == [path]:
        return _list_entries(manifest.read(path))
    rows = [["folder", "saved", "size", "workers", "keys"]]
    for folder in found:
        try:
            saved = manifest.read(folder)
        except (DamagedCheckpointError, ValueError) as error:
            rows.append([folder.name, "-", "-", "-", f"unreadable: {error}"])
            continue
        size = sum(file["bytes"] for file in saved["files"].values())
        keys = ", ".join(dict.fromkeys(entry["entry"] for entry in saved["entries"].values()))
        rows.append([folder.name, saved["time"], f"{size / 1e6:,.2f} MB", saved["workers"], keys])
    print(tables.aligned(rows))
    for step in folders.unfinished(path):
        print(f"Saving step {step} has not finished.")
    return 0


def _list_entries(saved: manifest.Manifest) -> int:
    print(f"step {saved['step']}, saved {saved['time']}, format version {saved['version']}")
    rows = []
    for path, entry in saved["entries"].items():
        if entry["kind"] == "variable":
            text = f"{entry['dtype']}{entry['shape']}"
            if copies := entry["copies"]:
                text += f", {copies['count']} copies ({copies['aggregation']})"
        elif entry.get("by_worker"):
            text = "one for each worker"
        elif isinstance(entry["tree"], list):
            text = "data position" if entry["kind"] == "position" else entry["tree"][0]
        else:
            text = json.dumps(entry["tree"])[:80]
        rows.append([path, text])
    print(tables.aligned(rows))
    return 0


def _verify(_: argparse.Namespace, path: Path, found: list[Path]) -> int:
    status = 0
    for folder in found:
        try:
            manifest.verify(folder, saved := manifest.read(folder))
            stores.check(folder, saved["arrays"], read=True)
        except DamagedCheckpointError as error:
            status = 1
            print(f"{folder.name}: damaged: {error}")
        else:
            print(f"{folder.name}: ok")
    return status


def _export(args: argparse.Namespace, path: Path, found: list[Path]) -> int:
    import jax  # It takes a second to load.

    from distribute.checkpoint import export

    # Orbax starts JAX's backend, which must not take a GPU from a job on this host.
    jax.config.update("jax_platforms", "cpu")
    key = None if args.key is None else args.key.strip("/")
    for folder in reversed(found):
        try:
            manifest.verify(folder, saved := manifest.read(folder))
            stores.check(folder, saved["arrays"])
        except DamagedCheckpointError as error:
            print(f"{folder.name}: damaged: {error}", file=sys.stderr)
            continue
        count = export.from_checkpoint(folder, saved, folders.local_path(args.output), key)
        print(f"Wrote {count} tensors of step {saved['step']} to {args.output}.")
        return 0
    raise DamagedCheckpointError(f"{args.path} has no sound checkpoint to export.")
