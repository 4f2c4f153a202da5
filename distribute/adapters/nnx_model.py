"""The adapter for Flax NNX."""

import operator
from typing import Any

import jax
from flax import nnx

from distribute.adapters import rows
from distribute.adapters.model import Arguments, Model, rebased


class NNXModel(Model):
    """`apply` runs each layer in the mode that it has now, and `predict` as after `eval()`.

    The module itself is left as it is. `unwrap` returns a new one.
    """

    def __init__(self, module: nnx.Module, *, seed: int = 0) -> None:
        parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
        self._graph, params, self._rngs, state = parts
        self._params, self._state = jax.eval_shape(lambda: (params, state))
        # Plain dicts, so that a variable's name is its path in the module.
        super().__init__(nnx.to_pure_dict(params), nnx.to_pure_dict(state), seed)

    def _train(self, params: Any, state: Any, key: jax.Array, row: Arguments) -> tuple[Any, Any]:
        module = self._merge(params, state, rows.rekeyed(self._rngs, key))
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.BatchNorm):
                layer.__class__ = rebased(type(layer), _BatchNorm)
        outputs = module(*row[0], **row[1])
        new = nnx.state(module, nnx.Not(nnx.Any(nnx.Param, nnx.RngState, nnx.Intermediate)))
        return outputs, nnx.to_pure_dict(new)

    def _infer(self, params: Any, state: Any, batch: Arguments) -> Any:
        module = self._assemble(params, state)
        module.eval()
        before = jax.tree.leaves(nnx.state(module, nnx.RngState))
        args, kwargs = batch
        outputs = module(*args, **kwargs)
        if all(map(operator.is_, before, jax.tree.leaves(nnx.state(module, nnx.RngState)))):
            return outputs
        # A layer has drawn from its stored key, which would be the same at every call.
        module = self._merge(params, state, rows.rekeyed(self._rngs, self._new_key()))
        module.eval()
        return module(*args, **kwargs)

    def _assemble(self, params: Any, state: Any) -> Any:
        return self._merge(params, state, self._rngs)

    def _merge(self, params: Any, state: Any, rngs: Any) -> Any:
        parts = jax.tree.map(lambda x: x, (self._params, self._state, rngs))  # New nnx.Variables.
        nnx.replace_by_pure_dict(parts[0], params)
        nnx.replace_by_pure_dict(parts[1], state)
        return nnx.merge(self._graph, *parts)


class _BatchNorm(nnx.BatchNorm):
    def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> Any:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen or frozen is None:
            return super().__call__(x, use_running_average, mask=mask)
        mean, variance = rows.moments(x, rows.other_axes(x, self.axis), mask)
        old_mean, old_variance = self.mean[...], self.var[...]
        # Flax normalizes, given the batch's statistics as if they were running averages.
        self.mean[...], self.var[...] = mean, variance
        y = super().__call__(x, use_running_average=True)
        self.mean[...] = self.momentum * old_mean + (1 - self.momentum) * mean
        self.var[...] = self.momentum * old_variance + (1 - self.momentum) * variance
        return y
