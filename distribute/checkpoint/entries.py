"""Turns the items of a state into a manifest's entries, and entries back into values."""

import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from distribute import encoding
from distribute.checkpoint import contents, manifest, storage, values
from distribute.checkpoint.contents import POSITION, VALUE, VARIABLE, Item
from distribute.input.datasets import DistributedDataset
from xla_py.tracing import placement

Entry = dict[str, Any]
# By the path of a plain value, the names of the keys in it.
Keys = dict[str, set[str]]

NAMES = {
    VARIABLE: "a variable",
    POSITION: "a generator, dataset or the like",
    VALUE: "a plain value",
}
_DICT = "dict"


@dataclasses.dataclass(frozen=True)
class Start:
    """What the program's code put in the state, as against what its run has added or removed.

    Attributes:
      paths: where the state's dicts led when the manager was made.
      form: the kind of each item, as a restart would find it. See `note_form`.
    """

    paths: frozenset[str]
    keys: Keys = dataclasses.field(default_factory=dict)
    form: dict[str | None, str] = dataclasses.field(default_factory=dict)
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)

    def note_form(self, found: contents.Contents) -> None:
        """Takes this for a state that the program can build before it restores."""
        self.form.update((path, item.kind) for path, item in found.items.items())
        self.form.update(dict.fromkeys(found.dicts, _DICT))
        self.constants.update((path, item.node) for path, item in found.constants.items())

    def require_restorable(self, found: contents.Contents) -> None:
        """Raises ValueError if the run has changed the state in a way that a restart cannot follow.

        New keys of the state itself pass, since a program may build them before it restores.
        """
        for path, item in (found.items | found.constants).items():
            if item.place.entry not in self.form and item.place.entry not in self.paths:
                continue
            if path in found.constants:
                if path in self.constants and self.constants[path] == item.node:
                    continue
                raise ValueError(
                    f"Cannot save {path}: it has changed, and a {type(item.node).__name__} is not "
                    "saved. Keep it as a string or a number."
                )
            if self.form.get(path) != item.kind and not self.can_add(path, found):
                raise ValueError(
                    f"Cannot save {path}, {NAMES[item.kind]}: the state did not have it when the "
                    "manager was made or restored, so a restart would have nowhere to put it. "
                    "Create it before then, in place of any None, or make a new manager."
                )

    def can_add(self, path: str, found: contents.Contents) -> bool:
        """Whether a restore can put this item in a state that lacks it."""
        parent, key = found.keys.get(path, (None, None))
        is_plain = found.items[path].kind == VALUE and isinstance(key, str | int)
        return is_plain and self.form.get(parent) == _DICT

    def note_keys(self, items: Mapping[str, Item]) -> None:
        for path, item in items.items():
            if item.kind == VALUE:
                self.keys.setdefault(path, set()).update(values.keys_in(item.node, ""))


def fingerprint(
    found: contents.Contents, held: Mapping[str, Any], start: Start, workers: int
) -> Any:
    """Checksums of what all workers must share and of what each may own, and the plain keys."""
    loose: list[str] = []
    same: dict[str, int] = {}
    own: dict[str, int] = {}
    for path, item in sorted(found.items.items()) if workers > 1 else ():
        parts = [path, item.kind, type_of(item.node) if item.kind == VARIABLE else None]
        if isinstance(item.node, DistributedDataset):
            parts += [held[path][name] for name in ("epoch", "pass", "position")]
        has_key = item.kind == VALUE and any(map(placement.is_key, arrays_in(held[path])))
        if item.kind == POSITION or has_key:
            own[path] = values.checksum(held[path])
        key = item.place.entry
        # A sharded array is written by all workers, so all must have it.
        if start.can_add(path, found) and all(map(placement.is_local, arrays_in(held[path]))):
            loose.append(path)
        else:
            same[key] = zlib.crc32(json.dumps(parts).encode(), same.get(key, 0))
    return same, own, loose


def differing(fingerprints: list[Any]) -> tuple[set[str], set[str]]:
    """The paths that each worker saves for itself, and those of the chief that others lack.

    Raises ValueError if the states differ in their form otherwise.
    """
    same, own, loose = fingerprints[0]
    found: set[str] = set()
    chiefs: set[str] = set()
    for worker, (other_same, other_own, other_loose) in enumerate(fingerprints):
        chiefs |= set(loose).difference(other_loose)
        unsaved = set(other_loose).difference(loose)
        if keys := sorted({key for key, _ in other_same.items() ^ same.items()} | unsaved):
            raise ValueError(
                f"The states of workers 0 and {worker} differ under the keys {keys}. All must "
                "have the same variables, and be at the same position in their data."
            )
        found |= {path for path, _ in other_own.items() ^ own.items()}
    return found - chiefs, chiefs


def describe(
    found: contents.Contents,
    held: Mapping[str, Any],
    start: Start,
    by_worker: set[str],
    chiefs: set[str],
    arrays: storage.Arrays,
) -> tuple[dict[str, Entry], manifest.Manifest]:
    """The entry for each item, and this worker's own part. Arrays are added, a tied weight's once.

    Args:
      held: by path, each variable's array, each plain value and each object's state.
    """
    entries: dict[str, Entry] = {}
    names: dict[Any, str] = {}
    own_entries, own_arrays = {}, storage.Arrays(inline=True)
    for path, item in found.items.items():
        entry = entries[path] = {"kind": item.kind, "entry": item.place.entry}
        is_new = path in chiefs or path not in start.paths
        if is_new and start.can_add(path, found) and path not in by_worker:
            entry["added"] = found.keys[path]
        elif item.place.entry not in start.paths:
            entry["late"] = True
        if item.kind == VARIABLE:
            if item.node not in names:
                names[item.node] = arrays.add(path, held[path])
            entry |= type_of(item.node) | {"array": names[item.node], "owner": item.place.owner}
            continue
        if path in by_worker:
            entry["by_worker"] = True
            own_entries[path] = _encoded(path, held[path], own_arrays)
        else:
            entry |= _encoded(path, held[path], arrays)
        if removed := start.keys.get(path, set()).difference(values.keys_in(held[path], "")):
            entry["removed"] = sorted(removed)
    return entries, {"entries": own_entries, "arrays": own_arrays.records}


def _encoded(path: str, value: Any, arrays: storage.Arrays) -> Entry:
    found: list[Any] = []
    tree = values.encode(value, found)
    names = (arrays.add(path, x, i) for i, x in enumerate(found))
    parts = [{"array": n, "type": encoding.kind_of(x)} for n, x in zip(names, found, strict=True)]
    return {"tree": tree, "arrays": parts}


def arrays_in(value: Any) -> list[Any]:
    found: list[Any] = []
    values.encode(value, found)
    return found


def load(folder: Path, saved: manifest.Manifest, items: Mapping[str, Item]) -> dict[str, Any]:
    """For each variable a buffer of its own, and for other items their arrays. None changes."""
    entries, records = saved["entries"], saved["arrays"]
    # For each array in the checkpoint, who wants it and where. A sharding of None is the host.
    users: dict[str, list[tuple[str, Any]]] = {}
    for path, item in items.items():
        entry = entries[path]
        if item.kind == VARIABLE:
            as_saved = type_of(item.node).items() <= entry.items()
            sharding = item.node.cell.sharding if as_saved else None
            users.setdefault(entry["array"], []).append((path, sharding))
        else:
            for name, sharding in _value_shardings(entry, records, item).items():
                users[name] = [(path, sharding)]

    direct = {name: to[0][1] for name, to in users.items() if len(to) == 1 and to[0][1] is not None}
    loaded = storage.read_shards(folder, records, direct)
    results: dict[str, Any] = {users[name][0][0]: array for name, array in loaded.items()}
    others = [name for name in users if name not in direct]
    for name, whole in storage.read_whole(folder, records, others):
        for path, sharding in users[name]:
            if items[path].kind == VARIABLE:
                variable = items[path].node
                data = whole if sharding else _adapted(path, entries[path], whole, variable)
                results[path] = storage.place(records[name], data, variable.cell.sharding)
            else:
                loaded[name] = whole  # type: ignore[assignment]

    for path, item in items.items():
        if item.kind != VARIABLE:
            parts = entries[path]["arrays"]
            results[path] = [
                _as_type(x["type"], records[x["array"]], loaded[x["array"]]) for x in parts
            ]
    return results


def apply(
    state: dict[str, Any],
    saved: manifest.Manifest,
    items: Mapping[str, Item],
    added: Mapping[str, tuple[dict[Any, Any], Any]],
    loaded: Mapping[str, Any],
    start: Start,
) -> None:
    """Puts what `load` returned in place, or raises and changes nothing."""
    entries, moved = saved["entries"], []
    try:
        for path, item in items.items():
            if item.kind == POSITION:  # Only these can refuse, so they go first.
                before = contents.get_state(item.node)
                position = values.Decoder(loaded[path]).decode(entries[path]["tree"])
                if isinstance(item.node, DistributedDataset):
                    position["own_count"] = any(_counts_epochs(p, entries[p]) for p in items)
                contents.set_state(item.node, position)
                moved.append((item.node, before))
    except Exception:
        for node, before in moved:
            contents.set_state(node, before)
        raise
    plain: dict[str, Any] = {}
    filled: dict[int, Any] = {}
    for path, item in items.items():
        if item.kind == VARIABLE:
            item.node.cell.write(loaded[path])
        elif item.kind == VALUE:
            # A key that the code has, and that the saved run did not remove, is new in the code.
            kept = start.keys.get(path, set()).difference(entries[path].get("removed", ()))
            decoder = values.Decoder(loaded[path], kept.__contains__, filled)
            plain[path] = decoder.decode(entries[path]["tree"], item.node)
    for path, (parent, key) in added.items():
        parent[key] = plain[path]
    contents.put_back(state, saved["version"], plain)


def _counts_epochs(path: str, entry: Entry) -> bool:
    """Whether it holds a number that is named as the program's own count of epochs is."""
    if entry["kind"] == POSITION:
        return False
    is_scalar = entry["kind"] == VARIABLE and not entry["shape"]
    named = json.dumps([path, 0 if is_scalar else entry.get("tree")]).lower()
    names = re.findall(r'"([^"]*epoch[^"]*)", (?:\d|\["array")', named)
    return any("best" not in name and "per_epoch" not in name for name in names)


def global_value(path: str, entry: Entry, saved: np.ndarray) -> np.ndarray:
    """A variable's one value, from what was saved of it."""
    if entry["copies"] is None:
        return saved
    how = entry["copies"]["aggregation"]
    first = saved[0, ...]
    if how == "SUM":
        wide = np.promote_types(saved.dtype, np.float64) if _is_inexact(saved) else None
        return np.asarray(saved.sum(0, wide)).astype(saved.dtype)
    if how == "ONLY_FIRST_REPLICA" or all(x.tobytes() == first.tobytes() for x in saved[1:]):
        return first
    if how == "MEAN":
        mean = saved.mean(0, np.promote_types(saved.dtype, np.float64))
        return np.asarray(mean).astype(saved.dtype)
    raise ValueError(
        f"{path} has a different value on each of the {len(saved)} replicas that saved it, and "
        f"aggregation NONE, so it fits only {len(saved)} replicas. Give the variable an "
        "aggregation, or keep it under a key of its own and leave that key out."
    )


def _adapted(path: str, entry: Entry, saved: np.ndarray, variable: Any) -> np.ndarray:
    """The buffer for a variable that has other copies, or more bits, than the saved one."""
    value = global_value(path, entry, saved)
    if entry["dtype"] != str(variable.dtype):
        value = value.astype(variable.dtype)
    if (copies := _copies(variable)) is None:
        return value
    if copies["aggregation"] != "SUM":
        return np.broadcast_to(value, (copies["count"], *value.shape))
    spread = np.zeros((copies["count"], *value.shape), value.dtype)
    spread[0] = value
    return spread


def type_of(variable: Any) -> Entry:
    shape = list(variable.shape)
    return {"dtype": str(variable.dtype), "shape": shape, "copies": _copies(variable)}


def _copies(variable: Any) -> dict[str, Any] | None:
    if not getattr(variable, "has_copies", False):
        return None
    return {"count": variable.cell.type.shape[0], "aggregation": variable.aggregation.name}


def _is_inexact(array: np.ndarray) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, np.inexact))


def _as_type(kind: str, record: storage.Record, array: Any) -> Any:
    if isinstance(array, jax.Array):
        return array
    return storage.with_keys(record, encoding.as_kind(kind, array))


def _value_shardings(entry: Entry, records: Mapping[str, Any], item: Item) -> dict[str, Any]:
    """An array in a plain value takes the layout of any DTensor that it replaces."""
    shardings = dict.fromkeys(part["array"] for part in entry["arrays"])
    present = arrays_in(item.node) if item.kind == VALUE else []
    for part, now in zip(entry["arrays"], present, strict=False):
        record, sharding = records[part["array"]], getattr(now, "sharding", None)
        shape = record["shape"][:-1] if "key" in record else record["shape"]
        on_mesh = isinstance(sharding, jax.sharding.NamedSharding)
        if on_mesh and part["type"] == "jax" and list(now.shape) == shape:
            shardings[part["array"]] = sharding
    return shardings
