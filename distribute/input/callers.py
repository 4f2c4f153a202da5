"""Tells how the user's code reads an iterator.

`for batch in dataset` goes on to ask for the end, and three calls of `next` never do. The iterator
protocol hides that difference, but a save after an epoch's last batch depends on it. Nothing here
keeps a frame, which would keep its locals.
"""

import dis
import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

Path = tuple[tuple[CodeType, int], ...]


class Caller(NamedTuple):
    """An instruction that asked for an item."""

    frame_id: int
    code: CodeType
    offset: int

    @property
    def expects_end(self) -> bool:
        """Whether it is a `for` statement, or a `next` with a default or a handler for the end."""
        return bool(_loop(self.code, self.offset))

    @property
    def is_for(self) -> bool:
        return dis.opname[self.code.co_code[_instruction(self.code, self.offset)]] == "FOR_ITER"

    @property
    def asks_once(self) -> bool:
        """Whether it is a `for` statement that always leaves in its first round."""
        own = _instruction(self.code, self.offset)
        while dis.opname[self.code.co_code[own - 2]] == "EXTENDED_ARG":
            own -= 2
        jumps = (each for each in dis.get_instructions(self.code) if "BACKWARD" in each.opname)
        return self.is_for and all(each.argval != own for each in jumps)

    @property
    def is_looping(self) -> bool:
        """Whether this thread is still within a loop that will ask again."""
        loop = _loop(self.code, self.offset)
        return bool(loop) and any(
            id(frame) == self.frame_id and frame.f_code is self.code and frame.f_lasti in loop
            for frame in _outward(sys._getframe())
        )


def caller() -> Caller:
    """Who is asking the `__next__` that calls this, beyond wrappers such as progress bars."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_name == "__next__" or frame.f_code.co_flags & inspect.CO_GENERATOR
    ):
        frame = frame.f_back
    return Caller(id(frame), frame.f_code, frame.f_lasti)


def path() -> Path:
    """The calls that led to the function that calls this, innermost first."""
    frames = _outward(sys._getframe(1).f_back)
    return tuple((frame.f_code, _instruction(frame.f_code, frame.f_lasti)) for frame in frames)


def is_in(who: Caller, calls: Path) -> bool:
    """Whether one instruction made an iterator and reads it, as `list(dataset)` does."""
    return (who.code, _instruction(who.code, who.offset)) in calls


def is_look(who: Caller, calls: Path) -> bool:
    """Whether the iterator was made only to be passed to this call, as in `next(iter(dataset))`."""
    code, made = calls[0]
    if code is not who.code or dis.opname[code.co_code[made]] != "CALL":
        return False
    later = (each for each in dis.get_instructions(code) if each.offset > made)
    after = next(each for each in later if each.opname != "LOAD_CONST")  # A default may follow.
    return _instruction(code, after.offset) == _instruction(code, who.offset)


def is_cycled(iterator: object) -> bool:
    """Whether `itertools.cycle` reads it. This searches the heap."""
    return any(type(each) is itertools.cycle for each in gc.get_referrers(iterator))


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _instruction(code: CodeType, offset: int) -> int:
    """An offset that stays the same when the interpreter specializes the instruction."""
    while dis.opname[code.co_code[offset]] == "CACHE":
        offset -= 2
    if dis.opname[code.co_code[offset]] == "PRECALL":  # Python 3.11 may make the call from here.
        return offset + 4
    return offset


@functools.lru_cache(maxsize=256)
def _loop(code: CodeType, offset: int) -> range:
    """The offsets from which the instruction at `offset` will go on until the iterator ends."""
    program, offset = dis.Bytecode(code), _instruction(code, offset)
    instructions = list(program)
    own = next(each for each in instructions if each.offset == offset)
    if own.opname == "FOR_ITER":
        return range(offset, own.argval)
    entries = program.exception_entries  # type: ignore[attr-defined]
    handlers = [entry.target for entry in entries if entry.start <= offset < entry.end]
    caught = [each.argval for at in handlers for each in instructions if at < each.offset <= at + 4]
    if "StopIteration" in caught or (own.opname == "CALL" and own.arg == 2):
        loops = [range(x.offset, x.argval) for x in instructions if x.opname == "FOR_ITER"]
        return min((x for x in loops if offset in x), key=len, default=range(len(code.co_code)))
    return range(0)
