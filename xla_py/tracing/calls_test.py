import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from xla_py.tracing import calls


class SummaryTest(parameterized.TestCase):
    @parameterized.parameters(3, 100, 4096)
    def test_changes_that_a_plain_sum_would_miss(self, rows):
        x = np.random.default_rng(0).normal(size=(rows, 2)).astype(np.float32)
        changed = [x, -x, x[::-1], x[:, ::-1], np.roll(x, 1, 0)]
        for row in 0, rows // 2, -1:
            changed.append(x.copy())
            changed[-1][row, 1] = np.nextafter(x[row, 1], np.float32(9))
        self.assertLen(set(map(calls.summary, changed)), len(changed))
        self.assertEqual(calls.summary(np.asfortranarray(x)), calls.summary(x))

    @parameterized.parameters(np.float32, jnp.bfloat16, np.int8, np.bool_, np.complex64)
    def test_a_device_and_the_host_agree(self, dtype):
        for size in 1, 3000:
            x = (np.arange(size) % 7 - 2).astype(dtype)
            self.assertEqual(bytes(calls._OnDevice(jnp.asarray(x))), calls.summary(x))
