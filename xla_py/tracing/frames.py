"""What is being traced on this thread: nothing, a whole program, or one replica's part of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax._src import config, core


class Unanswered(BaseException):
    """Ends a trace that asked about the other replicas before they were traced."""

    def __init__(self, own_value: Hashable) -> None:
        self.own_value = own_value


@dataclasses.dataclass(frozen=True)
class Replica:
    """One replica's view.

    Attributes:
      owner: whatever started the replicas; `xla_py` does not look inside.
      active: the replicas that have data in this step.
      rows: the length of this replica's batch, where its arguments agree on one.
      answers: the results of the `survey` calls still to come. None if all shapes are equal.
      attempt: keeps JAX from reusing a trace that took earlier answers.
      all_rows: the sum of `rows` over the active replicas, or 0 if one has no such number.
    """

    owner: Hashable
    mesh: jax.sharding.Mesh
    axis: str
    active: tuple[int, ...]
    rows: int | None
    answers: Iterator[tuple[Any, ...]] | None = dataclasses.field(compare=False)
    attempt: Hashable
    all_rows: int = dataclasses.field(default=0, compare=False)

    @property
    def size(self) -> int:
        return int(self.mesh.shape[self.axis])

    @property
    def even(self) -> bool:
        """Whether every active replica runs this very trace."""
        return self.answers is None

    @property
    def uniform(self) -> bool:
        """Whether every replica does: none is idle either."""
        return self.even and len(self.active) == self.size

    def survey(self, value: Hashable) -> tuple[Any, ...]:
        """Returns the `value` that each active replica passes here, at no cost at run time."""
        if self.answers is None:
            return (value,) * len(self.active)
        for answer in self.answers:
            # A cached trace of a user's `jit` would skip its survey, and take the last answer.
            moved_on = dataclasses.replace(self, attempt=object())
            _frame._obj.set_local(dataclasses.replace(_frame.value, replica=moved_on))
            return answer
        raise Unanswered(value)


@dataclasses.dataclass(frozen=True)
class Frame:
    xla_only: bool = False  # Use XLA's collectives even where shared memory is available.
    replica: Replica | None = None


# JAX keys its trace caches on this, so a user's inner `jit` is traced again for another frame.
_frame = jax.make_user_context(None)


def current() -> Frame | None:
    return _frame.value


def replica() -> Replica | None:
    frame = current()
    return frame.replica if frame else None


def inside_replica() -> Replica:
    if (view := replica()) is None:
        raise RuntimeError("A collective needs replicas: call it inside strategy.run.")
    return view


@contextlib.contextmanager
def entered(frame: Frame) -> Iterator[None]:
    with _frame(frame):
        if frame.replica is None:
            yield
            return
        mesh, axis = frame.replica.mesh.abstract_mesh, frame.replica.axis
        manual = mesh.update_axis_types({axis: jax.sharding.AxisType.Manual})
        # The axis counts the active replicas, so that a library's `pmean` leaves idle ones out.
        sizes = [(axis, len(frame.replica.active))]
        with jax.sharding.use_abstract_mesh(manual), core.extend_axis_env_nd(sizes):
            yield


@contextlib.contextmanager
def without_replica_axis() -> Iterator[None]:
    """Hides the replicas from `jax.lax`'s collectives. Ours still work."""
    view, axes = replica(), core.get_axis_env()
    if view and axes.axis_exists(view.axis):
        core.trace_ctx.set_axis_env(axes.pop_pure(view.axis))
    try:
        yield
    finally:
        core.trace_ctx.set_axis_env(axes)


# Every JAX setting that can change a trace.
settings: Callable[[], Hashable] = config.trace_context


def transforming() -> bool:
    """Whether any JAX transformation is in progress."""
    return not core.trace_state_clean()


def compiling() -> bool:
    """Whether operations are being recorded, as under `jit` or `scan`, and not run."""
    return transforming() and core.unsafe_am_i_under_a_jit()
