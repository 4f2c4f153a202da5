"""Which values of a replica's program can differ from one replica to the next."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from xla_py.collectives import ops
from xla_py.tracing import jaxprs

# A mark is a bool, or a set of them as the bits of an integer.
Marks = list[int]
# Gives the marks of an equation's results, or None to follow its operands.
Rule = Callable[[jaxprs.Eqn, Marks], Marks | None]


def is_collective(eqn: jaxprs.Eqn, axis: str) -> bool:
    """Whether this very equation needs the other replicas."""
    if ops.kind_of(eqn):
        return True
    return eqn.primitive.name != "axis_index" and jaxprs.mentions_axis(eqn, axis)


def first_collective(eqn: jaxprs.Eqn, axis: str) -> jaxprs.Eqn | None:
    """The equation itself, or the first nested in it, that needs the other replicas."""
    return next((inner for inner in jaxprs.walk([eqn]) if is_collective(inner, axis)), None)


def spread(jaxpr: jaxprs.Jaxpr, marks: Sequence[int], rule: Rule) -> Marks:
    """Marks the results that depend on a marked argument."""
    env = jaxprs.Env(jaxpr, marks, lambda _: 0)
    for eqn in jaxprs.bare(jaxpr).eqns:
        operands = env.read(eqn.invars)
        ruled = rule(eqn, operands)
        env.write(eqn.outvars, _follow(eqn, operands, rule) if ruled is None else ruled)
    return env.read(jaxprs.bare(jaxpr).outvars)


def carried(body: jaxprs.Jaxpr, consts: Marks, carry: Marks, xs: Marks, rule: Rule) -> Marks:
    """The marks of a loop's carry, and then of its other results, after any number of turns."""
    while True:
        results = spread(body, consts + carry + xs, rule)
        merged = [old | new for old, new in zip(carry, results, strict=False)]
        if merged == carry:
            return carry + results[len(carry) :]
        carry = merged


def _follow(eqn: jaxprs.Eqn, marks: Marks, rule: Rule) -> Marks:
    match eqn.primitive.name:
        case "scan":
            scan = jaxprs.Scan.of(eqn)
            return carried(scan.body, *scan.arguments(marks), rule)
        case "while":
            decided, carry = _while(eqn, marks, rule)
            return [decided | mark for mark in carry]
        case "cond":
            branches = [spread(branch, marks[1:], rule) for branch in eqn.params["branches"]]
            return [marks[0] | _joined(result) for result in zip(*branches, strict=True)]
    if (body := jaxprs.called(eqn)) is not None:
        return spread(body, marks, rule)
    return [_joined(marks)] * len(eqn.outvars)


def _joined(marks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)


def _while(eqn: jaxprs.Eqn, marks: Marks, rule: Rule) -> tuple[int, Marks]:
    loop = jaxprs.While.of(eqn)
    for_test, for_body, carry = loop.arguments(marks)
    carry = carried(loop.body, for_body, carry, [], rule)
    return spread(loop.test, for_test + carry, rule)[0], carry


def check_agreement(jaxpr: jaxprs.Jaxpr, varying: Sequence[bool], axis: str) -> None:
    """Refuses a program whose replicas could write different values, or wait for each other."""

    def rule(eqn: jaxprs.Eqn, marks: Marks) -> Marks | None:
        name = eqn.primitive.name
        if kind := ops.kind_of(eqn):
            if kind == "agree" and marks[0]:
                raise ValueError(complaint(eqn))
            return [kind in ("scatter", "own")]
        if name == "axis_index" or "callback" in name or is_collective(eqn, axis):
            return [True] * len(eqn.outvars)
        inner = name in ("cond", "while") and first_collective(eqn, axis)
        if inner and (marks[0] if name == "cond" else _while(eqn, marks, rule)[0]):
            raise ValueError(divergence(eqn, inner))
        return None

    spread(jaxpr, varying, rule)


def complaint(claim: jaxprs.Eqn) -> str:
    return f"{claim.params['label']} (At {jaxprs.place(claim)}.)"


def divergence(eqn: jaxprs.Eqn, inner: jaxprs.Eqn) -> str:
    """Why a `cond` or `while` that holds the collective `inner` is refused."""
    what = "variable is written" if ops.kind_of(inner) in ops.MARKERS else "collective is called"
    return (
        f"A {what} at {jaxprs.place(inner)}, "
        f"inside a {eqn.primitive.name} whose condition can differ among replicas, as the rows and "
        "their number do. Reduce the condition with all_reduce first, so that all of them take the "
        "same path, or choose the value with jnp.where."
    )
