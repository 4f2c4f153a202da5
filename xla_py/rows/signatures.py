"""The operations that are known to treat the entries along some axes apart, and those axes.

A signature names each axis of an operation's operands and result, as in `einsum`. An operation
that is not listed here has none, and rows cannot pass through it.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from xla_py.rows.graph import Node


class Axis(NamedTuple):
    """
    Attributes:
      use: what the operation does along it. None if each entry goes its own way, or is added up.
      offset: where the result starts in it.
      groups: if not 0, it is made of this many parts, and only those go their own ways.
    """

    name: Hashable
    use: Hashable = None
    offset: int = 0
    groups: int = 0


Axes = list[Axis]
Signature = tuple[list[Axes], Axes]

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e beside cbrt ceil change clamp clz complex conj convert_element_type cos
    cosh cospi digamma div empty eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd
    ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2
    log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow random_clone random_fold_in random_gamma random_gamma_grad
    random_seed real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    stop_gradient sub tan tanh tanpi threefry2x32 xor zeta
    carry concatenate last random_bits random_split
"""
# These leave the elements and their order as they are.
VIEWS = frozenset({
    "copy", "enter", "layout_constraint", "name", "pvary", "relayout", "reshape", "reshard",
    "sharding_constraint", "squeeze", "stage",
})  # fmt: skip
REDUCTIONS = [f"reduce_{op}" for op in ("sum", "prod", "max", "min", "and", "or", "xor")]
# The new axes of their results hold independent draws.
DRAWS = ("random_bits", "random_split", "sample")
_MATRICES = """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal xla_py_eigh xla_py_lu xla_py_plu xla_py_svd
"""
_LINEAR = frozenset({
    "add", "add_any", "broadcast_in_dim", "carry", "concatenate", "convert_element_type", "cumsum",
    "neg", "pad", "reduce_sum", "rev", "slice", "split", "stack", "stacked", "stop_gradient", "sub",
    "transpose", "turn", "unstack",
})  # fmt: skip
_WINDOWS = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
# A signature and the shapes say all that these do, or they have no effect on the values.
_IMPLIED = frozenset({
    "axes", "axis", "broadcast_dimensions", "dimension", "dimension_numbers", "dimensions",
    "factors", "feature_group_count", "indices_are_sorted", "limit_indices", "out_sharding", "own",
    "padding_config", "permutation", "reduction_dimension", "result", "shape", "sharding",
    "sizes", "slice_sizes", "start_indices", "strides", "unique_indices", "update_consts",
    "update_jaxpr", "weak_type",
})  # fmt: skip


def of(node: Node) -> Signature | None:
    rule = _RULES.get(node.op)
    return rule(node) if rule else None


def implied(node: Node) -> frozenset[str]:
    return _IMPLIED.union(_WINDOWS) if "window_dimensions" in node.params else _IMPLIED


def _plain(x: Node, uses: dict[int, Hashable] | None = None) -> Axes:
    return [Axis(d, uses.get(d) if uses else None) for d in range(len(x.shape))]


def _aligned(node: Node, uses: dict[int, Hashable] | None = None) -> Signature:
    return [_plain(x, uses) for x in node.operands], _plain(node, uses)


def _leading(node: Node, count: int) -> Signature:
    """The first `count` axes are a batch."""
    rank = max(len(x.shape) for x in (node, *node.operands))
    return _aligned(node, {d: d - count for d in range(count, rank)})


def _along(node: Node) -> Signature:
    for name in ("dimensions", "dimension", "axis", "reduction_dimension"):
        if name in node.params:
            axes = node.params[name] if name == "dimensions" else [node.params[name]]
            return _aligned(node, {d % len(node.shape): "along" for d in axes})
    raise KeyError(f"{node.op} names no axis.")


def _reduce(node: Node) -> Signature:
    axes = node.params["dimensions" if node.op == "reduce" else "axes"]
    uses: dict[int, Hashable] = dict.fromkeys(axes, "order" if "arg" in node.op else None)
    operands = [_plain(x, uses) for x in node.operands]
    return operands, [axis for axis in operands[0] if axis.name not in axes]


def _inserted(axes: Axes, position: int, use: Hashable) -> Axes:
    return [*axes[:position], Axis("new", use), *axes[position:]]


def _stack(node: Node) -> Signature:
    parts = [_plain(x) for x in node.operands]
    return parts, _inserted(parts[0], node.params.get("axis", 0), "stack")


def _unstack(node: Node) -> Signature:
    return [_inserted(_plain(node), node.params.get("axis", 0), "stack")], _plain(node)


def _slice(node: Node) -> Signature:
    starts, strides = node.params["start_indices"], node.params["strides"]
    axes = _plain(node, {d: step for d, step in enumerate(strides or ()) if step != 1})
    return [[x._replace(offset=start) for x, start in zip(axes, starts, strict=True)]], axes


def _split(node: Node) -> Signature:
    axes, d = _plain(node), node.params["axis"]
    return [
        [*axes[:d], Axis(d, offset=sum(node.params["sizes"][: node.index])), *axes[d + 1 :]]
    ], axes


def _dynamic(node: Node) -> Signature:
    whole = node.operands[0].shape
    part = node.shape if node.op == "dynamic_slice" else node.operands[1].shape
    return _aligned(node, {d: "part" for d in range(len(whole)) if whole[d] != part[d]})


def _pad(node: Node) -> Signature:
    return _aligned(node, {d: x for d, x in enumerate(node.params["padding_config"]) if any(x)})


def _window(node: Node) -> Signature:
    each = zip(*(node.params[name] for name in _WINDOWS if name in node.params), strict=True)
    return _aligned(node, {d: x for d, x in enumerate(each) if set(x) != {1, (0, 0)}})


def _convolution(node: Node) -> Signature:
    groups, whole = node.params["feature_group_count"], node.params["batch_group_count"] == 1
    rows = Axis("rows", None if whole else "groups")
    inputs, outputs = Axis("inputs"), Axis("outputs", rows.use)
    features = inputs
    if groups > 1 or "grouped" in node.params:
        features = outputs = Axis("outputs", rows.use, groups=groups)
        inputs = Axis("inputs", "groups")
    space = [Axis(d, ("space", d)) for d in range(len(node.shape) - 2)]
    roles = [rows, features], [outputs, inputs], [rows, outputs]
    image, kernel, result = (
        [(role + space)[order.index(d)] for d in range(len(order))]
        for role, order in zip(roles, node.params["dimension_numbers"], strict=True)
    )
    return [image, kernel], result


def indexing(node: Node) -> tuple[Any, ...]:
    """A gather's or a scatter's dimension numbers, and how many operands precede its indices."""
    return *(
        list(map(int, x)) for x in node.params["dimension_numbers"]
    ), 1 if node.op == "gather" else 2


def _indexed(node: Node) -> Signature:
    """`params["own"]` pairs an axis of the operand with one of the indices that it follows."""
    window, dropped, indexed, batch, index_batch, first = indexing(node)
    operand, picked = node.operands[0], node if node.op == "gather" else node.operands[1]
    paired = dict(zip(batch, index_batch, strict=True)) | node.params.get("own", {})
    kept = [d for d in range(len(operand.shape)) if d not in (*dropped, *batch)]
    sizes = {d: picked.shape[w] for d, w in zip(kept, window, strict=True)}

    def axis(d: int) -> Axis:
        if d in paired:
            return Axis(("index", paired[d]))
        if d in indexed:
            return Axis(d, ("indexed", indexed.index(d)))
        return Axis(d, None if sizes.get(d, 1) == operand.shape[d] else "head")

    axes = [axis(d) for d in range(len(operand.shape))]
    places = [Axis(("index", d)) for d in range(len(picked.shape) - len(window))]
    inside, outside = iter(kept), iter(places)
    picks = [axes[next(inside)] if d in window else next(outside) for d in range(len(picked.shape))]
    indices = [[*places, Axis("vector")] for _ in node.operands[first:]]
    return ([axes, *indices], picks) if node.op == "gather" else ([axes, picks, *indices], axes)


def _sample(node: Node) -> Signature:
    """The parameters of the distribution broadcast against the result, as in NumPy."""
    axes = _plain(node)
    return [axes[len(axes) - len(x.shape) :] for x in node.operands], axes


def _each(names: Any, rule: Callable[[Node], Signature]) -> dict[str, Callable[[Node], Signature]]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


_RULES: dict[str, Callable[[Node], Signature]] = {
    **_each(_ELEMENTWISE, _aligned),
    **_each([*REDUCTIONS, "reduce", "argmax", "argmin"], _reduce),
    **_each("approx_top_k cumlogsumexp cummax cummin cumprod cumsum rev sort top_k", _along),
    **_each("dynamic_slice dynamic_update_slice", _dynamic),
    **_each("gather scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", _indexed),
    **_each("reduce_window reduce_window_max reduce_window_min reduce_window_sum", _window),
    **_each("select_and_gather_add select_and_scatter_add", _window),
    **_each("stack stacked", _stack),
    **_each("unstack turn", _unstack),
    **_each(_MATRICES, lambda n: _leading(n, len(n.operands[0].shape) - 2)),
    **_each(
        "bitcast_convert_type random_unwrap random_wrap",
        lambda n: _leading(n, min(len(n.shape), len(n.operands[0].shape))),
    ),
    "broadcast_in_dim": lambda n: ([list(map(Axis, n.params["broadcast_dimensions"]))], _plain(n)),
    "conv_general_dilated": _convolution,
    "dot_general": lambda n: (
        [list(map(Axis, names)) for names in n.params["factors"]],
        list(map(Axis, n.params["result"])),
    ),
    "fft": lambda n: _leading(n, len(n.shape) - len(n.params["fft_lengths"])),
    "iota": _along,
    "lu_pivots_to_permutation": lambda n: _leading(n, len(n.shape) - 1),
    "pad": _pad,
    "sample": _sample,
    "slice": _slice,
    "split": _split,
    "transpose": lambda n: ([_plain(n.operands[0])], list(map(Axis, n.params["permutation"]))),
}


def linear(node: Node) -> list[set[int]]:
    """Each set of operands in which the operation is linear, while the others stay fixed."""
    every = set(range(len(node.operands)))
    match node.op:
        case "mul" | "dot_general" | "conv_general_dilated":
            return [{i} for i in every]
        case "div" | "gather" | "dynamic_slice" | "last":
            return [{0}]
        case "scatter-add" | "dynamic_update_slice":
            return [{0, 1}]
        case "select_n":
            return [every - {0}]
        case "beside":
            return [{i for i, x in enumerate(node.operands) if x.op != "somewhere"}]
    return [every] if node.op in _LINEAR else []
