"""Random steps on random cuts of a batch, against plain JAX on one device.

DISTRIBUTE_TEST_SEEDS sets how many there are, for a long run.
"""

import functools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from jax import lax

import distribute
from distribute import testing

WIDTH = 4
TALLIES = ("metric", "summed", "copies", "mirrored", "averaged")


class Plain:
    """One device. What the variables would hold goes along with the rows, as `tally`."""

    def __init__(self, weights):
        self.stored = lambda: weights

    def total(self, x):
        return x

    joined = once = total

    def moments(self, x):
        return x.mean(0), x.var(0)

    def average(self, losses):
        return losses.sum() / len(losses)

    def add(self, tally, name, value):
        return tally | {name: tally[name] + jnp.sum(lax.stop_gradient(value))}


class Replicas:
    def __init__(self, weights):
        self.weights = distribute.Variable(weights)
        self.stored, self.metric = self.weights.value, distribute.metrics.Sum()
        self.variables = {
            "summed": distribute.Variable(0.0, aggregation="SUM"),
            "copies": distribute.Variable(0.0, synchronization="ON_READ", aggregation="SUM"),
            "mirrored": distribute.Variable(0.0),
            "averaged": distribute.Variable(0.0, aggregation="MEAN"),
        }

    def total(self, x):
        return distribute.get_replica_context().all_reduce("SUM", x)

    def joined(self, x):
        return distribute.get_replica_context().all_gather(x, 0)

    once = staticmethod(distribute.scale_regularization_loss)
    moments = staticmethod(functools.partial(distribute.moments, axis=0))
    average = staticmethod(distribute.compute_average_loss)

    def add(self, tally, name, value):
        if name == "metric":
            self.metric.update(value)
        else:
            own = jnp.sum(value) if jnp.ndim(value) else value
            shared = name in ("mirrored", "averaged")
            self.variables[name].assign_add(self.total(own) if shared else own)
        return tally

    def tally(self):
        return {name: v.numpy() for name, v in self.variables.items()} | {
            "metric": self.metric.result()
        }


# A block maps (at, weights, rows, tally) to (rows, tally).
def dense(at, w, h, tally):
    return jnp.tanh(h @ w), tally


def stored(at, w, h, tally):
    return jnp.sin(h @ at.stored()), tally


def centered(at, w, h, tally):
    return h - 0.5 * at.total(h.sum(0)) / at.total(len(h)), tally


def normalized(at, w, h, tally):
    mean, variance = at.moments(h)
    return (h - 0.5 * mean) * lax.rsqrt(variance + 1), tally


def attending(at, w, h, tally):
    everyone = at.joined(h)
    return h + jax.nn.softmax(h @ everyone.T) @ everyone / 2, tally


def by_row(at, w, h, tally):
    return lax.fori_loop(0, len(h), lambda i, h: h.at[i].set(jnp.sin(h[i] @ w)), h), tally


def recorded(name, what):
    return lambda at, w, h, tally: (h, at.add(tally, name, what(h)))


def in_order(*blocks):
    def block(at, w, h, tally):
        for each in blocks:
            h, tally = each(at, w, h, tally)
        return h, tally

    return block


def scanned(inner, _):
    def block(at, w, *state):
        return lax.scan(lambda state, _: (inner(at, w, *state), None), state, length=2)[0]

    return block


def looped(inner, _):
    def block(at, w, *state):
        def turn(both):
            return both[0] + at.total(1.0 * len(state[0])), inner(at, w, *both[1])

        end = 1.5 * at.total(len(state[0]))
        return lax.while_loop(lambda both: both[0] < end, turn, (jnp.float32(0), state))[1]

    return block


def branched(first, second):
    def block(at, w, h, tally):
        branches = (functools.partial(each, at) for each in (first, second))
        return lax.cond(at.total(h[:, 0].sum()) > 0.05, *branches, w, h, tally)

    return block


def on_own_path(inner, _):
    """The replicas take different paths, which compute the same."""

    def block(at, w, h, tally):
        both = (functools.partial(inner, at) for _ in range(2))
        return lax.cond(h[0, 0] > 0 if len(h) % 2 else len(h) > 2, *both, w, h, tally)

    return block


def transformed(transform):
    return lambda inner, _: lambda at, *args: transform(functools.partial(inner, at))(*args)


class Generator(random.Random):
    """
    Attributes:
      refusal: what the step may be refused for, if it may be.
    """

    refusal = None

    def block(self, depth, order):
        """Returns a block, and whether it needs the other replicas."""
        if depth and self.random() < 0.75:
            nests = [in_order, in_order, in_order, scanned, branched, on_own_path]
            nests += [transformed(jax.jit), transformed(jax.checkpoint)] + [looped] * (not order)
            nest = self.choice(nests)
            (first, needs), (second, more) = (self.block(depth - 1, order) for _ in range(2))
            if nest is on_own_path and needs:
                self.refusal = "condition can differ among replicas"
            return nest(first, second), needs or more or nest in (looped, branched)
        if self.random() < 0.4:
            what = self.choice([len, lambda h: h, lambda h: jnp.ones(len(h)), jax.jit(len)])
            return recorded(self.choice(TALLIES), what), True
        block = self.choice([dense, stored, by_row, centered, normalized, attending])
        return block, block in (centered, normalized, attending)

    def loss(self, rows):
        """Returns a loss, and whether it counts once for each replica."""
        return self.choice([
            (lambda at, w, losses: at.average(losses), False),
            (lambda at, w, losses: at.average(losses) + at.once((w**2).mean()), False),
            (lambda at, w, losses: losses.sum() / rows, False),
            (lambda at, w, losses: losses.sum() / at.total(len(losses)), False),
            (lambda at, w, losses: at.once(at.total(at.average(losses))), False),
            (lambda at, w, losses: losses.mean(), True),
            (lambda at, w, losses: at.total(at.average(losses)), True),
        ])  # fmt: skip


def step_of(block, loss, order):
    """Maps (at, rows) to (new rows, gradient, tally)."""

    def forward(at, w, x):
        h, tally = block(at, w, x @ w, dict.fromkeys(TALLIES, jnp.float32(0)))
        return jnp.cos(h).sum(1), (h, tally)

    def penalized(at, w, x):
        losses, backward, rest = jax.vjp(lambda x: forward(at, w, x), x, has_aux=True)
        return losses + (backward(jnp.ones_like(losses))[0] ** 2).sum(1), rest

    def objective(w, at, x):
        losses, rest = (penalized if order == 2 else forward)(at, w, x)
        return loss(at, w, losses), rest

    def step(at, x):
        if not order:
            return None, forward(at, at.stored(), x)[1]
        return jax.grad(objective, has_aux=True)(at.stored(), at, x)

    return step


class RandomStepsTest(testing.TestCase):
    @parameterized.parameters(range(int(os.environ.get("DISTRIBUTE_TEST_SEEDS", "20"))))
    def test_a_step_gives_one_devices_answer_or_is_refused(self, seed):
        choose, numbers = Generator(seed), np.random.RandomState(seed)
        replicas, order = choose.randint(2, 4), choose.randint(0, 2)
        lengths = choose.choice([
            [choose.randint(1, 4)] * replicas,
            [choose.randint(1, 4) for _ in range(replicas)],
            [choose.randint(1, 3) for _ in range(replicas - 1)],
        ])  # fmt: skip
        x = np.float32(numbers.randn(sum(lengths), WIDTH))
        w = np.float32(numbers.randn(WIDTH, WIDTH) / 2)
        loss, is_wrong = choose.loss(len(x))
        step = step_of(choose.block(3 - (order == 2), order)[0], loss, order)
        refusals = [choose.refusal, is_wrong and order and "would count once for each replica"]
        refusals += [order and "Read the variable before the cond"]

        testing.require_devices(replicas)
        kind = choose.choice([distribute.Strategy, distribute.FullyShardedStrategy])
        strategy = kind(mesh=distribute.dtensor.create_mesh(devices=jax.devices()[:replicas]))
        with strategy.scope():
            at = Replicas(w)
            optimizer = distribute.Optimizer(optax.sgd(1.0), at.weights)

        def on_replica(x):
            gradient, (h, _) = step(at, x)
            if order:
                optimizer.apply_gradients(gradient)
            return h

        pieces = np.split(x, np.cumsum(lengths)[:-1])
        (batch,) = strategy.distribute_datasets_from_function(lambda _: pieces)
        wrap = choose.choice([distribute.function, lambda fn: fn])
        try:
            h = wrap(lambda batch: strategy.gather(strategy.run(on_replica, (batch,)), 0))(batch)
        except (ValueError, NotImplementedError) as error:
            message = " ".join([str(error), *getattr(error, "__notes__", ())])
            if not any(refusal in message for refusal in refusals if refusal):
                raise
            self.assertAllEqual((at.weights.numpy(), at.tally()), (w, dict.fromkeys(TALLIES, 0)))
            return
        gradient, expected = jax.jit(lambda w, x: step(Plain(w), x))(w, x)
        self.assertAllClose(
            (at.weights.numpy(), (h, at.tally())),
            (w - gradient if order else w, expected),
            rtol=2e-3,
            atol=2e-4,
        )
