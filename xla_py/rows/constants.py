"""What a value of the graph is, where no input decides it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xla_py.rows import signatures
from xla_py.rows.graph import Node

_COPIES = signatures.VIEWS | {"broadcast_in_dim", "convert_element_type"}
_ARITHMETIC: dict[str, Any] = {
    "add": np.add,
    "eq": np.equal,
    "gt": np.greater,
    "max": np.maximum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "select_n": lambda choice, *cases: cases[int(choice)],
}


def elements(node: Node) -> np.ndarray | None:
    """Those of a constant that is not traced."""
    value = node.params["value"] if node.op == "constant" else None
    if value is None or isinstance(value, jax.core.Tracer | jax.Ref):
        return None
    return None if jnp.issubdtype(node.dtype, jax.dtypes.extended) else np.asarray(value)


def number(node: Node, depth: int = 8) -> float | None:
    """The one real number that fills it."""
    if math.prod(node.shape) == 1 and (known := elements(node)) is not None:
        return None if np.iscomplexobj(known) else float(known.item())
    if node.op == "reduce_prod" and (known := elements(node.operands[0])) is not None:
        return float(known.prod()) if not node.shape else None  # As Keras counts elements.
    if not depth or (node.op not in _COPIES and node.op not in _ARITHMETIC):
        return None
    values = []
    for x in node.operands:
        if (value := number(x, depth - 1)) is None:
            return None
        values.append(value)
    if jnp.issubdtype(node.dtype, jnp.complexfloating):
        return None
    result = values[0] if node.op in _COPIES else _ARITHMETIC[node.op](*values)
    return float(np.asarray(result).astype(node.dtype))


def counts_rows(node: Node, rows: int, stride: int) -> bool:
    """Whether each element is the number of its row, with rows that are `stride` elements apart."""
    if (known := elements(node)) is not None:
        by_row = known.reshape(-1, rows, stride if rows > 1 else 1)
        return bool((by_row == np.arange(rows)[:, None]).all())
    if node.op in signatures.VIEWS or (
        node.op == "convert_element_type" and node.dtype.itemsize > 2
    ):
        return counts_rows(node.operands[0], rows, stride)
    if node.op == "select_n":  # How JAX makes negative indices count from the end.
        test, index = node.operands[:2]
        if (known := elements(test)) is not None:
            kept = not known.any()
        else:
            kept = test.op == "lt" and test.operands[0] is index and number(test.operands[1]) == 0
        return kept and counts_rows(index, rows, stride)
    axes = [d for d in range(len(node.shape)) if node.shape[d] == rows]
    axes = [d for d in axes if rows == 1 or math.prod(node.shape[d + 1 :]) == stride]
    if node.op == "iota":
        return node.params["dimension"] in axes
    if node.op == "broadcast_in_dim":
        (x,) = node.operands
        return any(
            d in axes and x.shape[i] == rows and counts_rows(x, rows, math.prod(x.shape[i + 1 :]))
            for i, d in enumerate(node.params["broadcast_dimensions"])
        )
    return False
