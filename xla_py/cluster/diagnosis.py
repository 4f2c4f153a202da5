"""Decides, from every worker's status, whether the job can go on and who is at fault.

Nothing here reads a clock or a socket: the watchdog on the chief passes both in.
"""

import dataclasses
import itertools
import operator
from collections.abc import Hashable, Sequence

from xla_py.cluster.progress import HISTORY, TRACING, Entry, Status

WARN_SECONDS = 30.0
# How long a state that a healthy job may pass through must last to count as a fault.
SETTLE_SECONDS = 1.2
# The limits of long work, as multiples of the job's: while every worker is idle, and in all.
# They are half an hour, a day and an hour by default.
IDLE_TIMES, LONGEST_TIMES, LONGEST_TRACING_TIMES = 3, 144, 6
_INPUT = "waiting for input"
_LAST = "running on after others have finished"
SAME_CALLS = "Every worker must make the same calls, with the same shapes, in the same order."
LONGER_LIMIT = "If that is normal for this job, raise timeout_seconds."


def names(workers: Sequence[int]) -> str:
    """'worker 1', or 'worker 1, worker 2 and worker 5', so that a search finds each."""
    shown = [f"worker {worker}" for worker in workers[:16]]
    if len(workers) > len(shown):
        shown.append(f"{len(workers) - len(shown)} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def both_sides(step: int, sides: dict[int, str], advice: str = SAME_CALLS) -> str:
    """Shows two workers' descriptions, cut down to where they differ if they are long."""
    same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, *sides.values())))
    start = max(0, same - 400)
    lines = [f"{names(sorted(sides))} disagree at step {step}."]
    for worker, text in sorted(sides.items()):
        before, after = "..." * (start > 0), "..." * (len(text) > start + 1000)
        lines.append(f"  worker {worker}: {before}{text[start : start + 1000]}{after}")
    return "\n".join([*lines, advice])


def died(worker: int, step: int) -> str:
    return (
        f"worker {worker} died at step {step}: it was killed or it crashed. "
        "See its log, and check whether its host ran out of memory."
    )


def silent(workers: Sequence[int], step: int, seconds: float) -> str:
    return (
        f"no sign of life from {names(workers)} for {seconds:.0f} s, at step {step}: the link is "
        "cut, the host is down, or the process is stopped or holds Python's global lock. "
        "In that last case its own log has its stack."
    )


def missing(workers: Sequence[int], addresses: Sequence[str], seconds: float) -> str:
    where = ", ".join(addresses[worker] for worker in workers[:16])
    return f"{names(workers)} ({where}) did not arrive within {seconds:.0f} s of start-up."


@dataclasses.dataclass
class Review:
    fault: str | None = None
    warning: str | None = None
    suspects: list[int] = dataclasses.field(default_factory=list)  # Whose stacks are wanted.
    silent: list[int] = dataclasses.field(default_factory=list)  # Who the message says is.
    finished: bool = False


@dataclasses.dataclass
class _Wait:
    """Some workers hold up the job."""

    key: Hashable  # Changes when they move on.
    culprits: list[int]
    what: str
    has_limit: bool = True  # Or else only that of the culprits' spells.
    hopeless: str | None = None  # The fault, if they will never move on.
    settle_seconds: float = SETTLE_SECONDS


@dataclasses.dataclass
class _Spell:
    """One worker's time at something that has a limit even if no other worker waits for it."""

    activity: str
    number: int
    began: float


class Judge:
    """Keeps each worker's latest status, and how long the job has stood still."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.statuses: dict[int, Status] = {}
        self._addresses = addresses
        self._heard: dict[int, float] = {}
        self._history: dict[int, tuple[int, Entry]] = {}
        self._mismatch: str | None = None
        self._now = 0.0
        self._key: Hashable = None
        self._since = 0.0
        self._excused = 0.0
        self._limits: set[float] = set()
        self._spells: dict[int, _Spell] = {}
        self._last_effort = 0.0  # Of any worker, since one may be waiting for another's part.
        self._warned: dict[str, Hashable] = {}

    @property
    def absent(self) -> list[int]:
        return [worker for worker in range(len(self._addresses)) if worker not in self.statuses]

    def hear(self, worker: int, status: Status) -> None:
        if status.effort != self.statuses.get(worker, status).effort:
            self._last_effort = self._now
        self.statuses[worker] = status
        self._heard[worker] = self._now
        for entry in map(Entry._make, status.history):
            other, seen = self._history.setdefault(entry.number, (worker, entry))
            if seen.description != entry.description and not (seen.on_host and entry.on_host):
                sides = {other: seen.description, worker: entry.description}
                self._mismatch = self._mismatch or both_sides(min(seen.step, entry.step), sides)
        if len(self._history) > 4 * HISTORY:
            self._history = dict(sorted(self._history.items())[-2 * HISTORY :])

    def step(self) -> int:
        """The job's step. A lost worker's own last report is up to a heartbeat old."""
        return max(status.step for status in self.statuses.values())

    def review(self, now: float, timeout: float) -> Review:
        """Looks at the job `now` seconds after start-up."""
        elapsed, self._now = now - self._now, now
        if absent := self.absent:
            text = missing(absent, self._addresses, now)
            if now > timeout:
                return Review(fault=text)
            return Review(warning=self._once("absent", True, text) if now > WARN_SECONDS else None)
        if fault := self._mismatch or self._left_early():
            return Review(fault=fault)
        if all(s.exiting and not (s.inside or s.comparing) for s in self.statuses.values()):
            return Review(finished=True)

        self._follow_spells()
        wait = self._find_wait()
        key = wait and wait.key
        if key != self._key:
            self._key, self._since, self._excused, self._limits = key, now, 0.0, set()
        elif wait and any(self.statuses[worker].busy for worker in wait.culprits):
            self._excused += elapsed

        # A barrier's limit lasts as long as the wait: its end and the late worker's arrival are
        # reported separately.
        limits = {status.limit for status in self.statuses.values() if status.limit is not None}
        limits = self._limits = limits | self._limits if wait else limits
        limit = max(limits, default=timeout)
        warn_after = max(WARN_SECONDS, limit / 2) if limits else WARN_SECONDS
        quiet = now - min(self._heard.values())
        if quiet > max(limit, timeout):
            return self._silence(quiet, fatal=True)
        # A silent worker's status is stale, so whatever else seems wrong follows from that.
        if quiet > max(min(limit / 2, WARN_SECONDS / 2), 2.0):
            if wait and wait.has_limit and now - self._since - self._excused > limit:
                return self._silence(quiet, fatal=True)
            return self._silence(quiet, fatal=False) if quiet > warn_after else Review()
        review = self._review_wait(wait, limit, warn_after, quiet) if wait else Review()
        return review if review.fault else self._review_spells(review, wait, max(limit, timeout))

    def _follow_spells(self) -> None:
        some_left = any(status.exiting for status in self.statuses.values())
        for worker, status in self.statuses.items():
            last = some_left and not status.exiting
            activity = status.busy or (_INPUT if status.waiting_for else _LAST if last else None)
            spell = self._spells.pop(worker, None)
            if activity is None:
                continue
            if spell is None or (spell.activity, spell.number) != (activity, status.spell):
                spell = _Spell(activity, status.spell, self._now)
            self._spells[worker] = spell

    def _review_spells(self, review: Review, wait: _Wait | None, limit: float) -> Review:
        """Adds to `review` the workers that have been at one thing for too long."""
        left = {}
        for worker, spell in sorted(self._spells.items()):
            if spell.activity == _INPUT and wait and wait.has_limit:
                continue  # The wait has a better idea of who is at fault.
            idle = 1 if spell.activity == _INPUT else IDLE_TIMES
            longest = LONGEST_TRACING_TIMES if spell.activity == TRACING else LONGEST_TIMES
            idle_since = max(spell.began, self._last_effort)
            left[worker] = min(idle_since + idle * limit, spell.began + longest * limit) - self._now
        if not (late := [worker for worker, seconds in left.items() if seconds < 2]):
            return review
        spell = self._spells[min(late, key=left.__getitem__)]
        late = [worker for worker in late if self._spells[worker].activity == spell.activity]
        review.suspects = late[:2]
        if min(left.values()) < 0:
            what = spell.activity
            if (idle_seconds := self._now - self._last_effort) > limit:
                what += f", and no worker has computed, read or written for {idle_seconds:.0f} s"
            review.fault = self._stuck(late, self._now - spell.began, what)
        return review

    def _stuck(self, workers: list[int], seconds: float, what: str) -> str:
        return (
            f"{names(workers)} got stuck at step {self.statuses[workers[0]].step} for "
            f"{seconds:.0f} s: {what}. {LONGER_LIMIT}{self._stacks(workers)}"
        )

    def _stacks(self, workers: list[int]) -> str:
        return "".join(
            f"\nWhere worker {worker} is:\n{self.statuses[worker].stack.rstrip()}"
            for worker in workers[:2]
            if self.statuses[worker].stack
        )

    def _review_wait(self, wait: _Wait, limit: float, warn_after: float, quiet: float) -> Review:
        waited = self._now - self._since
        if wait.hopeless and waited - self._excused - quiet > wait.settle_seconds:
            return Review(fault=wait.hopeless)
        if waited < min(limit, warn_after) - 2:
            return Review()
        review = Review(suspects=wait.culprits[:2])
        who, first = names(wait.culprits), self.statuses[wait.culprits[0]]
        counted = waited - self._excused
        if wait.has_limit and counted > limit:
            review.fault = self._stuck(wait.culprits, counted, wait.what)
        elif waited > warn_after:
            busy = next(filter(None, (self.statuses[w].busy for w in wait.culprits)), None)
            text = f"waited {waited:.0f} s for {who} at step {first.step}: {wait.what}"
            text += f" ({busy})." if busy and busy != wait.what else "."
            text += "" if busy == "compiling" else self._stacks(wait.culprits)
            review.warning = self._once("wait", (wait.key, busy), text)
        return review

    def _once(self, kind: str, key: Hashable, text: str) -> str | None:
        repeated = self._warned.get(kind) == key
        self._warned[kind] = key
        return None if repeated else text

    def _silence(self, longest: float, fatal: bool) -> Review:
        lost = [w for w, heard in sorted(self._heard.items()) if self._now - heard > longest * 0.6]
        text = silent(lost, self.step(), longest)
        if fatal:
            return Review(fault=text, silent=lost)
        warning = self._once("silent", min(self._heard.values()), text)
        return Review(warning=warning, silent=lost if warning else [])

    def _left_early(self) -> str | None:
        front = max(self.statuses, key=lambda worker: self.statuses[worker].number)
        ahead = self.statuses[front]
        for worker, status in sorted(self.statuses.items()):
            if status.exiting and status.number < ahead.number:
                return _exited(worker, status, f"worker {front} went on to: {ahead.operation}")
        return None

    def _find_wait(self) -> _Wait | None:
        statuses = dict(sorted(self.statuses.items()))
        last = min(status.number for status in statuses.values())
        rear = {worker: status for worker, status in statuses.items() if status.number == last}

        failer = max(statuses, key=lambda worker: statuses[worker].failed)
        failed = statuses[failer].failed
        if spared := [w for w, s in statuses.items() if s.failed < failed <= s.number]:
            fault = (
                f"worker {failer} failed at step {statuses[failer].step} in an operation that "
                f"{names(spared)} did not fail in: {statuses[failer].error}"
            )
            return _Wait(("failed", failed), spared, "it is still running", True, fault, 3.0)

        for worker, status in rear.items():
            if status.waiting_for and (wait := self._find_channel_wait(worker, status.waiting_for)):
                return wait

        inside = [worker for worker, status in rear.items() if status.inside]
        if len(rear) < len(statuses):
            ahead = next(worker for worker in statuses if worker not in rear)
            if late := [worker for worker in rear if worker not in inside]:
                what = f"worker {ahead} is waiting in [{statuses[ahead].operation}]"
                return _Wait(("before", last), late, what)
        if inside:
            return _Wait(("in", last), inside, f"[{rear[inside[0]].operation}] has not finished")
        if blocked := {worker: s.in_jax for worker, s in statuses.items() if s.in_jax}:
            absent = [w for w, s in statuses.items() if w not in blocked and not s.exiting]
            what = (
                f"worker {min(blocked)} is waiting in a JAX operation on an array that spans "
                "workers, which all of them must run"
            )
            return _Wait(("jax", *blocked.items()), absent or list(blocked), what)
        working = [worker for worker, status in statuses.items() if not status.exiting]
        if not working:
            slow = [worker for worker, status in statuses.items() if status.comparing]
            return _Wait("comparing", slow, "the last check that all agree has not finished")
        for worker, status in statuses.items():
            if status.exiting and status.exit_status:
                return _Wait(
                    "exit", working, f"worker {worker} exited with status {status.exit_status}"
                )
        if len(working) < len(statuses):
            return _Wait("exit", working, "the others have finished", has_limit=False)
        if self._spells:
            worker, oldest = min(self._spells.items(), key=lambda item: item[1].began)
            alike = [w for w in sorted(self._spells) if self._spells[w].activity == oldest.activity]
            return _Wait((worker, oldest.began), alike, oldest.activity, has_limit=False)
        return None

    def _find_channel_wait(self, waiter: int, channel: str) -> _Wait | None:
        statuses = self.statuses
        needed = statuses[waiter].rounds.get(channel, 0)
        slow = sorted(w for w, status in statuses.items() if status.rounds.get(channel, 0) < needed)
        if not slow:
            return None
        what = f"worker {waiter} is waiting for its part of the input"
        hopeless = None
        for worker in slow:
            status = statuses[worker]
            if status.exiting:
                hopeless = _exited(worker, status, f"worker {waiter} went on to the next batch.")
            elif channel in status.closed:
                sides = {worker: "stopped reading the input", waiter: "reads the next batch"}
                hopeless = both_sides(status.step, sides)
        return _Wait((channel, needed, hopeless is None), slow, what, hopeless=hopeless)


def _exited(worker: int, status: Status, others: str) -> str:
    cause = f" ({status.error})" if status.error else ""
    return f"worker {worker} exited at step {status.step}{cause}, but {others}\n{SAME_CALLS}"
