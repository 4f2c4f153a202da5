"""The state that an input library keeps of its own position, as text. Nothing is pickled."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_PROTOCOLS = {"get_state": "set_state", "state_dict": "load_state_dict", "getstate": "setstate"}


def exists(source: Any) -> bool:
    return _methods(source) is not None


def get(source: Any) -> str | None:
    """None if there is no state, or if it holds objects that cannot be stored."""
    if methods := _methods(source):
        try:
            return json.dumps(_encode(methods[0]()))
        except (TypeError, NotImplementedError):
            pass
    return None


def put(source: Any, text: str) -> None:
    if methods := _methods(source):
        methods[1](_decode(json.loads(text)))


def _methods(source: Any) -> tuple[Any, Any] | None:
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    for getter, setter in _PROTOCOLS.items():
        if hasattr(source, getter) and hasattr(source, setter):
            return getattr(source, getter), getattr(source, setter)
    return None


def _encode(node: Any) -> Any:
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biufU":
        kind = "array" if isinstance(node, np.ndarray) else "scalar"
        return [kind, [node.ravel().tolist(), node.dtype.str, node.shape]]
    if hasattr(node, "__dlpack__") and not isinstance(node, np.ndarray):
        library = getattr(node, "__array_namespace__", lambda: sys.modules[type(node).__module__])()
        return ["tensor", [library.__name__, _encode(np.asarray(node))]]
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, bytes):
        return ["bytes", node.decode("latin-1")]
    if isinstance(node, Mapping):
        return ["dict", [[_encode(key), _encode(value)] for key, value in node.items()]]
    if type(node) in (list, tuple):
        return [type(node).__name__, [_encode(child) for child in node]]
    raise TypeError(f"Cannot store a {type(node).__name__}.")


def _decode(data: Any) -> Any:
    match data:
        case ["array" | "scalar" as kind, [values, dtype, shape]]:
            array = np.array(values, dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case ["tensor", [library, array]]:
            return sys.modules[library].asarray(_decode(array))
        case ["bytes", text]:
            return text.encode("latin-1")
        case ["dict", pairs]:
            return {_decode(key): _decode(value) for key, value in pairs}
        case [kind, children]:
            return (list if kind == "list" else tuple)(map(_decode, children))
    return data
