"""Runs a function once on each replica, inside a traced function or on its own."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from xla_py.collectives.group import Group
from xla_py.replicas import program as program_lib
from xla_py.replicas import variants as variants_lib
from xla_py.replicas.pieces import Pieces
from xla_py.rows import copies
from xla_py.tracing import executable, frames, placement, staging
from xla_py.tracing.cells import Cell
from xla_py.tracing.fingerprint import fingerprint

CACHED_PROGRAMS = 128


@dataclasses.dataclass(frozen=True)
class Results:
    arrays: list[Any]
    pieces: list[Pieces]
    tree: Any


@dataclasses.dataclass(frozen=True)
class _Compiled:
    executable: executable.Executable
    uses_token: bool
    results: list[Pieces]


_cache: collections.OrderedDict[Hashable, _Compiled] = collections.OrderedDict()


def run(
    group: Group,
    owner: Hashable,
    fn: Callable[..., Any],
    args: Sequence[Any],
    pieces: Sequence[Pieces | None],
    *,
    mirrored_results: bool = False,
) -> Results:
    """Traces `fn` and runs it. Outside a traced function, equal traces share one executable.

    Args:
      owner: becomes `frames.Replica.owner`.
      pieces: describes each per-replica argument, and is None for one that all replicas see.
      mirrored_results: all replicas return the same, so give plain arrays.
    """
    frame = frames.current()
    if frame is None and frames.transforming():
        raise RuntimeError(
            "Replicas cannot run under a JAX transformation such as jit or grad. Put "
            "@distribute.function on the outermost function, and take gradients inside run."
        )
    name = getattr(fn, "__name__", "run")
    variants = variants_lib.trace(group, owner, fn, args, pieces)
    for trace in variants.traces:
        copies.check(trace.jaxpr)
    written, read = staging.touched(variants.traces)
    inputs = [c for trace in variants.traces for c in program_lib.constants(trace)] + list(args)
    inputs = [placement.usable_on(group.mesh, value) for value in inputs]
    tree = variants.traces[0].tree

    def build() -> program_lib.Replicated:
        return program_lib.Replicated(group, variants, written, read, pieces, mirrored_results)

    def with_token(uses_token: bool) -> list[Cell]:
        return [group.token, *written] if uses_token and group.token else written

    if frame is not None:
        replicated = build()
        cells = with_token(replicated.uses_token)
        call = replicated.program(name, frame.xla_only).call
        values, arrays = call([c.read() for c in cells], [c.read() for c in read], inputs)
        for cell, value in zip(cells, values, strict=True):
            cell.write(value)
        return Results(arrays, replicated.results, tree)

    position = {cell: i for i, cell in enumerate(written + read)}
    key = (
        group, variants.chosen, tuple(pieces), mirrored_results, frames.settings(),
        tuple(cell.type for cell in position),
        *((fingerprint(trace.jaxpr), _positions(trace, position)) for trace in variants.traces),
    )  # fmt: skip
    if (compiled := _cache.pop(key, None)) is None:
        with executable.busy():
            replicated = build()
            cells = with_token(replicated.uses_token)
            for xla_only in (False, True):
                ready = executable.Executable(
                    replicated.program(name, xla_only), cells, read, inputs
                )
                if ready.compile(cells, read, inputs):
                    break
        compiled = _Compiled(ready, replicated.uses_token, replicated.results)
    _cache[key] = compiled
    if len(_cache) > CACHED_PROGRAMS:
        _cache.popitem(last=False)
    arrays = compiled.executable(with_token(compiled.uses_token), read, inputs)
    return Results(arrays, compiled.results, tree)


def _positions(trace: staging.Trace, position: dict[Cell, int]) -> Hashable:
    return tuple(position[c] if isinstance(c, Cell) else None for c in trace.captured)
