"""Losses, moments and random keys give one device's answer, however the rows are cut."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

from distribute import functions, testing, trees
from distribute.input.batches import Batches
from distribute.strategies.mirrored import MirroredStrategy
from distribute.training import losses, statistics
from distribute.training.optimizer import Optimizer
from distribute.training.random_stream import RandomStream


def draws(count):
    """Replicas, rows, batch size and window."""
    random = np.random.RandomState(0)
    return [tuple(random.randint([2, 1, 1, 1], [5, 24, 10, 4]).tolist()) for _ in range(count)]


class SameAnswerTest(testing.TestCase):
    def mirrored(self, replicas):
        testing.require_devices(replicas)
        return MirroredStrategy(jax.devices()[:replicas])

    def batch(self, strategy, rows):
        return next(iter(strategy.experimental_distribute_dataset([np.float32(rows)])))

    @parameterized.parameters(draws(8))
    def test_training_matches_plain_jax(self, replicas, rows, batch_size, window):
        random = np.random.RandomState(rows)
        data = {
            "x": random.randn(rows, 3),
            "y": random.randn(rows, 2),
            "mask": random.rand(rows, 2) < 0.7,
        }
        initial = {"w": np.float32(random.randn(3, 2))}
        transform = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1, momentum=0.9))

        def errors(params, batch):
            return (jnp.tanh(batch["x"] @ params["w"]) - batch["y"]) ** 2 * batch["mask"]

        @jax.jit
        def plain_step(params, state, batch):
            grads = jax.grad(
                lambda p: errors(p, batch).sum() / jnp.maximum(batch["mask"].sum(), 1)
            )(params)
            updates, state = transform.update(grads, state)
            return optax.apply_updates(params, updates), state

        expected, state = initial, transform.init(initial)
        for batch in Batches(data, batch_size * window, shuffle=True):
            expected, state = plain_step(expected, state, batch)

        strategy = self.mirrored(replicas)
        with strategy.scope():
            params = trees.variables(initial)
            optimizer = Optimizer(transform, params, accumulate=window)

        def step(batch):
            count = batch["mask"].sum()
            grads = jax.grad(lambda p: losses.compute_average_loss(errors(p, batch), count=count))
            optimizer.apply_gradients(grads(trees.read(params)), count=count)

        train_step = functions.function(lambda batch: strategy.run(step, (batch,)))
        for batch in strategy.experimental_distribute_dataset(
            Batches(data, batch_size, shuffle=True)
        ):
            train_step(batch)
        optimizer.flush()
        self.assertAllClose(trees.read(params), expected, rtol=1e-5, atol=1e-5)

    def test_the_divisor_is_the_real_count_unless_one_is_given(self):
        strategy = self.mirrored(2)
        x = strategy.experimental_distribute_values_from_function(
            lambda at: [[1.0, 2.0, 3.0], [10.0]][at.replica_id_in_sync_group]
        )

        def step(x):
            average = losses.compute_average_loss
            return average(x), average(x, global_batch_size=8), statistics.moments(x, 0)

        real, nominal, moments = strategy.run(step, (x,))
        self.assertAllClose(strategy.reduce("SUM", (real, nominal), None), (4, 2))
        self.assertAllEqual(strategy.experimental_local_results(moments), ((4, 12.5), (4, 12.5)))

    def test_losses_refuse_wrong_ranks(self):
        with self.assertRaisesRegex(ValueError, "a loss for each row"):
            losses.compute_average_loss(1.0)
        with self.assertRaisesRegex(ValueError, r"sample_weight has shape \(3,\)"):
            losses.compute_average_loss(np.ones((2, 3)), np.ones(3))
        with self.assertRaisesRegex(ValueError, "count must be a scalar"):
            losses.compute_average_loss(np.ones(2), count=np.ones(2))
        self.assertEqual(losses.compute_average_loss(np.ones(2), np.full((2, 1), 3)), 3)

    @parameterized.parameters(8, 7, 2)
    def test_moments_and_their_gradients(self, rows):
        x = np.float32(1000 + np.random.RandomState(0).randn(rows, 2, 3))

        def score(x, moments):
            mean, variance = moments(x)
            return (jnp.sin(x - mean) * variance).sum()

        strategy = self.mirrored(4)
        slope = strategy.run(
            lambda x: jax.grad(score)(x, lambda x: statistics.moments(x, (0, 1))),
            (self.batch(strategy, x),),
        )
        expected = jax.grad(score)(x, lambda x: (x.mean((0, 1)), x.var((0, 1))))
        self.assertAllClose(strategy.gather(slope, 0), expected, atol=2e-3)

    @parameterized.parameters(np.float32, np.complex64)
    def test_the_variance_and_two_derivatives_match_numpys(self, dtype):
        strategy = self.mirrored(2)
        x = np.array([1, 2 + 1j, 4 - 3j])
        x = (x if dtype is np.complex64 else x.real).astype(dtype)

        def derivatives(x, variance):
            return variance(x), jax.jvp(jax.grad(variance), (x,), (x**2,))

        def ours(x):
            # Each replica takes half, so that the variance counts once.
            return derivatives(x, lambda x: statistics.moments(x, 0)[1] / 2)

        half, slopes = strategy.run(ours, tuple(strategy.experimental_distribute_dataset([x])))
        self.assertEqual(strategy.experimental_local_results(half)[0].dtype, np.float32)
        actual = strategy.reduce("SUM", half, None), strategy.gather(slopes, 0)
        self.assertAllClose(actual, jax.jit(lambda x: derivatives(x, jnp.var))(x), atol=1e-5)

    def test_a_row_gets_the_same_key_on_any_number_of_replicas(self):
        def keys(replicas, sizes):
            strategy = self.mirrored(replicas)
            with strategy.scope():
                stream = RandomStream(7)
                # Just below 2**32, so that the position carries.
                stream.variables["position"].assign(np.uint32([0, 2**32 - 3]))
            steps = [
                strategy.run(stream.per_row, (self.batch(strategy, np.ones(n)),)) for n in sizes
            ]
            return np.concatenate([jax.random.key_data(strategy.gather(x, 0)) for x in steps])

        expected = keys(1, [11])
        self.assertLen(np.unique(expected, axis=0), 11)
        self.assertAllEqual(keys(4, [4, 5, 2]), expected)

    def test_keys_for_replicas_differ_and_are_new_each_time(self):
        strategy = self.mirrored(2)
        with strategy.scope():
            stream = RandomStream(0)
        draw = functions.function(
            lambda: strategy.run(lambda: jax.random.bits(stream.per_replica()))
        )
        self.assertLen({int(x) for _ in range(3) for x in draw().values}, 6)
