"""Turns plain values into JSON, and puts them back into the containers that the user holds."""

import base64
import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import json
import pathlib
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from xla_py.tracing import placement

_BUILT_IN: dict[str, Any] = {
    kind.__name__: kind
    for kind in (dict, collections.OrderedDict, list, tuple, set, frozenset, collections.deque)
}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float, str)}
# By name, a class whose values cannot change, how to make plain data of one, and the way back.
_ATOMS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda x: base64.b64encode(x).decode(), base64.b64decode),
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda x: datetime.timedelta(*x),
    ),
}
_ATOM_NAMES = {kind: name for name, (kind, _, _) in _ATOMS.items()}


def encode(node: Any, arrays: list[Any], listed: bool = False) -> Any:
    """Returns JSON data, and appends to `arrays` those that it refers to. Raises TypeError."""
    kind = type(node)
    if isinstance(node, np.ma.MaskedArray):
        return ["masked", encode((node.data, np.ma.getmaskarray(node)), arrays)]
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        arrays.append(node)
        return ["array", len(arrays) - 1]
    if node is None or kind in (bool, int, float, str):
        return node
    if name := _ATOM_NAMES.get(kind):
        return [name, _ATOMS[name][1](node)]
    if hasattr(kind, "set_state"):
        raise TypeError(f"Cannot save a {kind.__name__} within the state of another object.")
    notes: dict[str, Any] = {}
    if _BUILT_IN.get(kind.__name__) is not kind:
        notes["type"] = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(node, enum.Enum):
        return ["enum", encode(node.value, arrays), notes]
    if isinstance(node, collections.defaultdict) and node.default_factory in _FACTORIES.values():
        notes["factory"] = node.default_factory.__name__  # type: ignore[union-attr]
    elif isinstance(node, collections.deque):
        notes["maxlen"] = node.maxlen
    elif isinstance(node, tuple) and hasattr(kind, "_fields"):
        notes["fields"] = list(kind._fields)
    # Elsewhere each field is an item of its own. The length of a list is not known before.
    if listed and is_record(node):
        return ["dataclass", encode(fields_of(node), arrays, listed)[1], notes]
    base = next((x.__name__ for x in kind.__mro__ if x in _BUILT_IN.values()), None)
    if base is None:
        raise TypeError(
            f"Cannot save a {kind.__name__}. Use arrays, numbers, strings and None, in dicts, "
            "lists and tuples."
        )
    if isinstance(node, dict):
        content = [[encode(k, arrays), encode(v, arrays, listed)] for k, v in node.items()]
    else:
        listed = listed or not isinstance(node, tuple)
        ordered = sorted(node, key=repr) if isinstance(node, set | frozenset) else node
        content = [encode(child, arrays, listed) for child in ordered]
    if notes and (attributes := _plain_attributes(node)):
        notes["attributes"] = encode(attributes, arrays)
    return [base, content, notes] if notes else [base, content]


def can_encode(node: Any) -> bool:
    try:
        encode(node, [])
    except TypeError:
        return False
    return True


def is_record(node: Any) -> bool:
    """Whether it is a dataclass, and no model. The libraries' models control their attributes."""
    kind = type(node)
    if not dataclasses.is_dataclass(kind):
        return False
    is_frozen = node.__dataclass_params__.frozen and jax.tree_util.all_leaves([node])
    return not callable(node) or is_frozen or kind.__setattr__ is object.__setattr__


def fields_of(node: Any) -> dict[str, Any]:
    """A dataclass's fields, and for a record what else it was given, as in `__post_init__`."""
    fields = {x.name: getattr(node, x.name, None) for x in dataclasses.fields(node)}
    for name, value in getattr(node, "__dict__", {}).items() if is_record(node) else ():
        is_cache = isinstance(getattr(type(node), name, None), functools.cached_property)
        if not (is_cache or name.startswith("__")):
            fields[name] = value
    return fields


def _plain_attributes(node: Any) -> dict[str, Any]:
    """What a subclass of a container holds beside its items."""
    found = {}
    own = vars(node) if type(node).__dictoffset__ else {}
    for name, value in () if own is node else own.items():
        with contextlib.suppress(TypeError, RecursionError):
            encode(value, [])
            found[name] = value
    return found


def checksum(node: Any) -> int:
    """Equal for equal values. Of an array that spans workers, only the place counts."""
    arrays: list[Any] = []
    total = zlib.crc32(json.dumps(encode(node, arrays)).encode())
    for array in filter(placement.is_local, arrays):
        total = zlib.crc32(np.asarray(placement.without_keys(array)).tobytes(), total)
    return total


def keys_in(node: Any, place: str) -> Iterator[str]:
    """A name for each key of a dict, and of the dicts in it."""
    for key, child in node.items() if isinstance(node, dict) else ():
        yield (inner := f"{place}/{key!r}")
        yield from keys_in(child, inner)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Undoes `encode`. It imports nothing, and a class that is gone gives way to a plain one.

    Attributes:
      keeps: whether a key that the saved dict lacks stays, by its name from `keys_in`.
      filled: the containers that have been filled in place, by id.
    """

    arrays: Sequence[Any]
    keeps: Callable[[str], bool] = lambda _: False
    filled: dict[int, Any] = dataclasses.field(default_factory=dict)

    def decode(self, tree: Any, old: Any = None, place: str = "") -> Any:
        """The saved value. That is `old`, changed in place, if it is such a container."""
        if not isinstance(tree, list):
            return tree
        name, content, notes = tree if len(tree) == 3 else (*tree, {})
        if name == "array":
            return self.arrays[content]
        if name == "masked":
            return np.ma.MaskedArray(*self.decode(content))
        if name in _ATOMS:
            return _ATOMS[name][2](content)
        if ":" in name:  # A named tuple of version 1.
            name, notes = "tuple", {"type": name}
        kind = _class(notes.get("type"), old)
        if name == "enum":
            value = self.decode(content)
            with contextlib.suppress(ValueError):
                return kind(value) if issubclass(kind, enum.Enum) else value
            return value
        if name == "dataclass":
            is_found = hasattr(kind, "__dataclass_fields__")
            record = object.__new__(kind) if is_found else types.SimpleNamespace()
            for field, child in content:
                object.__setattr__(record, field, self.decode(child))
            return record
        base = _BUILT_IN[name]
        if base is frozenset:
            return frozenset(map(self.decode, content))
        if base is tuple:
            olds = old if isinstance(old, tuple) and len(old) == len(content) else ()
            items = map(self.decode, content, olds or [None] * len(content))
            if not issubclass(kind, tuple) and "fields" in notes:
                return collections.namedtuple("Saved", notes["fields"], rename=True)(*items)
            return tuple.__new__(kind if issubclass(kind, tuple) else tuple, items)
        if not isinstance(old, dict if issubclass(base, dict) else base):
            return self._fill(_empty(base, kind, notes), content, notes, place)
        if id(old) in self.filled:  # It stands in two places, which may have come to differ.
            new = self.decode(tree)
            return old if checksum(new) == checksum(old) else new
        self.filled[id(old)] = old
        return self._fill(old, content, notes, place)

    def _fill(self, target: Any, content: list[Any], notes: dict[str, Any], place: str) -> Any:
        if "attributes" in notes and type(target).__dictoffset__:
            vars(target).update(self.decode(notes["attributes"]))
        if not isinstance(target, dict):
            items = list(map(self.decode, content))
            target.clear()
            target.update(items) if isinstance(target, set) else target.extend(items)
            return target
        before = dict(target)
        factory = target.default_factory if isinstance(target, collections.defaultdict) else None
        try:
            target.clear()
        except TypeError:  # It is frozen.
            return type(target)(self._fill(before, content, {}, place))
        for saved_key, child in content:
            key = self.decode(saved_key)
            old = before.pop(key) if key in before else factory() if factory else None
            target[key] = self.decode(child, old, f"{place}/{key!r}")
        for key, value in before.items():
            if self.keeps(f"{place}/{key!r}"):
                target[key] = value
        return target


def _class(name: str | None, old: Any) -> Any:
    """The class of this name, or `object`. One made in a function is known only from `old`."""
    module, _, path = (name or "").partition(":")
    if type(old).__qualname__ == path:
        return type(old)
    kind = functools.reduce(
        lambda x, n: getattr(x, n, None), path.split("."), sys.modules.get(module)
    )
    return kind if isinstance(kind, type) else object


def _empty(base: Any, kind: Any, notes: dict[str, Any]) -> Any:
    if base is collections.deque:
        return base(maxlen=notes["maxlen"])
    if kind is collections.defaultdict:
        return kind(_FACTORIES.get(notes.get("factory", "")))
    with contextlib.suppress(TypeError):  # It may need arguments.
        if issubclass(kind, base):
            return kind()
    return base()
