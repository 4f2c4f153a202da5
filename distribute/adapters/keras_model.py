"""The adapter for Keras 3 on the JAX backend."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import keras

from distribute.adapters import rows
from distribute.adapters.model import Arguments, Model
from xla_py.rows import copies


class KerasModel(Model):
    """`params` is a list in the order of `model.trainable_variables`.

    If the model has losses of its own, from regularizers or `add_loss`, call
    `apply(..., return_losses=True)`. It then also returns their sum for each row, to be added to
    that row's loss. `unwrap` writes the trained values into the model, and returns it.
    """

    def __init__(self, model: keras.Layer, *, seed: int = 0) -> None:
        if keras.backend.backend() != "jax":
            raise ValueError(
                f"Keras is using the {keras.backend.backend()} backend. Set KERAS_BACKEND=jax "
                "before it is imported."
            )
        if not model.built:
            raise ValueError(
                f"{model.name} has no weights yet. Give it a keras.Input, or call it once."
            )
        if constrained := [v.path for v in model.trainable_variables if v.constraint]:
            raise ValueError(
                f"{constrained[0]} has a constraint, which only Keras's optimizers apply. Remove "
                "it, and chain an Optax transform such as keep_params_nonnegative."
            )
        self._model = model
        self._others = list(model.non_trainable_variables)
        # The random stream takes the place of the layers' seeds.
        state = [None if v.name == "seed_generator_state" else v.value for v in self._others]
        super().__init__([v.value for v in model.trainable_variables], state, seed)

    def apply(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        results = super().apply(params, *args, **kwargs)
        return (results[0], copies.repeated(results[1])) if kwargs.get("return_losses") else results

    def _train(self, params: Any, state: Any, key: jax.Array, row: Arguments) -> tuple[Any, Any]:
        args, kwargs = row[0], {"training": True} | row[1]
        wants_losses = kwargs.pop("return_losses", False)
        # Keras has no public way to reach nested layers, or to supply batch norm's statistics.
        norms = [
            layer
            for layer in self._model._flatten_layers()
            if isinstance(layer, keras.layers.BatchNormalization)
        ]
        try:
            for layer in norms:
                vars(layer)["_moments"] = functools.partial(_moments, layer.axis)
            outputs, new, losses = self._model.stateless_call(
                params, _seeded(state, key), *args, return_losses=True, **kwargs
            )
        finally:
            for layer in norms:
                del vars(layer)["_moments"]
        if wants_losses:
            outputs = outputs, sum(map(jnp.sum, losses), jnp.zeros(()))
        elif losses:
            raise ValueError(
                f"{self._model.name} has losses of its own, which would be left out. Write "
                "`outputs, losses = model.apply(..., return_losses=True)` and add them to each "
                "row's loss."
            )
        return outputs, [None if old is None else x for old, x in zip(state, new, strict=True)]

    def _infer(self, params: Any, state: Any, batch: Arguments) -> Any:
        others = [v.value if x is None else x for v, x in zip(self._others, state, strict=True)]
        args, kwargs = batch[0], {"training": False} | batch[1]
        outputs, new = self._model.stateless_call(params, others, *args, **kwargs)
        if all(x is not None or a is b for x, a, b in zip(state, others, new, strict=True)):
            return outputs
        # A layer has drawn from its stored seed, which would be the same at every call.
        seeded = _seeded(state, self._new_key())
        return self._model.stateless_call(params, seeded, *args, **kwargs)[0]

    def _assemble(self, params: Any, state: Any) -> keras.Layer:
        variables = [*self._model.trainable_variables, *self._others]
        for variable, value in zip(variables, [*params, *state], strict=True):
            if value is not None:
                variable.assign(value)
        return self._model


def _seeded(state: list[Any], key: jax.Array) -> list[Any]:
    seeds = jax.random.key_data(jax.random.split(key, len(state)))
    return [seed if x is None else x for seed, x in zip(seeds, state, strict=True)]


def _moments(axis: int, x: jax.Array, mask: Any) -> tuple[jax.Array, jax.Array]:
    return rows.moments(x, rows.other_axes(x, axis), None if mask is None else mask[..., None])
