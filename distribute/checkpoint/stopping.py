"""Saves with every manager in use, and exits, once a worker has had SIGTERM."""

import dataclasses
import itertools
import json
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, Protocol

from absl import logging

from distribute.checkpoint import moments, preemption
from distribute.input import datasets
from xla_py.cluster import job as cluster


@dataclasses.dataclass
class Calls:
    """What is known of a manager's calls of `save`. It is the same on all workers.

    Attributes:
      step, saved: the last call's step, and whether that is saved.
      number: the last call's place among those of all managers.
      apart: whether its steps count something else than the others' do, such as epochs.
    """

    step: int = 0
    saved: bool = False
    number: int = 0
    apart: bool = False


class Manager(Protocol):
    directory: Path
    state: dict[str, Any]
    _calls: Calls
    _recorder: moments.Recorder

    def wait(self) -> None: ...

    def _start(self, step: int, then: moments.View | None = None, prune: bool = True) -> None: ...


_managers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serials, _numbers = itertools.count(), itertools.count(1)
# Managers that were dropped count too: workers collect garbage at different times.
_unclosed: set[int] = set()
_last_step = 0
_batches_since_stop = 0


def enter(manager: Manager) -> int:
    """Returns the number to pass to `leave`."""
    if not _unclosed:
        datasets.before_batch.append(_before_batch)
        datasets.before_pass.append(_before_pass)
    _unclosed.add(serial := next(_serials))
    _managers[serial] = manager
    return serial


def leave(serial: int) -> None:
    global _last_step
    _managers.pop(serial, None)
    _unclosed.remove(serial)
    if not _unclosed:
        datasets.before_batch.remove(_before_batch)
        datasets.before_pass.remove(_before_pass)
        _last_step = 0


def note_call(calls: Calls, step: int) -> None:
    global _last_step, _batches_since_stop
    calls.step, calls.saved, calls.number = step, False, next(_numbers)
    calls.apart = step < _last_step - 1
    if calls.apart:
        for other in _managers.values():
            other._calls.apart |= other._calls.step > step + 1
    _last_step, _batches_since_stop = step, 0


def at_call(job: cluster.Job, caller: Manager) -> None:
    """Saves the states as they are now, under the step of this call."""
    plans: list[_Plan] = []
    managers = _in_use(job)
    apart = [x for x in managers if x is not caller and not _follows(x, caller)]
    for manager in managers:
        if manager not in apart:
            plans.append(_Plan(manager, caller._calls.step, None))
    plans += _possible(job, [_recalled(manager, manager) for manager in apart])
    _save(job, plans, managers)
    sys.exit(preemption.EXIT_STATUS)


def _before_pass() -> None:
    if threading.current_thread() is threading.main_thread():
        for manager in list(_managers.values()):
            manager._recorder.protect_counters()


def _before_batch() -> None:
    """Saves the states as the last call of `save` saw them, since the next may come too late."""
    global _batches_since_stop
    job = cluster.current_or_alone()
    if threading.current_thread() is not threading.main_thread() or not job.stop_requested():
        return
    _batches_since_stop += 1
    if _batches_since_stop > 2 or not (managers := _in_use(job)):
        return
    last = managers[0]
    sources = [last if _follows(x, last) and _is_within(x, last) else x for x in managers]
    plans = _possible(job, list(map(_recalled, managers, sources)))
    if len(plans) == len(managers):
        _save(job, plans, managers)
        sys.exit(preemption.EXIT_STATUS)
    # The next call of `save` can do more, but a second batch shows that it may be far off.
    if _batches_since_stop == 2:
        _save(job, plans, [])


@dataclasses.dataclass(frozen=True)
class _Plan:
    manager: Manager
    step: int
    then: moments.View | None


def _in_use(job: cluster.Job) -> list[Manager]:
    """Those that all workers have, the last one called first."""
    own = dict(_managers)
    parts = job.exchange("saving on SIGTERM", json.dumps(list(own)).encode())
    shared = set(own).intersection(*map(json.loads, parts))
    return sorted((own[serial] for serial in shared), key=lambda x: -x._calls.number)


def _follows(manager: Manager, leader: Manager) -> bool:
    calls, lead = manager._calls, leader._calls
    return not (calls.apart or lead.apart) and calls.step <= lead.step


def _is_within(manager: Manager, other: Manager) -> bool:
    return all(key in other.state and other.state[key] is x for key, x in manager.state.items())


def _recalled(manager: Manager, source: Manager) -> _Plan:
    return _Plan(manager, source._calls.step, source._recorder.recall(manager.state))


def _possible(job: cluster.Job, plans: list[_Plan]) -> list[_Plan]:
    parts = job.exchange("saving on SIGTERM", bytes(plan.then is not None for plan in plans))
    return [plan for i, plan in enumerate(plans) if all(part[i] for part in parts)]


def _save(job: cluster.Job, plans: list[_Plan], wanted: list[Manager]) -> None:
    """One manager's failure does not keep the others from saving."""
    warn = logging.warning if job.worker_id == 0 else logging.debug
    errors = []
    for plan in plans:
        manager, calls = plan.manager, plan.manager._calls
        try:
            if not (calls.saved and calls.step == plan.step):
                # A step that it was never offered must not push out the best one.
                manager._start(plan.step, plan.then, prune=calls.step == plan.step)
                calls.step, calls.saved = plan.step, True
            manager.wait()
            warn("Stopping on SIGTERM. Step %d is in %s.", plan.step, manager.directory)
        except (OSError, ValueError, TypeError) as error:
            errors.append(error)
    for manager in wanted:
        if all(plan.manager is not manager for plan in plans):
            warn("Nothing new is in %s: its steps are not those of this loop.", manager.directory)
    if errors:
        raise errors[0]
