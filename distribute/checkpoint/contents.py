"""Finds what there is to save in a user's state, and puts restored values back."""

import collections
import copy
import dataclasses
import functools
import operator
import random
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from distribute import encoding, trees
from distribute.checkpoint import manifest, values
from distribute.dtensor.dvariable import DVariable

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
      dicts: those that hold items, by path. The state's own is "".
      keys: for each path that a key of such a dict leads to, the dict's path and the key.
    """

    items: dict[str, Item]
    dicts: dict[str, dict[Any, Any]]
    keys: dict[str, tuple[str, Any]]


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
    walk = _Walk(lambda path, item: new.get(path, item.node), version, Contents({}, {}, {}))
    for entry, node in list(state.items()):
        state[entry] = walk.visit(node, entry, Place(entry))


def has_state(node: Any) -> bool:
    own = hasattr(type(node), "get_state") and hasattr(type(node), "set_state")
    return own or isinstance(node, np.random.Generator | random.Random)


def get_state(node: Any) -> Any:
    if isinstance(node, np.random.Generator):
        return node.bit_generator.state
    return node.getstate() if isinstance(node, random.Random) else node.get_state()


def set_state(node: Any, state: Any) -> None:
    if isinstance(node, np.random.Generator):
        node.bit_generator.state = state
    else:
        node.setstate(state) if isinstance(node, random.Random) else node.set_state(state)


def _children(node: Any, static: bool) -> tuple[list[tuple[Any, Any]], Any] | None:
    """Each child with its key, and a function that gives the node with others. None for a leaf.

    Args:
      static: whether to include the numbers that a registered dataclass hides from JAX.
    """
    is_leaf = jax.tree_util.all_leaves([node])
    keyed: list[tuple[Any, Any]]
    # JAX cannot sort keys of mixed types, and knows no subclass that is not registered.
    if isinstance(node, dict | list) and (is_leaf or type(node) in _CONTAINERS):
        keyed = list(node.items() if isinstance(node, dict) else enumerate(node))
        return keyed, functools.partial(_with_items, node, [key for key, _ in keyed])
    structure: Any
    tree = None if is_leaf else node
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    keyed = [(trees.path_name(path), child) for path, child in pairs]
    if isinstance(node, dict) and dict(keyed).keys() == node.keys():  # So that it changes in place.
        return keyed, functools.partial(_with_items, node, [key for key, _ in keyed])
    if dataclasses.is_dataclass(type(node)) and not (is_leaf and callable(node)):
        fields = {x.name: getattr(node, x.name, None) for x in dataclasses.fields(node)}
        if fields.keys() >= dict(keyed).keys():
            numbers = {k: v for k, v in fields.items() if static and isinstance(v, int | float)}
            shown = fields if is_leaf else dict(keyed) | numbers
            return list(shown.items()), functools.partial(_with_fields, node, list(shown))
    return None if is_leaf else (keyed, structure.unflatten)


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

    def visit(self, node: Any, path: str, place: Place) -> Any:
        """Returns `node`, with what `on_item` returns in place of each item."""
        if kind := self._kind(node, place):
            return self.on_item(path, Item(kind, node, place))
        is_leaf = jax.tree_util.all_leaves([node])
        if is_leaf and self._visit_owner(node, path, place):
            return node
        if not isinstance(node, dict | list | tuple):
            # Version 1 took every pytree for a model.
            is_model = self.version == 1 or (
                callable(node) and not hasattr(type(node), "_flax_dataclass")
            )
            in_module = place.in_module or (is_model and not is_leaf)
            inner = dataclasses.replace(place, in_record=True, in_module=in_module)
        else:
            inner = place
        parts = None if is_leaf and place.in_module else _children(node, not inner.in_module)
        if parts is None:
            if not _is_setting(node, place):
                raise _unsupported(path, node)
            return node
        keyed, rebuild = parts
        paths = [f"{path}/{key}" if key != "" else path for key, _ in keyed]
        if isinstance(node, dict):
            self.found.dicts[path] = node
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
    # What is hashed by its value, as a dtype or a path is, cannot change.
    constant = type(node).__hash__ not in (None, object.__hash__)
    return place.in_module or (place.in_record and constant)


def _unsupported(path: str, node: Any) -> TypeError:
    return TypeError(
        f"Cannot save {path}, a {type(node).__name__}. The state may hold trees of variables, "
        "optimizers, metrics, random streams and generators, distributed datasets (not their "
        "iterators), arrays, numbers, strings and None, in dicts, lists, tuples and dataclasses."
    )
