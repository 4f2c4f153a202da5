"""Refuses a gradient that the sum over the replicas would count once for each of them.

Each term of a gradient must have the degree of a sum over the rows, which `degrees` defines.
The program alone does not show which sizes and numbers stand for the rows. Where that matters, it
is read beside its twin: the trace of one replica that has all the rows.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from xla_py.collectives import ops
from xla_py.replicas import degrees, flow
from xla_py.replicas.degrees import CONSTANT, OWN, SHARED, Term, Value
from xla_py.tracing import jaxprs

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "cbrt": 1 / 3}
_SCALE_FREE = frozenset({"exp", "exp2", "log", "log1p", "logistic", "sign", "tanh", "pow"})
# These take their result's terms from these operands. The others only choose among them.
_JOINS = {
    "add": slice(2), "add_any": slice(2), "sub": slice(2), "max": slice(2), "min": slice(2),
    "clamp": slice(3), "select_n": slice(1, None), "concatenate": slice(None), "pad": slice(2),
    "stack": slice(None), "dynamic_update_slice": slice(2), "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2), "complex": slice(2),
}  # fmt: skip
# In these a constant is a guard, as in `count + 1e-8`, and has no degree to speak of.
_GUARDED = frozenset({"add", "sub", "max", "min", "clamp", "select_n"})
_MOST_TURNS = 6


_DIVISORS = {
    # Rows that are the same on all replicas make a share too, once divided by the total.
    ops.TOTAL: Value({Term(level=OWN, vouched=True): None}),
    ops.COUNT: Value({Term(level=OWN, vouched=True): None}),
    ops.REPLICAS: Value({Term(-1, vouched=True): None}),
}


class Step(NamedTuple):
    """
    Attributes:
      program: that of the first active replica.
      rows: of each active replica.
      same_rows: no argument is per replica.
    """

    program: jaxprs.Jaxpr
    inputs: Sequence[Term]
    rows: Sequence[int]
    same_rows: bool


def check(step: Step, resized: Callable[[Sequence[int]], Step | None], axis: str) -> None:
    """`resized` traces the step for other numbers of rows, if it can."""
    even = len(set(step.rows)) == 1
    claims = _Reader(step, even, axis).claims(None)
    if len(step.rows) > 1 and not all(claim.certain for claim in claims):
        # A single row, or unequal ones, give other equations than the twin has.
        rows = [max(*step.rows, 2)] * len(step.rows)
        if (twin := resized([sum(rows)])) and (
            base := step if rows == step.rows else resized(rows)
        ):
            exact = _Reader(base, even, axis).claims(twin.program)
            claims[: len(exact)] = exact
    for claim in claims:
        if claim.fault:
            raise ValueError(claim.fault)


def check_weights(program: jaxprs.Jaxpr) -> None:
    """Refuses to accumulate by rows the gradients of a loss that is a mean over something else."""
    named = {e.params["name"]: e for e in jaxprs.walk(program.eqns) if e.primitive.name == "name"}
    if ops.COUNT in named and ops.WEIGHT in named:
        raise ValueError(
            f"The loss at {jaxprs.place(named[ops.COUNT])} has a count, but its gradients would be "
            "accumulated by their rows. Pass the same count= to apply_gradients."
        )


class _Claim(NamedTuple):
    fault: str | None
    certain: bool


class _Stop(Exception):
    """The rest of the program is of no interest, or cannot be compared with the twin's."""


class _Reader:
    def __init__(self, step: Step, even: bool, axis: str) -> None:
        self._step, self._even, self._axis, self._replicas = step, even, axis, len(step.rows)
        self._rows = step.rows[0]
        self._claims: dict[int, _Claim] = {}
        self._summed_sizes: set[float] = set()  # Of the arrays that a replica adds up whole.
        self._local_sizes: set[float] = set()  # The same, but for those that the twin explains.
        self._means: set[str] = set()

    def claims(self, twin: jaxprs.Jaxpr | None) -> list[_Claim]:
        program = self._step.program
        holders = [e for e in program.eqns if "share" in map(ops.kind_of, jaxprs.walk([e]))]
        if holders:
            self._last = holders[-1]
            with contextlib.suppress(_Stop):
                self._read(program, twin, [Value({term: None}) for term in self._step.inputs])
        return list(self._claims.values())

    def _read(self, jaxpr: jaxprs.Jaxpr, twin: jaxprs.Jaxpr, args: list[Value]) -> list[Value]:
        env = jaxprs.Env(jaxpr, args, degrees.constant)
        others = iter(jaxprs.bare(twin).eqns if twin else ())

        def read(atoms: list[Any], twins: list[Any] | None) -> list[Value]:
            values = env.read(atoms)
            return list(map(self._compared, values, twins)) if twins else values

        for eqn in jaxprs.bare(jaxpr).eqns:
            other = None
            if twin and ops.kind_of(eqn) != "own":  # Only a program with idle replicas has these.
                other = next((e for e in others if ops.kind_of(e) != "own"), None)
                if other is None or _outline(other) != _outline(eqn):
                    raise _Stop
            env.write(
                eqn.outvars, self._apply(eqn, other, read(eqn.invars, other and other.invars))
            )
            if eqn is self._last:
                raise _Stop
            if ops.kind_of(eqn) == "share" and not jaxprs.is_literal(eqn.invars[0]):
                env[eqn.invars[0]] = (
                    degrees.ZERO
                )  # Later gradients see only weights that it changed.
        return read(jaxprs.bare(jaxpr).outvars, twin and jaxprs.bare(twin).outvars)

    def _compared(self, value: Value, twin: jaxprs.Atom) -> Value:
        """Gives a literal the degree that the twin's shows."""
        other = degrees.constant(twin.val).number if jaxprs.is_literal(twin) else None
        if not value.number or not other or not (degree := self._growth(value.number, other)):
            return value
        return Value({Term(degree): None}, value.number)

    def _growth(self, own: float, alone: float) -> int:
        if own == alone or not own or not 0 < alone / own < math.inf:
            return 0
        return round(math.log(alone / own, self._replicas)) or (1 if alone > own else -1)

    def _apply(self, eqn: jaxprs.Eqn, twin: jaxprs.Eqn, args: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if flow.is_collective(eqn, self._axis):
            return [self._collective(eqn, args[0])] * len(eqn.outvars)
        if name in ("scan", "while"):
            return self._loop(eqn, twin, args)
        if name == "cond":
            twins = twin.params["branches"] if twin else itertools.repeat(None)
            pairs = zip(eqn.params["branches"], twins, strict=False)
            branches = [self._read(*pair, args[1:]) for pair in pairs]
            return [
                degrees.joined(each, args[:1], guarded=True) for each in zip(*branches, strict=True)
            ]
        if (body := jaxprs.called(eqn)) is not None:
            return [_placed(x, eqn) for x in self._read(body, twin and jaxprs.called(twin), args)]
        if name == "axis_index" or "callback" in name:
            return [Value({Term(level=OWN): None})] * len(eqn.outvars)
        if not eqn.outvars:
            return []
        result = self._summed(eqn, twin, args)
        if any(term.counted for term in result.terms):
            has_rows = self._grows(eqn, twin, None) if twin else eqn.outvars[0].aval.ndim
            if has_rows:
                result = result.changed(lambda term: term._replace(counted=False))
        return [result] * len(eqn.outvars)

    def _grows(self, eqn: Any, twin: Any, operand: int | None, axes: Any = None) -> int:
        """The degree of the size of an operand, or of the result, along these axes or all."""
        if twin is None:
            return 0
        atoms = (e.outvars[0] if operand is None else e.invars[operand] for e in (eqn, twin))
        shapes = (getattr(atom.aval, "shape", ()) for atom in atoms)
        return self._growth(
            *(math.prod(s if axes is None else (s[a] for a in axes)) for s in shapes)
        )

    def _summed(self, eqn: jaxprs.Eqn, twin: jaxprs.Eqn, args: list[Value]) -> Value:
        """The result of an equation that may add up rows."""
        grows = functools.partial(self._grows, eqn, twin)
        match eqn.primitive.name:
            case "reduce_sum":
                return self._reduced(eqn, twin, args[0])
            case "dot_general":
                rows = grows(0, eqn.params["dimension_numbers"][0][0])
            case "conv_general_dilated":
                rows = grows(1) if grows(0) and not grows(None) else 0
            case "scatter-add":
                spread = grows(2) and grows(2) - grows(0)  # A single row may be one of a loop's.
                args, rows = [*args[:2], degrees.summed(args[2], spread)], 0
            case _:
                rows = 0
        return degrees.summed(self._plain(eqn, twin, args), rows)

    def _reduced(self, eqn: jaxprs.Eqn, twin: jaxprs.Eqn, x: Value) -> Value:
        rows = self._grows(eqn, twin, 0, eqn.params["axes"])
        size = math.prod(eqn.invars[0].aval.shape[axis] for axis in eqn.params["axes"])
        if not eqn.outvars[0].aval.ndim and size > 1:
            self._summed_sizes.add(size)
            if x.level == OWN and not rows:
                self._local_sizes.add(size)
                rows = twin is None  # A sum of all that a replica has is taken to be over its rows.
        return degrees.summed(self._plain(eqn, twin, [x]), rows, size)

    def _plain(self, eqn: jaxprs.Eqn, twin: jaxprs.Eqn, args: list[Value]) -> Value:
        name, result = eqn.primitive.name, eqn.outvars[0].aval
        if name == "name" and eqn.params["name"] in _DIVISORS:
            return _DIVISORS[eqn.params["name"]]
        if name in ("convert_element_type", "copy", "name", "stop_gradient"):
            return args[0]
        if name == "eq" and self._grows(eqn, twin, None) == 2 and not any(a.level for a in args):
            return Value({Term(-1): None})  # A diagonal, which picks one row among all.
        if name in _SCALE_FREE:
            return _bounded(eqn, args)
        if getattr(result, "dtype", bool) == np.bool_ or not args:
            return Value({Term(level=max((arg.level for arg in args), default=CONSTANT)): None})
        if name in _JOINS:
            parts = args[_JOINS[name]]
            others = [arg for arg in args if not any(arg is part for part in parts)]
            whole = degrees.joined(parts, others, guarded=name in _GUARDED)
            if name in ("max", "min", "clamp") and any(arg.number for arg in args):
                return Value(whole.terms | _bounded(eqn, [whole]).terms)
            return whole
        if name == "integer_pow" or name in _POWERS:
            return degrees.power(args[0], _POWERS.get(name) or eqn.params["y"], eqn)
        if name in ("mul", "div"):
            if name == "div":
                args = [args[0], self._reciprocal(eqn, twin, *args)]
            elif self._replicas > 2:  # A half is too common to stand for anything.
                args = [self._slackened(eqn, twin, arg, 1 / self._replicas) for arg in args]
            if not all(ranks := [atom.aval.ndim for atom in eqn.invars]):
                return degrees.product(args[0], args[1], [rank == max(ranks) for rank in ranks])
        elif len(args) == 1 and name not in ("reduce_sum", "broadcast_in_dim"):
            return Value(args[0].terms)
        # Whatever carries a gradient is linear in it. Indices only choose.
        level = max(arg.level for arg in args)
        factors = args
        if name not in ("mul", "div", "dot_general"):
            pairs = zip(args[1:], eqn.invars[1:], strict=True)
            factors = args[:1] + [x for x, atom in pairs if x.terms and _is_inexact(atom)]
        whole = functools.reduce(degrees.product, factors)
        return whole.changed(lambda term: term._replace(level=level, origin=None))

    def _reciprocal(self, eqn: jaxprs.Eqn, twin: jaxprs.Eqn, top: Value, divisor: Value) -> Value:
        number, is_scalar = divisor.number, not eqn.outvars[0].aval.ndim
        inverse = degrees.power(divisor, -1, eqn)
        if number is None:
            return inverse
        if number == self._replicas and any(term.origin == "sum" for term in top.terms):
            return Value({Term(1): None})  # A mean over the replicas.
        if number == self._replicas:
            # The mean of as many microbatches as there are replicas, forward and then backward.
            if top.addends == number and top.level == OWN:
                self._means.add(jaxprs.place(eqn))
            if jaxprs.place(eqn) in self._means and number not in self._local_sizes:
                return inverse
        if any(term.degree for term in divisor.terms):
            if self._is_of_all_replicas(number):
                return inverse.changed(lambda term: term._replace(slack=1))
            return inverse
        is_local = number in self._local_sizes or (twin is None and number == self._rows > 1)
        if is_scalar and is_local and not any(term.vouched for term in top.terms):
            return Value({Term(-1, slack=number == self._replicas and twin is not None): eqn})
        if is_scalar and self._step.same_rows and self._is_of_all_replicas(number):
            return Value({Term(slack=1): None})
        return self._slackened(eqn, twin, Value(inverse.terms, number), self._replicas)

    def _is_of_all_replicas(self, number: float) -> bool:
        """`len(rows) * R` counts all rows, unless it is also the length of a local mean."""
        part, sizes = number / self._replicas, self._summed_sizes
        return number not in sizes and (part in sizes or part == self._rows)

    def _slackened(self, eqn: jaxprs.Eqn, twin: jaxprs.Eqn, value: Value, sign: float) -> Value:
        if value.number is None or not math.isclose(value.number, sign, rel_tol=1e-6):
            return value
        if self._grows(eqn, twin, None):  # It is part of each row's loss.
            return value
        return value.changed(lambda term: term._replace(slack=int(not term.degree)))

    def _loop(self, eqn: jaxprs.Eqn, twin: jaxprs.Eqn, args: list[Value]) -> list[Value]:
        xs: list[Value] = []
        if eqn.primitive.name == "scan":
            consts, carry, xs = jaxprs.Scan.of(eqn).arguments(args)
            bodies = [e and jaxprs.Scan.of(e).body for e in (eqn, twin)]
            rows = self._growth(eqn.params["length"], (twin or eqn).params["length"])
        else:
            _, consts, carry = jaxprs.While.of(eqn).arguments(args)
            bodies, rows = [e and jaxprs.While.of(e).body for e in (eqn, twin)], 0
        carry = [Value(each.terms) for each in carry]
        for _ in range(_MOST_TURNS):
            results = self._read(bodies[0], bodies[1], consts + carry + xs)
            merged = [
                degrees.joined(pair, [], guarded=False)
                for pair in zip(carry, results, strict=False)
            ]
            if all(a.terms.keys() == b.terms.keys() for a, b in zip(carry, merged, strict=True)):
                break
            carry = merged
        # A loop over the rows adds them up in what it carries, unless that has rows itself.
        for i, (own, other) in enumerate(zip(eqn.outvars, (twin or eqn).outvars, strict=True)):
            if i < len(carry) and own.aval.shape == other.aval.shape:
                results[i] = degrees.summed(results[i], rows, eqn.params.get("length"))
        return results

    def _collective(self, eqn: jaxprs.Eqn, x: Value) -> Value:
        match ops.kind_of(eqn):
            case "share":
                self._claims[id(eqn)] = self._judge(eqn, x)
            case "sum" | "scatter" as kind if eqn.params["label"] != ops.ROWS:
                level = SHARED if kind == "sum" else OWN

                def total(term: Term) -> Term:
                    degree = min(term.as_share + term.slack, max(term.as_share, 1)) - 1
                    return Term(degree, level, 0, False, term.vouched, "sum")

                return Value(
                    {(t := total(s)): b or eqn if t.degree else None for s, b in x.terms.items()}
                )
            case "agree" | "sum" | "fill":
                return Value({Term(level=SHARED): None})
            case "gather" | "broadcast":
                return x.changed(lambda term: Term(term.degree, SHARED, term.slack))
        return x

    def _judge(self, claim: jaxprs.Eqn, x: Value) -> _Claim:
        certain = True
        for term, blame in x.terms.items():
            if term.origin == "input" or x.level == CONSTANT:
                continue
            if term.origin == "sum" and x.level < OWN:
                return _Claim(_fault(claim, None, _SUMMED), True)
            # With unequal rows, no factor makes up for dividing by a replica's own.
            slack = term.slack if self._even or term.level < OWN else 0
            if self._replicas > 1 and term.as_share + slack < 1:
                reduced = blame is not None and ops.kind_of(blame)
                cause = _REDUCED if reduced else _LOCAL if blame else _WHOLE
                return _Claim(_fault(claim, blame, cause), False)
            certain &= term.vouched
        return _Claim(None, certain)


_SUMMED = (
    "It is already reduced over the replicas, and apply_gradients would sum it again. Remove the "
    "all_reduce, psum or pmean, and take the loss from compute_average_loss."
)
_REDUCED = (
    "It is that of a value which is already reduced over the replicas{}. Differentiate this "
    "replica's share, as compute_average_loss returns it, and reduce the loss only to report it."
)
_LOCAL = (
    "It is divided by a count or a norm of this replica's own{}, or clipped there. In place of "
    "losses.mean(), use compute_average_loss(losses), with count= for a masked mean. Clip in the "
    "Optax transform. For f(loss), use scale_regularization_loss(f(the all_reduce of loss))."
)
_WHOLE = (
    "Every replica holds all of one of its terms. Pass a penalty through "
    "scale_regularization_loss, take the loss from compute_average_loss, reduce no gradient by "
    "hand, and leave weight decay to the optimizer's transform."
)


def _fault(claim: jaxprs.Eqn, blame: jaxprs.Eqn | None, cause: str) -> str:
    return (
        f"The gradient of {claim.params['label']!r} at {jaxprs.place(claim)} would count once for "
        f"each replica. {cause.format(f', at {jaxprs.place(blame)}' if blame else '')}"
    )


def _placed(x: Value, call: jaxprs.Eqn) -> Value:
    """Blames a call of one of JAX's own functions, whose equations do not know who made it."""
    lost = [
        t for t, blame in x.terms.items() if blame and jaxprs.place(blame) == jaxprs.UNKNOWN_LINE
    ]
    return Value(x.terms | dict.fromkeys(lost, call)) if lost else x


def _bounded(eqn: jaxprs.Eqn, args: list[Value]) -> Value:
    """A function that does not grow with its operands. Of a sum over the rows it is no such sum."""
    counted = any(term.counted for arg in args for term in arg.terms)
    term = Term(level=max(arg.level for arg in args), counted=counted)
    return Value({term: eqn if counted else None})


def _outline(eqn: jaxprs.Eqn) -> Any:
    return eqn.primitive, len(eqn.invars), len(eqn.outvars)


def _is_inexact(atom: jaxprs.Atom) -> bool:
    return bool(jax.dtypes.issubdtype(getattr(atom.aval, "dtype", bool), np.inexact))
