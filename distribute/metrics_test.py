import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from distribute import functions, metrics, testing
from distribute.input.batches import Batches
from distribute.strategies.mirrored import MirroredStrategy


class MetricsTest(testing.TestCase):
    def start(self, replicas):
        testing.require_devices(replicas)
        self.strategy = MirroredStrategy(jax.devices()[:replicas])
        with self.strategy.scope():
            self.mean, self.sum = metrics.Mean(), metrics.Sum()

        def update(*args):
            self.mean.update(*args)
            self.sum.update(*args)

        self.update = functions.function(lambda *args: self.strategy.run(update, args))

    def feed(self, source, batch_size):
        for batch in self.strategy.experimental_distribute_dataset(Batches(source, batch_size)):
            self.update(*batch)

    @parameterized.parameters((2, 5), (2, 11), (3, 11), (3, 12), (3, 1))
    def test_each_row_counts_once(self, replicas, rows):
        self.start(replicas)
        correct = np.isin(np.arange(rows), [0, rows - 1])
        self.feed((correct,), 2 * replicas)
        self.assertEqual((self.mean.count(), self.mean.result()), (rows, correct.mean()))

    def test_weights_go_with_rows_and_hide_what_they_mask(self):
        self.start(2)
        self.feed((np.float32([[1, 3], [np.inf, np.nan], [5, 7]]), np.float32([1, 0, 3])), 3)
        self.assertEqual((self.sum.result(), self.mean.result()), (40, 5))
        self.mean.reset()
        self.assertEqual((self.mean.result(), self.mean.count()), (0, 0))

    def test_counts_stay_exact_past_float32(self):
        self.start(2)
        self.feed((np.int32([2**31 - 1, 2**31 - 3, 2**24 + 1, -7]),), 4)
        self.feed((np.ones(100, bool),), 1)
        self.assertEqual(self.sum.result(), 2**32 + 2**24 + 90)
        self.mean.reset()
        self.mean.update(np.ones(2**24 + 1, np.int8))
        self.feed((np.ones(3, np.float32),), 1)
        self.assertEqual((self.mean.count(), self.mean.result()), (2**24 + 4, 1))

    def test_bfloat16_is_added_up_in_more_bits(self):
        self.start(2)
        self.sum.update(2.0**24)
        self.feed((np.full(1001, 0.5, jnp.bfloat16),), 1000)
        self.assertEqual(self.sum.result(), 2**24 + 500.5)

    def test_64_bit_values_keep_their_digits(self):
        self.start(2)
        with jax.enable_x64():
            for batch in self.strategy.experimental_distribute_dataset([np.full(7, 1e6 + 0.01)]):
                self.update(batch)
        self.assertAlmostEqual(self.sum.result(), 7000000.07, places=6)

    def test_64_bit_values_keep_their_range(self):
        with jax.enable_x64():
            self.start(2)
            self.feed((np.full(3, 1e39),), 2)
            self.feed((np.zeros(3, np.int32),), 2)
            self.assertAllClose(self.mean.result(), 5e38)

    def test_infinity_stays_infinity(self):
        self.start(1)
        self.feed((np.float32([1, np.inf, 1]),), 1)
        self.assertEqual(self.mean.result(), np.inf)

    def test_a_function_can_read_the_result(self):
        self.start(1)
        self.mean.update([1, 2])
        self.assertEqual(functions.function(self.mean.result)(), 1.5)
