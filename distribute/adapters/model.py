"""What the adapters share: a model's variables, and a pass in which each row has its own key."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distribute import trees
from distribute.adapters import rows
from distribute.training.random_stream import RandomStream
from xla_py.tracing import frames

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Model(abc.ABC):
    """A library's model that trains alike on any number of replicas. Make it in a strategy's scope.

    Attributes:
      params: the trainable variables, for an optimizer.
      state: the other variables, such as batch norm's running averages.
      variables: both, and the random stream, for checkpoints.
    """

    _takes_batches = True  # Whether the library's layers have an axis of rows.

    def __init__(self, params: Any, state: Any, seed: int) -> None:
        self.params = trees.variables(params)
        self.state = trees.variables(state, trainable=False, name="state")
        self._random = RandomStream(seed)
        # `predict` has keys of its own, so that evaluating leaves the training as it is.
        self._samples = RandomStream(~seed)
        self._eager_seeds = np.random.default_rng(seed % 2**64)
        self.variables = {
            "params": self.params,
            "state": self.state,
            "random": self._random.variables,
        }

    def apply(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        """One training pass over this replica's rows. It updates `state`.

        Batch norm uses the statistics of the global batch. Apart from that, each row goes through
        the model alone, with random numbers that depend only on its place in the data. A model
        for which that might not equal a call on the global batch is refused. A scalar result comes
        as a value for each row, whose mean it is.

        Args:
          params: values in the structure of `self.params`, to differentiate.
          *args, **kwargs: for the model. The first axis of each array is that of the rows, or has
            length 1. A random key is replaced by one for each row.
        """
        params, state = trees.read((params, self.state))

        def on_row(key: jax.Array, arguments: Arguments) -> tuple[Any, Any]:
            # NNX objects can be changed only in the trace that built them.
            return self._train(params, state, key, jax.tree.map(lambda x: x, arguments))

        outputs, new_state = rows.map_rows(
            on_row, (args, kwargs), self._random, takes_batches=self._takes_batches
        )
        trees.assign(self.state, new_state)
        return outputs

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's outputs in inference mode, with the current weights.

        It leaves `variables` as they are. Layers that hold their own seeds draw anew at each call.
        """
        return self._infer(trees.read(self.params), trees.read(self.state), (args, kwargs))

    def unwrap(self) -> Any:
        """The trained model in the library's own form. If it is sharded, all workers must call."""
        local = jax.tree.map(lambda v: jnp.asarray(v.numpy()), (self.params, self.state))
        return self._assemble(*local)

    def _new_key(self) -> jax.Array:
        if frames.current():
            return self._samples.per_replica()
        # One worker may be calling alone, and then cannot write a variable.
        return jax.random.key(self._eager_seeds.integers(2**31))

    @abc.abstractmethod
    def _train(self, params: Any, state: Any, key: jax.Array, row: Arguments) -> tuple[Any, Any]:
        """The outputs for a batch of one row, and the new state."""

    @abc.abstractmethod
    def _infer(self, params: Any, state: Any, batch: Arguments) -> Any: ...

    @abc.abstractmethod
    def _assemble(self, params: Any, state: Any) -> Any: ...


def rebased(cls: type, replacement: type) -> type:
    """A class like `cls`, in which `replacement` stands in for the library class it derives from.

    So a user's subclass of a layer keeps its own code, and its `super()` reaches ours.
    """
    return (
        replacement if issubclass(replacement, cls) else type(cls.__name__, (cls, replacement), {})
    )
