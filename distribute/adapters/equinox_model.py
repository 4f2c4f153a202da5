"""The adapter for Equinox."""

import inspect
import traceback
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from distribute.adapters import rows
from distribute.adapters.model import Arguments, Model, rebased
from xla_py.tracing import frames


class EquinoxModel(Model):
    """The module takes one example, as usual in Equinox. `apply` and `predict` take batches.

    It is called as `module(*args, state, key=key)` and returns `(outputs, state)`. Without `state`
    it returns only its outputs, and it gets `key` only if it takes one.

    Args:
      state: from `eqx.nn.make_with_state`. With it, `unwrap` returns the module and its state.
    """

    _takes_batches = False

    def __init__(self, module: Any, state: eqx.nn.State | None = None, *, seed: int = 0) -> None:
        if state is None and any(map(_is_batch_norm, _layers(module))):
            raise ValueError(
                "The module has batch norm, but no state was given. Write "
                "EquinoxModel(*eqx.nn.make_with_state(YourModule)(...))."
            )
        params, self._rest = eqx.partition(module, eqx.is_inexact_array)
        self._takes_key = "key" in inspect.signature(module).parameters
        super().__init__(params, state, seed)

    def _train(self, params: Any, state: Any, key: jax.Array, row: Arguments) -> tuple[Any, Any]:
        module = eqx.combine(params, self._rest)
        return self._call(jax.tree.map(_swap, module, is_leaf=_is_batch_norm), state, key, row)

    def _infer(self, params: Any, state: Any, batch: Arguments) -> Any:
        module = eqx.nn.inference_mode(eqx.combine(params, self._rest))
        return rows.map_rows(lambda _, row: (self._call(module, state, None, row)[0], ()), batch)[0]

    def _assemble(self, params: Any, state: Any) -> Any:
        module = eqx.combine(params, self._rest)
        return module if state is None else (module, state)

    def _call(self, module: Any, state: Any, key: Any, row: Arguments) -> tuple[Any, Any]:
        args, kwargs = jax.tree.map(lambda x: x[0] if rows.has_rows(x) else x, row)
        if self._takes_key:
            kwargs = {"key": key} | kwargs
        try:
            # The replicas' axis is called "batch" too, which is how Equinox names the rows'.
            with frames.without_replica_axis():
                results = module(*args, *([] if state is None else [state]), **kwargs)
        except NameError as error:
            if "axis name" not in str(error):
                raise
            stack = traceback.extract_tb(error.__traceback__)
            *_, own = stack[:1] + [x for x in stack if "site-packages" not in x.filename]
            raise ValueError(
                f"The module mixes the rows of its batch by a collective at {own.filename}:"
                f"{own.lineno}, but a replica has only some. For a mean over all rows, write "
                "distribute.moments(x[None], 0)[0], or combine the rows after apply."
            ) from error
        outputs, state = (results, None) if state is None else results
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), outputs), state


class _BatchNorm(eqx.nn.BatchNorm):
    def __call__(self, x: Any, state: Any, *, key: Any = None, inference: Any = None) -> Any:
        if self.inference if inference is None else inference:
            return super().__call__(x, state, inference=True)
        batch: Any = rows.moments(x, range(1, x.ndim))
        index: Any = self.ema_state_index if self.mode == "ema" else self.batch_state_index
        running = state.get(index)
        moved = tuple(
            (self.momentum * old + (1 - self.momentum) * new).astype(old.dtype)
            for old, new in zip(running, batch, strict=True)
        )
        batch = tuple(new.astype(old.dtype) for old, new in zip(running, batch, strict=True))
        if self.mode == "ema":  # This mode normalizes by the running averages, even in training.
            first = state.get(self.ema_first_time_index)
            moved = tuple(jnp.where(first, *pair) for pair in zip(batch, moved, strict=True))
            state = state.set(self.ema_first_time_index, jnp.zeros_like(first)).set(index, moved)
            return super().__call__(x, state, inference=True)
        # Equinox normalizes, given the batch's statistics as averages that need no correction.
        count = state.get(self.batch_counter)
        state = state.set(index, batch).set(self.batch_counter, jnp.zeros_like(count))
        y, state = super().__call__(x, state, inference=True)
        return y, state.set(index, moved).set(self.batch_counter, count + 1)


def _is_batch_norm(node: Any) -> bool:
    return isinstance(node, eqx.nn.BatchNorm)


def _layers(module: Any) -> list[Any]:
    return jax.tree.leaves(module, is_leaf=_is_batch_norm)


def _swap(layer: Any) -> Any:
    if not _is_batch_norm(layer):
        return layer
    swapped: Any = object.__new__(rebased(type(layer), _BatchNorm))
    vars(swapped).update(vars(layer))
    return swapped
