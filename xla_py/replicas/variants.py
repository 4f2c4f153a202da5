"""Traces a replica's function once for each shape of its input."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from xla_py.collectives import constant_sums
from xla_py.collectives.group import Group
from xla_py.replicas import pieces as pieces_lib
from xla_py.replicas.pieces import Pieces
from xla_py.tracing import frames, jaxprs, placement, staging


@dataclasses.dataclass(frozen=True)
class Variants:
    """
    Attributes:
      chosen: for each replica the index of its trace, or None if it sits the step out.
      resized: traces again, with these numbers of rows on the first of the active replicas and none
        on the rest. None if the arguments show no rows.
    """

    chosen: tuple[int | None, ...]
    traces: list[staging.Trace]
    replicas: list[frames.Replica]
    resized: Callable[[Sequence[int]], "Variants"] | None


def trace(
    group: Group,
    owner: Hashable,
    fn: Callable[..., Any],
    args: Sequence[Any],
    pieces: Sequence[Pieces | None],
) -> Variants:
    """`pieces` describes each per-replica argument, and is None for one that all replicas see."""
    described = [each for each in pieces if each is not None]
    batches = [each for each in described if each.is_batch or each.absent]
    idle = frozenset.intersection(*(each.absent for each in batches)) if batches else frozenset()
    active = tuple(i for i in range(group.size) if i not in idle)
    for each in batches:
        if not each.is_batch and (missing := each.absent - idle):
            raise ValueError(
                f"Replica {min(missing)} has rows in this step, but had none in the step that made "
                f"an argument ({each}), so it has no piece of that. Combine it with reduce or "
                "gather first, or keep it in a Variable with synchronization ON_READ."
            )
    examples: dict[Hashable, int] = {}  # A replica for each combination of shapes.
    like = {i: examples.setdefault(tuple(each.shapes[i] for each in described), i) for i in active}
    order = {replica: index for index, replica in enumerate(examples.values())}
    chosen = tuple(order[like[i]] if i in like else None for i in range(group.size))

    def types(replica: int) -> list[Any]:
        return [
            jaxprs.shape_of(arg)
            if each is None
            else jax.ShapeDtypeStruct(each.shapes[replica], arg.dtype)
            for arg, each in zip(args, pieces, strict=True)
        ]

    sources = [each for each in described if each.is_batch]
    sources = sources or [each for each in described if each.has_rows]

    def rows(replica: int) -> int | None:
        lengths = {each.shapes[replica][0] for each in sources if each.ndim}
        if not described:
            lengths = {arg.shape[0] for arg in args if arg.ndim and not _is_key(arg)}
        if not lengths and len(sources) == len(described):
            return 1  # Each replica has a single example, or no input at all.
        return lengths.pop() if len(lengths) == 1 else None

    counts = [rows(replica) or 0 for replica in active]
    if len(order) > 1:
        constant_sums.install()
    # A trace stops at the first survey that has no answer yet. Once all have stopped there, the
    # answer is known and they start again.
    answers: list[tuple[Any, ...]] = []
    while True:
        traces, used, asked = [], [], {}
        for replica in order:
            view = frames.Replica(
                owner, group.mesh, group.axis, active, rows(replica),
                answers=iter(answers) if len(order) > 1 else None,
                attempt=object() if answers else len(order) > 1,
                all_rows=sum(counts) if all(counts) else 0,
            )  # fmt: skip
            used.append(view)
            try:
                traces.append(staging.trace(fn, types(replica), frames.Frame(replica=view)))
            except frames.Unanswered as question:
                asked[replica] = question.own_value
        if not asked:
            break
        if traces:
            raise ValueError(
                "Replicas with different numbers of rows called all_gather a different number of "
                "times. Make the same calls whatever the number of rows."
            )
        answers.append(tuple(asked[like[i]] for i in active))
    if len({each.tree for each in traces}) > 1:
        raise ValueError(
            "Replicas with different numbers of rows returned different structures: "
            f"{traces[0].tree} and {next(t.tree for t in traces if t.tree != traces[0].tree)}."
        )

    def resized(lengths: Sequence[int]) -> Variants:
        def described(each: Pieces) -> Pieces:
            shape = each.shapes[active[0]]
            has_rows = each.has_rows and shape[:1] == (rows(active[0]),)
            new = [(n, *shape[1:]) if has_rows else shape for n in lengths]
            shapes = [*map(dict(zip(active, new, strict=False)).get, range(group.size))]
            return pieces_lib.of(shapes, is_batch=each.is_batch, has_rows=each.has_rows)

        return trace(group, owner, fn, args, [each and described(each) for each in pieces])

    has_rows = any(each.ndim for each in sources) and all(map(rows, active))
    return Variants(chosen, traces, used, resized if has_rows else None)


def _is_key(array: Any) -> bool:
    return placement.is_key(array) or (array.dtype, array.shape) == ("uint32", (2,))
