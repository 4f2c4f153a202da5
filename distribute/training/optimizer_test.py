import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

from distribute import context, functions, testing, trees
from distribute.strategies.mirrored import MirroredStrategy
from distribute.training import loss_scale, losses
from distribute.training.optimizer import Optimizer
from distribute.variable import Variable


class OptimizerTest(testing.TestCase):
    def start(self, replicas, transform, initial=0.0, **options):
        testing.require_devices(replicas)
        self.strategy = MirroredStrategy(jax.devices()[:replicas])
        with self.strategy.scope():
            self.w = trees.variables(initial)
            self.optimizer = Optimizer(transform, self.w, **options)

    def train(self, loss_fn, batches, count=lambda batch: None):
        """Returns the loss and the gradient's norm in each step."""

        def step(batch):
            loss, grads = jax.value_and_grad(loss_fn)(trees.read(self.w), batch)
            return loss, self.optimizer.apply_gradients(grads, count=count(batch))

        @functions.function
        def train_step(batch):
            loss, norm = self.strategy.run(step, (batch,))
            return self.strategy.reduce("SUM", loss, None), self.strategy.reduce("MEAN", norm, None)

        return [
            train_step(batch) for batch in self.strategy.experimental_distribute_dataset(batches)
        ]

    @parameterized.parameters(1, 2, 3, 4)
    def test_the_update_does_not_depend_on_the_replicas(self, replicas):
        self.start(replicas, optax.sgd(0.1))

        def loss_fn(w, y):
            penalty = losses.scale_regularization_loss(w + 1)
            return losses.compute_average_loss((w - y) ** 2 / 2) + penalty

        self.assertAllClose(self.train(loss_fn, [[1.0, 2, 3, 4]]), [(4.75, 1.5)])
        self.assertAllClose(self.w.values, (0.15,) * replicas)

    def test_replicas_with_no_rows_add_nothing_and_get_the_update(self):
        self.start(4, optax.sgd(1.0), initial=1.0)

        def loss_fn(w, y):  # Zeros in place of the missing rows would make this NaN.
            penalty = losses.scale_regularization_loss(w)
            return losses.compute_average_loss(w * y * y / y) + penalty

        self.assertAllClose(self.train(loss_fn, [[5.0]]), [(6, 6)])
        self.assertAllClose(self.w.values, (-5,) * 4)

    def test_gradients_through_a_collective(self):
        self.start(2, optax.sgd(1.0))

        def loss_fn(w, x):
            total = context.get_replica_context().all_reduce("SUM", w * x.sum())
            return losses.scale_regularization_loss(total)

        self.train(loss_fn, [[1.0, 3.0]])
        self.assertAllClose(self.w.numpy(), -4)

    def test_clipping_follows_the_reduction(self):
        self.start(2, optax.chain(optax.clip_by_global_norm(1), optax.sgd(1.0)))
        self.train(lambda w, x: w * x.sum(), [[3.0, -2.0]])
        self.assertAllClose(self.w.numpy(), -1)

    def test_accumulation_weights_by_tokens_and_flushes(self):
        self.start(2, optax.sgd(1.0), accumulate=3)
        batches = [
            [[4.0, 0, 0], [4, 0, 0]],
            [[0.0, 0, 0]],
            [[1.0, 1, 1], [1, 1, 0], [1, 0, 0]],
            [[2.0, 0, 0]],
        ]

        def tokens(x):
            return (x > 0).sum()

        results = self.train(
            lambda w, x: losses.compute_average_loss(w * x, count=tokens(x)), batches, tokens
        )
        self.assertAllClose([norm for _, norm in results], [0, 0, 1.75, 0])
        self.assertAllClose(self.w.numpy(), -1.75)
        for _ in range(2):
            self.optimizer.flush()
            self.assertAllClose((self.w.numpy(), self.optimizer.iterations.numpy()), (-3.75, 2))

    def test_a_loss_with_a_count_is_not_accumulated_by_its_rows(self):
        self.start(1, optax.sgd(1.0), accumulate=2)
        with self.assertRaisesRegex(ValueError, "optimizer_test.py.*Pass the same count="):
            self.train(lambda w, x: losses.compute_average_loss(w * x, count=x.sum()), [[1.0]])

    def test_a_window_with_no_tokens_does_not_divide_by_zero(self):
        self.start(2, optax.sgd(1.0), accumulate=2)
        self.train(
            lambda w, x: losses.compute_average_loss(w * x, count=0), [[1.0, 1]] * 2, lambda _: 0
        )
        self.assertAllEqual((self.w.numpy(), self.optimizer.iterations.numpy()), (0, 1))

    def test_rows_are_known_after_a_run_that_keeps_them_and_only_then(self):
        self.start(2, optax.sgd(1.0), initial=np.zeros(5), accumulate=2)
        run, apply = self.strategy.run, self.optimizer.apply_gradients
        for batch in self.strategy.experimental_distribute_dataset([[1.0] * 6, [5.0] * 2]):
            with self.assertRaisesRegex(ValueError, "Pass count="):
                run(apply, (run(lambda x: jnp.full(5, x.sum()), (batch,)),))
            run(lambda x: apply(jnp.full(5, losses.compute_average_loss(x))), (run(abs, (batch,)),))
        self.assertAllClose(self.w.numpy(), [-2] * 5)

    def test_state_moves_only_when_a_window_closes(self):
        self.start(2, optax.sgd(0.1, momentum=0.9), accumulate=2)
        self.train(lambda w, x: losses.compute_average_loss(w * x), [[1.0, 1.0]] * 4)
        self.assertAllClose((self.w.numpy(), self.optimizer.iterations.numpy()), (-0.29, 2))

    def test_one_replicas_bad_gradient_skips_the_update_on_all(self):
        self.start(2, optax.adam(0.1), skip_nonfinite=True)
        self.train(lambda w, x: w * x.sum(), [[1, np.nan], [np.inf, 1], [1.0, 1]])
        self.assertAllClose(self.w.values, (-0.1, -0.1), rtol=1e-4)
        self.assertEqual((int(self.optimizer.iterations), int(self.optimizer.skipped)), (1, 2))

    def test_loss_scaling_saves_small_float16_gradients(self):
        self.start(2, optax.sgd(1e8), loss_scale=2.0**17)

        def loss_fn(w, x):
            y = w.astype(jnp.float16) * x.astype(jnp.float16) * jnp.float16(2**-14)
            return self.optimizer.scale_loss(losses.compute_average_loss(y))

        # The first step overflows float16, and halves the scale.
        self.train(loss_fn, [[2.0**-14] * 2] * 2)
        self.assertAllClose(self.w.numpy(), -1e8 * 2**-28)
        self.assertEqual(
            (float(self.optimizer.loss_scale), int(self.optimizer.skipped)), (2**16, 1)
        )
        self.optimizer.variables["loss_scale"]["good_updates"].assign(
            loss_scale.GROWTH_INTERVAL - 1
        )
        self.train(loss_fn, [[2.0**-14] * 2])
        self.assertEqual(float(self.optimizer.loss_scale), 2**17)

    def test_gradients_travel_in_the_chosen_dtype(self):
        self.start(2, optax.sgd(1.0), reduce_dtype=jnp.bfloat16)
        self.train(lambda w, x: w * x.sum(), [[1.001, 1.001]])
        self.assertEqual((float(self.w), self.w.dtype), (-2, np.float32))

    def test_extra_arguments_pass_through_if_the_replicas_agree(self):
        scaled = optax.GradientTransformationExtraArgs(
            lambda _: (), lambda g, state, params, *, rate: (-rate * g, state)
        )
        self.start(2, scaled)
        x = next(iter(self.strategy.experimental_distribute_dataset([[1.0, 2.0]])))
        with self.assertRaisesRegex(ValueError, "extra argument .*all_reduce"):
            self.strategy.run(lambda x: self.optimizer.apply_gradients(x[0], rate=x[0]), (x,))
        self.strategy.run(
            lambda x, r: self.optimizer.apply_gradients(x[0], rate=r), (x, jnp.float32(2))
        )
        self.assertAllClose(self.w.numpy(), -6)

    def apply_after(self, prepare, rows=4):
        """Gives `apply_gradients` what `prepare` makes of a replica's context and its gradient."""
        self.start(2, optax.sgd(1.0), np.zeros(3))
        (batch,) = self.strategy.experimental_distribute_dataset([np.ones((rows, 3))])

        def step(x):
            self.optimizer.apply_gradients(prepare(context.get_replica_context(), x.sum(0)))

        self.strategy.run(step, (batch,))

    @parameterized.product(
        reduce=[
            lambda at, g: at.all_reduce("SUM", g),
            lambda at, g: at.all_reduce("MEAN", g),
            lambda at, g: jax.lax.pmean(g, at.axis_name),
            lambda at, g: optax.clip_by_global_norm(1).update(at.all_reduce("SUM", g), ())[0],
            lambda at, g: jnp.clip(jax.lax.psum(g.astype("bfloat16"), at.axis_name), -1, 1),
            lambda at, g: at.all_reduce("SUM", jax.lax.scan(lambda _, x: (None, x), None, g)[1]),
        ],
        rows=[1, 4],
    )
    def test_gradients_that_were_reduced_by_hand_are_refused(self, reduce, rows):
        with self.assertRaisesRegex(ValueError, "already reduced.*Remove the all_reduce"):
            self.apply_after(reduce, rows)
        self.assertAllClose(self.w.numpy(), np.zeros(3))

    def test_gradients_may_depend_on_a_reduction(self):
        self.apply_after(lambda at, g: g * at.all_reduce("SUM", g))
        self.assertAllClose(self.w.numpy(), np.full(3, -16))

    def test_plain_arrays_have_rows_too(self):
        self.start(2, optax.sgd(1.0), accumulate=2)
        gradient = jax.grad(lambda w, x: losses.compute_average_loss(w * x))

        def step(x, *_):
            self.optimizer.apply_gradients(gradient(self.w.value(), x))

        with self.assertRaisesRegex(ValueError, "Pass count="):
            self.strategy.run(step, (np.ones(6), np.ones(3)))
        for x in np.ones(6), np.full(3, 7.0):
            self.strategy.run(step, (x, jax.random.PRNGKey(0), np.float32(1)))
        self.assertAllClose(self.w.numpy(), -3)

    @parameterized.parameters(0, 0.0, lambda: jnp.zeros((), int))
    def test_state_takes_the_type_that_an_update_gives_it(self, zero):
        transform = optax.GradientTransformation(
            lambda _: zero() if callable(zero) else zero,
            lambda g, mean, _: (-g, 0.5 * mean + 0.25 * g),
        )
        self.start(2, transform, np.zeros(2))
        self.train(lambda w, x: w.sum() * x.sum(), [[1.0, 2.0]] * 2)
        self.assertAllClose(self.optimizer.state.numpy(), [1.125] * 2)

    def test_state_is_never_cut_to_an_integer(self):
        self.start(
            2, optax.GradientTransformationExtraArgs(lambda _: 0, lambda g, *_, rate: (g, rate))
        )
        with self.assertRaisesRegex(TypeError, "int32, and updates it with floats"):
            self.strategy.run(self.optimizer.apply_gradients, (1.0,), {"rate": 0.5})

    def test_optaxs_ways_to_set_a_hyperparameter_reach_a_compiled_step(self):
        self.start(2, optax.chain(optax.clip(9), optax.inject_hyperparams(optax.sgd)(1.0)))
        optimizer = self.optimizer
        step = functions.function(lambda: self.strategy.run(optimizer.apply_gradients, (0.5,)))
        step()
        optimizer.state[1].hyperparams["learning_rate"] = 10.0
        step()
        optimizer.state = optax.tree.set(optimizer.state, learning_rate=100.0)
        step()
        self.assertEqual(float(self.w), -111)

    def test_tied_and_frozen_weights(self):
        self.start(2, optax.sgd(1.0))
        with self.strategy.scope():
            tied, frozen = Variable(1.0), Variable(1.0, trainable=False)
            self.w = {"in": tied, "out": tied, "frozen": frozen}
            self.optimizer = Optimizer(optax.adamw(1.0, weight_decay=0.5), self.w)
        results = self.train(
            lambda w, x: (2 * w["in"] + 3 * w["out"] + w["frozen"]) * x.sum(), [[1.0, 1.0]]
        )
        self.assertAllClose((results[0][1], tied.numpy(), frozen.numpy()), (10, -0.5, 1), rtol=1e-4)

    def test_bad_input(self):
        self.start(2, optax.sgd(1.0), initial={"w": np.zeros(2)})
        apply, run = self.optimizer.apply_gradients, self.strategy.run
        scaled = Optimizer(optax.sgd(1.0), self.w, loss_scale=8.0)
        for error, message, call in [
            (
                ValueError,
                r"'w' has shape \(2,\), but its gradient is \(3,\)",
                lambda: run(apply, ({"w": np.ones(3)},)),
            ),
            (ValueError, "its gradient is None", lambda: run(apply, ({"w": None},))),
            (ValueError, "gradients must have the structure", lambda: run(apply, ([np.ones(2)],))),
            (ValueError, "scale_loss", lambda: run(scaled.apply_gradients, ({"w": np.ones(2)},))),
            (RuntimeError, "inside strategy.run", lambda: apply({"w": np.ones(2)})),
            (
                ValueError,
                "no trainable variables",
                lambda: Optimizer(optax.sgd(1.0), trees.read(self.w)),
            ),
            (TypeError, r"optax.adam\(1e-3\)", lambda: Optimizer(optax.adam, self.w)),
            (ValueError, "at least 1", lambda: Optimizer(optax.sgd(1.0), self.w, accumulate=0)),
        ]:
            with self.subTest(message), self.assertRaisesRegex(error, message):
                call()
        self.assertAllEqual(self.w["w"].numpy(), [0, 0])
