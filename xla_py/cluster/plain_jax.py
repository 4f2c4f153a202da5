"""Sees a thread wait in plain JAX, whose calls are not numbered but may need other workers."""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import time
import types
from typing import Any

import jax

_JITTED = type(jax.jit(lambda: None))
_NAMES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")


class Watch:
    """Numbers the calls in which one thread blocks."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._place: Any = None
        self._calls = 0
        self._waits: bool | None = None

    def blocked_call(self, possible: bool, process_is_idle: bool) -> int:
        """The number of the call that has not returned since the last look, or else 0."""
        frame = sys._current_frames().get(self._thread) if possible else None
        if frame is None:
            self._place = None
            return 0
        in_jax = frame.f_globals.get("__name__", "").startswith("jax.")
        # A repeated call of a jitted function has no frame of its own, and all rounds of a loop
        # look alike. Only the thread's clock shows that it is still the same call.
        clock = time.pthread_getcpuclockid(self._thread)
        place = frame, frame.f_lasti, in_jax or time.clock_gettime(clock)
        if place != self._place:
            self._place, self._waits = place, None
            self._calls += 1
        elif in_jax:
            self._waits = any(map(_spans_workers, list(frame.f_locals.values())))
        elif not process_is_idle:
            return 0
        elif self._waits is None:
            self._waits = False
            with contextlib.suppress(Exception):  # The program's objects may be anything.
                self._waits = any(map(_is_jax_work, named_in_call(frame)))
        return self._calls if self._waits else 0


def named_in_call(frame: types.FrameType) -> list[Any]:
    """The values of the dotted names in the expression that a frame is evaluating."""
    past = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    start = _start(past[-1])
    scope = frame.f_globals | dict(frame.f_locals)
    values: list[Any] = []
    is_dotted = False
    for instruction, following in itertools.pairwise(past):
        name, argument = instruction.opname, instruction.argval
        if is_dotted and name in ("LOAD_ATTR", "LOAD_METHOD"):
            if not isinstance(values[-1], jax.Array):  # An array's methods work on the array.
                values[-1] = inspect.getattr_static(values[-1], argument, None)
        elif any(kind in name for kind in _NAMES):
            # One instruction may handle two names, and then has the place of the first.
            keys = argument if isinstance(argument, tuple) else [argument]
            for key, place in zip(keys, (instruction, following), strict=False):
                if is_dotted := _start(place) >= start:
                    values.append(scope.get(key))
        elif name not in ("PUSH_NULL", "EXTENDED_ARG"):
            is_dotted = False
    return values


def _start(instruction: dis.Instruction) -> tuple[int, int]:
    line, _, column, _ = instruction.positions or [None] * 4
    return line or 0, column or 0


def _is_jax_work(value: Any, depth: int = 6) -> bool:
    if isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    if isinstance(value, dict | list | tuple):
        inner = list(value.values() if isinstance(value, dict) else value)[:100]
        return depth > 0 and any(_is_jax_work(each, depth - 1) for each in inner)
    return type(value) in (_JITTED, jax.stages.Compiled) or _spans_workers(value)


def _spans_workers(value: object) -> bool:
    values = value if type(value) in (list, tuple) else [value]
    return any(
        isinstance(x, jax.Array)
        and not isinstance(x, jax.core.Tracer)
        and not x.is_fully_addressable
        for x in values  # type: ignore[attr-defined]
    )
