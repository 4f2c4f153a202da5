import collections
import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import distribute
from distribute import dtensor, testing
from distribute.cluster import dtensor_env
from distribute.strategies import contract

Pair = collections.namedtuple("Pair", "first second")


class MultiWorkerMirroredStrategyTest(contract.Contract):
    __test__ = True

    def setUp(self):
        super().setUp()
        self.strategy = distribute.MultiWorkerMirroredStrategy()
        self.worker, self.devices = testing.worker_id(), testing.backend().devices
        self.local = range(self.worker * self.devices, (self.worker + 1) * self.devices)

    def test_the_cluster(self):
        strategy = self.strategy
        self.assertIsInstance(strategy.cluster_resolver, distribute.cluster.TFConfigClusterResolver)
        self.assertEqual(
            (strategy.num_replicas_in_sync, strategy.num_workers), (2 * self.devices, 2)
        )
        self.assertEqual((strategy.worker_id, strategy.is_chief), (self.worker, self.worker == 0))
        self.assertAllEqual(strategy.mesh.global_device_ids(), range(2 * self.devices))
        self.assertEqual(strategy.mesh.local_device_ids(), list(self.local))
        with self.assertRaisesRegex(ValueError, "either mesh or cluster_resolver"):
            distribute.MultiWorkerMirroredStrategy(strategy.cluster_resolver, mesh=object())

    def test_the_resolver_as_dtensor_variables(self):
        resolver = self.strategy.cluster_resolver
        expected = {
            "DTENSOR_JOBS": ",".join(resolver.cluster_spec().job_tasks("worker")),
            "DTENSOR_NUM_CLIENTS": "2",
            "DTENSOR_CLIENT_ID": str(self.worker),
            "DTENSOR_JOB_NAME": "worker",
        }
        self.assertEqual(dtensor_env.from_resolver(resolver), expected)

    @testing.only_on("cpu", reason="the recorded values are for 8 replicas")
    def test_reduce_is_global(self):
        value = self.per_replica(lambda i: np.float32([[0, 1], [2, 3]]) + 4 * i)
        for op, axis, expected in [
            ("SUM", None, [[112, 120], [128, 136]]),
            ("SUM", 0, [240, 256]),
            ("SUM", 1, [232, 264]),
            ("MEAN", None, [[14, 15], [16, 17]]),
            ("MEAN", 0, [15, 16]),
            ("MEAN", 1, [14.5, 16.5]),
        ]:
            self.assertAllEqual(self.strategy.reduce(op, value, axis), expected)

    def test_a_workers_own_host_value_is_not_taken_for_a_shared_one(self):
        for combine in self.strategy.gather, functools.partial(self.strategy.reduce, "SUM"):
            with self.assertRaisesRegex(ValueError, "workers 0 and 1 differ.*values_from_function"):
                combine(np.array([self.worker]), 0)

    def test_workers_start_from_the_chiefs_values(self):
        large = np.arange(1_500_000, dtype=np.float32)
        own = {
            "w": 1.0 + 2 * self.worker,
            "key": jax.random.key(self.worker),
            "large": large * (1 + self.worker),
        }
        with self.strategy.scope():
            tree = distribute.variables(own)
        tree["w"].assign_sub(0.5)
        self.assertAllEqual((tree["w"].numpy(), tree["large"].numpy()), (0.5, large))
        self.assertAllEqual(jax.random.key_data(tree["key"].value()), [0, 0])

    def test_workers_must_make_the_same_variables(self):
        with self.strategy.scope():
            with self.assertRaisesRegex(ValueError, r"has bias float32\[3\] .* bias float32\[4\]"):
                distribute.variables({"bias": np.zeros(3 + self.worker)})
            v = distribute.Variable(1.0, name="rate")
        with self.assertRaisesRegex(ValueError, "wrote different values to 'rate'"):
            v.assign(float(self.worker))
        self.assertEqual(float(v), 1)

    def test_broadcast(self):
        value = {
            "text": "naïve\n", 3: (None, True, 2**70, -0.5), "pair": Pair([1], np.float64(0.1)),
            "arrays": [np.arange(3), jnp.ones(2, jnp.bfloat16), np.zeros((0, 2)), np.array(["a"])],
        }  # fmt: skip
        received = self.strategy.broadcast(value if self.strategy.is_chief else None)
        self.assertEqual(repr(received), repr(value))
        key = self.strategy.broadcast(jax.random.key(self.worker + 5))
        self.assertAllEqual(jax.random.key_data(key), [0, 5])
        with self.assertRaisesRegex(TypeError, "Cannot send a set"):
            self.strategy.broadcast({1} if self.strategy.is_chief else None)

    def test_barrier_waits_for_the_last_worker(self):
        testing.stall_worker(1, seconds=0.2)
        (self.shared_folder() / str(self.worker)).touch()
        self.strategy.barrier()
        self.assertLen(list(self.shared_folder().iterdir()), 2)

    def test_dictionaries_are_matched_by_key(self):
        entries = [("loss", 2.0 + 2 * self.worker), ("count", 10.0 + 10 * self.worker)]
        value = self.per_replica(lambda _: dict(entries[:: 1 - 2 * self.worker]))
        expected = {"loss": 6 * self.devices, "count": 30 * self.devices}
        self.assertAllEqual(self.strategy.reduce("SUM", value, None), expected)

    def test_workers_see_one_metric_and_the_chief_can_read_it_alone(self):
        with self.strategy.scope():
            accuracy = distribute.metrics.Mean()
        correct = self.per_replica(lambda _: np.arange(10) < 9 - 3 * self.worker)
        self.strategy.run(accuracy.update, (correct,))
        if self.strategy.is_chief:
            self.assertEqual(accuracy.result(), 0.75)
        self.assertEqual(accuracy.result(), 0.75)

    @contextlib.contextmanager
    def assertDisagree(self, first, second):
        with self.assertRaisesRegex(RuntimeError, f"worker 0: .*{first}\n  worker 1: .*{second}"):
            yield
            self.strategy.barrier()

    def variables(self, value):
        with self.strategy.scope():
            return distribute.variables(value)

    def test_a_new_program_that_differs_is_refused_before_it_runs(self):
        tree = self.variables([0.0] * 7)
        with self.assertDisagree("constant 1.0", "constant 2.0"):
            self.strategy.run(lambda: [v.assign(1.0 + self.worker).value() for v in tree])
        self.assertEqual(float(tree[0]), 0)

    @parameterized.parameters(
        (distribute.MultiWorkerMirroredStrategy, (256, 256)),
        (distribute.FullyShardedStrategy, (8, 8)),
    )
    def test_rates_that_differ_in_an_update_of_blocks(self, kind, shape):
        self.strategy = kind()
        with self.strategy.scope():
            weights = distribute.variables(np.zeros(shape))
            optimizer = distribute.Optimizer(optax.sgd(0.25 + self.worker), weights)
        ones = self.per_replica(lambda _: np.ones(shape, np.float32))
        with self.assertDisagree("-0.25", "-1.25"):
            distribute.function(lambda g: self.strategy.run(optimizer.apply_gradients, (g,)))(ones)

    @parameterized.parameters("python", "numpy", "large", "jax", "replicated", "key")
    def test_an_argument_that_differs_in_one_call(self, kind):
        total = self.variables(0.0)
        make = {
            "python": float,
            "numpy": np.float32,
            "large": lambda n: np.arange(5000) == 2000 + n,
            "jax": jnp.float32,
            "replicated": lambda n: total.value() * 0 + n,
            "key": jax.random.key,
        }[kind]

        @distribute.function
        def step(x):
            total.assign_add(jax.random.normal(x) if kind == "key" else jnp.sum(x))

        for _ in range(5):
            step(make(1))
        self.strategy.barrier()
        with self.assertDisagree("step is given the .*", "step is given the .*"):
            for n in 1, 1 + self.worker, 1:
                step(make(n))

    def test_a_difference_is_found_before_a_save(self):
        total = self.variables(0.0)
        step = distribute.function(lambda x: total.assign_add(x).value())
        with distribute.CheckpointManager(self.shared_folder(), {"total": total}) as manager:
            with self.assertRaisesRegex(RuntimeError, r"(?s)float32.. 0.5\n.*float32.. 1.5\n"):
                step(0.5), step(0.5 + self.worker)
                manager.save(1)
            with self.assertRaisesRegex(RuntimeError, "computed different things earlier"):
                manager.save(1)
            self.assertEmpty(manager.steps())

    def test_one_program_on_different_variables(self):
        pair = self.variables([0.0, 0.0])
        with self.assertDisagree("uses the variables .*", "uses the variables .*"):
            self.strategy.run(lambda: pair[self.worker].assign(3.0).value())

    def test_a_global_result_that_differs(self):
        ones = self.per_replica(lambda _: 1.0)
        scaled = distribute.function(lambda x, rate: rate * self.strategy.reduce("SUM", x, None))
        with self.assertDisagree("0.0", "1.0"):
            scaled(ones, float(self.worker))

    @parameterized.parameters(0, 1)
    def test_workers_may_print_log_and_draw_noise_as_they_like(self, extra_rows):
        strategy, printed = self.strategy, []
        if strategy.is_chief:
            with distribute.OneDeviceStrategy(jax.local_devices()[0]).scope():
                distribute.Variable(0.0)
        with strategy.scope():
            watched, weight = distribute.Variable(5.0), distribute.Variable(1.0)

        def replica_step(x, key, seconds):
            kept = x * jax.random.bernoulli(key, 1.0, x.shape)
            spread = jnp.sin(x).max() * seconds
            total = distribute.get_replica_context().all_reduce("SUM", kept.sum())
            if strategy.is_chief:
                jax.debug.callback(lambda *v: printed.append(v), spread, total, watched.value())
            weight.assign_add(total)

        @distribute.function
        def step(x, key, seconds):
            strategy.run(replica_step, (x, key, seconds))
            return self.worker + seconds

        rows = self.per_replica(lambda i: np.ones(2 + extra_rows * (i == 0), np.float32))
        self.assertEqual(
            step(rows, jax.random.key(self.worker), 2.0 * self.worker), 3 * self.worker
        )
        own = strategy.run(lambda x: x.sum() * 0 + self.worker, (rows,))
        self.assertEqual(strategy.reduce("SUM", own, None), self.devices)
        strategy.barrier()
        self.assertEqual(float(weight), 1 + 4 * self.devices + extra_rows)
        self.assertLen(printed, self.devices * strategy.is_chief)

    def test_dtensors_span_the_workers(self):
        mesh = dtensor.create_distributed_mesh({"x": 2, "y": self.devices})
        self.assertEqual((dtensor.client_id(), dtensor.num_clients()), (self.worker, 2))
        self.assertEqual(dtensor.full_job_name(), f"worker/replica:0/task:{self.worker}")
        self.assertEqual(dtensor.Mesh.from_string(mesh.to_string()), mesh)
        packed = dtensor.pack([[[i]] for i in self.local], dtensor.Layout(["x", "y"], mesh))
        whole = np.arange(2 * self.devices).reshape(2, -1)
        self.assertAllEqual(dtensor.to_host(packed), whole)
        columns = dtensor.relayout(packed, dtensor.Layout([None, "y"], mesh))
        self.assertAllEqual(dtensor.unpack(columns), np.hsplit(whole, self.devices))
        with self.assertRaisesRegex(ValueError, "hold the same block"):
            dtensor.pack([self.worker] * self.devices, dtensor.Layout([], mesh))
        dtensor.barrier(mesh, "done")
