"""Decides which entries of a checkpoint go to which items of a state, or says why none can."""

import collections
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import logging

from distribute.checkpoint import contents, entries, manifest
from distribute.checkpoint.contents import VALUE, VARIABLE, Item
from distribute.checkpoint.entries import Entry


@dataclasses.dataclass(frozen=True)
class Match:
    """
    Attributes:
      items: what is to be loaded, by path.
      added: for those that the saved run added to a dict as it went, that dict and the key.
      is_part: whether the state has only a part of some tree, and so is another model.
      late: the keys that the state lacks, which the saved run added and a restore cannot make.
    """

    items: dict[str, Item]
    added: dict[str, tuple[dict[Any, Any], Any]]
    is_part: bool
    late: list[str]


def match(folder: Path, saved: manifest.Manifest, state: dict[str, Any], workers: int) -> Match:
    """Raises ValueError unless the state fits. It may leave out whole keys, or hold a subtree."""
    found, stored = contents.find(state, saved["version"]), saved["entries"]
    roots = [_root(key, found.items, stored) for key in state]
    absent = [path for path in stored if path not in found.items]
    added = {path: at for path in absent if (at := _where_added(path, saved, found))}
    missing = [path for path in absent if any(_is_under(path, root) for root in roots)]
    if len(added) < len(absent):  # A state that leaves out some keys wants no others.
        added = {path: at for path, at in added.items() if path in missing}
    items = found.items | {
        path: Item(VALUE, None, contents.Place(stored[path]["entry"])) for path in added
    }
    faults = [f"{x}: in the checkpoint, but not in the state" for x in missing if x not in added]
    tied: dict[Any, str] = {}
    for path, item in items.items():
        if fault := _fault(path, item, saved, tied, workers):
            faults.append(f"{path}: {fault}")
    if faults:
        raise ValueError(
            "\n  ".join([f"The state does not match {folder}:", *manifest.shortened(faults)])
            + "\nNothing was restored. Build the state as the saved run did, or leave out the keys "
            "that have changed. For parts of a tree, make their paths keys: {'params/trunk': ...}."
        )
    if saved["version"] == 1:
        _warn_of_unsaved(folder, state, stored)
    is_part = not {entry["entry"] for entry in stored.values()} >= set(roots)
    late = {stored[path]["entry"] for path in absent if stored[path].get("late")}
    return Match(items, added, is_part, sorted(late))


def _root(key: str, items: Mapping[str, Item], stored: Mapping[str, Entry]) -> str:
    """The path under which the state must have all that was saved: the key, or its one subtree.

    One of several numbered layers is no subtree: it may be all of a model that is less deep.
    """
    own = [(path, item) for path, item in items.items() if item.place.entry == key]
    if not own or any(item.place.owner for _, item in own):
        return key
    root = key
    for name, *rest in zip(
        *(path.removeprefix(key).split("/")[1:] for path, _ in own), strict=False
    ):
        if set(rest) - {name}:
            break
        below = (path.removeprefix(f"{root}/") for path in stored if path.startswith(f"{root}/"))
        if others := {path.partition("/")[0] for path in below} - {name}:
            return key if _unnumbered(name) in map(_unnumbered, others) else f"{root}/{name}"
        root += f"/{name}"
    return key


def _unnumbered(name: str) -> str:
    return re.sub(r"_?\d+", "", name)


def _is_under(path: str, root: str) -> bool:
    return f"{path}/".startswith(f"{root}/")


def _where_added(path: str, saved: manifest.Manifest, found: contents.Contents) -> Any:
    entry = saved["entries"][path]
    if "added" in entry:
        parent, key = entry["added"]
        return (found.dicts[parent], key) if parent in found.dicts else None
    # Version 1 has an entry for each key of a defaultdict, and does not tell 1 from "1".
    parent, _, key = path.rpartition("/")
    grows = isinstance(found.dicts.get(parent), collections.defaultdict)
    if saved["version"] == 1 and grows and entry["kind"] == VALUE and not key.isdigit():
        return found.dicts[parent], key
    return None


def _fault(
    path: str, item: Item, saved: manifest.Manifest, tied: dict[Any, str], workers: int
) -> str | None:
    if (entry := saved["entries"].get(path)) is None:
        return "in the state, but not in the checkpoint"
    own = {"kind": item.kind} | (entries.type_of(item.node) if item.kind == VARIABLE else {})
    # A metric's totals are float64 under x64, but not in version 1.
    widened = entry.get("owner") in ("Sum", "Mean") and own.get("dtype") == "float64"
    if _summary(entry | {"dtype": "float64"} if widened else entry) != _summary(own):
        return f"{_summary(entry)} in the checkpoint, but {_summary(own)} in the state"
    if entry.get("by_worker") and saved["workers"] != workers:
        return (
            f"differs among the {saved['workers']} workers that saved it, so it fits only as many"
        )
    if item.kind == VARIABLE:
        first = tied.setdefault(item.node, path)
        if saved["entries"][first]["array"] != entry["array"]:
            return f"tied to {first} in the state, but not in the checkpoint"
    # A TrainState may hold its weights as plain arrays, and then must have as many.
    if item.kind == VALUE and item.place.in_record and not entry.get("by_worker"):
        now = sum(x.ndim > 0 for x in entries.arrays_in(item.node) if hasattr(x, "sharding"))
        names = (x["array"] for x in entry["arrays"] if x["type"] == "jax")
        then = sum(len(saved["arrays"][x]["shape"]) > ("key" in saved["arrays"][x]) for x in names)
        if now and now != then and not item.place.in_module:
            return f"{then} arrays in the checkpoint, but {now} in the state"
    return None


def _summary(entry: Entry) -> str:
    if entry["kind"] == VARIABLE:
        return f"{entry['dtype']}{entry['shape']}"
    return entries.NAMES[entry["kind"]]


def _warn_of_unsaved(folder: Path, state: dict[str, Any], stored: Mapping[str, Entry]) -> None:
    items = contents.find(state).items.items()
    numbers = [p for p, x in items if x.place.in_record and isinstance(x.node, int | float)]
    if lost := [path for path in numbers if path not in stored]:
        logging.warning(
            "%s has format version 1, which lacks %s.", folder, manifest.shortened(lost)
        )
