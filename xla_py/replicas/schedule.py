"""Cuts the replicas' programs at their collectives, into as few rounds as their data allows."""

import dataclasses
from collections.abc import Generator, Sequence

from xla_py.collectives import ops
from xla_py.replicas import flow
from xla_py.tracing import jaxprs


@dataclasses.dataclass
class Stage:
    """Compute that needs no other replica, and then the cuts that it makes ready.

    Attributes:
      compute: the equations of each program.
      cuts: for each collective, or control flow that holds one, its equation in each program.
    """

    compute: list[list[jaxprs.Eqn]]
    cuts: list[tuple[jaxprs.Eqn, ...]]


def stages(programs: Sequence[jaxprs.Jaxpr], axis: str) -> list[Stage]:
    """Plans programs that differ only in the shapes of their data."""
    plan: list[Stage] = []

    def stage(level: int) -> Stage:
        plan.extend(Stage([[] for _ in programs], []) for _ in range(len(plan), level + 1))
        return plan[level]

    def advance(index: int) -> Generator[tuple[jaxprs.Eqn | None, int], int, None]:
        levels = jaxprs.Env(programs[index], [0] * len(jaxprs.bare(programs[index]).invars), _zero)
        for eqn in jaxprs.live(programs[index]):
            level = max(levels.read(eqn.invars), default=0)
            if flow.first_collective(eqn, axis):
                level = (yield eqn, level) + 1
            else:
                stage(level).compute[index].append(eqn)
            levels.write(eqn.outvars, [level] * len(eqn.outvars))
        yield None, 0

    walkers = [advance(index) for index in range(len(programs))]
    reached = [next(walker) for walker in walkers]
    while True:
        cuts, levels = zip(*reached, strict=True)
        _check_same(cuts)
        if cuts[0] is None:
            return plan
        stage(max(levels)).cuts.append(cuts)
        reached = [walker.send(max(levels)) for walker in walkers]


def describe(eqn: jaxprs.Eqn | None) -> str:
    if eqn is None:
        return "no more collectives"
    name, params = eqn.primitive.name, eqn.params
    if name in ("scan", "while", "cond"):
        return f"scan of length {params['length']}" if name == "scan" else name
    operands = ", ".join(f"{a.aval.dtype}{list(a.aval.shape)}" for a in eqn.invars)
    if not ops.kind_of(eqn):
        return f"{name} of {operands}"
    if params["kind"] in ops.MARKERS:
        return f"a write of {operands}"
    name = {
        "sum": "all_reduce",
        "gather": f"all_gather along axis {params['axis']}",
        "fill": f"all_gather in place along axis {params['axis']}",
        "scatter": f"reduce_scatter along axis {params['axis']}",
        "broadcast": f"broadcast from replica {params['root']}",
    }[params["kind"]]
    return f"{name} of {operands}" + (f" at {params['label']}" if params["label"] else "")


def _zero(_: object) -> int:
    return 0


def _check_same(cuts: Sequence[jaxprs.Eqn | None]) -> None:
    if len(cuts) > 1 and len(seen := dict.fromkeys(map(describe, cuts))) > 1:
        first, second, *_ = seen
        raise ValueError(
            "The replicas have different numbers of rows, and so reach different collectives: "
            f"{first} on one, {second} on another, at {jaxprs.place(next(filter(None, cuts)))}. "
            "Sum over the rows before all_reduce or a write, or use all_gather, and make the same "
            "calls whatever the number of rows."
        )
