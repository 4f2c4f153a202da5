"""`jax.jit` for functions that read and write cells."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from absl import logging

from xla_py.cluster import profile
from xla_py.tracing import executable, frames, jaxprs, placement, staging
from xla_py.tracing.cells import Cell

_ON_HOST = (np.ndarray, np.generic)
_TRACED = (jax.Array, *_ON_HOST, int, float, complex)
_MANY_TRACES = 8


class Box:
    """An array with static facts about it. `jax.tree` sees a leaf, and Function the array."""

    __slots__ = ("_array", "_facts")
    _array: jax.Array
    _facts: Any

    @classmethod
    def _of(cls, array: Any, facts: Hashable) -> Self:
        box = cls.__new__(cls)
        box._array, box._facts = array, facts
        return box


@dataclasses.dataclass(frozen=True)
class _Static:
    """Hides an argument from tree flattening, so that it is compared and not traced."""

    value: Hashable
    type: type  # 1, 1.0 and True are equal, but trace differently.


class _Boxed(NamedTuple):
    dtype: Any
    facts: Hashable

    def str_short(self) -> str:
        return f"{self.dtype} {self.facts}"


_boxed = functools.partial(tuple.__new__, _Boxed)  # With no call of Python, at every step.


@dataclasses.dataclass(frozen=True)
class _Entry:
    executable: executable.Executable
    written: list[Cell]
    read: list[Cell]
    consts: list[Any]
    tree: Any
    boxes: dict[int, tuple[type[Box], Hashable]]  # By position among the results.
    mesh: Any  # Where it runs, if its cells or replicas decide that.
    plain: list[int]  # The positions of the inputs that may lie elsewhere.

    def arguments(self, inputs: list[Any]) -> list[Any]:
        for i in self.plain:
            inputs[i] = placement.usable_on(self.mesh, inputs[i])
        return self.consts + inputs


class Function:
    """Traces a function once for each shape of its arguments, and runs it as one XLA program.

    Arrays and numbers among the arguments are traced. Any other leaf, and any argument named in
    `static_argnums` or `static_argnames`, is compared instead.

    Args:
      internal: it is not a user's step, so its calls are not profiled nor its compiles logged.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        static_argnums: int | Sequence[int] = (),
        static_argnames: str | Sequence[str] = (),
        *,
        internal: bool = True,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._internal = internal
        self._static = _static_arguments(fn, static_argnums, static_argnames)
        self._entries: dict[tuple[Any, Any, Hashable], _Entry] = {}

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> "Function":
        """Gives each object its own traces of a method, which go when the object does."""
        if instance is None:
            return self
        names = [name for name in self._static if isinstance(name, str)]
        bound = Function(self._fn.__get__(instance, owner), (), names, internal=self._internal)
        return vars(instance).setdefault(f"{self._attribute} of {id(self)}", bound)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if frames.transforming():
            return self._fn(*args, **kwargs)
        if not self._internal:
            profile.step()
        entry, inputs = self._find(args, kwargs)
        results = entry.executable(entry.written, entry.read, inputs)
        for i, (kind, facts) in entry.boxes.items():
            results[i] = kind._of(results[i], facts)
        return entry.tree.unflatten(results)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Returns the program for these arguments without running it, as `jax.jit`'s does."""
        entry, inputs = self._find(args, kwargs)
        return entry.executable.lower(entry.written, entry.read, inputs)

    def _find(self, args: Any, kwargs: Any) -> tuple[_Entry, list[Any]]:
        if self._static:
            args = tuple(self._hide(i, arg) for i, arg in enumerate(args))
            kwargs = {name: self._hide(name, arg) for name, arg in kwargs.items()}
        leaves, tree = jax.tree_util.default_registry.flatten((args, kwargs))
        inputs: list[Any] = []
        types: list[Any] = []
        for leaf in leaves:
            if isinstance(leaf, Box):
                inputs.append(leaf._array)
                types.append(_boxed((leaf._array.dtype, leaf._facts)))
            elif isinstance(leaf, _TRACED):
                if isinstance(leaf, _ON_HOST) and leaf.dtype.kind in "iu":
                    leaf = placement.as_numpy(leaf)  # JAX would drop the high bits.
                inputs.append(leaf)
                types.append(jax.typeof(leaf))
            else:
                types.append(leaf)
        key = tree, tuple(types), frames.settings()
        try:
            entry = self._entries.get(key)
        except TypeError as error:
            raise TypeError(
                f"An argument of {self._name} is neither an array nor hashable ({error}). Make it "
                "a pytree of arrays, or hashable, as a frozen dataclass is."
            ) from None
        if entry is None:
            self._explain(tree, types)
            with executable.busy():
                entry = self._trace(leaves, tree, inputs, xla_only=False)
                if not entry.executable.compile(entry.written, entry.read, entry.arguments(inputs)):
                    entry = self._trace(leaves, tree, inputs, xla_only=True)
                    entry.executable.compile(entry.written, entry.read, entry.arguments(inputs))
            self._entries[key] = entry
        return entry, entry.arguments(inputs) if entry.plain or entry.consts else inputs

    def _hide(self, position: int | str, arg: Any) -> Any:
        return _Static(arg, type(arg)) if position in self._static else arg

    def _trace(self, leaves: list[Any], tree: Any, inputs: list[Any], *, xla_only: bool) -> _Entry:
        boxes = {}

        def call(*tracers: Any) -> Any:
            traced = iter(tracers)
            args, kwargs = tree.unflatten([_as_traced(leaf, traced) for leaf in leaves])
            results, structure = jax.tree.flatten(self._fn(*args, **kwargs))
            for i, result in enumerate(results):
                if isinstance(result, Box):
                    boxes[i], results[i] = (type(result), result._facts), result._array
            return structure.unflatten(results)

        call.__name__ = self._name
        trace = staging.trace(call, [*map(jaxprs.shape_of, inputs)], frames.Frame(xla_only))
        written, read = staging.touched([trace])
        _check_one_mesh(self._name, written + read)
        # A constant that is already on devices is passed in. Others become part of the program.
        passed = {i: c for i, c in enumerate(trace.captured) if getattr(c, "committed", False)}

        def pure(values: list[Any], constants: list[Any], args: list[Any]) -> Any:
            state = dict(zip([*written, *read], [*values, *constants], strict=True))
            given = dict(zip(passed, args, strict=False))
            captured = [given.get(i, value) for i, value in enumerate(trace.captured)]
            replay = staging.Replay(state)
            results = replay.evaluate(trace.jaxpr, captured + args[len(passed) :])
            return [replay.state[cell] for cell in written], results

        program = executable.Program(self._name, pure, executable.announced(trace.jaxpr), xla_only)
        meshes = [cell.sharding.mesh for cell in written + read]
        meshes += [
            eqn.params["mesh"] for eqn in trace.jaxpr.eqns if eqn.primitive.name == "shard_map"
        ]
        mesh = next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)), None)
        consts = [placement.usable_on(mesh, c) if mesh else c for c in passed.values()]
        given = [leaf for leaf in leaves if isinstance(leaf, (Box, *_TRACED))]
        plain = [i for i, leaf in enumerate(given) if mesh and not isinstance(leaf, Box)]
        compiled = executable.Executable(program, written, read, consts + inputs)
        return _Entry(compiled, written, read, consts, trace.tree, boxes, mesh, plain)

    def _explain(self, tree: Any, types: list[Any]) -> None:
        """Logs how this call differs from the last one that was traced."""
        if not self._entries or self._internal:
            return
        last_tree, last_types, _ = next(reversed(self._entries))
        before, now = _by_path(last_tree, last_types), _by_path(tree, types)
        changes = [
            f"{path} was {before.get(path, 'absent')} and is now {now.get(path, 'absent')}"
            for path in {**before, **now}
            if before.get(path) != now.get(path)
        ]
        cause = "; ".join(changes[:3]) or "the arguments' structure or a JAX setting changed"
        count = len(self._entries) + 1
        level = logging.WARNING if count == _MANY_TRACES else logging.INFO
        logging.log(level, "Compiling %s again (%d programs so far): %s.", self._name, count, cause)


def _as_traced(leaf: Any, tracers: Iterator[Any]) -> Any:
    if isinstance(leaf, Box):
        return leaf._of(next(tracers), leaf._facts)
    if isinstance(leaf, _Static):
        return leaf.value
    return next(tracers) if isinstance(leaf, _TRACED) else leaf


def _by_path(tree: Any, types: Sequence[Any]) -> dict[str, str]:
    paths, _ = jax.tree.flatten_with_path(tree.unflatten(range(len(types))))
    return {
        ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:]): (
            types[i].str_short() if hasattr(types[i], "str_short") else repr(types[i])
        )
        for path, i in paths
    }


def _static_arguments(
    fn: Callable[..., Any], numbers: int | Sequence[int], names: str | Sequence[str]
) -> frozenset[int | str]:
    """Each static parameter's position and name, since a caller may use either."""
    static: set[int | str] = {numbers} if isinstance(numbers, int) else set(numbers)
    static.update([names] if isinstance(names, str) else names)
    if static:
        for position, parameter in enumerate(inspect.signature(fn).parameters.values()):
            both: set[int | str] = {position, parameter.name}
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and both & static:
                static.update(both)
    return frozenset(static)


def _check_one_mesh(name: str, cells: Sequence[Cell]) -> None:
    for cell in cells[1:]:
        if cell.sharding.device_set != cells[0].sharding.device_set:
            raise ValueError(
                f"{name} uses {cells[0].name!r} and {cell.name!r}, which are on different devices. "
                "One function runs on one mesh: create its variables in one strategy's scope."
            )
