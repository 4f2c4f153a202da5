"""Scopes, `run` and `function`, and their answers to bad input."""

import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax

import distribute
from distribute import testing
from distribute.testing.parity import compiles


class StrategyTest(testing.TestCase):
    def setUp(self):
        super().setUp()
        testing.require_devices(2)
        self.strategy = distribute.MirroredStrategy(jax.devices()[:2])
        self.ids = self.strategy.experimental_distribute_values_from_function(
            lambda at: float(at.replica_id_in_sync_group)
        )
        with self.strategy.scope():
            self.v = distribute.Variable(1.0, name="v")

    def test_scopes(self):
        default, seen = distribute.get_strategy(), []
        with self.strategy.scope(), self.strategy.scope():
            self.assertIs(distribute.get_strategy(), self.strategy)
            self.assertTrue(distribute.has_strategy() and distribute.in_cross_replica_context())
            with self.assertRaisesRegex(RuntimeError, "inside the scope of"):
                distribute.MirroredStrategy().scope()
            thread = threading.Thread(target=lambda: seen.append(distribute.get_strategy()))
            thread.start()
            thread.join()
        self.assertEqual(seen, [default])
        distribute.experimental_set_strategy(self.strategy)
        self.assertIs(distribute.get_strategy(), self.strategy)
        distribute.experimental_set_strategy(None)
        self.assertIs(distribute.get_strategy(), default)

    def test_a_step_works_with_no_strategy(self):
        w = distribute.Variable(0.0)
        optimizer = distribute.Optimizer(optax.sgd(0.1), w)

        def step(y):
            gradient = jax.grad(lambda w: distribute.compute_average_loss((w - y) ** 2 / 2))(
                w.value()
            )
            optimizer.apply_gradients(distribute.get_replica_context().all_reduce("SUM", gradient))

        for call in (
            step,
            distribute.function(step),
            lambda y: distribute.get_strategy().run(step, (y,)),
        ):
            w.assign(0)
            call(np.float32([1, 2, 3, 4]))
            self.assertAllClose(w.numpy(), 0.25)

    def test_run_is_never_stale_and_compiles_once(self):
        factor = [2.0]

        def total():
            result = self.strategy.run(lambda x: x * factor[0] + self.v, (self.ids,))
            return float(self.strategy.reduce("sum", result, None))

        self.assertEqual(total(), 4)
        self.v.assign(2.0)
        with compiles.recorded() as names:
            self.assertEqual(total(), 6)
        self.assertEmpty(names)
        factor[0] = 5.0
        self.assertEqual(total(), 9)

    def test_run_sees_what_an_outer_function_computed(self):
        @distribute.function
        def step(scale):
            offset = scale + self.v
            own = self.strategy.experimental_distribute_values_from_function(
                lambda at: scale * at.replica_id_in_sync_group
            )
            result = self.strategy.run(lambda x: x + offset, (own,))
            return self.strategy.experimental_local_results(result)

        self.assertAllEqual(step(3.0), (4, 7))

    def test_an_array_that_lies_elsewhere_is_copied_to_the_replicas(self):
        other = jax.make_mesh((2,), ("data",), devices=jax.devices()[1::-1])
        closed_over = jax.device_put(np.float32([1, 2]), jax.devices()[1])
        for place in jax.devices()[1], jax.NamedSharding(other, jax.P("data")):
            array = jax.device_put(np.float32([1, 2]), place)

            def step(x, ids):
                return self.strategy.run(lambda x, i: x.sum() + closed_over.sum() + i, (x, ids))

            for call in step, distribute.function(step):
                self.assertAllEqual(call(array, self.ids).values, (6, 7))

    def test_many_steps_in_one_function(self):
        def step(_, carry):
            self.strategy.run(
                lambda x: self.v.assign_add(distribute.get_replica_context().all_reduce("SUM", x)),
                (self.ids,),
            )
            return carry

        distribute.function(lambda: jax.lax.fori_loop(0, 5, step, 0))()
        self.assertEqual(float(self.v), 6)

    def test_thousands_of_steps_whose_results_nobody_reads(self):
        def on_replica(x):
            slow = jax.lax.fori_loop(0, 20_000, lambda _, y: jnp.cos(y), x)
            self.v.assign_add(distribute.get_replica_context().all_reduce("SUM", x + 0 * slow))

        step = distribute.function(lambda x: self.strategy.run(on_replica, (x,)))
        for _ in range(2000):
            step(self.ids)
        self.assertEqual(float(self.v), 2001)

    def test_reduce_and_gather_take_trees(self):
        rows = next(iter(self.strategy.experimental_distribute_dataset([np.float32([1, 2, 6])])))
        tree = {"rows": rows, "more": [self.strategy.run(lambda x: x[None], (self.ids,))]}
        self.assertAllEqual(self.strategy.reduce("MEAN", tree, 0), {"rows": 3, "more": [0.5]})
        self.assertAllEqual(self.strategy.gather(tree, 0), {"rows": [1, 2, 6], "more": [[0, 1]]})

    def test_each_replica_may_be_given_its_own_key(self):
        keys = self.strategy.experimental_distribute_values_from_function(
            lambda at: jax.random.key(at.replica_id_in_sync_group)
        )
        expected = tuple(jax.random.normal(jax.random.key(i)) for i in range(2))
        self.assertAllClose(self.strategy.run(jax.random.normal, (keys,)).values, expected)

    def test_a_sum_is_taken_in_as_many_bits_as_on_one_device(self):
        columns = np.float16([4e4, 4e4, -4e4, -4e4]), np.uint8([200] * 4)
        (batch,) = self.strategy.experimental_distribute_dataset([columns])
        self.assertAllEqual(self.strategy.reduce("SUM", batch, 0), (0, 800))
        self.assertAllEqual(self.strategy.reduce("SUM", batch[1], None), [400, 400])

    def test_a_jitted_gather_serves_batches_of_two_sizes(self):
        total = jax.jit(lambda x: distribute.get_replica_context().all_gather(x, 0).sum())
        batches = list(self.strategy.experimental_distribute_dataset([np.ones(3), np.ones(4)]))
        sums = self.strategy.run(lambda a, b: jnp.array([total(a), total(b), total(a)]), batches)
        self.assertAllEqual(sums.values, ([3, 4, 3],) * 2)

    def test_a_loss_may_be_under_a_condition_that_differs(self):
        def step(x):
            return jax.lax.cond(x[0] > 1, lambda: distribute.compute_average_loss(x), lambda: 0.0)

        (batch,) = self.strategy.experimental_distribute_dataset([np.float32([1, 2, 6])])
        self.assertAllClose(self.strategy.run(step, (batch,)).values, (0, 2))

    def test_bad_calls_change_nothing(self):
        strategy, other = self.strategy, distribute.OneDeviceStrategy(jax.devices()[0])
        outside = distribute.Variable(0.0, name="outside")

        def after_a_write(fn):
            return lambda: strategy.run(lambda x: (self.v.assign_add(1.0), fn(x)), (self.ids,))

        for error, message, call in [
            (RuntimeError, "strategy.run inside", after_a_write(lambda x: strategy.run(int))),
            (
                RuntimeError,
                "strategy.reduce inside",
                after_a_write(lambda x: strategy.reduce("SUM", x, None)),
            ),
            (
                RuntimeError,
                "strategy.gather inside",
                after_a_write(lambda x: strategy.gather(x, 0)),
            ),
            (
                RuntimeError,
                "only while this function is traced",
                after_a_write(lambda x: strategy.barrier()),
            ),
            (RuntimeError, "created inside a traced", after_a_write(distribute.Variable)),
            (
                ValueError,
                "'v' is the same on all replicas.*aggregation",
                after_a_write(self.v.assign),
            ),
            (ValueError, "'outside' belongs to <the default", after_a_write(outside.assign)),
            (
                ValueError,
                r"shape \(\), but got .* \(1,\)",
                after_a_write(lambda x: self.v.assign(x[None])),
            ),
            (ValueError, "Pass it to strategy.run in args", after_a_write(lambda x: self.ids + x)),
            (ValueError, "belongs to the replicas of", lambda: other.run(abs, (self.ids,))),
            (ValueError, "args must be a tuple", lambda: strategy.run(abs, self.ids)),
            (
                ValueError,
                r"ReduceOp \(SUM, MEAN\), got 'max'",
                lambda: strategy.reduce("max", self.ids, None),
            ),
            (
                ValueError,
                r"Axis 0 does not exist .* shape \(\)",
                lambda: strategy.reduce("SUM", self.ids, 0),
            ),
            (RuntimeError, "in place of jax.jit", jax.jit(lambda: self.v + 1)),
            (RuntimeError, "distribute.function", jax.jit(lambda: strategy.run(lambda: 1))),
            (
                ValueError,
                "There is no device 'CPU:99'",
                lambda: distribute.MirroredStrategy(["CPU:99"]),
            ),
        ]:
            with self.subTest(message), self.assertRaisesRegex(error, message):
                call()
        self.assertEqual(float(self.v.assign_add(1.0)), 2)

    def test_a_condition_that_differs_cannot_guard_a_collective(self):
        def on_replica(x):
            return jax.lax.cond(
                x > 0, lambda: distribute.get_replica_context().all_reduce("SUM", x), lambda: x
            )

        with self.assertRaisesRegex(ValueError, "condition can differ among replicas"):
            self.strategy.run(on_replica, (self.ids,))

    def test_a_recompile_says_what_changed(self):
        step = distribute.function(lambda batch: self.strategy.run(jnp.sum, (batch["x"],)))
        with self.assertLogs("absl", "INFO") as logs:
            for batch in self.strategy.experimental_distribute_dataset(
                [{"x": [1] * n} for n in (4, 3)]
            ):
                step(batch)
        self.assertIn(
            "args[0]['x'] was int32 pieces [2] + [2] and is now int32 pieces [2] + [1]",
            logs.output[0],
        )


def test_importing_starts_nothing(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    program = """
import sys, distribute, xla_py.backends
for name in distribute.__all__: getattr(distribute, name)
distribute.get_replica_context()
assert not xla_py.backends.started()
assert not {"orbax", "xla_py.linalg.decompositions", "xla_py.system.libraries"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
