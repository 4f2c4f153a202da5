"""Turns a function that reads and writes cells into a pure one.

JAX can discharge refs itself, but up to 0.11 a `while_loop` whose body writes a ref that its test
reads never ends. It also carries read-only refs through loops, which hides that they are unchanged.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src.state import discharge

from xla_py.tracing import cells, frames, jaxprs, placement
from xla_py.tracing.cells import Cell

# What one of JAX's errors means here, by a part of its message.
_NOTES = {
    "__jax_array__": (
        "A variable was passed to, or returned from, a JAX transformation such as grad or jit. Use "
        "its value: distribute.read(variables) or variable.value()."
    ),
    "vmapped value on an unbatched array reference": (
        "A variable or a metric cannot be written under vmap with a value for each element. Return "
        "the values, and write their sum or mean after the vmap."
    ),
    "State effect not supported in cond": (
        "JAX cannot differentiate a loop that holds a cond in which a variable or a metric is "
        "used. Read the variable before the cond, and write it after."
    ),
}


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced function. Its jaxpr takes the captured values and then the arguments."""

    jaxpr: jaxprs.Jaxpr
    captured: tuple[Any, ...]  # A Cell in place of each cell's ref.
    tree: Any


def touched(traces: Sequence[Trace]) -> tuple[list[Cell], list[Cell]]:
    """The cells that the traces write, and those that they only read."""
    written: dict[Cell, None] = {}
    for each in traces:
        refs = dict(zip(each.jaxpr.invars, each.captured, strict=False))
        written.update(dict.fromkeys(_written(each.jaxpr.eqns, refs)))
    every = dict.fromkeys(c for each in traces for c in each.captured if isinstance(c, Cell))
    return list(written), [cell for cell in every if cell not in written]


def trace(fn: Callable[..., Any], types: Sequence[Any], frame: frames.Frame) -> Trace:
    """Traces `fn`, which takes arrays and returns a tree of them. It is never cached."""

    def call(*args: Any) -> Any:
        return jax.tree.map(placement.unwrapped, fn(*args))

    call.__name__ = getattr(fn, "__name__", "step")
    try:
        with frames.entered(frame):
            closed, shapes = jax.make_jaxpr(call, return_shape=True)(*types)
    except Exception as error:
        for sign, note in _NOTES.items():
            if sign in str(error) and note not in getattr(error, "__notes__", ()):
                error.add_note(note)
        raise
    captured = tuple(cells.owner(const) or const for const in closed.consts)
    return Trace(jaxprs.opened(closed), captured, jax.tree.structure(shapes))


def _written(eqns: Sequence[jaxprs.Eqn], refs: dict[jaxprs.Atom, Any]) -> list[Cell]:
    found: dict[Cell, None] = {}
    for eqn in eqns:
        operands = [None if jaxprs.is_literal(atom) else refs.get(atom) for atom in eqn.invars]
        found.update(dict.fromkeys(_written_by(eqn, operands)))
    return list(found)


def _written_by(eqn: jaxprs.Eqn, operands: Sequence[Any]) -> list[Cell]:
    if not any(isinstance(operand, Cell) for operand in operands):
        return []
    name = eqn.primitive.name
    if name in ("get", "swap"):
        return [operands[0]] if name == "swap" else []
    if name == "while":
        loop = jaxprs.While.of(eqn)
        for_test, for_body, carry = loop.arguments(operands)
        bodies = [(loop.test, for_test + carry), (loop.body, for_body + carry)]
    elif name == "cond":
        bodies = [(branch, list(operands[1:])) for branch in eqn.params["branches"]]
    elif name == "scan":
        bodies = [(jaxprs.Scan.of(eqn).body, list(operands))]
    else:
        bodies = [_call(eqn, list(operands))]
    found: dict[Cell, None] = {}
    for body, args in bodies:
        refs = dict(zip(jaxprs.bare(body).invars, args, strict=True))
        found.update(dict.fromkeys(_written(jaxprs.bare(body).eqns, refs)))
    return list(found)


def _call(eqn: jaxprs.Eqn, args: list[Any]) -> tuple[jaxprs.Jaxpr, list[Any]]:
    if eqn.primitive.name == "custom_linear_solve":
        return jaxprs.solver(eqn, args)
    if (body := jaxprs.called(eqn)) is None:
        raise NotImplementedError(
            f"Variables and collectives cannot be used inside JAX's {eqn.primitive.name}. "
            "Compute the value before it and pass that in."
        )
    return body, args


class Replay:
    """Replays a trace with the cells' values in `state`, which it updates.

    A subclass can widen `concerns` and `apply` to rewrite other equations on the way. Calls that
    hold such an equation are inlined, so only `scan`, `while` and `cond` nest them afterwards.
    """

    def __init__(self, state: dict[Cell, Any]) -> None:
        self.state = state

    def concerns(self, eqn: jaxprs.Eqn, args: list[Any]) -> bool:
        return any(isinstance(arg, Cell) for arg in args)

    def apply(self, eqn: jaxprs.Eqn, args: list[Any]) -> Sequence[Any]:
        if not self.concerns(eqn, args):
            return jaxprs.bind(eqn, args)
        match eqn.primitive.name:
            case "get":
                return [self.state[args[0]]]
            case "swap":
                old, self.state[args[0]] = self.state[args[0]], args[1]
                return [old]
            case "scan" | "while" | "cond" as name:
                written = _written_by(eqn, args)
                values, results = getattr(self, f"_{name}")(eqn, args, written)
                self.state.update(zip(written, values, strict=True))
                return results
        if eqn.params.get("differentiated") and eqn.params["prevent_cse"] is True:
            args = _fenced(args)  # Or XLA would undo the checkpoint by reusing the forward pass.
        return self.evaluate(*_call(eqn, args))

    def evaluate(self, jaxpr: jaxprs.Jaxpr, args: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxpr, args, self.apply)

    def _nested(
        self, jaxpr: jaxprs.Jaxpr, args: list[Any], written: list[Cell], values: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        outer = self.state
        self.state = outer | dict(zip(written, values, strict=True))
        results = self.evaluate(jaxpr, args)
        inner, self.state = self.state, outer
        return [inner[cell] for cell in written], results

    def _scan(self, eqn: jaxprs.Eqn, args: list[Any], written: list[Cell]) -> Any:
        scan = jaxprs.Scan.of(eqn)
        consts, carry, xs = scan.arguments(args)

        def step(both: Any, x: list[Any]) -> Any:
            values, results = self._nested(scan.body, consts + both[1] + x, written, both[0])
            carry, ys = scan.results(results)
            return (values, carry), ys

        start = [self.state[cell] for cell in written], carry
        (values, carry), ys = lax.scan(step, start, xs, **scan.options)
        return values, carry + ys

    def _while(self, eqn: jaxprs.Eqn, args: list[Any], written: list[Cell]) -> Any:
        loop = jaxprs.While.of(eqn)
        for_test, for_body, carry = loop.arguments(args)

        # The test runs at the end of the body, where it may write too.
        def tested(values: list[Any], carry: list[Any]) -> Any:
            values, (again,) = self._nested(loop.test, for_test + carry, written, values)
            return values, carry, again

        def step(state: Any) -> Any:
            values, carry = self._nested(loop.body, for_body + state[1], written, state[0])
            # Under vmap the test has a result for each element, and finished ones stay as they are.
            if state[2].ndim:
                carry = [_where(state[2], *pair) for pair in zip(carry, state[1], strict=True)]
            return tested(values, carry)

        start = tested([self.state[cell] for cell in written], carry)
        start = (*start[:2], jax.numpy.asarray(start[2]))
        return lax.while_loop(lambda state: state[2].any(), step, start)[:2]

    def _cond(self, eqn: jaxprs.Eqn, args: list[Any], written: list[Cell]) -> Any:
        branches = [
            functools.partial(self._nested, branch, args[1:], written)
            for branch in eqn.params["branches"]
        ]
        return lax.switch(args[0], branches, [self.state[cell] for cell in written])


def _where(mask: jax.Array, new: Any, old: jax.Array) -> jax.Array:
    return jax.numpy.where(lax.broadcast_in_dim(mask, old.shape, range(mask.ndim)), new, old)


def _fenced(args: list[Any]) -> list[Any]:
    arrays = iter(lax.optimization_barrier([arg for arg in args if not isinstance(arg, Cell)]))
    return [arg if isinstance(arg, Cell) else next(arrays) for arg in args]


def without_local_refs(jaxpr: jaxprs.Jaxpr) -> jaxprs.Jaxpr:
    """Removes the refs that a user made with `jax.new_ref`, so that equations can be reordered."""
    if any(eqn.primitive.name in ("new_ref", "empty_ref") for eqn in jaxprs.walk(jaxpr.eqns)):
        return discharge.discharge_state(jaxpr)
    return jaxpr
