"""Applies an Optax transform to variables, with the replicas' gradients combined."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from distribute import arguments, combining, scopes, trees
from distribute.dtensor import dvariable
from distribute.dtensor.layout import Layout
from distribute.enums import ReduceOp
from distribute.training import hyperparameters
from distribute.training.accumulation import Window
from distribute.training.loss_scale import LossScale
from distribute.training.weights import Weights
from distribute.variable import Variable
from xla_py.collectives import ops
from xla_py.replicas import partition
from xla_py.replicas.partition import Block
from xla_py.tracing import frames
from xla_py.tracing.compiled_function import Function

Arrays = list[jax.Array]


class Optimizer:
    """Updates the trainable variables of a tree. The transform always sees global gradients.

    Args:
      optax_transform: any Optax transform.
      variables: a tree that holds variables. Other leaves are None to the transform.
      accumulate: update once in this many calls of `apply_gradients`, as if on one large batch.
      skip_nonfinite: leave out an update whose gradients hold NaN or infinity on any replica.
      loss_scale: the first scale for dynamic loss scaling, such as 2.0**15, for float16. Take the
        gradients of `scale_loss(loss)`. It implies `skip_nonfinite`.
      reduce_dtype: the dtype in which gradients travel. By default that of each variable.

    Attributes:
      iterations: a variable that counts the updates made.
      skipped: a variable that counts those left out.
      variables: all its state, for checkpoints. The weights are not among it.
    """

    def __init__(
        self,
        optax_transform: optax.GradientTransformation,
        variables: Any,
        *,
        accumulate: int = 1,
        skip_nonfinite: bool = False,
        loss_scale: float | None = None,
        reduce_dtype: Any = None,
    ) -> None:
        dvariable.require_untraced("an optimizer's state")
        if not hasattr(optax_transform, "update") or not hasattr(optax_transform, "init"):
            raise TypeError(
                f"Expected a transform such as optax.adam(1e-3), got {optax_transform}."
            )
        accumulate = arguments.whole("accumulate", accumulate, 1)
        if reduce_dtype is not None and not jnp.issubdtype(reduce_dtype, jnp.floating):
            raise ValueError(f"reduce_dtype must be a floating-point type, got {reduce_dtype}.")
        self._weights = weights = Weights(variables)
        # Lookahead updates two copies of the weights, from the gradients of the first.
        is_pair = isinstance(variables, optax.LookaheadParams)
        self._learners = learners = Weights(variables.fast) if is_pair else weights
        self._strategy = strategy = weights.strategy
        scopes.require_free_for(strategy)
        self._transform = optax.with_extra_args_support(optax_transform)
        self._accumulate, self._reduce_dtype = accumulate, reduce_dtype
        self._skips = skip_nonfinite or loss_scale is not None
        self._loss_was_scaled = False

        scalar = Layout.replicated(strategy.mesh, 0)
        self.iterations = Variable.placed(strategy, np.int32(0), scalar, "optimizer/iterations")
        self.skipped = Variable.placed(strategy, np.int32(0), scalar, "optimizer/skipped")
        self._state = learners.new_state(self._initial_state, "optimizer", True)
        self._hook_state = weights.new_state(
            strategy.initial_update_state, "optimizer/strategy", False
        )
        self._window = Window(learners, self._combine) if accumulate > 1 else None
        self._scale = None if loss_scale is None else LossScale(strategy, loss_scale)
        self.variables = {
            "iterations": self.iterations,
            "skipped": self.skipped,
            "state": self._state,
            "strategy": self._hook_state,
            "window": self._window and self._window.variables,
            "loss_scale": self._scale and self._scale.variables,
        }

    @property
    def state(self) -> Any:
        """The transform's state, as a tree of variables. Setting it assigns to them."""
        return hyperparameters.assignable(self._state)

    @state.setter
    def state(self, state: Any) -> None:
        trees.assign(jax.tree.leaves(self._state), jax.tree.leaves(state))

    @property
    def loss_scale(self) -> Variable | None:
        return self._scale.scale if self._scale else None

    def scale_loss(self, loss: jax.Array) -> jax.Array:
        """The loss to differentiate. Without `loss_scale` it is `loss` itself."""
        self._loss_was_scaled = True
        return loss * self._scale.scale.value() if self._scale else loss

    def apply_gradients(self, grads: Any, *, count: Any = None, **extra: Any) -> jax.Array:
        """Inside `run`, sums this replica's gradients with the others' and updates the variables.

        Args:
          grads: a tree like the variables, from a loss such as `compute_average_loss` returns.
          count: with `accumulate`, this replica's number of whatever the loss averages over, such
            as tokens. The default is its rows.
          **extra: passed to the transform. They must be the same on all replicas.

        Returns:
          The norm of the global gradient, before any clipping; zero in the middle of a window.
          It costs nothing unless it is used.
        """
        if frames.replica() is None:
            return self._apply_on_only_replica(grads, count, extra)
        if self._scale and not self._loss_was_scaled:
            raise ValueError("With loss_scale, take the gradients of optimizer.scale_loss(loss).")
        gradients = self._learners.gradients(grads)
        for gradient, variable in zip(gradients, self._learners.variables, strict=True):
            ops.require_share(gradient, variable.name)
        gradients = ops.own(gradients)
        if self._window is None:
            return self._step(self._combine(gradients), extra)
        self._window.add(gradients, count)
        return self._close_window_at(self._accumulate, extra)

    def flush(self, **extra: Any) -> None:
        """Applies a window that is not yet full, if there is one, as at the end of an epoch."""
        if self._window is None:
            return
        if frames.replica():
            self._close_window_at(1, extra)
        else:
            self._flush(extra)

    @Function
    def _flush(self, extra: dict[str, Any]) -> None:
        self._strategy.run(self.flush, kwargs=extra)

    def _initial_state(self, gradients: Arrays) -> Any:
        """The transform's, in the types that it has after an update. A sum may start as 0."""
        params = self._weights.as_tree(trees.read(self._weights.variables))
        state = self._transform.init(params)
        if all(_is_settled(*each) for each in jax.tree.leaves_with_path(state)):
            return state
        try:
            grads = self._learners.as_tree(gradients)
            _, later = jax.eval_shape(self._transform.update, grads, state, params)
        except Exception:  # It needs extra arguments. `_fitted` refuses what would be cut.
            return state
        return jax.tree.map(lambda kind, first: _like(first, kind), later, state)

    def _apply_on_only_replica(self, grads: Any, count: Any, extra: dict[str, Any]) -> jax.Array:
        if self._strategy.num_replicas_in_sync > 1 or (self._window and count is None):
            raise RuntimeError(
                "Call apply_gradients inside strategy.run, with each replica's own gradients. "
                "Outside it, there must be one replica, and accumulation needs count=."
            )
        norm = self._strategy.run(self.apply_gradients, (grads,), {"count": count, **extra})
        return norm.get_dtensor()[0]

    def _close_window_at(self, batches: int, extra: dict[str, Any]) -> jax.Array:
        window = self._window
        assert window is not None
        return jax.lax.cond(
            window.batches.value() >= batches,
            lambda: self._step(window.take(), extra),
            lambda: jnp.float32(0),
        )

    def _combine(self, gradients: Arrays) -> Arrays:
        pairs = list(zip(gradients, self._learners.variables, strict=True))
        sent = [g.astype(self._reduce_dtype or v.dtype) for g, v in pairs]
        combined = self._strategy.combine_gradients(sent, self._learners.axes)
        return [g.astype(v.dtype) for g, (_, v) in zip(combined, pairs, strict=True)]

    def _step(self, gradients: Arrays, extra: dict[str, Any]) -> jax.Array:
        if self._scale:
            gradients = [(g / self._scale.scale.value()).astype(g.dtype) for g in gradients]
        blocks = list(map(Block, gradients, self._learners.axes))
        extra = jax.tree.map(_same_on_all, extra)
        for name in extra.keys() & {"value_fn", "obj_fn"}:  # As line searches and Sophia take.
            extra[name] = functools.partial(_with_global_gradient, extra[name])
        update = functools.partial(self._update, blocks, extra)
        if not self._skips:
            update()
        else:
            faults = sum((~jnp.isfinite(g).all()).astype(jnp.int32) for g in gradients)
            finite = ops.all_reduce(faults, everyone=True) == 0
            jax.lax.cond(finite, update, lambda: None)
            self.skipped.assign_add(~finite)
            if self._scale:
                self._scale.adjust(finite)
        return partition.apply(_norm, blocks).array

    def _update(self, gradients: list[Block], extra: dict[str, Any]) -> None:
        weights = self._weights

        def update(gradients: Arrays, state: Any, values: Arrays) -> tuple[Arrays, Any]:
            params = weights.as_tree(values)
            updates, state = self._transform.update(
                self._learners.as_tree(gradients), state, params, **extra
            )
            return jax.tree.leaves(optax.apply_updates(params, updates)), state

        old = [
            Block(self._block(v).along(a), a)
            for v, a in zip(weights.variables, weights.axes, strict=True)
        ]
        new, state = partition.apply(update, gradients, jax.tree.map(self._block, self._state), old)
        hook_state = self._state_of_hook()
        self.iterations.assign_add(1)
        values, hook_state = self._strategy.after_update(
            list(map(self._fitted, weights.variables, new)),
            hook_state,
            self.iterations.value(),
        )
        variables = weights.variables, self._state, self._hook_state
        results = values, jax.tree.map(self._fitted, self._state, state), hook_state
        jax.tree.map(Variable.write_block, variables, results)

    def _state_of_hook(self) -> Any:
        """It starts at the first update, so that weights which were loaded before that count."""
        state = jax.tree.map(Variable.read_block, self._hook_state)
        if not jax.tree.leaves(state):
            return state

        def first() -> Any:
            with scopes.setting(scopes.merging, True):  # Reads global values, and not own copies.
                made = self._strategy.initial_update_state(trees.read(self._weights.variables))
            return jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), made, state)

        return jax.lax.cond(self.iterations.value() == 0, first, lambda: state)

    def _block(self, variable: Variable) -> Block:
        return Block(variable.read_block(), self._weights.split(variable.layout))

    def _fitted(self, variable: Variable, block: Block) -> jax.Array:
        axis = self._weights.split(variable.layout)
        if _is_inexact(block.array) and not _is_inexact(variable):
            raise TypeError(
                f"The transform made {variable.name!r} as {variable.dtype}, and updates it with "
                "floats. Make it a float in the transform's init."
            )
        if axis is None and block.axis is not None:
            part = block.array.astype(variable.dtype)
            return ops.gather_into(variable.read_block(), part, block.axis)
        return jnp.asarray(block.along(axis)).astype(variable.dtype)


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact))


def _is_settled(path: Any, leaf: Any) -> bool:
    """Whether a leaf of the state shows its type, so that no update has to be traced for it."""
    is_count = jax.tree_util.keystr(path).endswith(".count")
    return not jax.typeof(leaf).weak_type and (is_count or _is_inexact(leaf))


def _like(first: Any, later: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.broadcast_to(
        jnp.asarray(first, None if _is_inexact(first) else later.dtype), later.shape
    )


def _with_global_gradient(value_fn: Any, params: Any, **kwargs: Any) -> jax.Array:
    """The transform differentiates a global value, of which every replica counts all."""

    @jax.custom_jvp
    def shared(params: Any) -> Any:
        return params

    shared.defjvps(lambda tangent, *_: combining.reduce(ReduceOp.MEAN, tangent, None))
    return value_fn(shared(params), **kwargs)


def _same_on_all(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    return ops.agreed(
        leaf,
        "An extra argument of apply_gradients can differ among the replicas, so they would make "
        "different updates. Reduce it first, with get_replica_context().all_reduce.",
    )


def _norm(gradients: Arrays) -> jax.Array:
    return jnp.sqrt(sum(jnp.square(jnp.abs(g).astype(jnp.float32)).sum() for g in gradients))
