import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

from distribute import context, dtensor, functions, testing, trees
from distribute.input.batches import Batches
from distribute.strategies.fully_sharded import FullyShardedStrategy
from distribute.testing.parity.regression import Regression
from distribute.training import layers, losses
from distribute.training.optimizer import Optimizer
from distribute.training.random_stream import RandomStream
from xla_py.compiler import hlo

TRANSFORMS = {
    "clipped_adamw": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01)),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=4),
    "lamb": optax.lamb(0.01),
    "muon": optax.contrib.muon(0.01),
    "multi_steps": optax.MultiSteps(optax.inject_hyperparams(optax.lars)(0.1), 2),
    "partition": optax.partition(
        {"a": optax.sm3(0.1), "b": optax.set_to_zero()}, {"in": "a", "odd": "a", "out": "b"}
    ),
}
RANDOM = np.random.RandomState(0)
DATA = np.float32(RANDOM.randn(9, 8))


def make_step(strategy, loss_fn, params, optimizer, dtype=None):
    def step(x):
        grads = jax.grad(lambda p: losses.compute_average_loss(loss_fn(p, x)))(
            trees.read(params, dtype)
        )
        optimizer.apply_gradients(grads)

    return functions.function(lambda x: strategy.run(step, (x,)))


def stacked_loss(params, x):
    x = x.astype(params["w"].dtype)
    return (
        layers.scan_layers(lambda x, layer: jnp.tanh(x @ layer["w"] + layer["b"]), x, params) ** 2
    )


class FullyShardedTest(testing.TestCase):
    def setUp(self):
        super().setUp()
        testing.require_devices(4)
        self.strategy = FullyShardedStrategy(mesh=dtensor.create_mesh(devices=jax.devices()[:4]))
        self.square = dtensor.create_mesh({"batch": 2, "model": 2}, devices=jax.devices()[:4])

    @parameterized.parameters(list(TRANSFORMS))
    def test_every_transform_sees_whole_arrays(self, name):
        random, transform = np.random.RandomState(1), TRANSFORMS[name]
        initial = {"in": random.randn(8, 12), "odd": random.randn(3, 5), "out": random.randn(12, 3)}
        initial = jax.tree.map(np.float32, initial)

        def loss_fn(p, x):
            return (jnp.tanh(x @ p["in"]) @ p["out"] @ p["odd"]) ** 2

        @jax.jit
        def plain(p, state):
            grads = jax.grad(lambda p: loss_fn(p, DATA[:8]).sum() / 8)(p)
            updates, state = transform.update(grads, state, p)
            return optax.apply_updates(p, updates), state

        with self.strategy.scope():
            params = trees.variables(initial)
            step = make_step(self.strategy, loss_fn, params, Optimizer(transform, params))
        expected = initial, transform.init(initial)
        for batch in self.strategy.experimental_distribute_dataset([DATA[:8]] * 4):
            step(batch)
            expected = plain(*expected)
        self.assertAllClose(trees.read(params), expected[0], rtol=1e-4, atol=1e-4)

    def fit(self, transform, initial, step):
        """Takes three steps on the replicas and in plain JAX, and compares the weights."""

        def loss(w, x, average):
            return average(jnp.cosh(x @ w - 1))

        with self.strategy.scope():
            params = trees.variables(initial)
            optimizer = Optimizer(transform, params)

        def on_replica(x):
            own = functools.partial(loss, x=x, average=losses.compute_average_loss)
            total = functools.partial(context.get_replica_context().all_reduce, "SUM")
            gradient, extra = step(own, trees.read(params), total)
            optimizer.apply_gradients(gradient, **extra)

        @jax.jit
        def plain(w, state):
            gradient, extra = step(lambda w: loss(w, DATA, jnp.mean), w, lambda x: x)
            updates, state = transform.update(gradient, state, w, **extra)
            return optax.apply_updates(w, updates), state

        expected = initial, transform.init(initial)
        train = functions.function(lambda x: self.strategy.run(on_replica, (x,)))
        for batch in self.strategy.experimental_distribute_dataset([DATA] * 3):
            train(batch)
            expected = plain(*expected)
        self.assertAllClose(trees.read(params), expected[0], rtol=1e-3, atol=1e-4)

    def test_lookahead_takes_the_gradients_of_its_fast_weights(self):
        self.fit(
            optax.lookahead(optax.adam(0.1), 2, 0.5),
            optax.LookaheadParams.init_synced(np.zeros(8, np.float32)),
            lambda loss, w, total: (jax.grad(loss)(w.fast), {}),
        )

    def test_a_line_search_sees_the_global_loss_and_its_gradient(self):
        def step(loss, w, total):
            value, grad = jax.value_and_grad(loss)(w)
            extra = {"value": total(value), "grad": total(grad)}
            return grad, extra | {"value_fn": lambda w: total(loss(w))}

        self.fit(optax.lbfgs(), np.full(8, 0.5, np.float32), step)

    def test_a_transform_may_take_second_derivatives_of_the_global_loss(self):
        self.fit(
            optax.contrib.sophia(0.1, clip_threshold=None),
            np.full(8, 0.5, np.float32),
            lambda loss, w, total: (jax.grad(loss)(w), {"obj_fn": lambda w: total(loss(w))}),
        )

    @parameterized.parameters(None, jnp.bfloat16)
    def test_each_replica_may_read_the_weights_for_as_long_as_it_needs(self, dtype):
        with self.strategy.scope():
            w = trees.variables(np.float32([np.eye(4) * 2, np.eye(4)]))

        def generate(x):
            def turn(x):
                return layers.scan_layers(jnp.matmul, x, trees.read(w, dtype))

            return jax.lax.while_loop(lambda x: x.max() < 10, turn, x)

        (batch,) = self.strategy.experimental_distribute_dataset(
            [np.diag([1.0, 3, 5])[:, [0, 1, 2, 2]]]
        )
        results = self.strategy.gather(self.strategy.run(generate, (batch,)), 0)
        self.assertAllEqual(results.max(1), [16, 12, 10])

    def test_weights_and_state_are_split_and_the_table_says_so(self):
        def init():
            return {
                "w": jax.random.normal(jax.random.key(0), (6, 8)),
                "odd": jnp.ones(3),
                "fn": abs,
            }

        with self.strategy.scope():
            params = trees.variables(init)
            optimizer = Optimizer(optax.adam(0.1), params)
        self.assertAllClose(params["w"].numpy(), init()["w"])
        for variable in params["w"], optimizer.state[0].mu["w"]:
            self.assertEqual([x.shape for x in dtensor.unpack(variable)], [(6, 2)] * 4)
        table = self.strategy.layout_table()
        self.assertRegex(table, r"\nw +float32\[6, 8\] +unsharded, x +48\n")
        self.assertRegex(table, r"\noptimizer/0/nu/odd +float32\[3\] +mirrored +12\n")
        self.assertRegex(table, r"\ntotal +192$")

    def test_clipping_by_the_global_norm_gathers_no_gradient(self):
        with self.strategy.scope():
            w = trees.variables(np.zeros(4))
            optimizer = Optimizer(optax.chain(optax.clip_by_global_norm(1), optax.sgd(1.0)), w)
        step = functions.function(
            lambda: self.strategy.run(optimizer.apply_gradients, (np.float32([3, 0, 0, 4]) / 4,))
        )
        self.assertAllClose((step().values[0], w.numpy()), (5, [-0.6, 0, 0, -0.8]))
        kinds = hlo.collectives(step.lower().compile().as_text())
        self.assertFalse([kind for kind in kinds if "gather" in kind])

    def test_scan_layers_matches_one_device_on_uneven_batches(self):
        def train(strategy):
            random = np.random.RandomState(1)
            with strategy.scope():
                params = trees.variables({"w": random.randn(3, 8, 8) / 3, "b": random.randn(3, 8)})
                step = make_step(
                    strategy, stacked_loss, params, Optimizer(optax.sgd(0.1), params, accumulate=2)
                )
            for batch in strategy.experimental_distribute_dataset(Batches(DATA, 7)):
                step(batch)
            return params

        testing.assert_matches_one_device(train, self.strategy)

    @parameterized.product(
        dtype=[None, jnp.bfloat16], loss_fn=[stacked_loss, jax.jit(stacked_loss)]
    )
    def test_scan_layers_never_holds_the_whole_stack(self, dtype, loss_fn):
        with self.strategy.scope():
            params = trees.variables(lambda: {"w": jnp.ones((10, 64, 64)), "b": jnp.ones((10, 64))})
            step = make_step(
                self.strategy, loss_fn, params, Optimizer(optax.sgd(0.1), params), dtype
            )
        batch = next(iter(self.strategy.experimental_distribute_dataset([np.ones((4, 64))])))
        text = step.lower(batch).compile().as_text()
        self.assertIn("[10,16,64]", text)
        self.assertNotIn("[10,64,64]", text)

    def test_tensor_parallelism_matches_one_device(self):
        layouts = {
            "hidden/0": [None, "model"],
            "hidden/1": dtensor.Layout(["model", "batch"], self.square),
        }
        strategy = FullyShardedStrategy(mesh=self.square, layouts=layouts)
        runs = []

        def train(strategy):
            runs.append(Regression(strategy, 6, 5, layers=2))
            return runs[-1].train(2)

        testing.assert_matches_one_device(train, strategy)
        shapes = jax.tree.map(lambda v: dtensor.unpack(v)[0].shape, runs[1].weights)
        self.assertEqual(shapes, {"hidden": [(12, 6), (6, 6)], "out": (6,)})

    def test_bfloat16_compute_keeps_float32_weights(self):
        strategy = FullyShardedStrategy(mesh=self.square, layouts={"w": [None, "batch", "model"]})
        with strategy.scope():
            params = trees.variables({"w": np.full((2, 8, 8), 0.1), "b": np.zeros((2, 8))})
            optimizer = Optimizer(optax.sgd(1e-4), params, reduce_dtype=jnp.bfloat16)
        before = trees.read(params)
        step = make_step(strategy, stacked_loss, params, optimizer, jnp.bfloat16)
        step(next(iter(strategy.experimental_distribute_dataset([DATA[:8]]))))
        slope = jax.grad(lambda p: stacked_loss(p, DATA[:8]).sum() / 8)(before)
        self.assertAllClose((before["w"] - params["w"].value()) * 1e4, slope["w"], atol=0.03)

    def test_random_masks_agree_along_the_model_and_differ_along_the_batch(self):
        strategy = FullyShardedStrategy(mesh=self.square)
        with strategy.scope():
            stream = RandomStream(0)
        masks = strategy.run(lambda: jax.random.bernoulli(stream.per_replica(), 0.5, [64]))
        blocks = [np.asarray(x).tobytes() for x in dtensor.unpack(masks.get_dtensor())]
        self.assertEqual([blocks.index(block) for block in blocks], [0, 0, 2, 2])

    def test_bad_layouts(self):
        def use(layouts):
            strategy = FullyShardedStrategy(mesh=self.square, layouts=layouts)
            with strategy.scope():
                params = trees.variables({"dense": {"kernel": np.ones((3, 4))}})
            strategy.run(trees.read, (params,))

        for message, layouts in [
            (
                "'kernal' in `layouts` matches no variable.*dense/kernel",
                {"kernal": [None, "model"]},
            ),
            ("matches both 'dense' and 'kernel'", {"dense": [None, None], "kernel": [None, None]}),
            ("'dense/kernel' matches 'kernel'.*cannot be split", {"kernel": ["model", None]}),
            ("not a regular expression", {"*/kernel": [None, "model"]}),
            ("no dimension 'tensor'", {"kernel": [None, "tensor"]}),
        ]:
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                use(layouts)
