"""Runs one program for each shape of input, side by side, with shared collectives.

A collective inside a `switch` on the replica deadlocks. So each stretch of compute that touches a
replica's own data runs in a `switch`, and each collective runs once, between them. What depends
only on state and on the results of collectives, such as an optimizer's update, also runs outside:
all replicas then round alike, and those without data receive it too. With one shape and no idle
replica there is no `switch`.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xla_py.collectives import ops
from xla_py.collectives import transport as transports
from xla_py.replicas import flow, schedule
from xla_py.tracing import jaxprs


class Value(NamedTuple):
    array: Any
    local: bool = False  # It means something only on the replicas that run its program.


Values = list[Value]
Cut = tuple[jaxprs.Eqn, ...]


class Lockstep:
    """Works inside `shard_map`. Lists named `each` have an entry for each program.

    Args:
      programs: the program that each replica runs, or None if it is idle. The first replica that
        is not idle runs program 0.
    """

    def __init__(
        self,
        axis: str,
        programs: Sequence[int | None],
        transport: transports.Transport,
        token: jax.Array | None,
    ) -> None:
        self.token = token
        self._axis, self._transport = axis, transport
        self._size = len(programs)
        self._active = [i for i, program in enumerate(programs) if program is not None]
        self._count = len(set(programs) - {None})
        self._has_idle = None in programs
        self._even = self._count == 1 and not self._has_idle
        if not self._even:
            table = np.array([self._count if p is None else p for p in programs], np.int32)
            self._branch = jnp.asarray(table)[lax.axis_index(axis)]

    def run(self, programs: Sequence[jaxprs.Jaxpr], each: Sequence[Values]) -> list[Values]:
        envs = [jaxprs.Env(*pair, Value) for pair in zip(programs, each, strict=True)]
        plan = schedule.stages(programs, self._axis)
        last_use = {} if self._even else _last_uses(programs, plan)
        for level, stage in enumerate(plan):
            waiting = [self._run_shared(*pair) for pair in zip(stage.compute, envs, strict=True)]
            if any(waiting):
                kept = [
                    [var for eqn in eqns for var in eqn.outvars if last_use.get(var, 0) > level]
                    for eqns in waiting
                ]
                self._switch(waiting, kept, envs)
            self._run_cuts(stage.cuts, envs)
        return [env.read(jaxprs.bare(p).outvars) for p, env in zip(programs, envs, strict=True)]

    def own(self, each: Sequence[Value]) -> jax.Array:
        """Each replica's value from its own program. An idle one gets zeros."""
        arrays = [value.array for value in each]
        result = arrays[0]
        for index, array in enumerate(arrays):
            if array is not arrays[0]:
                result = jnp.where(self._branch == index, array, result)
        if self._has_idle:
            result = jnp.where(self._branch == self._count, jnp.zeros_like(result), result)
        return result

    def state(self, each: Sequence[Value], differs: bool = False) -> jax.Array:
        """A value that idle replicas must hold too, such as their block of a sharded variable.

        Args:
          differs: the programs compute it with different constants.
        """
        if not differs and not any(value.local for value in each):
            return each[0].array
        if self._has_idle:
            raise ValueError(
                "A replica has no rows in this step, but its block of a sharded value depends on "
                "them. Reduce what the update uses with all_reduce first."
            )
        return self.own(each)

    def _agreed(self, each: Sequence[Value]) -> jax.Array:
        """A value that is known to be equal on the active replicas, for all replicas."""
        if not each[0].local:
            return each[0].array
        call = transports.Round("broadcast", (0,), self._active[0])
        return self._exchange(call, [jnp.asarray(each[0].array)])[0]

    def _exchange(self, call: transports.Round, arrays: list[jax.Array]) -> list[jax.Array]:
        # An empty operand crashes the compiler of jax 0.11. A stand-in keeps the round's checks.
        sent = [x if x.size else jnp.zeros(self._size) for x in arrays]
        axes = tuple(axis if x.size else 0 for x, axis in zip(arrays, call.axes, strict=True))
        self.token, results = self._transport(
            dataclasses.replace(call, axes=axes), self.token, sent
        )
        return [
            y if x.size else jnp.zeros(ops.result_shape(x, call.kind, axis, self._size), x.dtype)
            for x, y, axis in zip(arrays, results, call.axes, strict=True)
        ]

    def _run_shared(self, eqns: list[jaxprs.Eqn], env: jaxprs.Env[Value]) -> list[jaxprs.Eqn]:
        """Runs the equations that need no replica's own data, and returns the others."""
        waiting = []
        for eqn in eqns:
            operands = env.read(eqn.invars)
            if not self._even and (jaxprs.has_side_effect(eqn) or any(v.local for v in operands)):
                waiting.append(eqn)
                env.write(eqn.outvars, [Value(None, True)] * len(eqn.outvars))
            else:
                results = jaxprs.bind(eqn, [value.array for value in operands])
                env.write(eqn.outvars, [Value(result) for result in results])
        return waiting

    def _switch(
        self, eqns: list[list[jaxprs.Eqn]], kept: list[list[Any]], envs: list[jaxprs.Env[Value]]
    ) -> None:
        # Results of one type share an output, so the programs' gradients need no second copy.
        slots: list[dict[Any, Any]] = []
        for variables in kept:
            seen: collections.Counter[Any] = collections.Counter()
            slots.append({})
            for var in variables:
                kind = jaxprs.shape_of(var.aval)
                seen[kind] += 1
                slots[-1][kind, seen[kind]] = var
        outputs = list(dict.fromkeys(slot for taken in slots for slot in taken))

        def branch(eqns: list[jaxprs.Eqn], taken: dict[Any, Any], env: Any) -> list[Any]:
            for eqn in eqns:
                results = jaxprs.bind(eqn, [value.array for value in env.read(eqn.invars)])
                env.write(eqn.outvars, [Value(result) for result in results])
            return [
                env[taken[s]].array if s in taken else jnp.zeros(s[0].shape, s[0].dtype)
                for s in outputs
            ]

        branches = [
            functools.partial(branch, *args) for args in zip(eqns, slots, envs, strict=True)
        ]
        if self._has_idle:
            branches.append(functools.partial(branch, [], {}, None))
        results = dict(zip(outputs, lax.switch(self._branch, branches), strict=True))
        for taken, env in zip(slots, envs, strict=True):
            env.update({var: Value(results[slot], True) for slot, var in taken.items()})

    def _run_cuts(self, cuts: list[Cut], envs: list[jaxprs.Env[Value]]) -> None:
        def operands(cut: Cut) -> list[Values]:
            return [env.read(eqn.invars) for eqn, env in zip(cut, envs, strict=True)]

        def finish(cut: Cut, each: Sequence[Values]) -> None:
            for eqn, env, results in zip(cut, envs, each, strict=True):
                env.write(eqn.outvars, results)

        rounds = collections.defaultdict(list)
        for cut in cuts:
            name, params = cut[0].primitive.name, cut[0].params
            if name in ("scan", "while", "cond"):
                finish(cut, getattr(self, f"_{name}")(cut, operands(cut)))
            elif not ops.kind_of(cut[0]):
                finish(cut, [self._foreign(cut[0], operands(cut))] * len(cut))
            elif params["kind"] in ops.MARKERS:
                take = self._agreed if params["kind"] == "agree" else self.own
                finish(cut, [[Value(take([each[0] for each in operands(cut)]))]] * len(cut))
            else:
                rounds[params["kind"], params["root"]].append(cut)
        for (kind, root), merged in rounds.items():
            sent = [
                self._sent(cut[0].params, [each[0] for each in operands(cut)]) for cut in merged
            ]
            call = transports.Round(kind, tuple(cut[0].params["axis"] for cut in merged), root)
            for cut, result in zip(merged, self._exchange(call, sent), strict=True):
                finish(cut, [[Value(self._received(cut[0].params, result))]] * len(cut))

    def _sent(self, params: dict[str, Any], each: Values) -> jax.Array:
        x = jnp.asarray(self.state(each) if params["everyone"] else self.own(each))
        if params["kind"] != "scatter" or params["size"] == self._size:
            return x
        blocks = dict(zip(self._active, jnp.split(x, params["size"], params["axis"]), strict=True))
        nothing = jnp.zeros_like(blocks[self._active[0]])
        return jnp.concatenate([blocks.get(i, nothing) for i in range(self._size)], params["axis"])

    def _received(self, params: dict[str, Any], x: jax.Array) -> jax.Array:
        if params["kind"] != "gather" or params["size"] == self._size:
            return x
        blocks = jnp.split(x, self._size, params["axis"])
        return jnp.concatenate([blocks[i] for i in self._active], params["axis"])

    def _foreign(self, eqn: jaxprs.Eqn, each: list[Values]) -> Values:
        if self._has_idle:
            raise ValueError(
                f"{eqn.primitive.name} needs every replica, but one has no rows in this step. "
                "Use drop_remainder=True, or all_reduce and all_gather, which leave it out."
            )
        args = [transports.after(self.token, self.own(arg)) for arg in zip(*each, strict=True)]
        return [Value(result) for result in jaxprs.bind(eqn, args)]

    def _local_rule(self, eqn: jaxprs.Eqn, marks: flow.Marks) -> flow.Marks | None:
        """Predicts `Value.local`, for the values that a loop carries."""
        if flow.is_collective(eqn, self._axis) or self._even:
            return [False] * len(eqn.outvars)
        if not flow.first_collective(eqn, self._axis):
            return [any(marks) or jaxprs.has_side_effect(eqn)] * len(eqn.outvars)
        return None

    def _scan(self, cut: Cut, each: list[Values]) -> list[Values]:
        scans = [jaxprs.Scan.of(eqn) for eqn in cut]
        parts = [scan.arguments(args) for scan, args in zip(scans, each, strict=True)]
        marks = [
            flow.carried(scan.body, _marks(consts), _marks(carry), _marks(xs), self._local_rule)
            for scan, (consts, carry, xs) in zip(scans, parts, strict=True)
        ]

        def step(state: Any, slices: Any) -> Any:
            self.token, carries = state
            args = [
                consts + _values(carry, mark) + _values(x, _marks(xs))
                for (consts, _, xs), carry, mark, x in zip(
                    parts, carries, marks, slices, strict=True
                )
            ]
            results = self.run([scan.body for scan in scans], args)
            carries, ys = zip(
                *(s.results(_arrays(r)) for s, r in zip(scans, results, strict=True)), strict=True
            )
            return (self.token, list(carries)), ys

        start = self.token, [_arrays(carry) for _, carry, _ in parts]
        xs = [_arrays(xs) for _, _, xs in parts]
        (self.token, carries), ys = lax.scan(step, start, xs, **scans[0].options)
        return [_values(c + y, m) for c, y, m in zip(carries, ys, marks, strict=True)]

    def _while(self, cut: Cut, each: list[Values]) -> list[Values]:
        loops = [jaxprs.While.of(eqn) for eqn in cut]
        for_test, for_body, carries = zip(
            *(loop.arguments(args) for loop, args in zip(loops, each, strict=True)), strict=True
        )
        marks = [
            flow.carried(loop.body, _marks(consts), _marks(carry), [], self._local_rule)
            for loop, consts, carry in zip(loops, for_body, carries, strict=True)
        ]

        def run(programs: list[Any], consts: Sequence[Values], arrays: Any) -> list[Values]:
            parts = zip(consts, arrays, marks, strict=True)
            return self.run(
                programs, [fixed + _values(carry, mark) for fixed, carry, mark in parts]
            )

        def tested(arrays: list[list[Any]]) -> Any:
            results = run([loop.test for loop in loops], for_test, arrays)
            return self._agreed([again for (again,) in results]), self.token, arrays

        def step(state: Any) -> Any:
            _, self.token, arrays = state
            return tested(
                [_arrays(r) for r in run([loop.body for loop in loops], for_body, arrays)]
            )

        start = tested([_arrays(carry) for carry in carries])
        _, self.token, arrays = lax.while_loop(lambda state: state[0], step, start)
        return [_values(*pair) for pair in zip(arrays, marks, strict=True)]

    def _cond(self, cut: Cut, each: list[Values]) -> list[Values]:
        index = self._agreed([args[0] for args in each])
        marks = [[0] * len(eqn.outvars) for eqn in cut]

        def branch(programs: Sequence[jaxprs.Jaxpr], token: jax.Array | None) -> Any:
            self.token = token
            results = self.run(programs, [args[1:] for args in each])
            for mark, values in zip(marks, results, strict=True):
                mark[:] = [old or value.local for old, value in zip(mark, values, strict=True)]
            return self.token, [_arrays(values) for values in results]

        by_branch = zip(*(eqn.params["branches"] for eqn in cut), strict=True)
        branches = [functools.partial(branch, programs) for programs in by_branch]
        self.token, arrays = lax.switch(index, branches, self.token)
        return [_values(*pair) for pair in zip(arrays, marks, strict=True)]


def _last_uses(programs: Sequence[jaxprs.Jaxpr], plan: list[schedule.Stage]) -> dict[Any, float]:
    """When each variable is last read. A stage's cuts come half a level after its compute."""
    uses: list[tuple[float, Sequence[jaxprs.Atom]]] = []
    for level, stage in enumerate(plan):
        uses += [(level, eqn.invars) for eqns in stage.compute for eqn in eqns]
        uses += [(level + 0.5, eqn.invars) for cut in stage.cuts for eqn in cut]
    uses += [(len(plan), jaxprs.bare(program).outvars) for program in programs]
    return {atom: when for when, atoms in uses for atom in atoms if not jaxprs.is_literal(atom)}


def _arrays(values: Values) -> list[Any]:
    return [value.array for value in values]


def _marks(values: Values) -> flow.Marks:
    return [value.local for value in values]


def _values(arrays: Sequence[Any], marks: flow.Marks) -> Values:
    return [Value(array, bool(mark)) for array, mark in zip(arrays, marks, strict=False)]
