"""Reading and replaying jaxprs, with the differences between jax releases kept in this file."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax._src import core, source_info_util
from jax._src.interpreters import partial_eval
from jax.extend import core as public

# Open and closed jaxprs are two classes in jax 0.10 and one in 0.12. Either is accepted here.
Jaxpr: TypeAlias = Any
Eqn: TypeAlias = Any
Atom: TypeAlias = Any
T = TypeVar("T")

_CALLS = frozenset({
    "jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call",
})  # fmt: skip
UNKNOWN_LINE = "an unknown line"
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_OURS = tuple(os.path.join(_ROOT, package, "") for package in ("xla_py", "distribute"))


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, public.Jaxpr | public.ClosedJaxpr)


def bare(jaxpr: Jaxpr) -> Jaxpr:
    """The equations and variables, without the values of constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """The same jaxpr, taking its constants as leading arguments."""
    return partial_eval.convert_constvars_jaxpr(bare(jaxpr))


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, public.Literal)


class Env(dict[Atom, T]):
    """A value for each variable of a jaxpr. `constant` makes those of literals and constants."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[T], constant: Callable[[Any], T]) -> None:
        self._constant = constant
        self.write(bare(jaxpr).constvars, [constant(c) for c in getattr(jaxpr, "consts", ())])
        self.write(bare(jaxpr).invars, args)

    def read(self, atoms: Sequence[Atom]) -> list[T]:
        return [self._constant(a.val) if is_literal(a) else self[a] for a in atoms]

    def write(self, variables: Sequence[Atom], values: Sequence[T]) -> None:
        self.update(zip(variables, values, strict=True))


def bind(eqn: Eqn, args: Sequence[Any]) -> list[Any]:
    """Applies an equation to new arguments in the current trace."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def current_trace() -> Any:
    return core.trace_ctx.trace


def tracing_in(value: Any, otherwise: Any) -> contextlib.AbstractContextManager[None]:
    """Records equations in the enclosing trace that made `value`, or in another if none did."""
    return core.set_current_trace(value._trace if isinstance(value, core.Tracer) else otherwise)


def evaluate(
    jaxpr: Jaxpr, args: Sequence[Any], apply: Callable[[Eqn, list[Any]], Sequence[Any]] = bind
) -> list[Any]:
    """Replays a jaxpr in the current trace, with `apply` for each equation."""
    env: Env[Any] = Env(jaxpr, args, lambda value: value)
    for eqn in bare(jaxpr).eqns:
        env.write(eqn.outvars, apply(eqn, env.read(eqn.invars)))
    return env.read(bare(jaxpr).outvars)


def rewritten(jaxpr: Jaxpr, apply: Callable[[Eqn, list[Any]], Sequence[Any]]) -> Jaxpr:
    """The jaxpr with what `apply` does in place of each equation."""
    types = [shape_of(var.aval) for var in bare(jaxpr).invars]
    return jax.make_jaxpr(lambda *args: evaluate(jaxpr, args, apply))(*types)


def place(eqn: Eqn) -> str:
    """The line of the user's code that an equation came from."""
    return line_of(eqn.source_info.traceback)


def line_of(traceback: Any) -> str:
    frames = list(source_info_util.user_frames(traceback))
    frames.sort(key=lambda frame: _is_library(frame.file_name))
    return f"{frames[0].file_name}:{frames[0].start_line}" if frames else UNKNOWN_LINE


def _is_library(path: str) -> bool:
    return "site-packages" in path or (path.startswith(_OURS) and not path.endswith("_test.py"))


def bodies(eqn: Eqn) -> Iterator[Jaxpr]:
    return public.jaxprs_in_params(eqn.params)


def walk(eqns: Sequence[Eqn]) -> Iterator[Eqn]:
    """Yields the equations and all those nested in them."""
    for eqn in eqns:
        yield eqn
        for inner in bodies(eqn):
            yield from walk(inner.eqns)


def mentions_axis(eqn: Eqn, axis: str) -> bool:
    # By parameter and not by effect, because `ppermute` has none in jax 0.10.
    names = eqn.params.get("axis_name", eqn.params.get("axes"))
    return axis in (names if isinstance(names, tuple | list) else [names])


def has_side_effect(eqn: Eqn) -> bool:
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def live(jaxpr: Jaxpr) -> list[Eqn]:
    """The equations that a result or a side effect needs."""
    needed = {atom for atom in bare(jaxpr).outvars if not is_literal(atom)}
    kept = []
    for eqn in reversed(bare(jaxpr).eqns):
        if has_side_effect(eqn) or not needed.isdisjoint(eqn.outvars):
            needed.update(atom for atom in eqn.invars if not is_literal(atom))
            kept.append(eqn)
    return kept[::-1]


# For each variable, the equations that read it and its place among their operands. None stands for
# the jaxpr's results.
Uses: TypeAlias = dict[Atom, list[tuple[Eqn | None, int]]]


def uses(jaxpr: Jaxpr, eqns: Sequence[Eqn]) -> Uses:
    found: Uses = collections.defaultdict(list)
    for eqn, atoms in [*((eqn, eqn.invars) for eqn in eqns), (None, bare(jaxpr).outvars)]:
        for position, atom in enumerate(atoms):
            if not is_literal(atom):
                found[atom].append((eqn, position))
    return found


def chain(
    var: Atom, uses: Uses, link: Callable[[Eqn], bool], end: Callable[[Eqn], bool]
) -> list[Eqn]:
    """The links that `var` goes through and the end that it reaches, if it goes nowhere else."""
    passed = []
    while len(uses[var]) == 1 and (eqn := uses[var][0][0]) is not None:
        passed.append(eqn)
        if end(eqn):
            return passed
        if not link(eqn):
            break
        (var,) = eqn.outvars
    return []


def called(eqn: Eqn) -> Jaxpr | None:
    """The body of a plain call, which can stand in for it once differentiation is over."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def solver(eqn: Eqn, args: Sequence[T]) -> tuple[Jaxpr, list[T]]:
    """The body that can stand in for a `custom_linear_solve`, and its arguments."""
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return eqn.params["jaxprs"].solve, [*args[start : start + lengths.solve], *args[sum(lengths) :]]


@dataclasses.dataclass(frozen=True)
class Scan:
    """A `scan` equation. Arguments are (consts, carry, xs) and results are (carry, ys)."""

    body: Jaxpr
    num_consts: int
    num_carry: int
    options: dict[str, Any]

    @classmethod
    def of(cls, eqn: Eqn) -> "Scan":
        params = eqn.params
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        if "num_consts" in params:  # jax 0.10
            return cls(params["jaxpr"], params["num_consts"], params["num_carry"], options)
        consts, carry, _ = params["ft_in"].unpack()
        return cls(params["jaxpr"], len(consts), len(carry), options)

    def arguments(self, args: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        end = self.num_consts + self.num_carry
        return list(args[: self.num_consts]), list(args[self.num_consts : end]), list(args[end:])

    def results(self, results: Sequence[T]) -> tuple[list[T], list[T]]:
        return list(results[: self.num_carry]), list(results[self.num_carry :])


@dataclasses.dataclass(frozen=True)
class While:
    """A `while` equation. Arguments are (the test's consts, the body's consts, carry)."""

    test: Jaxpr
    body: Jaxpr
    num_test_consts: int
    num_body_consts: int

    @classmethod
    def of(cls, eqn: Eqn) -> "While":
        names = ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")
        return cls(*(eqn.params[name] for name in names))

    def arguments(self, args: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        start, end = self.num_test_consts, self.num_test_consts + self.num_body_consts
        return list(args[:start]), list(args[start:end]), list(args[end:])


def shape_of(value: Any) -> jax.ShapeDtypeStruct:
    """The type of a value, without the mesh that it lives on."""
    aval = value if isinstance(value, core.ShapedArray) else jax.typeof(value)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def aval_here(kind: jax.ShapeDtypeStruct) -> Any:
    """The type that an array made at this point of a trace has. Libraries compare its mesh."""
    sharding = core.get_cur_mesh_sharding()
    return core.ShapedArray(kind.shape, kind.dtype, kind.weak_type, sharding=sharding)
