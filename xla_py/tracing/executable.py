"""A compiled program that updates cells in place, in step with the other workers."""

import collections
import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import ad_checkpoint

from xla_py import tuning
from xla_py.cluster import job as cluster
from xla_py.cluster import progress
from xla_py.compiler import hlo
from xla_py.tracing import calls, jaxprs
from xla_py.tracing.cells import Cell, dispatching

_NOTE = "xla_py: "


class Token(Cell):
    """A cell that passes through all collectives of a group, and so puts them in order."""

    __slots__ = ("begin",)
    # Stamps the token with a program's tag, and is told whether the program is `xla_only`.
    begin: Callable[[jax.Array, int, bool], jax.Array]


def announce(token: jax.Array, collectives: Sequence[str]) -> jax.Array:
    """Notes in the jaxpr what a token is used for. Unlike a side effect, JAX's caches keep this."""
    return ad_checkpoint.checkpoint_name(token, _NOTE + "\n".join(collectives))


def announced(jaxpr: jaxprs.Jaxpr) -> list[str]:
    names = (e.params["name"] for e in jaxprs.walk(jaxpr.eqns) if e.primitive.name == "name")
    return [name.removeprefix(_NOTE) for name in names if name.startswith(_NOTE)]


@dataclasses.dataclass(frozen=True)
class Program:
    """A pure function over whole arrays. It refers to no variable, so it keeps none alive.

    Attributes:
      call: maps (written cells' values, read cells' values, arguments) to (new values, results).
      collectives: a description that every worker must agree on.
    """

    name: str
    call: Callable[[list[Any], list[Any], list[Any]], tuple[list[Any], list[Any]]]
    collectives: Sequence[str]
    xla_only: bool


class Executable:
    """Runs a program on cells and arguments of the types that it was made with."""

    def __init__(
        self, program: Program, written: Sequence[Cell], read: Sequence[Cell], args: list[Any]
    ) -> None:
        tokens = {i: cell.begin for i, cell in enumerate(written) if isinstance(cell, Token)}
        variables = [cell for cell in written if not isinstance(cell, Token)]
        shared = [cell for cell in variables if not cell.value.is_fully_addressable]
        others = [*(cell.value for cell in read), *args]
        lines = list(program.collectives)
        if shared:
            lines.append(f"an update of {len(shared)} variable{'s' * (len(shared) > 1)}")
        # XLA may add collectives of its own to whatever reads a sharded array.
        if not lines and any(_is_spread(value) for value in others):
            lines.append(f"{program.name}, which reads sharded arrays")
        operation = cluster.Operation("\n".join(lines), is_step=bool(tokens and variables))

        def call(values: list[Any], constants: list[Any], inputs: list[Any]) -> Any:
            for index, begin in tokens.items():
                values[index] = begin(values[index], operation.tag, program.xla_only)
            return program.call(values, constants, inputs)

        call.__name__ = program.name
        shardings = [cell.sharding for cell in written]
        platform = (shardings[0].mesh.devices.flat[0] if shardings else jax.devices()[0]).platform
        self._jitted = jax.jit(
            call,
            donate_argnums=0,
            out_shardings=(shardings, None),
            compiler_options=tuning.compiler_options(platform),
        )
        # XLA's CPU client has a thread for each device, and blocks one of them when 32 programs are
        # in flight. The others then wait for that device in a collective, for ever.
        self._waits = platform == "cpu" and jax.local_device_count(backend="cpu") > 1
        self._may_mix = platform == "cpu" and bool(tokens) and not program.xla_only
        self._name, self._operation = program.name, operation
        spans_workers = shared or any(_is_global(v) for v in [*others, *_values(written)])
        self._job = cluster.current() if lines and spans_workers else None

    def lower(self, written: Sequence[Cell], read: Sequence[Cell], args: list[Any]) -> Any:
        return self._jitted.lower(_values(written), _values(read), args)

    def compile(self, written: Sequence[Cell], read: Sequence[Cell], args: list[Any]) -> bool:
        """Compiles the program, and says whether it is safe to run.

        It is not if our kernels run beside XLA collectives that no token orders, because two
        workers could enter them in opposite orders. Trace it again with `xla_only`.
        """
        traced = self._jitted.trace(_values(written), _values(read), args)
        compiled = traced.lower().compile()
        if self._job is not None:
            variables = [i for i, cell in enumerate(written) if not isinstance(cell, Token)]
            num_cells = len(written) + len(read)
            self._notary = calls.Notary(self._name, traced.jaxpr, written, num_cells, variables)
        return not self._may_mix or hlo.is_ordered(compiled.as_text())

    def __call__(self, written: Sequence[Cell], read: Sequence[Cell], args: list[Any]) -> list[Any]:
        with dispatching:
            if self._job is None:
                return self._run(written, read, args)
            self._job.note(self._notary.describe(written, read, args))
            return self._job.run(self._operation, self._run, written, read, args)

    def _run(self, written: Sequence[Cell], read: Sequence[Cell], args: list[Any]) -> list[Any]:
        # Python raises KeyboardInterrupt between bytecodes. These two statements each run in C, so
        # Ctrl-C cannot lose the new values once the old ones have been donated.
        done: list[Any] = []
        try:
            done.extend(
                map(self._jitted, ([*map(_value, written)],), ([*map(_value, read)],), (args,))
            )
        finally:
            if done:
                collections.deque(map(setattr, written, itertools.repeat("value"), done[0][0]), 0)
        values, results = done[0]
        if self._waits and (values or results):
            (values or results)[0].block_until_ready()
        return results


def busy() -> contextlib.AbstractContextManager[Any]:
    """Tracing is long work. XLA's compiler marks its own time within it."""
    return cluster.current_or_alone().busy(progress.TRACING)


_value = operator.attrgetter("value")


def _values(cells: Sequence[Cell]) -> list[jax.Array]:
    return [*map(_value, cells)]


def _is_global(value: Any) -> bool:
    return isinstance(value, jax.Array) and not value.is_fully_addressable


def _is_spread(value: Any) -> bool:
    return _is_global(value) and not value.is_fully_replicated
