"""Each adapter, on unequal pieces, against its library's own pass over the whole batch."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
from absl.testing import parameterized
from flax import linen as nn

import distribute
from distribute import adapters, testing
from distribute.adapters.testdata import nnx_support

KEY = jax.random.key(0)
# The rows have different means, so that weighting the replicas equally would show.
X = np.float32(np.random.RandomState(0).randn(5, 3, 4) + np.arange(5)[:, None, None])
MASK = np.arange(3) <= np.array([2, 0, 1, 2, 0])[:, None]
ONES = np.ones((5, 64), np.float32)


def loss_of(y):
    return jnp.sin(y).sum()


class AdapterCase(testing.TestCase):
    def setUp(self):
        super().setUp()
        self.strategy = distribute.MirroredStrategy()
        self.enterContext(self.strategy.scope())

    def passes(self, fn, *arrays):
        """Two calls of `fn`, which returns rows and a tree to sum, on pieces of 3 and 2 rows."""
        strategy = self.strategy

        @distribute.function
        def step(batch):
            outputs, sums = strategy.run(fn, batch)
            return strategy.gather(outputs, 0), strategy.reduce("SUM", sums, None)

        return [step(batch) for batch in strategy.experimental_distribute_dataset([arrays] * 2)]

    def assert_like_library(self, model, apply, library, state, *arrays):
        """`library(params, state, *arrays)` returns outputs and new state, which this returns."""

        def ours(*piece):
            def loss(params):
                return loss_of(y := apply(params, *piece)), y

            return jax.grad(loss, has_aux=True)(distribute.read(model.params))[::-1]

        @jax.jit
        @functools.partial(jax.grad, has_aux=True)
        def theirs(params, state):
            y, state = library(params, state, *arrays)
            return loss_of(y), (y, state)

        params = jax.tree.map(np.asarray, model.params)
        for actual in self.passes(ours, *arrays):
            grads, (y, state) = theirs(params, state)
            self.assertAllClose(actual, (y, grads), rtol=1e-4, atol=2e-4)
        return state

    def assert_drops_by_row(self, model, **kwargs):
        calls = self.passes(lambda x: (model.apply(model.params, x, **kwargs), ()), ONES)
        outputs = np.concatenate([y for y, _ in calls])
        self.assertLen(np.unique(outputs == 0, axis=0), 10)
        self.assertBetween(np.mean(outputs == 0), 0.4, 0.6)

    def assert_predicts_anew(self, model):
        before = jax.tree.map(np.asarray, model.variables)
        calls = [y for y, _ in self.passes(lambda x: (model.predict(x), ()), ONES)]
        outputs = np.concatenate([*calls, model.predict(ONES), model.predict(ONES)])
        self.assertLen(np.unique(outputs, axis=0), 20)
        self.assertAllEqual(model.variables, before)


class LinenTest(AdapterCase):
    def test_batch_norm(self):
        class Doubled(nn.BatchNorm):
            def __call__(self, x):
                return 2 * super().__call__(x)

        class Net(nn.Module):
            @nn.compact
            def __call__(self, x, mask, *, train):
                x = nn.BatchNorm(momentum=0.6)(nn.Dense(4)(x), not train, mask=mask[..., None])
                x = Doubled(not train, axis=1, use_bias=False)(jnp.tanh(x))
                return nn.BatchNorm(use_running_average=True)(x)

        net = Net()
        initial = jax.jit(functools.partial(net.init, train=False))(KEY, X, MASK)
        model = adapters.LinenModel(net, initial)

        def library(params, state, x, mask):
            return net.apply({"params": params, **state}, x, mask, train=True, mutable=list(state))

        state = self.assert_like_library(
            model,
            lambda params, x, mask: model.apply(params, x, mask=mask, train=True),
            library,
            {"batch_stats": initial["batch_stats"]},
            X,
            MASK,
        )
        self.assertAllClose(model.unwrap(), initial | state, atol=1e-5)
        predict = distribute.function(lambda: model.predict(X, MASK, train=False))
        expected = jax.jit(lambda: net.apply(initial | state, X, MASK, train=False))()
        self.assertAllClose(predict(), expected, atol=1e-5)

    def test_dropout(self):
        net = nn.Sequential([nn.Dense(64), nn.Dropout(0.5, deterministic=False)])
        self.assert_drops_by_row(adapters.LinenModel(net, jax.jit(net.init)(KEY, ONES)))

    def test_a_users_layer_can_take_global_moments(self):
        class Centered(nn.Module):
            def __call__(self, x):
                return x - distribute.moments(x, 0, where=x > 1)[0]

        model = adapters.LinenModel(Centered(), {"params": {}})
        (y, _), _ = self.passes(lambda x: (model.apply({}, x), ()), X)
        self.assertAllClose(y, X - X.mean(0, where=X > 1), atol=1e-5)

    @parameterized.parameters(
        (lambda self, x: x.T, (ONES,), "rows along its first axis"),
        (
            lambda self, x: x - x.mean(0),
            (ONES,),
            r"mixes .* by reduce_sum at .*model_test",
        ),
        (lambda self, x: x - x.mean(0), (ONES[:1],), "mixes the rows"),
        (lambda self, x: x / x.std(), (ONES,), "mixes the rows"),
        (lambda self, x: (x @ x.T).max(1), (ONES,), "by reduce_max"),
        (lambda self, x: abs(x[:, None] - x).sum((1, 2)), (ONES,), "by reduce_sum"),
        (lambda self, x: x + jnp.roll(x, 1, 0), (ONES,), "mixes the rows"),
        (lambda self, x: x + x[::-1], (ONES,), "by rev"),
        (lambda self, x: x.cumsum(0), (ONES,), "by cumsum"),
        (lambda self, x: x[(jnp.arange(len(x)) + 1) % len(x)], (ONES,), "by gather"),
        (lambda self, x: jax.lax.scan(lambda a, b: (a + b, a), 0.0, x[:, 0])[1], (ONES,), "loop"),
        (lambda self, x: x / len(x), (ONES,), "their number, by div at .*model_test"),
        (lambda self, x: (x, x.mean() ** 2), (ONES,), "a mean over the rows"),
        (lambda self, x: x - distribute.moments(x.T, 0)[0][:, None], (ONES,), "a statistic"),
        (lambda self, x: self.put_variable("s", "last", 1.0 * len(x)), (ONES,), "their number"),
        (lambda self, x, y: x, (ONES, ONES[:3]), "one number of rows"),
        (lambda self, x: self.put_variable("s", "last", x.sum()), (ONES,), "a single row"),
    )
    def test_refuses(self, call, args, message):
        module = type("Net", (nn.Module,), {"__call__": call})()
        model = adapters.LinenModel(module, {"params": {}, "s": {"last": 0.0}})
        with self.assertRaisesRegex(ValueError, message):
            distribute.function(model.apply)({}, *args)

    @parameterized.parameters(5, 1)
    def test_layers_that_keep_rows_apart_are_accepted(self, rows):
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x, lengths, causal):
                x = nn.MultiHeadAttention(2)(x, mask=causal[0])
                x = nn.Bidirectional(*(nn.RNN(nn.GRUCell(2)) for _ in "ab"))(x, seq_lengths=lengths)
                x = nn.GroupNorm(2)(nn.Conv(4, [2])(x)).sort(1).cumsum(2)
                tokens = jnp.take_along_axis(x, (lengths - 1)[:, None, None], 1)[:, 0]
                flat = nn.Embed(4, 4)(x.reshape(-1, 4).argmax(1)).reshape(x.shape)
                return flat[jnp.arange(len(x)), lengths - 1] + tokens

        args = X[:rows], MASK.sum(1)[:rows], np.tri(3, dtype=bool)[None]
        initial = jax.jit(Net().init)(KEY, *args)
        model = adapters.LinenModel(Net(), initial)
        actual = distribute.function(lambda: model.apply(model.params, *args))()
        self.assertAllClose(actual, jax.jit(Net().apply)(initial, *args), atol=1e-4)

    @parameterized.named_parameters(
        ("the_global_length", lambda self, x, y: 2 * x if len(x) == 5 else x, 5),
        ("one_row_on_each_replica", lambda self, x, y: x - y[0], 2),
    )
    def test_refuses_what_no_piece_shows(self, call, rows):
        model = adapters.LinenModel(type("Net", (nn.Module,), {"__call__": call})(), {"params": {}})
        with self.assertRaisesRegex(ValueError, "mixes the rows"):
            self.passes(lambda *piece: (model.apply({}, *piece), ()), X[:rows], X[:rows])

    def test_what_is_sown_is_returned_on_request(self):
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                y = nn.BatchNorm(False)(nn.Dense(4463)(x))[..., :2]
                self.sow("losses", "activity", jnp.abs(y).mean())
                self.sow("intermediates", "y", y)
                return y

        initial = jax.jit(Net().init)(KEY, X)
        model = adapters.LinenModel(Net(), initial)
        wanted = ["losses", "intermediates"]

        def ours(x):
            _, sown = model.apply(model.params, x, mutable=wanted)
            loss = distribute.compute_average_loss(*sown["losses"]["activity"])
            return (model.apply(model.params, x), *sown["intermediates"]["y"]), loss

        y, sown = jax.jit(lambda: Net().apply(initial, X, mutable=True))()
        expected = (y, y), sown["losses"]["activity"][-1]
        self.assertAllClose(self.passes(ours, X)[1], expected, atol=1e-4)
        self.assertAllEqual(model.unwrap()["losses"], initial["losses"])

    def test_a_gradient_penalty_through_batch_norm(self):
        net = nn.Sequential([nn.Dense(2), nn.BatchNorm(False), jnp.tanh])
        initial = jax.jit(net.init)(KEY, X)
        model = adapters.LinenModel(net, initial)

        def slopes(apply, params, x):
            return jax.grad(lambda x: apply(params, x).sum())(x) ** 2

        def library(params, x):
            return net.apply(initial | {"params": params}, x, mutable=True)[0]

        ours = functools.partial(slopes, model.apply)
        self.assert_like_library(model, ours, lambda p, _, x: (slopes(library, p, x), ()), (), X)

    def test_refuses_bare_params(self):
        with self.assertRaisesRegex(ValueError, "all that module.init returned"):
            adapters.LinenModel(nn.Dense(1), {"kernel": ONES})


class NNXTest(AdapterCase):
    def test_batch_norm(self):
        nnx = nnx_support.import_nnx()

        class Doubled(nnx.BatchNorm):
            def __call__(self, x):
                return 2 * super().__call__(x)

        class Net(nnx.Module):
            def __init__(self, rngs):
                self.linear = nnx.Linear(4, 4, rngs=rngs)
                self.masked = nnx.BatchNorm(4, momentum=0.6, rngs=rngs)
                self.doubled = Doubled(3, axis=1, use_bias=False, rngs=rngs)
                self.frozen = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
                self.tied = self.linear

            def __call__(self, x, mask):
                x = self.masked(self.linear(x), mask=mask[..., None])
                return self.tied(self.frozen(self.doubled(jnp.tanh(x))))

        net = Net(nnx.Rngs(0))
        model = adapters.NNXModel(net)

        def library(params, state, x, mask):
            own = nnx.clone(net)
            nnx.update(own, params, state)
            return own(x, mask), nnx.to_pure_dict(nnx.state(own, nnx.BatchStat))

        state = nnx.to_pure_dict(nnx.state(net, nnx.BatchStat))
        state = self.assert_like_library(model, model.apply, library, state, X, MASK)
        trained = model.unwrap()
        self.assertIs(type(trained.doubled), Doubled)
        self.assertAllClose(nnx.to_pure_dict(nnx.state(trained, nnx.BatchStat)), state, atol=1e-5)
        self.assertAllEqual(net.masked.mean[...], np.zeros(4))
        trained.eval()
        predict = distribute.function(lambda: model.predict(X, MASK))
        self.assertAllClose(predict(), jax.jit(lambda: trained(X, MASK))(), atol=1e-5)

    def test_dropout(self):
        nnx = nnx_support.import_nnx()
        self.assert_drops_by_row(model := adapters.NNXModel(nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
        self.assertAllEqual(model.predict(ONES), ONES)
        self.assert_drops_by_row(adapters.NNXModel(nnx.Dropout(0.5)), rngs=nnx.Rngs(0))

    def test_a_layer_that_samples_at_inference(self):
        nnx = nnx_support.import_nnx()

        class Noise(nnx.Module):
            def __init__(self):
                self.rngs = nnx.Rngs(0)

            def __call__(self, x):
                return jax.random.normal(self.rngs(), x.shape)

        self.assert_predicts_anew(adapters.NNXModel(Noise()))


class EquinoxTest(AdapterCase):
    def test_batch_norm(self):
        def make():
            return eqx.nn.Sequential(
                [
                    eqx.nn.Conv1d(3, 3, 1, key=KEY),
                    eqx.nn.BatchNorm(3, "batch", momentum=0.6, mode="batch"),
                    eqx.nn.Lambda(jnp.tanh),
                    eqx.nn.BatchNorm(3, "batch", momentum=0.6, mode="ema"),
                ]
            )

        net, state = eqx.nn.make_with_state(make)()
        model = adapters.EquinoxModel(net, state)

        def library(params, state, x, net=net):
            return jax.vmap(eqx.combine(params, net), (0, None), (0, None), "batch")(x, state)

        state = self.assert_like_library(model, model.apply, library, state, X)
        trained, trained_state = model.unwrap()
        self.assertAllClose(trained_state, state, atol=1e-5)
        frozen = eqx.nn.inference_mode(trained)
        expected = jax.jit(lambda: library(frozen, state, X, frozen)[0])()
        self.assertAllClose(distribute.function(model.predict)(X), expected, atol=1e-5)
        with self.assertRaisesRegex(ValueError, "make_with_state"):
            adapters.EquinoxModel(net)

    def test_dropout(self):
        self.assert_drops_by_row(model := adapters.EquinoxModel(eqx.nn.Dropout(0.5)))
        self.assertAllEqual(model.predict(ONES), ONES)

    @parameterized.parameters(
        lambda x: x - jax.lax.pmean(x, "batch"), lambda x: x / jax.lax.psum(1, "batch")
    )
    def test_the_name_of_the_rows_does_not_reach_the_replicas(self, layer):
        model = adapters.EquinoxModel(eqx.nn.Lambda(layer))
        for call in (functools.partial(model.apply, model.params), model.predict):
            with self.assertRaisesRegex(ValueError, "model_test.*distribute.moments"):
                self.passes(lambda x, call=call: (call(x), ()), X)

    def test_a_users_layer_can_take_global_moments(self):
        model = adapters.EquinoxModel(
            eqx.nn.Lambda(lambda x: x - distribute.moments(x[None], 0)[0])
        )
        (y, _), _ = self.passes(lambda x: (model.apply(model.params, x), ()), X)
        self.assertAllClose(y, X - X.mean(0), atol=1e-5)


class KerasTest(AdapterCase):
    def test_batch_norm_and_losses(self):
        layers = keras.layers
        inner = keras.Sequential([layers.BatchNormalization(momentum=0.6)])
        inner.supports_masking = True
        regularized = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
        net = keras.Sequential([keras.Input((3, 4)), layers.Masking(), regularized, inner])
        net.add(layers.BatchNormalization(trainable=False))
        model = adapters.KerasModel(net)
        x = X * MASK[..., None]

        def ours(params, x):
            y, losses = model.apply(params, x, return_losses=True)
            mean = distribute.compute_average_loss(losses)
            return y + distribute.get_replica_context().all_reduce("SUM", mean)

        def library(params, state, x):
            y, state, losses = net.stateless_call(
                params, state, x, training=True, return_losses=True
            )
            return y + sum(losses), state

        state = [v.value for v in net.non_trainable_variables]
        state = self.assert_like_library(model, ours, library, state, x)
        self.assertIs(model.unwrap(), net)
        self.assertAllClose([v.value for v in net.non_trainable_variables], state, atol=1e-5)
        self.assertAllClose(distribute.function(model.predict)(x), jax.jit(net)(x), atol=1e-5)
        with self.assertRaisesRegex(ValueError, "return_losses=True"):
            distribute.function(lambda: model.apply(model.params, x))()

    def test_dropout(self):
        net = keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5)])
        self.assert_drops_by_row(model := adapters.KerasModel(net))
        self.assertAllEqual(model.predict(ONES), ONES)

    def test_a_layer_that_samples_at_inference(self):
        class Noise(keras.layers.GaussianNoise):
            def call(self, x):
                return super().call(x, training=True)

        net = keras.Sequential([keras.Input((64,)), Noise(1.0)])
        self.assert_predicts_anew(adapters.KerasModel(net))

    def test_a_loss_that_is_summed_over_the_rows_is_refused(self):
        class Activity(keras.Layer):
            def call(self, x):
                self.add_loss(keras.ops.sum(x))
                return x

        model = adapters.KerasModel(keras.Sequential([keras.Input((64,)), Activity()]))
        with self.assertRaisesRegex(ValueError, "at .*model_test.* a mean over the rows"):
            self.passes(lambda x: model.apply([], x, return_losses=True), ONES)

    def test_a_penalty_counts_once_or_is_refused(self):
        layer = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
        model = adapters.KerasModel(keras.Sequential([keras.Input((64,)), layer]))

        def gradient(combine):
            def loss(params, x):
                _, losses = model.apply(params, x, return_losses=True)
                return distribute.scale_regularization_loss(combine(losses))

            params = jax.tree.map(np.asarray, model.params)
            return self.passes(lambda x: ((), jax.grad(loss)(params, x)), ONES)[0][1][0]

        for combine in (jnp.mean, lambda losses: losses[0]):
            self.assertAllClose(gradient(combine), np.full((64, 1), 0.02))
        for combine in (jnp.asarray, jnp.sum, sum):
            with self.assertRaisesRegex(ValueError, "model_test.*once for each row"):
                gradient(combine)

    def test_refuses(self):
        layer = keras.layers.Dense(1, kernel_initializer="ones", kernel_constraint="non_neg")
        with self.assertRaisesRegex(ValueError, "no weights yet"):
            adapters.KerasModel(layer)
        layer.build((None, 1))
        with self.assertRaisesRegex(ValueError, "kernel has a constraint"):
            adapters.KerasModel(layer)
