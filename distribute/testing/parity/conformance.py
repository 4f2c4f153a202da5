"""The tests that every strategy should pass."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from distribute import context, functions, trees
from distribute.checkpoint.manager import CheckpointManager
from distribute.dtensor import arrays
from distribute.strategy import Strategy
from distribute.testing import case
from distribute.testing.parity import compiles, matching
from distribute.testing.parity.regression import Regression
from distribute.training import losses
from distribute.training.optimizer import Optimizer
from distribute.variable import Variable
from xla_py.compiler import hlo

PROMISES = {
    "same_answer": "training gives what one device gives",
    "local_reads": "a worker can read the weights without the others",
}


class StrategyConformance(case.TestCase):
    """Subclass it, and define `make_strategy`. It needs the `checkpoint` extra.

    Attributes:
      not_promised: maps each of PROMISES that the strategy does not make to the reason. The cases
        that check it are then skipped.
      max_collectives: the most that a plain training step may hold, whatever the number of weights.
    """

    __test__ = False
    not_promised: Mapping[str, str] = MappingProxyType({})
    max_collectives = 2

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__test__ = vars(cls).get("__test__", True)
        if unknown := set(cls.not_promised) - set(PROMISES):
            raise ValueError(
                f"not_promised has {sorted(unknown)}; the promises are {list(PROMISES)}."
            )

    def make_strategy(self) -> Strategy:
        raise NotImplementedError("A conformance test must define make_strategy.")

    def setUp(self) -> None:
        super().setUp()
        self.strategy = self.make_strategy()
        self.replicas = self.strategy.num_replicas_in_sync

    def test_contexts(self) -> None:
        strategy = self.strategy

        def on_replica() -> Any:
            replica = context.get_replica_context()
            assert replica is not None
            self.assertIs(replica.strategy, strategy)
            self.assertIs(context.get_strategy(), strategy)
            self.assertEqual(replica.num_replicas_in_sync, self.replicas)
            with self.assertRaisesRegex(RuntimeError, "inside strategy.run"):
                strategy.run(on_replica)
            return jnp.array([replica.replica_id_in_sync_group])

        with strategy.scope():
            self.assertIsNone(context.get_replica_context())
            self.assertAllEqual(strategy.gather(strategy.run(on_replica), 0), range(self.replicas))
        self.assertFalse(context.has_strategy())

    def test_variables(self) -> None:
        strategy = self.strategy
        with strategy.scope():
            weight = Variable(np.arange(12.0) + strategy.worker_id)
            calls = Variable(0, aggregation="SUM")
            own = Variable(1, synchronization="ON_READ", aggregation="SUM")
        held = weight.value()

        def on_replica() -> None:
            weight.assign_add(1.0)
            calls.assign_add(1)
            own.assign_add(2)

        functions.function(lambda: strategy.run(on_replica))()
        self.assertTrue(strategy.extended.variable_created_in_scope(weight))
        self.assertAllEqual(arrays.to_host(held), np.arange(12))
        self.assertAllClose(weight.numpy(), np.arange(12) + 1)
        self.assertAllEqual((calls.numpy(), own.numpy()), (self.replicas, 1 + 2 * self.replicas))

    def test_collectives_and_their_gradients(self) -> None:
        strategy, n = self.strategy, self.replicas
        x = strategy.experimental_distribute_values_from_function(
            lambda at: [at.replica_id_in_sync_group + 1.0]
        )

        def on_replica(x: jax.Array) -> Any:
            replica = context.get_replica_context()
            assert replica is not None
            slope = jax.grad(
                lambda x: (replica.all_reduce("SUM", x) + replica.all_gather(x, 0) ** 2).sum()
            )
            return replica.all_reduce("MEAN", x), replica.all_gather(x, 0), slope(x)

        mean, everyone, slope = strategy.gather(strategy.run(on_replica, (x,)), 0)
        values = np.arange(n) + 1
        self.assertAllClose(mean, [(n + 1) / 2] * n)
        self.assertAllEqual(everyone, np.tile(values, n))
        self.assertAllClose(slope, n * n + 2 * n * values)

    def test_uneven_input_loses_and_repeats_no_row(self) -> None:
        n = self.replicas
        batches = np.split(np.arange(3 * n + 2), [2 * n + 1, 3 * n + 1])
        dataset = self.strategy.experimental_distribute_dataset(batches)
        for rows, batch in zip(batches, dataset, strict=True):
            doubled = self.strategy.run(lambda x: 2 * x.reshape(len(x), -1)[:, 0], (batch,))
            self.assertAllEqual(self.strategy.gather(doubled, 0), 2 * rows)

    def test_training_matches_one_device(self) -> None:
        self._needs("same_answer")
        size = 2 * self.replicas + 1  # Unequal pieces, and then one row for all replicas.
        matching.assert_matches_one_device(
            lambda strategy: Regression(strategy, 2 * size + 1, size, accumulate=2).train(2),
            self.strategy,
        )

    def test_first_update_follows_the_global_gradient(self) -> None:
        """Even a strategy whose replicas drift must take steps of the right size."""
        targets = np.arange(2 * self.replicas + 1, dtype=np.float32)
        step, (weight,) = self._plain_step(1)
        step(next(iter(self.strategy.experimental_distribute_dataset([targets]))))
        self.assertAllClose(weight.numpy(), np.full(weight.shape, 0.1 * targets.mean()), rtol=1e-5)

    def test_one_worker_can_read_the_weights(self) -> None:
        self._needs("local_reads")
        _, (weight,) = self._plain_step(1)
        self.assertTrue(weight.cell.value.is_fully_replicated, "The weights are not mirrored.")
        if self.strategy.is_chief:
            self.assertAllEqual(weight.numpy(), np.zeros(weight.shape))

    def test_resuming_from_a_checkpoint_changes_nothing(self) -> None:
        unbroken, folder = self._saved_midway()
        resumed = Regression(self.strategy, 6 * self.replicas, 2 * self.replicas)
        self.assertEqual(CheckpointManager(folder, resumed.state()).restore(), 1)
        self.assertAllEqual(self._on_host(resumed.train(2)), self._on_host(unbroken.train(2)))

    def test_a_checkpoint_opens_with_mirrored_weights(self) -> None:
        saved, folder = self._saved_midway()
        expected = self._on_host(saved.weights)
        with Strategy(mesh=self.strategy.mesh).scope():
            weights = trees.variables(jax.tree.map(np.zeros_like, expected))
        CheckpointManager(folder, {"weights": weights}).restore()
        self.assertAllClose(self._on_host(weights), expected)

    def test_collectives_do_not_grow_with_the_weights(self) -> None:
        batch = next(iter(self.strategy.experimental_distribute_dataset([np.ones(self.replicas)])))
        step, _ = self._plain_step(8)
        counts = hlo.collectives(step.lower(batch).compile().as_text())
        # With several workers, XLA's transport first checks that all of them run this program.
        guard = self.strategy.num_workers > 1 and self.strategy.transport != "shared memory"
        levels = 3 if "between" in self.strategy.transport else 1
        self.assertLessEqual(counts.total(), self.max_collectives * levels + guard, counts)

    def test_each_shape_of_batch_compiles_once(self) -> None:
        step, _ = self._plain_step(1)
        batches = [np.ones(2 * self.replicas)] * 3 + [np.ones(1)]
        dataset = self.strategy.experimental_distribute_dataset(batches)
        with compiles.recorded() as names:
            for batch in [*dataset, *dataset]:
                step(batch)
        self.assertLen(names, 2)

    def _needs(self, promise: str) -> None:
        if promise in self.not_promised:
            self.skipTest(
                f"It is not promised that {PROMISES[promise]}: {self.not_promised[promise]}"
            )

    def _plain_step(self, count: int) -> tuple[Any, list[Variable]]:
        with self.strategy.scope():
            weights = trees.variables([np.zeros((self.replicas, 2))] * count)
            optimizer = Optimizer(optax.sgd(0.1), weights)

        def on_replica(y: jax.Array) -> None:
            def loss_fn(values: list[jax.Array]) -> jax.Array:
                errors = jnp.stack(values).ravel() - y[:, None]
                return losses.compute_average_loss(errors**2 / 2)

            optimizer.apply_gradients(jax.grad(loss_fn)(trees.read(weights)))

        return functions.function(lambda y: self.strategy.run(on_replica, (y,))), weights

    def _saved_midway(self) -> tuple[Regression, Any]:
        """A run that was saved after its first step, and will finish that epoch when it goes on."""
        run = Regression(self.strategy, 6 * self.replicas, 2 * self.replicas)
        batches = iter(run.dataset)
        run.step(next(batches))
        manager = CheckpointManager(self.shared_folder(), run.state())
        manager.save(1)
        manager.wait()
        run.dataset.set_state(run.dataset.get_state())
        return run, self.shared_folder()

    def _on_host(self, tree: Any) -> Any:
        return jax.tree.map(arrays.to_host, tree)
