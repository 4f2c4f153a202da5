"""Finds what there is to save in a user's state, and puts restored values back."""

import collections
import contextlib
import copy
import dataclasses
import functools
import operator
import random
import types
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

import jax
import numpy as np

from distribute import encoding, trees
from distribute.checkpoint import manifest, values
from distribute.dtensor.dvariable import DVariable
from xla_py.tracing import placement

VARIABLE, POSITION, VALUE = "variable", "position", "value"
_CONTAINERS = (dict, list, collections.defaultdict, collections.OrderedDict)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a node is in the state.

    Attributes:
      entry: the key of the state that it is under.
      owner: the type of the object, such as an optimizer, whose `variables` hold it.
      in_record: whether it is within a dataclass, or another pytree that is no model.
      in_module: whether it is within a model's own class, where all but arrays are settings.
    """

    entry: str
    owner: str | None = None
    in_record: bool = False
    in_module: bool = False


@dataclasses.dataclass(frozen=True)
class Item:
    """
    Attributes:
      kind: VARIABLE; POSITION for an object with a state of its own; or VALUE for plain data.
    """

    kind: str
    node: Any
    place: Place


@dataclasses.dataclass(frozen=True)
class Contents:
    """
    Attributes:
      items: by path.
      dicts: those that hold items, by path, and the attributes of records. The state's own is "".
      keys: for each path that a key of such a dict leads to, the dict's path and the key.
      constants: by path, what records hold that cannot be saved, such as a dtype.
    """

    items: dict[str, Item]
    dicts: dict[str, dict[Any, Any]]
    keys: dict[str, tuple[str, Any]]
    constants: dict[str, Item] = dataclasses.field(default_factory=dict)


def find(state: dict[str, Any], version: int = manifest.VERSION) -> Contents:
    """What a checkpoint of this version holds. Raises TypeError for anything that it would lose."""
    if not isinstance(state, dict) or not all(isinstance(key, str) and key for key in state):
        raise TypeError(
            "The state must be a dict with strings for keys, such as {'params': params}, got "
            f"{list(state) if isinstance(state, dict) else type(state).__name__}."
        )
    found = Contents({}, {"": state}, {key: ("", key) for key in state})

    def collect(path: str, item: Item) -> Any:
        if found.items.setdefault(path, item) is not item:
            raise ValueError(f"Two parts of the state have the path {path}. Rename a key.")
        return item.node

    for entry, node in state.items():
        before = len(found.items)
        _Walk(collect, version, found).visit(node, entry, Place(entry))
        if len(found.items) == before and jax.tree.leaves(node):
            raise _unsupported(entry, node)
    return found


def put_back(state: dict[str, Any], version: int, new: Mapping[str, Any]) -> None:
    """Replaces the plain values at these paths. What can change in place does."""
    placed: set[int] = set()

    def restored(path: str, item: Item) -> Any:
        value = new.get(path, item.node)
        # A tied weight is met twice, and stays tied if both places saved the same.
        if value is not item.node and id(item.node) in placed and _is_same(value, item.node):
            return item.node
        placed.add(id(value))
        return value

    walk = _Walk(restored, version, Contents({}, {}, {}))
    for entry, node in list(state.items()):
        state[entry] = walk.visit(node, entry, Place(entry))


def _is_same(first: Any, second: Any) -> bool:
    arrays: list[Any] = []
    same = values.encode(first, arrays) == values.encode(second, [])
    comparable = same and all(map(placement.is_local, arrays))
    return comparable and values.checksum(first) == values.checksum(second)


def has_state(node: Any) -> bool:
    own = hasattr(type(node), "get_state") and hasattr(type(node), "set_state")
    return own or isinstance(node, np.random.Generator | random.Random)


def get_state(node: Any) -> Any:
    if isinstance(node, np.random.Generator):
        seeds = getattr(node.bit_generator.seed_seq, "state", None)  # What `spawn` draws on.
        return {**node.bit_generator.state, "seeds": seeds}
    return node.getstate() if isinstance(node, random.Random) else node.get_state()


def set_state(node: Any, state: Any) -> None:
    if isinstance(node, np.random.Generator):
        node.bit_generator.state = state
        seeds = node.bit_generator.seed_seq
        if state.get("seeds") and isinstance(seeds, np.random.SeedSequence):
            np.random.SeedSequence.__init__(seeds, **state["seeds"])  # It has no setters.
    else:
        node.setstate(state) if isinstance(node, random.Random) else node.set_state(state)


def _children(node: Any, static: bool, shared: bool) -> tuple[list[tuple[Any, Any]], Any] | None:
    """Each child with its key, and a function that gives the node with others. None for a leaf.

    Args:
      static: whether to include what a registered dataclass hides from JAX.
      shared: whether the node has been met in another place, and so must stay as it is.
    """
    is_leaf = jax.tree_util.all_leaves([node])
    keyed: list[tuple[Any, Any]]

    def setter(function: Any, keyed: list[tuple[Any, Any]]) -> Any:
        keys = [key for key, _ in keyed]
        return keyed, lambda new: function(copy.copy(node) if shared else node, keys, new)

    # JAX cannot sort keys of mixed types, and knows no subclass that is not registered.
    if isinstance(node, dict | list) and (is_leaf or type(node) in _CONTAINERS):
        keyed = list(node.items() if isinstance(node, dict) else enumerate(node))
        return setter(_with_items, keyed)
    structure: Any
    tree = None if is_leaf else node
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    keyed = [(trees.path_name(path), child) for path, child in pairs]
    if isinstance(node, dict) and dict(keyed).keys() == node.keys():  # So that it changes in place.
        return setter(_with_items, keyed)
    if values.is_record(node) if is_leaf else dataclasses.is_dataclass(type(node)):
        fields = values.fields_of(node)
        if fields.keys() >= dict(keyed).keys():
            declared = node.__dataclass_fields__
            hidden = {
                name: x
                for name, x in fields.items()
                if static and (name not in declared or has_state(x) or values.can_encode(x))
            }
            return setter(_with_fields, list((fields if is_leaf else dict(keyed) | hidden).items()))
    if shared or _is_immutable(node):
        return None if is_leaf else (keyed, structure.unflatten)
    return None if is_leaf else (keyed, lambda new: _become(node, structure.unflatten(new)))


def _is_immutable(node: Any) -> bool:
    if isinstance(node, Mapping):
        return not isinstance(node, MutableMapping)
    return isinstance(node, tuple | functools.partial) or _is_constant(node)


def _is_constant(node: Any) -> bool:
    """What is hashed by its value, as a dtype is, cannot change."""
    return type(node).__hash__ not in (None, object.__hash__)


def _become(node: Any, twin: Any) -> Any:
    """Gives `node` the contents of `twin`, since the user may hold it, as with a Flax NNX model."""
    if type(twin) is not type(node):
        return twin
    if isinstance(node, dict):
        node.update(twin)
    elif isinstance(node, MutableSequence):
        _with_items(node, list(range(len(twin))), list(twin))
    for kind in type(node).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # It is not set.
                    slot.__set__(node, slot.__get__(twin))
    if type(node).__dictoffset__:
        vars(node).update(vars(twin))
    return node


def _with_items(node: Any, keys: list[Any], children: list[Any]) -> Any:
    for key, child in zip(keys, children, strict=True):
        node[key] = child
    return node


def _with_fields(node: Any, names: list[str], children: list[Any]) -> Any:
    for name, child in zip(names, children, strict=True):
        try:
            setattr(node, name, child)
        except AttributeError:  # It is frozen, so others may share it.
            object.__setattr__(node := copy.copy(node), name, child)
    return node


@dataclasses.dataclass(frozen=True)
class _Walk:
    on_item: Callable[[str, Item], Any]
    version: int
    found: Contents
    seen: dict[int, Any] = dataclasses.field(default_factory=dict)

    def visit(self, node: Any, path: str, place: Place) -> Any:
        """Returns `node`, with what `on_item` returns in place of each item."""
        if kind := self._kind(node, place):
            return self.on_item(path, Item(kind, node, place))
        is_leaf = jax.tree_util.all_leaves([node])
        if is_leaf and self._visit_owner(node, path, place):
            return node
        is_record = self.version > 1 and values.is_record(node)
        if not isinstance(node, dict | list | tuple):
            # Version 1 took every pytree for a model.
            is_model = self.version == 1 or (
                callable(node) and not (hasattr(type(node), "_flax_dataclass") or is_record)
            )
            in_module = place.in_module or (is_model and not is_leaf)
            inner = dataclasses.replace(place, in_record=True, in_module=in_module)
        else:
            inner = place
        is_opaque = is_leaf and place.in_module
        parts = None if is_opaque else _children(node, not inner.in_module, id(node) in self.seen)
        if parts is None:
            if not _is_setting(node, place):
                raise _unsupported(path, node)
            if not (place.in_module or callable(node)):
                self.found.constants[path] = Item(VALUE, node, place)
            return node
        self.seen[id(node)] = node
        keyed, rebuild = parts
        paths = [f"{path}/{key}" if key != "" else path for key, _ in keyed]
        if isinstance(node, dict) or (is_record and hasattr(node, "__dict__")):
            self.found.dicts[path] = node if isinstance(node, dict) else vars(node)
            self.found.keys.update(zip(paths, ((path, key) for key, _ in keyed), strict=True))
        old = [child for _, child in keyed]
        new = [self.visit(child, at, inner) for at, child in zip(paths, old, strict=True)]
        return node if all(map(operator.is_, old, new)) else rebuild(new)

    def _kind(self, node: Any, place: Place) -> str | None:
        if isinstance(node, DVariable):
            return VARIABLE
        if has_state(node) and (hasattr(type(node), "get_state") or not place.in_module):
            return POSITION
        if place.in_module:
            return VALUE if isinstance(node, jax.Array | np.ndarray | np.generic) else None
        try:
            old_rule = self.version == 1 and isinstance(node, dict | list | tuple)
            (encoding if old_rule else values).encode(node, [])
        except TypeError:
            return None
        return VALUE

    def _visit_owner(self, node: Any, path: str, place: Place) -> bool:
        """Visits the variables of an object such as an optimizer, if it is one."""
        is_field = "variables" in getattr(type(node), "__dataclass_fields__", ())
        if isinstance(node, dict) or (is_field and self.version > 1 and not callable(node)):
            return False
        held = jax.tree.leaves(getattr(node, "variables", None))
        if not all(isinstance(leaf, DVariable) for leaf in held):
            raise _unsupported(path, node)
        if held:
            inner = dataclasses.replace(place, owner=type(node).__name__, in_module=True)
            self.visit(node.variables, path, inner)
        return bool(held)


def _is_setting(node: Any, place: Place) -> bool:
    """Whether an object that cannot be saved is a part of the code, and holds no state."""
    if callable(node):
        named = hasattr(node, "__name__") or isinstance(node, functools.partial)
        return named or place.in_record or place.in_module
    return place.in_module or (place.in_record and _is_constant(node))


def _unsupported(path: str, node: Any) -> TypeError:
    return TypeError(
        f"Cannot save {path}, a {type(node).__name__}. The state may hold trees of variables, "
        "optimizers, metrics, random streams and generators, distributed datasets (not their "
        "iterators), arrays, numbers, strings and None, in dicts, lists, tuples and dataclasses."
    )
