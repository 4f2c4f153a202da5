"""Which values differ among the programs for unequal shapes, as `len(rows)` does.

Each value gets a hash of how it is computed. Two programs agree on it only if the hashes are equal.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from xla_py.collectives import ops
from xla_py.replicas import flow
from xla_py.tracing import jaxprs

Hashes = list[int]


def differing(
    programs: Sequence[jaxprs.Jaxpr], arguments: Sequence[Sequence[Any]], axis: str
) -> list[bool]:
    """Marks the results that may differ. Refuses a write, or a path to a collective, that may.

    Args:
      arguments: each program's. A value that all programs get can stand as any number of its own.
    """
    readers = [_Reader(axis) for _ in programs]
    results = [
        reader.read(program, [*map(_of_value, args)])
        for reader, program, args in zip(readers, programs, arguments, strict=True)
    ]
    # The schedule refuses programs that make different numbers of claims.
    for claims in zip(*(reader.claims for reader in readers), strict=False):
        if len({value for _, value in claims}) > 1:
            raise ValueError(claims[0][0])
    return [len(set(hashes)) > 1 for hashes in zip(*results, strict=True)]


class _Reader:
    """
    Attributes:
      claims: for each value that must be equal in all programs, the complaint and its hash.
    """

    def __init__(self, axis: str) -> None:
        self.claims: list[tuple[str, int]] = []
        self._axis, self._cuts = axis, itertools.count()

    def read(self, jaxpr: jaxprs.Jaxpr, args: Hashes) -> Hashes:
        env = jaxprs.Env(jaxpr, args, _of_value)
        for eqn in jaxprs.live(jaxpr):
            env.write(eqn.outvars, self._apply(eqn, env.read(eqn.invars)))
        return env.read(jaxprs.bare(jaxpr).outvars)

    def _apply(self, eqn: jaxprs.Eqn, operands: Hashes) -> Hashes:
        if flow.is_collective(eqn, self._axis):
            if ops.kind_of(eqn) == "agree":
                self.claims.append((flow.complaint(eqn), operands[0]))
            return [next(self._cuts) for _ in eqn.outvars]
        match eqn.primitive.name:
            case "scan":
                scan = jaxprs.Scan.of(eqn)
                results = self._loop(scan.body, *scan.arguments(operands))
                return [hash((each, *scan.options.values())) for each in results]
            case "while":
                loop = jaxprs.While.of(eqn)
                for_test, for_body, carry = loop.arguments(operands)
                carry = self._loop(loop.body, for_body, carry, [])
                return self._decided(eqn, self.read(loop.test, for_test + carry)[0], carry)
            case "cond":
                branches = [self.read(branch, operands[1:]) for branch in eqn.params["branches"]]
                return self._decided(eqn, operands[0], [*map(hash, zip(*branches, strict=True))])
        if (body := jaxprs.called(eqn)) is not None:
            return self.read(body, operands)
        whole = hash((eqn.primitive, self._of_parameter([*eqn.params.values()]), *operands))
        return [hash((whole, i)) for i in range(len(eqn.outvars))]

    def _decided(self, eqn: jaxprs.Eqn, condition: int, results: Hashes) -> Hashes:
        if inner := flow.first_collective(eqn, self._axis):
            self.claims.append((flow.divergence(eqn, inner), condition))
        return [hash((condition, each)) for each in results]

    def _loop(self, body: jaxprs.Jaxpr, consts: Hashes, carry: Hashes, xs: Hashes) -> Hashes:
        """A carried value stands for the starts and the steps of all that it ever depends on."""
        stepped = _Reader(self._axis).read(body, consts + carry + xs)
        bits = [1 << i for i in range(len(carry))]
        sources = flow.carried(body, [0] * len(consts), bits, [0] * len(xs), self._stop_at_cuts)
        parts = list(zip(carry, stepped, bits, strict=False))
        carry = [hash(tuple(p[:2] for p in parts if p[2] & mask)) for mask in sources[: len(carry)]]
        return self.read(body, consts + carry + xs)

    def _stop_at_cuts(self, eqn: jaxprs.Eqn, _: flow.Marks) -> flow.Marks | None:
        return [0] * len(eqn.outvars) if flow.is_collective(eqn, self._axis) else None

    def _of_parameter(self, value: Any) -> Hashable:
        if isinstance(value, tuple | list):
            return tuple(map(self._of_parameter, value))
        if jaxprs.is_jaxpr(value):
            return tuple(self.read(value, [*range(len(jaxprs.bare(value).invars))]))
        # A function is a new object in each trace, and what it computes is in a jaxpr beside it.
        return None if callable(value) else repr(value)


def _of_value(value: Any) -> int:
    if isinstance(value, jax.Array):
        return id(value)
    array = np.asarray(value)
    return hash((array.shape, array.tobytes()))
