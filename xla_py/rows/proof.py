"""Proves that a function gives a batch what it gives each of its rows as a batch of one.

Both calls are traced. Starting from the results, each value of the whole call is matched with one
of the single call, and so are their operands, back to the inputs. A match says where the rows lie,
and needs the same operation, on the same shapes apart from the rows, with a signature that lets
the rows through. Axes of length 1 do not count, since JAX drops and adds them freely.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from xla_py.rows import constants, graph, signatures
from xla_py.rows.graph import Node
from xla_py.rows.signatures import Axis, Signature
from xla_py.tracing import jaxprs

# A place is the number of elements from one row to the next, or minus the depth of a loop that
# takes one row at each turn, or one of these:
_SHARED = None  # The value is the same for every row.
_SUM = 0  # It is the sum of the single calls' values.
_ONE = Fraction(1)
# These do nothing if they leave a row's shape as it is.
_RESHAPING = frozenset([
    *signatures.REDUCTIONS, "broadcast_in_dim", "concatenate", "convert_element_type", "slice",
    "split", "transpose",
])  # fmt: skip
_NAMES = {
    **dict.fromkeys(["stacked", "turn", "carry", "last"], "a loop"),
    **dict.fromkeys(["beside", "change", "receives"], "a custom derivative"),
    **dict.fromkeys(["pooled", "somewhere"], "the axes of a statistic or a custom derivative"),
}


class Unproved(Exception):
    """Names the operation at which the two calls part, and the user's line."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __str__(self) -> str:
        line = f" at {jaxprs.line_of(self.node.source)}" if self.node.source else ""
        return _NAMES.get(self.node.op, self.node.op) + line


class _Goal(NamedTuple):
    """`whole`, with its rows at `place`, is `scale` times `single`. `user` reads it."""

    whole: Node
    single: Node
    place: int | None
    user: Node
    scale: Fraction = _ONE


class _Rows(NamedTuple):
    """Where they lie in an operation: along the axis `name`, within `outer` and around `inner`."""

    name: Hashable
    outer: int
    inner: int


def prove(whole: jaxprs.Jaxpr, single: jaxprs.Jaxpr, rows: int, results: int) -> None:
    """Raises Unproved unless `whole`, on 2 or more `rows`, does what `single` does to each row.

    The first argument is a random key. The single calls get different ones, so what is drawn from
    it may differ. Each other argument has the rows along its first axis, or is the same in both.

    Each of the first `results` results must have the rows along its first axis, or be the mean of
    the single calls'. The others must be the same in both.
    """
    (ours, writes), (theirs, other_writes) = graph.build(whole, 0), graph.build(single, 0)
    goals = []
    if len(ours) != len(theirs) or len(writes) != len(other_writes):
        raise Unproved(Node("the number of its results", [], (), None))
    for i, (a, b) in enumerate(zip(ours + writes, theirs + other_writes, strict=True)):
        if a.shape == b.shape:
            mean = _Goal(a, b, _SUM, a, _ONE / rows)
            goals.append(mean if i < results else _Goal(a, b, _SHARED, a))
        elif i < results and a.shape[:1] == (rows,) and a.shape[1:] == b.shape[1:]:
            goals.append(_Goal(a, b, math.prod(a.shape[1:]), a))
        else:
            raise Unproved(a)
    _Prover(rows).run(goals[::-1])


class _Prover:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        # What is proved, or is assumed while its operands are. That closes the cycle of a loop.
        self._seen: dict[tuple[Node, Node, int | None], Fraction] = {}

    def run(self, goals: list[_Goal], later: list[_Goal] | None = None) -> None:
        """With `later`, this is an attempt, and leaves there what would start unrelated ones."""
        while goals:
            goal = goals.pop()
            if later is not None and goal.whole.op == "somewhere":
                later.append(goal)
            elif goal[:3] not in self._seen:
                self._seen[goal[:3]] = goal.scale
                goals += reversed(self._step(goal))
            elif self._seen[goal[:3]] != goal.scale and constants.number(goal.whole) != 0:
                if goal.whole.op == "carry":
                    raise Unproved(goal.whole)
                goals += reversed(self._step(goal))

    def _either(self, node: Node, options: Iterator[list[_Goal]]) -> list[_Goal]:
        """Proves the first list of goals that holds, and returns what is left of it."""
        failure = Unproved(node)
        known = len(self._seen)
        for goals in options:
            later: list[_Goal] = []
            try:
                self.run(goals[::-1], later)
            except Unproved as error:
                failure = error if error.node.source else failure
                while len(self._seen) > known:
                    self._seen.popitem()
            else:
                return later
        raise failure

    def _step(self, goal: _Goal) -> list[_Goal]:
        """The goals from which this one follows."""
        a, b, place, user, scale = goal
        if shown := _shown(a):
            entering = a.op == "enter" and place == -a.params["depth"]
            return [_Goal(shown, b, _SHARED if entering else place, user, scale)]
        b = _bare(b)
        goal = goal._replace(single=b)
        if 0 in a.shape:
            return []
        if place == _SUM or scale != 1:
            return self._scaled(goal)
        if a.op in ("constant", "input"):
            self._check_leaf(goal)
            return []
        if a.op in ("somewhere", "receives", "pooled"):
            return self._marker(goal)
        return self._operands(goal, self._find_rows(a, place))

    def _check_leaf(self, goal: _Goal) -> None:
        a, b, place, user, _ = goal
        rows = self._rows if place and place > 0 else 1
        equal = a.op == b.op and a.dtype == b.dtype and _size(a) == rows * _size(b)
        if equal and a.op == "input":
            equal = a.index == b.index and (rows == 1 or place == _size(b))
        elif equal and a.params["value"] is not b.params["value"]:
            x, y = constants.elements(a), constants.elements(b)
            inner = place if place and place > 0 else 1
            equal = x is not None and y is not None
            if x is not None and y is not None:
                each = np.broadcast_to(y.reshape(-1, 1, inner), (y.size // inner, rows, inner))
                equal = x.tobytes() == each.tobytes()
        if not equal:
            raise Unproved(user)

    def _marker(self, goal: _Goal) -> list[_Goal]:
        a, b, place, _, _ = goal
        if a.op != b.op or a.params != b.params or len(a.operands) != len(b.operands):
            raise Unproved(a)
        pairs = [_Goal(x, y, place, a) for x, y in zip(a.operands, b.operands, strict=True)]
        if a.op == "pooled" and place is not _SHARED:
            raise Unproved(a)
        if a.op == "receives" and place is _SHARED:
            # The gradient of a weight is a sum over the rows.
            value, gradient = pairs
            return [value, *self._either(a, iter([[gradient], [gradient._replace(place=_SUM)]]))]
        if a.op != "somewhere" or place is not _SHARED:
            return pairs
        x, y = pairs[0][:2]
        if _size(x) == _size(y):
            return pairs
        options = [
            [_Goal(x, y, inner * math.prod(x.shape[d + 1 :]), a)]
            for d, size in enumerate(x.shape)
            if _long((*x.shape[:d], size // self._rows, *x.shape[d + 1 :])) == _long(y.shape)
            for inner in self._inner_sizes(size)
        ]
        return options[0] if len(options) == 1 else self._either(a, iter(options))

    def _inner_sizes(self, size: int) -> list[int]:
        rest = 0 if size % self._rows else size // self._rows
        small = [n for n in range(1, math.isqrt(rest) + 1) if rest % n == 0]
        return sorted({*small, *(rest // n for n in small)}, reverse=True)

    def _find_rows(self, node: Node, place: int | None) -> _Rows | None:
        if place is _SHARED or place <= 0:
            return None
        signature = signatures.of(node)
        for d, axis in enumerate(signature[1] if signature else ()):
            inner, extra = divmod(place, math.prod(node.shape[d + 1 :]))
            if not extra and node.shape[d] % (inner * self._rows) == 0:
                return _Rows(axis.name, node.shape[d] // (inner * self._rows), inner)
        raise Unproved(node)

    def _operands(self, goal: _Goal, rows: _Rows | None) -> list[_Goal]:
        """Checks that the operations are alike, and pairs their operands."""
        a, b, place, _, _ = goal
        loop = place if place and place < 0 else _SHARED
        if (
            rows
            and a.op == "stacked"
            and rows == ("new", 1, 1)
            and b.op == a.op
            and b.shape[0] == 1
        ):
            return [_Goal(a.operands[0], b.operands[0], -a.params["depth"], a)]
        if a.op in ("turn", "carry") and loop == -a.params["depth"]:
            if a.op == "carry" or b.op != a.op:
                raise Unproved(a)
            return [_Goal(a.operands[0], b.operands[0], _size(a), a)]
        if rows and a.op == b.op and a.op.partition("-")[0] in ("gather", "scatter"):
            a, b, rows = self._own_rows(a, b, rows)
        if a.params.get("feature_group_count", 1) > 1:  # With a group for each row, `b` has one.
            b = dataclasses.replace(b, params=b.params | {"grouped": True})
        if (signature := signatures.of(a)) is None:
            if loop is not _SHARED or not _alike(a, b, frozenset()):
                raise Unproved(a)
            if [x.shape for x in (a, *a.operands)] != [x.shape for x in (b, *b.operands)]:
                raise Unproved(a)
            return [_Goal(x, y, _SHARED, a) for x, y in zip(a.operands, b.operands, strict=True)]
        form, places = self._form(a, signature, rows)
        places = [loop if each is _SHARED else each for each in places]
        if _is_idle(a, form):
            return [_Goal(a.operands[0], b, places[0], a)]
        if a.op == b.op == "dot_general":
            b = next((each for each in _orders(b) if _single_form(each) == form), b)
        # Each row would draw the same numbers from a key that is not its own.
        same_draws = a.op in signatures.DRAWS and rows and not places[0] and not a.keyed
        if same_draws or not _alike(a, b, signatures.implied(a)) or form != _single_form(b):
            raise Unproved(a)
        pairs = [_Goal(x, y, p, a) for x, y, p in zip(a.operands, b.operands, places, strict=True)]
        if a.op.startswith("dynamic_"):  # An axis that is taken whole ignores its index.
            uses = [True] * (len(pairs) - len(a.shape)) + [axis.use for axis in signature[1]]
            pairs = [pair for pair, used in zip(pairs, uses, strict=True) if used]
        return pairs

    def _form(
        self, node: Node, signature: Signature, rows: _Rows | None
    ) -> tuple[list[Any], list[int | None]]:
        """The signature with one row's shapes, and the places of the rows in the operands."""
        described, places = [], []
        for x, axes in zip((*node.operands, node), (*signature[0], signature[1]), strict=True):
            sized, place = list(zip(axes, x.shape, strict=True)), _SHARED
            for d, (axis, size) in enumerate(sized if rows else ()):
                if not rows or axis.name != rows.name or (size == 1 and axis.use is None):
                    continue
                count = self._rows
                inner = size // (rows.outer * count) if axis.groups else rows.inner
                apart = axis.use is None and axis.groups % (rows.outer * count) == 0
                if not apart or size % (count * inner) or axis.offset % (count * inner):
                    raise Unproved(node)
                place = inner * math.prod(x.shape[d + 1 :])
                groups = axis.groups // count
                sized[d] = Axis(axis.name, None, axis.offset // count, groups), size // count
            described.append(sized)
            places.append(place)
        return _renamed(described), places[:-1]

    def _own_rows(self, a: Node, b: Node, rows: _Rows) -> tuple[Node, Node, _Rows]:
        """Reads `x[arange(len(x)), i]` as what it is: each row indexes its own part of `x`."""
        _, dropped, indexed, _, _, first = signatures.indexing(a)
        if not len(a.operands) == len(b.operands) == first + len(indexed):
            return a, b, rows
        for k, axis in enumerate(indexed, first):
            x, y = a.operands[k], b.operands[k]
            if axis not in dropped or a.operands[0].shape[axis] != self._rows:
                continue
            for d in range(len(x.shape) - 1):
                if (
                    rows.name in (axis, ("index", d))
                    and x.shape[d] == self._rows
                    and constants.counts_rows(x, self._rows, math.prod(x.shape[d + 1 :]))
                    and constants.counts_rows(y, 1, 1)
                ):
                    a, b = (
                        dataclasses.replace(
                            node,
                            operands=node.operands[:k] + node.operands[k + 1 :],
                            params=node.params | {"own": {axis: d}},
                        )
                        for node in (a, b)
                    )
                    return a, b, rows._replace(name=("index", d))
        return a, b, rows

    def _scaled(self, goal: _Goal) -> list[_Goal]:
        """A sum over the rows, or a multiple. Either passes only through linear operations."""
        a, b, place, user, scale = goal
        total = scale * self._rows if place == _SUM else scale
        if (x := constants.number(a)) is not None and (y := constants.number(b)) is not None:
            if not math.isclose(x, y * total, rel_tol=1e-6):
                raise Unproved(user)
            return []
        if factor := _factor(b):
            return [_Goal(a, factor[0], place, user, scale * factor[1])]
        if factor := _factor(a):
            return [_Goal(factor[0], b, place, user, scale / factor[1])]
        if place != _SUM and math.isclose(scale, 1, rel_tol=1e-6):
            return self._step(goal._replace(scale=_ONE))
        if place == _SUM and a.source:  # A multiple that does not cancel is the fault of its sum.
            goal = goal._replace(user=a)
        options = self._linear(goal)
        if a.op in ("add", "add_any") and (terms := next(options, None)):
            return terms  # There is no choice to make, and a long sum would nest the attempts.
        if place == _SUM and math.isclose(total, 1, rel_tol=1e-6):
            options = itertools.chain([[_Goal(a, b, _SHARED, user)]], options)
        return self._either(goal.user, options)

    def _linear(self, goal: _Goal) -> Iterator[list[_Goal]]:
        """The ways to pass a sum or a multiple on to the operands."""
        a, _, place, user, scale = goal
        rounds = a.op in ("div", "convert_element_type") or a.dtype == bool
        if not signatures.linear(a) or (rounds and not jnp.issubdtype(a.dtype, jnp.inexact)):
            return
        for rows in [self._find_rows(a, place), *(self._summed(a) if place == _SUM else ())]:
            try:
                pairs = self._operands(goal, rows)
            except Unproved:
                continue
            scaled = [x._replace(user=user, scale=scale) for x in pairs]
            if place == _SUM:  # A sum is passed on, or is made here. A scatter does both.
                passed = int(a.op == "scatter-add") if rows else len(pairs)
                scaled[:passed] = [x._replace(place=_SUM) for x in scaled[:passed]]
            for chosen in signatures.linear(a):
                fixed = [x for i, x in enumerate(pairs) if i not in chosen]
                yield fixed + [x for i, x in enumerate(scaled) if i in chosen]

    def _summed(self, node: Node) -> Iterator[_Rows]:
        """The places at which the rows could be what it adds up."""
        if node.op not in ("reduce_sum", "dot_general", "conv_general_dilated", "scatter-add"):
            return
        operands, result = signatures.of(node) or ([], [])
        sizes = {
            axis.name: size
            for x, axes in zip(node.operands, operands, strict=True)
            for axis, size in zip(axes, x.shape, strict=True)
        }
        for name in (name for name in sizes if name not in [axis.name for axis in result]):
            for inner in self._inner_sizes(sizes[name]):
                yield _Rows(name, sizes[name] // (inner * self._rows), inner)


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _renamed(described: list[list[tuple[Axis, int]]]) -> list[Any]:
    """Leaves out the idle axes of length 1, and numbers the others' names."""
    numbers: dict[Hashable, int] = {}
    return [
        [
            (numbers.setdefault(axis.name, len(numbers)), axis.use, axis.offset, axis.groups, size)
            for axis, size in sized
            if size != 1 or axis.use is not None
        ]
        for sized in described
    ]


def _single_form(node: Node) -> list[Any] | None:
    if (signature := signatures.of(node)) is None:
        return None
    each = zip((*node.operands, node), (*signature[0], signature[1]), strict=True)
    return _renamed([list(zip(axes, x.shape, strict=True)) for x, axes in each])


def _orders(product: Node) -> Iterator[Node]:
    """The product with its factors in each order, starting with the one that it has."""
    factors = list(zip(product.operands, product.params["factors"], strict=True))
    for order in itertools.islice(itertools.permutations(factors), 120):
        operands, names = zip(*order, strict=True)
        params = product.params | {"factors": names}
        yield dataclasses.replace(product, operands=list(operands), params=params)


def _is_idle(node: Node, form: list[Any] | None) -> bool:
    if node.op not in _RESHAPING or form is None or len(form) != 2:
        return False
    return form[0] == form[1] and node.dtype == node.operands[0].dtype


def _shown(node: Node) -> Node | None:
    """The operand whose elements it has, in the same order, if that is so for any length."""
    if node.op == "select_n" and (choice := constants.number(node.operands[0])) is not None:
        return node.operands[1 + int(choice)] if 0 <= choice < len(node.operands) - 1 else None
    return node.operands[0] if node.op in signatures.VIEWS else None


def _bare(node: Node) -> Node:
    """The value of the single call that this one only shows in another shape."""
    while True:
        idle = node.op in _RESHAPING and _is_idle(node, _single_form(node))
        if (shown := node.operands[0] if idle else _shown(node)) is None:
            return node
        node = shown


def _alike(a: Node, b: Node, implied: frozenset[str]) -> bool:
    def same(x: Any, y: Any) -> bool:
        # Two traces of one function are different objects that print alike.
        return x is y or (x == y) is True or str(x) == str(y)

    if (a.op, a.index, a.dtype, len(a.operands)) != (b.op, b.index, b.dtype, len(b.operands)):
        return False
    return all(name in implied or same(x, b.params.get(name)) for name, x in a.params.items())


def _factor(node: Node) -> tuple[Node, Fraction] | None:
    """The operand, if the node is a constant multiple of it."""
    if node.op not in ("mul", "div") or not jnp.issubdtype(node.dtype, jnp.inexact):
        return None
    for x, y in (node.operands, node.operands[::-1])[: 2 if node.op == "mul" else 1]:
        if (number := constants.number(y)) and math.isfinite(number) and x.shape == node.shape:
            return x, Fraction(number) ** (1 if node.op == "mul" else -1)
    return None
