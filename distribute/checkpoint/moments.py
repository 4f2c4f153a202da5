"""Remembers a state as a call of `save` saw it, so that SIGTERM can still save it a while later.

Plain values and positions are copied. Variables are not: it is enough to know if they have changed.
"""

import collections
import copy
import dataclasses
import operator
import time
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from distribute.checkpoint import contents, entries, values
from distribute.checkpoint.contents import POSITION, VARIABLE
from distribute.input.datasets import DistributedDataset
from xla_py.cluster import profile
from xla_py.tracing import cells

# Copying may take this share of the time. Up to this many seconds of the share can be saved up.
_SHARE, _CREDIT_SECONDS = 0.01, 0.1
_POSITION_SECONDS = 1e-5  # What a dataset's position is taken to cost.
# Up to this size a variable's array is kept, so that a metric's `reset` does not lose the moment.
_SMALL_BYTES = 4096

_array_of = operator.attrgetter("value")
_UNCHANGING = {type(None), bool, int, float, str}  # It grows by each type that is found to be so.


@dataclasses.dataclass(frozen=True)
class View:
    """A state to save.

    Attributes:
      held: by path, each variable's array, each plain value and each object's state.
    """

    found: contents.Contents
    held: dict[str, Any]


def view(found: contents.Contents, arrays: Mapping[Any, Any] | None = None) -> View:
    """With the variables' present arrays, or else those of `arrays`, which is by cell."""
    held = {}
    for path, item in found.items.items():
        if item.kind == VARIABLE:
            held[path] = item.node.cell.value if arrays is None else arrays.get(item.node.cell)
        else:
            held[path] = contents.get_state(item.node) if item.kind == POSITION else item.node
    return View(found, held)


class Recorder:
    """Holds the last moment of a state."""

    def __init__(self) -> None:
        self._not_before = 0.0
        self._moment: tuple[dict[str, Any], list[Any], list[Any]] | None = None
        self.watch({}, {})

    def watch(self, state: dict[str, Any], items: Mapping[str, contents.Item]) -> None:
        """Learns where the variables are, which is too slow to do at every step."""
        self.forget()
        every = dict.fromkeys(item.node.cell for item in items.values() if item.kind == VARIABLE)
        self._small = [x for x in every if x.type.size * x.type.dtype.itemsize <= _SMALL_BYTES]
        self._large = list(every.keys() - set(self._small))
        counters = {
            item.node.cell
            for item in items.values()
            if item.kind == VARIABLE and not item.node.trainable and item.place.owner != "Optimizer"
        }
        self._counters = [i for i, cell in enumerate(self._small) if cell in counters]
        mixed = {item.place.entry for item in items.values() if item.kind != VARIABLE}
        self._only_variables = {key: node for key, node in state.items() if key not in mixed}
        self._datasets = {key: x for key, x in state.items() if isinstance(x, DistributedDataset)}

    def forget(self) -> None:
        self._moment = None

    def record(self, state: dict[str, Any]) -> None:
        self._moment = None
        if (now := time.monotonic()) < self._not_before:
            return
        known = self._only_variables
        with profile.reading_input():  # This reads the next batch, which the loop then need not.
            places = {key: _copied(x) for key, x in self._datasets.items() if x is state.get(key)}
        start = time.thread_time() - len(places) * _POSITION_SECONDS
        self._moment = (
            {k: x if x is known.get(k) else places.get(k) or _copied(x) for k, x in state.items()},
            list(map(_array_of, self._small)),
            list(map(weakref.ref, map(_array_of, self._large))),
        )
        earliest = max(self._not_before, now - _CREDIT_SECONDS / _SHARE)
        self._not_before = earliest + (time.thread_time() - start) / _SHARE

    def protect_counters(self) -> None:
        """Copies the likes of metrics, whose arrays the steps of an evaluation would use up."""
        small = self._moment[1] if self._moment else []
        with cells.dispatching:
            for i in self._counters if small else ():
                if small[i] is self._small[i].value:
                    small[i] = jax.numpy.copy(small[i])

    def recall(self, keys: Any) -> View | None:
        """These keys of the state as they were, or None if some array of theirs is gone."""
        if self._moment is None or not self._moment[0].keys() >= set(keys):
            return None
        state, small, large = self._moment
        arrays = dict(zip(self._small, small, strict=True))
        # Whether a replaced array still exists is up to the garbage collector.
        pairs = zip(self._large, large, strict=True)
        arrays |= {cell: cell.value for cell, old in pairs if old() is cell.value}
        then = view(contents.find({key: state[key] for key in keys}), arrays)
        for path, item in then.found.items.items():
            if item.kind == VARIABLE and then.held[path] is None:
                return None
            parts = entries.arrays_in(then.held[path])
            if any(isinstance(x, jax.Array) and x.is_deleted() for x in parts):
                return None
        return then


class _Position:
    def __init__(self, state: Any) -> None:
        self._state = state

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        self._state = state


def _copied(node: Any) -> Any:
    """A copy of all that can change in `node`, but for its variables."""
    kind = type(node)
    if kind in _UNCHANGING:
        return node
    if contents.has_state(node):
        own = hasattr(kind, "get_state")
        return _Position(_copied(node.get_state())) if own else copy.deepcopy(node)
    if isinstance(node, dict):
        if kind is dict and _UNCHANGING.issuperset(map(type, node.values())):
            return node.copy()
        # It is only to be saved, so the subclass's own methods need not run.
        twin = kind.__new__(kind)  # type: ignore[call-overload]
        base: Any = collections.OrderedDict if isinstance(node, collections.OrderedDict) else dict
        for key, child in node.items():
            base.__setitem__(twin, key, _copied(child))
        if isinstance(node, collections.defaultdict):
            twin.default_factory = node.default_factory
        if kind.__dictoffset__ and vars(node) is not node:
            vars(twin).update(vars(node))
        return twin
    if kind is list:
        return node.copy() if _UNCHANGING.issuperset(map(type, node)) else list(map(_copied, node))
    if isinstance(node, np.ndarray | set | list | collections.deque):
        return copy.copy(node)
    if dataclasses.is_dataclass(kind):
        twin = copy.copy(node)
        for name, child in values.fields_of(node).items():
            object.__setattr__(twin, name, _copied(child))
        return twin
    if jax.tree_util.all_leaves([node]):
        _UNCHANGING.add(kind)
        return node
    return jax.tree.map(_copied, node, is_leaf=lambda x: x is not node)
