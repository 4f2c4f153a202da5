"""The part of a program that decides some of its results, in a form that processes can compare.

The jaxpr becomes a graph, with calls inlined and a cycle for each loop, and the graph is listed
from those results backwards. So names, the order of equations, prints and dead code leave no mark.
"""

import dataclasses
import enum
import hashlib
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from xla_py.tracing import jaxprs, placement

# Rules of differentiation, names for people, and each host's own handle on its shared memory.
_IGNORED = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "name", "debug_info", "segment"})
_COMBINING = ("xla_py_kernel", "psum", "all_gather", "reduce_scatter", "ppermute")


@dataclasses.dataclass(frozen=True)
class Outline:
    """
    Attributes:
      digest: equal for two programs only if they compute the results alike from `inputs`.
      inputs: the positions of the arguments that matter, in an order that such programs share.
      lines: the constants and operations in words, to show where two programs part.
    """

    digest: bytes
    inputs: list[int]
    lines: list[str]


@dataclasses.dataclass(eq=False, slots=True)
class _Node:
    label: str
    operands: list["_Node"]
    kind: str = ""  # The primitive, or else "input" or "constant".
    value: Any = None


def of_state(jaxpr: jaxprs.Jaxpr, split: Mapping[int, bool], own_noise: bool) -> Outline:
    """Outlines the results at some positions. `split` says if each replica has a part of its own.

    Args:
      own_noise: replicas may draw different random bits where that cannot make their copies of a
        result differ: before a collective, or for a result that is split.
    """
    results = _graph(jaxpr)
    roots = [(results[i], own and own_noise) for i, own in split.items()]
    return _listed(roots, _COMBINING if own_noise else (), ())


def of_global_code(jaxpr: jaxprs.Jaxpr, positions: Sequence[int]) -> Outline:
    """Outlines results back to where they leave the replicas, each of which may return its own."""
    results = _graph(jaxpr)
    return _listed([(results[i], False) for i in positions], (), ("shard_map",))


def _listed(
    roots: list[tuple[_Node, bool]], combining: tuple[str, ...], ends: tuple[str, ...]
) -> Outline:
    order = [(_Node("results", []), False)]
    places: dict[tuple[_Node, bool], int] = {}
    inputs: dict[int, None] = {}
    constants: list[str] = []
    operations: list[str] = []
    digest = hashlib.blake2b(digest_size=16)
    for node, may_differ in order:  # It grows on the way.
        label = node.label
        if node.kind == "input":
            inputs[node.value] = None
        elif node.kind == "constant":
            node.label = label = label or f"the constant {shown(node.value)}"
        (constants if node.kind == "constant" else operations).append(sys.intern(label))
        may_differ = may_differ or node.kind.startswith(combining)
        operands = [(each, may_differ) for each in node.operands] if places else roots
        if node.kind in ends or (may_differ and node.kind == "random_bits"):
            operands = []
        for operand in operands:
            if operand not in places:
                places[operand] = len(order)
                order.append(operand)
        digest.update(f"{label}{[places[operand] for operand in operands]}".encode())
    return Outline(digest.digest(), list(inputs), constants + operations)


def shown(value: Any) -> str:
    """A scalar in full, and any other array as its type and a hash."""
    array = np.asarray(placement.without_keys(value))
    array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if not array.ndim:
        return str(array)
    digest = hashlib.sha256(array.tobytes()).hexdigest()[:32]
    return f"{array.dtype}{list(array.shape)} with hash {digest}"


def _graph(jaxpr: jaxprs.Jaxpr) -> list[_Node]:
    variables = enumerate(jaxprs.bare(jaxpr).invars)
    return _results(jaxpr, [_Node(f"an input {_type(v)}", [], "input", i) for i, v in variables])


def _results(jaxpr: jaxprs.Jaxpr, args: Sequence[_Node]) -> list[_Node]:
    env = jaxprs.Env(jaxpr, args, lambda value: _Node("", [], "constant", value))
    for eqn in jaxprs.bare(jaxpr).eqns:
        env.write(eqn.outvars, _apply(eqn, env.read(eqn.invars)))
    return env.read(jaxprs.bare(jaxpr).outvars)


def _apply(eqn: jaxprs.Eqn, args: list[_Node]) -> list[_Node]:
    name, params = eqn.primitive.name, eqn.params
    if (body := jaxprs.called(eqn)) is not None:
        return _results(body, args)
    if name == "optimization_barrier":
        return args
    if name == "cond":
        branches = [_results(branch, args[1:]) for branch in params["branches"]]
        return [_Node(name, [args[0], *each]) for each in zip(*branches, strict=True)]
    if name == "shard_map":
        blocks = _each("the block of", params["in_specs"], args)
        return _each("the join of", params["out_specs"], _results(params["jaxpr"], blocks), name)
    if name == "scan":
        scan = jaxprs.Scan.of(eqn)
        consts, start, xs = scan.arguments(args)
        loop = _Node(f"a scan of {scan.options}", [])
        carry = [_Node("a carry", [loop, each]) for each in start]
        rows = [_Node("a row", [loop, each]) for each in xs]
        following, ys = scan.results(_results(scan.body, consts + carry + rows))
        return _closed(carry, following) + [_Node("a stack", [loop, y]) for y in ys]
    if name == "while":
        parts = jaxprs.While.of(eqn)
        for_test, for_body, start = parts.arguments(args)
        loop = _Node("a while loop", [])
        carry = [_Node("a carry", [loop, each]) for each in start]
        loop.operands += _results(parts.test, for_test + carry)
        return _closed(carry, _results(parts.body, for_body + carry))
    operands = list(args)
    settings = _text({key: value for key, value in params.items() if key not in _IGNORED}, operands)
    node = _Node(f"{name}{settings} -> {' '.join(map(_type, eqn.outvars))}", operands, name)
    for atom, arg in zip(eqn.invars, args, strict=True):
        if name != "get" and isinstance(atom.aval, jax.ref.AbstractRef):
            arg.operands.append(node)  # Whoever reads the ref depends on this write.
    if len(eqn.outvars) == 1:
        return [node]
    return [_Node(f"result {i}", [node]) for i in range(len(eqn.outvars))]


def _each(label: str, specs: Sequence[Any], nodes: list[_Node], kind: str = "") -> list[_Node]:
    return [_Node(f"{label} {s}", [x], kind) for s, x in zip(specs, nodes, strict=True)]


def _closed(carry: list[_Node], following: list[_Node]) -> list[_Node]:
    for node, then in zip(carry, following, strict=True):
        node.operands.append(then)
    return [_Node("the last carry", [node]) for node in carry]


def _type(var: jaxprs.Atom) -> str:
    return f"{getattr(var.aval, 'dtype', '')}{list(getattr(var.aval, 'shape', ()))}"


def _text(value: Any, operands: list[_Node]) -> str:
    """A parameter without addresses, or an order that hashing decides. Bodies join `operands`."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if len(jaxprs.bare(value).constvars) > len(getattr(value, "consts", ())):
            value = jaxprs.opened(value)
        count = len(jaxprs.bare(value).invars)
        operands += _results(value, [_Node(f"parameter {i}", []) for i in range(count)])
        return "a body"
    if value is None or isinstance(value, numbers.Number | str | bytes | np.generic | np.dtype):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.ndarray):
        return shown(value)
    if isinstance(value, Mapping):
        items = (f"{key}={_text(value[key], operands)}" for key in sorted(value, key=str))
        return f"({', '.join(items)})"
    if isinstance(value, tuple | list | set | frozenset):
        texts = [_text(each, operands) for each in value]
        return f"[{', '.join(texts if isinstance(value, tuple | list) else sorted(texts))}]"
    # What is left is placement, which changes no value, or Python, which cannot be compared.
    return str(getattr(value, "__name__", ""))
