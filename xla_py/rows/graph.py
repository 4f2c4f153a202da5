"""A jaxpr as one graph of values, with its calls, branches, loops and custom derivatives opened.

A loop is a cycle. Its values are "enter" (a constant), "turn" (a slice of a scanned array) and
"carry" within it, and "stacked" and "last" after it.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.interpreters import partial_eval

from xla_py.tracing import jaxprs

# Under `jax.named_scope(ALL_ROWS)`, an all_gather fetches the other rows and the rest pools them.
ALL_ROWS = "over_all_rows"
_JAX = os.path.dirname(jax.__file__) + os.sep
_CALLS = {
    "custom_vmap_call": "call",
    "composite": "jaxpr",
    "call": "call_jaxpr",
    "xla_metadata_call": "jaxpr",
}
# These repeat a draw until all elements are accepted, which leaves the elements independent.
_SAMPLERS = ("_poisson", "_gamma")
_serials = itertools.count()


@dataclasses.dataclass(eq=False)
class Node:
    """One value.

    Attributes:
      index: which result of its operation it is.
      source: the traceback of the model's line that made it.
      keyed: whether it depends on the random key that each row has for itself.
      serial: orders values by when they, or what they are a view of, were made.
    """

    op: str
    operands: list["Node"]
    shape: tuple[int, ...]
    dtype: Any
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    index: int = 0
    source: Any = None
    keyed: bool = False
    serial: int = dataclasses.field(default_factory=_serials.__next__)

    def __post_init__(self) -> None:
        self.keyed = self.keyed or any(x.keyed for x in self.operands)

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


def build(jaxpr: jaxprs.Jaxpr, key: int) -> tuple[list[Node], list[Node]]:
    """The results, and the writes to refs. Argument `key` is the row's random key."""
    inputs = [
        Node("input", [], var.aval.shape, var.aval.dtype, index=i, keyed=i == key)
        for i, var in enumerate(jaxprs.bare(jaxpr).invars)
    ]
    builder = _Builder([], [])
    return builder.open(jaxpr, inputs), builder.writes


def _is_jaxs(function: Any) -> bool:
    return str(function.debug_info.func_filename).startswith(_JAX)


@dataclasses.dataclass
class _Builder:
    writes: list[Node]
    opened: list[jaxprs.Env[Node]]  # The first is the model's own.
    depth: int = 0  # Of loops.
    source: Any = None  # Set within JAX's own functions, whose traces are older than this call.
    derivatives: bool = True

    def open(self, jaxpr: jaxprs.Jaxpr, args: Sequence[Node]) -> list[Node]:
        env = jaxprs.Env(jaxpr, args, self._constant)
        self.opened.append(env)
        for eqn in jaxprs.bare(jaxpr).eqns:
            env.write(eqn.outvars, self._equation(eqn, env.read(eqn.invars)))
        return env.read(jaxprs.bare(jaxpr).outvars)

    def _constant(self, value: Any) -> Node:
        # A custom rule is traced late, and can refer to a value of the model's finished trace.
        if isinstance(value, partial_eval.DynamicJaxprTracer) and not self.derivatives:
            model = self.opened[0]
            if jaxprs.is_literal(value.val) or value.val in model:
                return model.read([value.val])[0]
        kind = jax.typeof(value)
        return Node("constant", [], kind.shape, kind.dtype, {"value": value})

    def _equation(self, eqn: jaxprs.Eqn, args: list[Node]) -> list[Node]:
        name, params = eqn.primitive.name, eqn.params
        source = self.source or eqn.source_info.traceback

        def results(op: str, operands: list[Node], params: dict[str, Any]) -> list[Node]:
            kinds = [var.aval for var in eqn.outvars]
            return [
                Node(
                    op,
                    operands,
                    getattr(x, "shape", ()),
                    getattr(x, "dtype", None),
                    params,
                    i,
                    source,
                )
                for i, x in enumerate(kinds)
            ]

        scopes = [scope.name for scope in eqn.source_info.name_stack.stack]
        if ALL_ROWS in scopes:
            if name == "all_gather":
                return results("pooled", [_somewhere(args[0], source)], {})
            pooled = [x for x in args if x.op == "pooled"]
            if len(pooled) == 1 and name in ("broadcast_in_dim", "convert_element_type"):
                return pooled  # JAX leaves these out for some lengths.
            if pooled:
                return results("pooled", pooled, {"name": name, "axes": params.get("axes")})
        match name:
            case "scan":
                return self._scan(jaxprs.Scan.of(eqn), args, source)
            case "while":
                return self._while(jaxprs.While.of(eqn), args, source)
            case "cond":
                each = zip(*(self.open(x, args[1:]) for x in params["branches"]), strict=True)
                return [_like(x[0], "select_n", [args[0], *x], source) for x in each]
            case "custom_linear_solve":
                return self.open(*jaxprs.solver(eqn, args))
            case "call_hi_primitive":
                expand = functools.partial(eqn.primitive.to_lojax, **params)
                steps = jax.make_jaxpr(expand)(*(jaxprs.shape_of(x.aval) for x in eqn.invars))
                nodes = dataclasses.replace(self, source=source).open(steps, args)
                own = type(params["_prim"]).__module__.startswith("jax._src.numpy")
                return nodes if own else self._with_derivative(eqn, args, nodes, source)
            case "dot_general" | "transpose":
                (node,) = results(name, args, params)
                return [_product(node, in_einsum=bool(scopes) and "," in scopes[-1])]
            case "reshape" if order := params["dimensions"]:
                (x,) = args
                shape, moved = tuple(x.shape[d] for d in order), {"permutation": order}
                return results(
                    name, [Node("transpose", args, shape, x.dtype, moved, source=source)], {}
                )
            case "tile":
                (x,) = args
                shape = tuple(n for pair in zip(params["reps"], x.shape, strict=True) for n in pair)
                kept = {"broadcast_dimensions": range(1, len(shape), 2)}
                copies = Node("broadcast_in_dim", args, shape, x.dtype, kept, source=source)
                return results("reshape", [copies], {})
            case "optimization_barrier" | "device_put":
                return args
            case "swap" | "addupdate":
                self.writes.append(Node(name, args, (), None, params, source=source))
        body = params[_CALLS[name]] if name in _CALLS else jaxprs.called(eqn)
        if body is None:
            nodes = results(name, _split_indices(name, args), params)
            if name in ("squeeze", "reduce_sum", "convert_element_type"):
                nodes[0].serial = args[0].serial
            return nodes
        own = _is_jaxs(jaxprs.bare(body))
        if own and params.get("name") in _SAMPLERS:
            return results("sample", args, {"name": params["name"]})
        nodes = (dataclasses.replace(self, source=source) if own else self).open(body, args)
        if name not in ("custom_jvp_call", "custom_vjp_call"):
            return nodes
        if name == "custom_jvp_call" and own and _is_jaxs(params["jvp_jaxpr_fun"]):
            return nodes
        return self._with_derivative(eqn, args, nodes, source)

    def _scan(self, scan: jaxprs.Scan, args: list[Node], source: Any) -> list[Node]:
        inner = dataclasses.replace(self, depth=self.depth + 1)
        loop = {"depth": inner.depth, "reverse": scan.options["reverse"]}
        consts, carry, xs = scan.arguments(args)
        carry = inner._marked("carry", carry, source)
        turns = [Node("turn", [x], x.shape[1:], x.dtype, loop, source=source) for x in xs]
        body = inner.open(scan.body, inner._marked("enter", consts, source) + carry + turns)
        new, ys = scan.results(body)
        _close(carry, new)
        length = scan.options["length"]
        return [
            *(_like(x, "last", [x], source, length=length) for x in carry),
            *(Node("stacked", [y], (length, *y.shape), y.dtype, loop, source=source) for y in ys),
        ]

    def _while(self, loop: jaxprs.While, args: list[Node], source: Any) -> list[Node]:
        inner = dataclasses.replace(self, depth=self.depth + 1)
        for_test, for_body, carry = loop.arguments(args)
        carry = inner._marked("carry", carry, source)
        _close(carry, inner.open(loop.body, inner._marked("enter", for_body, source) + carry))
        (test,) = inner.open(loop.test, inner._marked("enter", for_test, source) + carry)
        return [_like(x, "last", [x, test], source) for x in carry]

    def _marked(self, op: str, nodes: list[Node], source: Any) -> list[Node]:
        return [_like(x, op, [x], source, depth=self.depth) for x in nodes]

    def _with_derivative(
        self, eqn: jaxprs.Eqn, args: list[Node], results: list[Node], source: Any
    ) -> list[Node]:
        """Makes the results depend on the custom rule, which can mix rows by itself."""
        if not self.derivatives:
            return results
        forward = eqn.primitive.name == "custom_jvp_call"
        ins = [i for i in _inexact(args) if i >= eqn.params.get("num_consts", 0)]
        outs = _inexact(results)

        def rule(values: list[Any], changes: list[Any]) -> list[Any]:
            def call(varied: list[Any]) -> list[Any]:
                given = dict(zip(ins, varied, strict=True))
                ys = jaxprs.bind(eqn, [given.get(i, x) for i, x in enumerate(values)])
                return [ys[i] for i in outs]

            varied = [values[i] for i in ins]
            if forward:
                return jax.jvp(call, [varied], [changes])[1]
            return jax.vjp(call, varied)[1](changes)[0]

        kinds = [x.aval for x in eqn.invars]
        changed = [kinds[i] for i in ins] if forward else [eqn.outvars[i].aval for i in outs]
        try:
            jaxpr = jax.make_jaxpr(rule)(*jax.tree.map(jaxprs.shape_of, (kinds, changed)))
        except Exception:  # It has no derivative, and says so if one is asked for.
            return results
        seeds = [args[i] for i in ins] if forward else [results[i] for i in outs]
        changes = [_like(x, "change", [x], source) for x in seeds]
        found = dataclasses.replace(self, derivatives=False).open(jaxpr, args + changes)
        if forward:
            tangents = dict(zip(outs, found, strict=True))
            return [
                _like(y, "beside", [y, tangents[i]], source) if i in tangents else y
                for i, y in enumerate(results)
            ]
        pairs = [
            _somewhere(_like(args[i], "receives", [args[i], back], source), source)
            for i, back in zip(ins, found, strict=True)
        ]
        return [_like(y, "beside", [y, *pairs], source) for y in results]


def _like(model: Node, op: str, operands: list[Node], source: Any, **params: Any) -> Node:
    return Node(op, operands, model.shape, model.dtype, params, source=source)


def _somewhere(x: Node, source: Any) -> Node:
    """Stands for `x` where its rows may lie along any axis."""
    return Node("somewhere", [x], (), None, source=source)


def _close(carry: list[Node], new: list[Node]) -> None:
    for node, value in zip(carry, new, strict=True):
        node.operands.append(value)


def _inexact(nodes: list[Node]) -> list[int]:
    return [i for i, x in enumerate(nodes) if jnp.issubdtype(x.dtype, jnp.inexact)]


def _split_indices(name: str, args: list[Node]) -> list[Node]:
    """Gives a gather or a scatter the index for each axis as an operand of its own, at the end."""
    if name != "gather" and name.partition("-")[0] != "scatter":
        return args
    operand, indices, *updates = args
    rank = len(indices.shape)
    joined = indices.op == "concatenate" and indices.params["dimension"] == rank - 1
    if joined and len(indices.operands) == indices.shape[-1]:
        return [operand, *updates, *indices.operands]
    return [operand, *updates, indices]


def _product(node: Node, in_einsum: bool) -> Node:
    """A `dot_general` with names for its axes.

    The steps of one `einsum` become one node, since their order depends on the lengths.
    """

    def is_step(x: Node) -> bool:
        return in_einsum and x.op == "dot_general" and x.source is node.source

    if node.op == "transpose":
        if not is_step(step := node.operands[0]):
            return node
        result = [step.params["result"][d] for d in node.params["permutation"]]
        return dataclasses.replace(step, shape=node.shape, params=step.params | {"result": result})
    summed, shared = node.params["dimension_numbers"]
    left, right = ([object() for _ in x.shape] for x in node.operands)
    for i, j in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
        right[j] = left[i]
    result = [left[i] for i in shared[0]]
    result += [x for x in left if x not in right] + [x for x in right if x not in left]
    factors = []
    for x, names in zip(node.operands, (left, right), strict=True):
        if is_step(x):
            new = dict(zip(x.params["result"], names, strict=True))
            for y, old in zip(x.operands, x.params["factors"], strict=True):
                factors.append((y, [new.get(name, name) for name in old]))
        else:
            factors.append((x, names))
    if in_einsum:
        factors.sort(key=lambda factor: factor[0].serial)
    params = {"factors": [names for _, names in factors], "result": result}
    return dataclasses.replace(node, operands=[x for x, _ in factors], params=params)
