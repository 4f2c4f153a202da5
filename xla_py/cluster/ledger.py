"""What this worker's programs have computed since the workers last proved that they agree."""

import hashlib
import itertools
import json
from typing import Any, Protocol

from xla_py.cluster import diagnosis
from xla_py.cluster.store import Store

_DIGEST_BYTES = 16
_ADVICE = (
    "Code, constants and arguments that are not per-replica values must be equal on all workers: "
    "compute them alike, or take the chief's with strategy.broadcast. Pass what is a worker's own "
    "as a per-replica argument, made by a distributed dataset or by "
    "strategy.experimental_distribute_values_from_function."
)


class DisagreementError(RuntimeError):
    """The workers did different things where they must do the same. Every worker raises it."""


class Call(Protocol):
    """One call of a program."""

    @property
    def name(self) -> str: ...

    def key(self) -> bytes:
        """Equal on two workers only if their calls compute the same."""

    def facts(self) -> list[str]:
        """The same in words that can follow the name, with the most telling first."""


class Ledger:
    def __init__(self, store: Store, worker_id: int) -> None:
        self.calls: list[tuple[int, Call]] = []  # With the step of each.
        self.has_diverged = False
        self._store = store
        self._worker_id = worker_id

    def all_gather(self, key: str, payload: bytes = b"") -> list[bytes]:
        """The store's, which also proves that all workers have made the same calls.

        Raises:
          DisagreementError: if they have not. The ledger starts afresh either way.
        """
        calls, self.calls = self.calls, []
        keys = [call.key() for _, call in calls]
        digest = hashlib.blake2b(b"".join(keys), digest_size=_DIGEST_BYTES).digest()
        parts = self._store.all_gather(key, digest + payload)
        for worker, part in enumerate(parts):
            if part[:_DIGEST_BYTES] != parts[0][:_DIGEST_BYTES]:
                self.has_diverged = True
                raise DisagreementError(self._explain(key, worker, calls, keys))
        return [part[_DIGEST_BYTES:] for part in parts]

    def _explain(
        self, key: str, other: int, calls: list[tuple[int, Call]], keys: list[bytes]
    ) -> str:
        def both(name: str, value: Any) -> list[Any]:
            own = json.dumps(value).encode() if self._worker_id in (0, other) else b""
            parts = self._store.all_gather(f"{name}/{key}", own)
            return [json.loads(parts[worker]) for worker in (0, other)]

        index, _ = _first_difference(*both("calls", [hashlib.sha256(k).hexdigest() for k in keys]))
        own = [(step, call.name, call.facts()) for step, call in calls[index : index + 1]]
        steps, names, lists = zip(*both("facts", own[0] if own else (0, "it", [])), strict=True)
        _, facts = _first_difference(*lists)
        sides = {0: f"{names[0]} {facts[0]}", other: f"{names[1]} {facts[1]}"}
        return diagnosis.both_sides(max(steps), sides, _ADVICE)


def _first_difference(first: list[str], second: list[str]) -> tuple[int, tuple[str, str]]:
    pairs = enumerate(itertools.zip_longest(first, second, fillvalue="has nothing more"))
    return next((i, pair) for i, pair in pairs if pair[0] != pair[1])
