"""Joins the traces of a replica's function into one program over the whole mesh."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from xla_py.collectives import ops
from xla_py.collectives.group import Group
from xla_py.native import loader
from xla_py.replicas import constants as constants_lib
from xla_py.replicas import degrees, factoring, flow, schedule, shares, streaming, swapping
from xla_py.replicas import pieces as pieces_lib
from xla_py.replicas.lockstep import Lockstep, Value
from xla_py.replicas.pieces import Pieces
from xla_py.replicas.variants import Variants
from xla_py.tracing import executable, frames, jaxprs, placement, staging
from xla_py.tracing.cells import Cell


class _Normalize(staging.Replay):
    """Also brings collectives out of calls, and replaces `jax.lax`'s with ours.

    A sharded variable's gather, and a count of rows, move out of a `cond` or `while` that does not
    change them. They then need no agreement on its condition.
    """

    def __init__(self, state: dict[Cell, Any], axis: str) -> None:
        super().__init__(state)
        self._axis = axis
        self._streams = any(cell.split(axis) for cell in state)
        self._outside = jaxprs.current_trace()
        self._conditional = False

    def concerns(self, eqn: jaxprs.Eqn, args: list[Any]) -> bool:
        # A gather can move into a scan only if no call stands between them.
        if self._streams and jaxprs.called(eqn) and streaming.has_scan(jaxprs.walk([eqn])):
            return True
        return super().concerns(eqn, args) or bool(flow.first_collective(eqn, self._axis))

    def apply(self, eqn: jaxprs.Eqn, args: list[Any]) -> Sequence[Any]:
        if self._conditional and self._can_move(eqn, args):
            with jaxprs.tracing_in(args[0], self._outside):
                return jaxprs.bind(eqn, args)
        if flow.is_collective(eqn, self._axis):
            return ops.translate(eqn, args) or jaxprs.bind(eqn, args)
        before = self._conditional
        self._conditional |= eqn.primitive.name in ("cond", "while")
        results = super().apply(eqn, args)
        self._conditional = before
        return results

    def _can_move(self, eqn: jaxprs.Eqn, args: list[Any]) -> bool:
        if eqn.primitive.name == "convert_element_type":  # It comes before a variable's gather.
            return any(args[0] is value for value in self.state.values())
        kind = ops.kind_of(eqn)
        return (kind == "gather" and eqn.params["everyone"]) or (
            kind == "sum" and eqn.params["label"] == ops.ROWS
        )


class Replicated:
    """The program, which takes the traces' constants and then the arguments.

    Args:
      mirrored_results: all replicas return the same, so give plain arrays and not pieces.

    Attributes:
      uses_token: the program takes the group's token as the first of the written cells.
      results: describes each result.
    """

    def __init__(
        self,
        group: Group,
        variants: Variants,
        written: Sequence[Cell],
        read: Sequence[Cell],
        pieces: Sequence[Pieces | None],
        mirrored_results: bool,
    ) -> None:
        cells = [*written, *read]
        self._group, self._chosen, self._pieces = group, variants.chosen, pieces
        self._splits = [cell.split(group.axis) for cell in cells]
        self._num_written = len(written)
        self._num_consts = [len(constants(trace)) for trace in variants.traces]
        self._mirrored_results = mirrored_results
        pure = [
            self._normalized(trace, view, cells)
            for trace, view in zip(variants.traces, variants.replicas, strict=True)
        ]
        shares.check_weights(pure[0])
        if group.size > 1:  # Before the rewrites, which drop the claims that no result depends on.
            self._check(pure, variants, cells)
        self._programs = list(map(self._rewritten, pure, variants.replicas))
        cuts = [
            e
            for e in jaxprs.walk(jaxprs.live(self._programs[0]))
            if flow.is_collective(e, group.axis)
        ]
        self.collectives = [
            schedule.describe(eqn) for eqn in cuts if ops.kind_of(eqn) not in ops.MARKERS
        ]
        # With unequal shapes, even a write may have to be sent to the other replicas.
        uneven = set(self._chosen) != {0}
        self.uses_token = group.token is not None and bool(cuts if uneven else self.collectives)
        self.results = self._describe_results([(view.rows,) for view in variants.replicas])
        self._differs = [False] * (len(written) + len(self.results))
        if len(self._programs) > 1:
            arguments = [
                [*range(len(cells)), *constants(trace), *range(-len(pieces), 0)]
                for trace in variants.traces
            ]
            self._differs = constants_lib.differing(self._programs, arguments, group.axis)
        if None in self._chosen:
            self._check_nothing_is_carried()

    def program(self, name: str, xla_only: bool) -> executable.Program:
        def call(written: list[Any], read: list[Any], inputs: list[Any]) -> Any:
            token = None
            if self.uses_token:
                token, *written = written
                token = executable.announce(token, self.collectives)
            token, values, results = self._sharded(xla_only)(token, written + read, inputs)
            if len(self._group.mesh.axis_names) > 1:  # Or XLA may split them along the others.
                whole = placement.replicated(self._group.mesh)
                layout = whole if self._mirrored_results else self._group.by_replica
                results = jax.lax.with_sharding_constraint(results, layout)
            return [token, *values] if self.uses_token else values, results

        return executable.Program(name, call, self.collectives, xla_only)

    def _normalized(
        self, trace: staging.Trace, view: frames.Replica, cells: list[Cell]
    ) -> jaxprs.Jaxpr:
        """Maps (cells, constants, arguments) to (written cells, results), with no refs."""
        axis = self._group.axis

        def pure(values: list[Any], inputs: list[Any]) -> list[Any]:
            replay = _Normalize(dict(zip(cells, values, strict=True)), axis)
            rest = iter(inputs)
            args = [c if isinstance(c, Cell) else next(rest) for c in trace.captured] + list(rest)
            results = replay.evaluate(trace.jaxpr, args)
            return [replay.state[cell] for cell in cells[: self._num_written]] + results

        inputs = [var.aval for var in trace.jaxpr.invars]
        inputs = [
            jaxprs.shape_of(aval)
            for i, aval in enumerate(inputs)
            if i >= len(trace.captured) or not isinstance(trace.captured[i], Cell)
        ]
        with frames.entered(frames.Frame(replica=view)):
            closed = jax.make_jaxpr(pure)([cell.block(axis) for cell in cells], inputs)
            return staging.without_local_refs(closed)

    def _rewritten(self, program: jaxprs.Jaxpr, view: frames.Replica) -> jaxprs.Jaxpr:
        with frames.entered(frames.Frame(replica=view)):
            if self._group.size > 1:
                program = factoring.factored(streaming.streamed(program))
            return swapping.swapped(program) if self._group.on_cpu and loader.enabled() else program

    def _check(self, programs: list[jaxprs.Jaxpr], variants: Variants, cells: list[Cell]) -> None:
        axis = self._group.axis
        state = [split is not None for split in self._splits]
        for program, count in zip(programs, self._num_consts, strict=True):
            varying = [False] * count + [p is not None for p in self._pieces]
            flow.check_agreement(program, state + varying, axis)

        def step(program: jaxprs.Jaxpr, variants: Variants) -> shares.Step:
            # What was stored or passed in may be anything, unless it is rows or mirrored state.
            inputs = [degrees.given(own, unknown=own) for own in state]
            inputs += [degrees.given(False, unknown=True) for _ in constants(variants.traces[0])]
            inputs += [degrees.given(bool(p), unknown=not (p and p.is_batch)) for p in self._pieces]
            rows = [variants.replicas[i].rows or 1 for i in variants.chosen if i is not None]
            return shares.Step(program, inputs, rows, not any(self._pieces))

        def resized(lengths: Sequence[int]) -> shares.Step | None:
            if variants.resized is None:
                return None
            try:
                other = variants.resized(lengths)
                return step(self._normalized(other.traces[0], other.replicas[0], cells), other)
            except Exception:  # The step is written for one number of rows.
                return None

        shares.check(step(programs[0], variants), resized, axis)

    def _describe_results(self, rows: list[tuple[int | None]]) -> list[Pieces]:
        described = []
        outputs = (jaxprs.bare(program).outvars[self._num_written :] for program in self._programs)
        for atoms in zip(*outputs, strict=True):
            if len(dtypes := {str(atom.aval.dtype) for atom in atoms}) > 1:
                raise ValueError(f"Replicas returned different dtypes in one place: {dtypes}.")
            shapes = [None if index is None else atoms[index].aval.shape for index in self._chosen]
            lengths = [atom.aval.shape[:1] for atom in atoms]
            described.append(pieces_lib.of(shapes, has_rows=lengths == rows))
        return described

    def _check_nothing_is_carried(self) -> None:
        """Refuses a result that looks like the next value of an idle replica's argument."""
        idle = {replica for replica, index in enumerate(self._chosen) if index is None}
        program = jaxprs.bare(self._programs[0])
        for var, pieces in zip(program.invars[::-1], self._pieces[::-1], strict=False):
            if pieces is None or idle <= pieces.absent:
                continue
            marks = flow.spread(program, [each is var for each in program.invars], lambda *_: None)
            results = list(zip(program.outvars, marks, strict=True))[self._num_written :]
            kind = var.aval.shape, var.aval.dtype
            if any(mark and (x.aval.shape, x.aval.dtype) == kind for x, mark in results):
                raise ValueError(
                    f"Replica {min(idle - pieces.absent)} has no rows, so it sits this step out, "
                    f"which would lose its {var.aval.dtype}{list(var.aval.shape)} "
                    "argument. Keep per-replica state in a Variable with synchronization ON_READ, "
                    "and take keys from a RandomStream."
                )

    def _sharded(self, xla_only: bool) -> Any:
        axis, whole = self._group.axis, PartitionSpec()
        each = PartitionSpec(axis)
        cells = [whole if s is None else PartitionSpec(*[None] * s, axis) for s in self._splits]
        inputs = [whole] * sum(self._num_consts) + [each if p else whole for p in self._pieces]
        return jax.shard_map(
            lambda *args: self._on_replica(xla_only, *args),
            mesh=self._group.mesh,
            in_specs=(each, cells, inputs),
            out_specs=(
                each,
                cells[: self._num_written],
                whole if self._mirrored_results else each,
            ),
            axis_names={axis},
            # Gradients are then local, and ordinary loops need no annotations.
            check_vma=False,
        )

    def _on_replica(self, xla_only: bool, token: Any, values: list[Any], inputs: list[Any]) -> Any:
        lockstep = Lockstep(self._group.axis, self._chosen, self._group.transport(xla_only), token)
        uneven = set(self._chosen) != {0}
        rest = iter(inputs)
        each = [
            [*map(Value, values), *(Value(next(rest)) for _ in range(count))]
            for count in self._num_consts
        ]
        for block, pieces in zip(rest, self._pieces, strict=True):
            for index, args in enumerate(each):
                replica = self._chosen.index(index)
                args.append(Value(pieces.unpad(block, replica), uneven) if pieces else Value(block))
        outputs = list(zip(*lockstep.run(self._programs, each), strict=True))

        written = zip(outputs[: self._num_written], self._differs, strict=False)
        updated = [lockstep.state(new, differs) for new, differs in written]
        outputs = outputs[len(updated) :]
        if self._mirrored_results:
            return lockstep.token, updated, [lockstep.state(result) for result in outputs]
        results = [
            lockstep.own([Value(pieces.pad(jax.numpy.asarray(v.array))) for v in result])
            for result, pieces in zip(outputs, self.results, strict=True)
        ]
        return lockstep.token, updated, results


def constants(trace: staging.Trace) -> list[Any]:
    return [value for value in trace.captured if not isinstance(value, Cell)]
