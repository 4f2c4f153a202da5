"""Traces a replica's function once for each shape of its input."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from xla_py.collectives.group import Group
from xla_py.replicas.pieces import Pieces
from xla_py.tracing import frames, jaxprs, staging


@dataclasses.dataclass(frozen=True)
class Variants:
    """
    Attributes:
      chosen: for each replica the index of its trace, or None if it sits the step out.
    """

    chosen: tuple[int | None, ...]
    traces: list[staging.Trace]
    replicas: list[frames.Replica]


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

    def rows(replica: int) -> int | None:
        sources = [each for each in described if each.is_batch]
        sources = sources or [each for each in described if each.has_rows]
        lengths = {each.shapes[replica][0] for each in sources if each.ndim}
        if not lengths and len(sources) == len(described):
            return 1  # Each replica has a single example, or no input at all.
        return lengths.pop() if len(lengths) == 1 else None

    counts = [rows(replica) or 0 for replica in active]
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
    return Variants(chosen, traces, used)
