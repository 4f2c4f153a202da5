"""A gradient gives one device's update, or is refused. Each case runs in plain JAX too."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import distribute
from distribute import testing

RANDOM = np.random.RandomState(0)
# Two columns and two rows on each of two replicas, so that no number shows what it stands for.
WEIGHTS = {"w": np.float32(RANDOM.randn(2, 2)), "b": np.float32(RANDOM.randn(2))}
DATA = np.float32(RANDOM.randn(12, 2))


def errors(p, x):
    return (x @ p["w"] + p["b"] - 1) ** 2


def penalty(p):
    return 0.1 * (p["w"] ** 2).sum()


def masked(p, x):
    mask = x > -1
    return errors(p, x) * mask, mask.sum()


def contrastive(at, p, x):
    everyone = at.gather(x @ p["w"] + p["b"])
    return -jnp.diag(jax.nn.log_softmax(everyone @ everyone.T)).mean()


def normalized(at, p, x):
    mean, variance = distribute.moments(x @ p["w"], 0)
    return jnp.tanh((x @ p["w"] - mean) / jnp.sqrt(variance + 1) + p["b"])


def by_row(p, x):
    return jax.lax.scan(lambda s, row: (s + errors(p, row).sum() / row.max(), None), 0.0, x)[0]


def in_turn(p, x):
    return jax.lax.fori_loop(0, len(x), lambda i, x: x.at[i].set(errors(p, x[i])), x)


def embedded(p, x):
    return p["w"][(x > 0).astype(int)] ** 2 * p["b"]


def convolved(p, x):
    return jax.lax.conv(x[:, :, None], p["w"][:, :, None], [1], "VALID")[..., 0] ** 2 * p["b"]


def of(loss):
    return lambda at, p, x: jax.grad(lambda p: loss(at, p, x))(p)


def after(change):
    gradient = of(lambda at, p, x: at.average(errors(p, x)))
    return lambda at, p, x: change(at, p, gradient(at, p, x))


def each(fn, *trees):
    return jax.tree.map(fn, *trees)


def per_row(p, x):
    return jax.vmap(jax.grad(lambda p, row: errors(p, row).sum()), (None, 0))(p, x)


def in_parts(gradient):
    """The mean over as many microbatches as there are replicas."""

    def accumulated(at, p, x):
        def add(total, part):
            return each(jnp.add, total, gradient(at, p, part)), None

        parts = jnp.stack([x] * at.replicas)
        return each(lambda g: g / at.replicas, jax.lax.scan(add, each(jnp.zeros_like, p), parts)[0])

    return accumulated


RIGHT = {
    "average": of(lambda at, p, x: at.average(errors(p, x)) + at.once(penalty(p))),
    "masked": of(lambda at, p, x: at.average(masked(p, x)[0], count=masked(p, x)[1])),
    "sum": of(lambda at, p, x: errors(p, x).sum()),
    "batch size": of(lambda at, p, x: at.average(errors(p, x), None, at.rows)),
    "Python loop": of(lambda at, p, x: at.average(jnp.stack([errors(p, r).mean() for r in x]))),
    "bounded": of(lambda at, p, x: at.average(jnp.clip(errors(p, x), 0.1, 5))),
    "half a sum": of(lambda at, p, x: errors(p, x).sum(1).sum() / 2),
    "global rows": of(lambda at, p, x: errors(p, x).sum() / at.rows),
    "global rows, mean of columns": of(lambda at, p, x: errors(p, x).mean(1).sum() / at.rows),
    "reduced rows": of(lambda at, p, x: errors(p, x).sum() / at.total(len(x))),
    "reduced mask": of(lambda at, p, x: masked(p, x)[0].sum() / at.total(masked(p, x)[1])),
    "weighted mean": of(lambda at, p, x: errors(p, x).mean() * len(x) / at.rows),
    "penalty / R": of(lambda at, p, x: errors(p, x).sum() + penalty(p) / at.replicas),
    "penalty on one": of(lambda at, p, x: errors(p, x).sum() + penalty(p) * (at.id() == 0)),
    "reduced, once": of(lambda at, p, x: at.once(jnp.sqrt(at.total(errors(p, x).sum())))),
    "gathered, once": of(lambda at, p, x: at.once(contrastive(at, p, x))),
    "moments": of(lambda at, p, x: normalized(at, p, x).sum() / at.rows),
    "scan over rows": of(lambda at, p, x: by_row(p, x) / at.rows),
    "row by row": of(lambda at, p, x: normalized(at, p, in_turn(p, x)).sum() / at.rows),
    "embedding": of(lambda at, p, x: embedded(p, x).sum() / at.rows),
    "convolution": of(lambda at, p, x: convolved(p, x).sum() / at.rows),
    "by row": lambda at, p, x: each(lambda g: g.sum(0) / at.rows, per_row(p, x)),
    "decay / R": after(lambda at, p, g: each(lambda g, w: g + 0.1 * w / at.replicas, g, p)),
}
RIGHT_IF_EVEN = {
    "mean / R": of(lambda at, p, x: errors(p, x).sum(1).mean() / at.replicas),
    "rows * R": of(lambda at, p, x: errors(p, x).sum(1).sum() / (len(x) * at.replicas)),
}
LOCAL, REDUCED = "own, at .*shares_test.py:", "that of a value which is already reduced"
WHOLE, SUMMED = "Every replica holds all", "already reduced.*Remove the all_reduce"
WRONG = {
    "mean": (LOCAL, of(lambda at, p, x: errors(p, x).mean())),
    "half a mean": (LOCAL, of(lambda at, p, x: 0.5 * errors(p, x).sum(1).mean())),
    "mean of rows": (LOCAL, of(lambda at, p, x: errors(p, x).mean(0).sum())),
    "mean in a jit": (LOCAL, of(lambda at, p, x: jax.jit(lambda p: errors(p, x).mean())(p))),
    "len": (LOCAL, of(lambda at, p, x: errors(p, x).sum() / len(x))),
    "1 / len": ("", of(lambda at, p, x: errors(p, x).sum() * (1 / len(x)))),
    "mask": (LOCAL, of(lambda at, p, x: masked(p, x)[0].sum() / (masked(p, x)[1] + 1e-8))),
    "one term": (LOCAL, of(lambda at, p, x: at.average(errors(p, x)) + (x @ p["b"]).mean())),
    "embedding": (LOCAL, of(lambda at, p, x: embedded(p, x).mean())),
    "convolution": (LOCAL, of(lambda at, p, x: convolved(p, x).mean())),
    "scan over rows": (LOCAL, of(lambda at, p, x: by_row(p, x) / len(x))),
    "by row": (LOCAL, lambda at, p, x: each(lambda g: g.mean(0), per_row(p, x))),
    "root": (LOCAL, of(lambda at, p, x: jnp.sqrt(at.average(errors(p, x))))),
    "clipped": (LOCAL, after(lambda at, p, g: optax.clip_by_global_norm(1).update(g, ())[0])),
    "microbatches": (LOCAL, in_parts(of(lambda at, p, x: errors(p, x).mean()))),
    "own negatives": (
        LOCAL,
        of(lambda at, p, x: (jnp.eye(len(x)) * (errors(p, x) @ x.T)).sum(1).mean()),
    ),
    "clipped by value": (LOCAL, after(lambda at, p, g: each(lambda g: jnp.clip(g, -1, 1), g))),
    "sign": (LOCAL, after(lambda at, p, g: each(jnp.sign, g))),
    "batch size": (LOCAL, of(lambda at, p, x: at.average(errors(p, x), None, len(x)))),
    "reduced loss": (REDUCED, of(lambda at, p, x: at.total(at.average(errors(p, x))))),
    "reduced sum": (REDUCED, of(lambda at, p, x: at.total(errors(p, x).sum(1).sum() / 4))),
    "pmean of means": ("", of(lambda at, p, x: at.mean(errors(p, x).mean()))),
    "gathered": (REDUCED, of(contrastive)),
    "penalty": (WHOLE, of(lambda at, p, x: at.average(errors(p, x)) + penalty(p))),
    "L1": (WHOLE, of(lambda at, p, x: at.average(errors(p, x)) + jnp.abs(p["b"]).sum())),
    "decay": (WHOLE, after(lambda at, p, g: each(lambda g, w: g + 0.1 * w, g, p))),
    "reduced": (SUMMED, after(lambda at, p, g: at.total(g))),
    "reduced, decay": (SUMMED, after(lambda at, p, g: each(jnp.add, at.total(g), p))),
    "smallest leaf reduced": (SUMMED, after(lambda at, p, g: g | {"b": at.total(g["b"])})),
}


def helpers(rows, replicas):
    """Outside `run` there is one replica, and these are plain JAX."""
    context = distribute.get_replica_context
    return types.SimpleNamespace(
        rows=rows,
        replicas=replicas,
        average=distribute.compute_average_loss,
        once=distribute.scale_regularization_loss,
        total=lambda x: context().all_reduce("SUM", x),
        mean=lambda x: context().all_reduce("MEAN", x),
        gather=lambda x: context().all_gather(x, 0),
        id=lambda: context().replica_id_in_sync_group,
    )


class SharesTest(testing.TestCase):
    def start(self, replicas, kind=distribute.FullyShardedStrategy, **options):
        testing.require_devices(replicas)
        mesh = distribute.dtensor.create_mesh(devices=jax.devices()[:replicas])
        self.strategy = kind(mesh=mesh, **options)
        with self.strategy.scope():
            self.params = distribute.variables(WEIGHTS)
            self.optimizer = distribute.Optimizer(optax.sgd(1.0), self.params)

    def step(self, gradient, rows, plain=False):
        at, x = helpers(rows, self.strategy.num_replicas_in_sync), DATA[:rows]
        (batch,) = [x] if plain else self.strategy.experimental_distribute_dataset([x])

        def step(x):
            self.optimizer.apply_gradients(gradient(at, distribute.read(self.params), x))
            return id(gradient) % 2**31  # Here `sum / 4` and `mean` would share one program.

        self.strategy.run(step, (batch,))

    def assert_right(self, gradient, rows, **options):
        self.step(gradient, rows, **options)
        expected = jax.jit(
            lambda: gradient(helpers(rows, 1), each(jnp.asarray, WEIGHTS), DATA[:rows])
        )
        self.assertAllClose(
            each(np.subtract, WEIGHTS, distribute.read(self.params)),
            expected(),
            atol=1e-4,
            rtol=1e-4,
        )

    def assert_refused(self, cause, gradient, rows, **options):
        message = f"shares_test.py:[0-9]+ would count once for each replica.*{cause}"
        with self.assertRaisesRegex(ValueError, message):
            self.step(gradient, rows, **options)
        self.assertAllEqual(distribute.read(self.params), WEIGHTS)

    @parameterized.product(name=list(RIGHT), cut=[(2, 4), (3, 7)])
    def test_right_ways_give_one_devices_update(self, name, cut):
        self.start(cut[0])
        self.assert_right(RIGHT[name], cut[1])

    @parameterized.parameters(list(RIGHT_IF_EVEN))
    def test_the_mean_of_means_needs_equal_rows(self, name):
        self.start(3)
        self.assert_refused(LOCAL, RIGHT_IF_EVEN[name], 7)
        self.assert_right(RIGHT_IF_EVEN[name], 6)
        self.start(2)
        self.assert_right(RIGHT_IF_EVEN[name], 4)

    @parameterized.product(name=list(WRONG), cut=[(2, 4), (3, 3), (3, 4)])
    def test_wrong_ways_are_refused(self, name, cut):
        self.start(cut[0])
        self.assert_refused(*WRONG[name], cut[1])

    def test_every_replica_may_have_the_same_rows(self):
        self.start(2)
        self.assert_refused(WHOLE, WRONG["mean"][1], 6, plain=True)
        self.assert_right(RIGHT["average"], 6, plain=True)
        self.start(2)
        self.assert_right(
            of(lambda at, p, x: at.average(errors(p, x)[:, 0], None, 6 * at.replicas)),
            6,
            plain=True,
        )

    def test_a_mean_may_be_a_python_loop(self):
        self.start(2)
        self.assert_refused(LOCAL, of(lambda at, p, x: sum(r @ p["b"] for r in x) / len(x)), 6)

    def test_a_step_may_fit_one_number_of_rows_only(self):
        self.start(2)

        def fixed(gradient):
            return lambda at, p, x: gradient(at, p, x.reshape(at.rows // at.replicas, 2))

        self.assert_refused(*WRONG["mean"][:1], fixed(WRONG["mean"][1]), 6)
        self.assert_refused(*WRONG["mask"][:1], fixed(WRONG["mask"][1]), 6)
        self.assert_right(fixed(RIGHT["reduced mask"]), 6)
        self.start(2)
        rounded = of(lambda at, p, x: at.average(errors(p, x / abs(x).max() * abs(x).max())))
        self.assert_right(fixed(rounded), 6)

    def test_copies_that_drift_take_shares_too(self):
        self.start(2, distribute.LocalSGDStrategy, period=1)
        self.assert_refused(*WRONG["mean"], 6)
        self.assert_right(RIGHT["global rows"], 6)

    @parameterized.parameters("average", "masked")
    def test_our_own_losses_are_traced_once(self, name):
        self.start(2)
        traced = []
        self.step(lambda *args: traced.append(1) or RIGHT[name](*args), 6)
        self.assertLen(traced, 1)
