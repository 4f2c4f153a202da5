import concurrent.futures
import copy
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from distribute import functions, testing, trees
from distribute.strategies.mirrored import MirroredStrategy
from distribute.variable import Variable


def under_grad(write, x):
    return jax.grad(lambda x: (write(x), x * x)[1])(x)


def under_checkpoint(write, x):
    return jax.grad(jax.checkpoint(lambda x: (write(x), jnp.sin(x))[1]))(x)


def under_scan(write, x):
    def loss(x):
        return jax.lax.scan(lambda c, _: ((write(x / 2), c * x)[1], None), x, length=2)[0]

    return jax.grad(loss)(x)


def under_cond(write, x):
    jax.lax.cond(True, lambda: (write(x), 0)[1], lambda: 0)
    jax.lax.cond(False, lambda: (write(x), 0)[1], lambda: 0)


def under_while(write, x):
    jax.lax.while_loop(lambda i: i < 2, lambda i: (write(x / 2), i + 1)[1], 0)


def under_jit(write, x):
    jax.jit(lambda x: (write(x), x)[1])(x)


class Base(testing.TestCase):
    def setUp(self):
        super().setUp()
        testing.require_devices(3)
        self.strategy = MirroredStrategy(jax.devices()[:3])
        self.enter_context(self.strategy.scope())

    def batch(self, rows):
        return next(iter(self.strategy.experimental_distribute_dataset([np.float32(rows)])))


class VariableTest(Base):
    @parameterized.product(
        under=[under_grad, under_checkpoint, under_scan, under_cond, under_while, under_jit],
        rows=[[1, 2, 6], [1, 2, 2, 4], [3, 6]],
    )
    def test_a_write_under_a_transformation_happens_once(self, under, rows):
        on_write = Variable(10.0, aggregation="SUM")
        on_read = Variable(10.0, aggregation="SUM", synchronization="ON_READ")

        def write(x):
            on_write.assign_add(x)
            on_read.assign_add(x)

        self.strategy.run(lambda x: under(write, x.sum()), (self.batch(rows),))
        self.assertAllClose((on_write.values, on_read.numpy()), ((19, 19, 19), 19))

    def test_a_replica_with_no_rows_adds_nothing_and_gets_the_result(self):
        mean = Variable(0.0, aggregation="MEAN")
        first = Variable(0.0, aggregation="ONLY_FIRST_REPLICA")
        calls = Variable(0)

        def step(x):
            trees.assign([mean, first], [x[0], x[0]])
            calls.assign_add(1)

        self.strategy.run(step, (self.batch([3, 6]),))
        self.assertAllEqual(
            (mean.values, first.values, calls.values), ((4.5,) * 3, (3,) * 3, (1,) * 3)
        )

    @parameterized.parameters(
        ("SUM", 9, 18),
        ("MEAN", 4.5, 9),
        ("ONLY_FIRST_REPLICA", 3, 6),
        ("NONE", (3, 6, 7), (6, 12, 7)),
    )
    def test_an_idle_replicas_copy_stays_out_of_the_aggregate(self, aggregation, assigned, added):
        v = Variable(0.0, aggregation=aggregation, synchronization="ON_READ")
        self.strategy.run(lambda x: v.assign(x[0]), (self.batch([7, 7, 7]),))
        for method, expected in (v.assign, assigned), (v.assign_add, added):
            self.strategy.run(lambda x, write: write(x[0]), (self.batch([3, 6]), method))
            self.assertAllClose(v.values if aggregation == "NONE" else v.numpy(), expected)

    @parameterized.parameters(
        len,
        lambda x: jnp.ones(len(x)).sum(),
        lambda x: np.ones(len(x)) @ jnp.ones(len(x)),
        lambda x: jax.jit(lambda x: (x, len(x)))(x)[1],
        lambda x: sum(jnp.float32(1) for _ in x),
        lambda x: jax.lax.scan(lambda n, _: (n + 1, None), 0, x)[0],
        lambda x: jax.lax.while_loop(lambda n: n < len(x), lambda n: n + 1, 0),
        lambda x: jax.lax.fori_loop(0, 3, lambda _, c: (c[1], c[2], len(x)), (0, 0, 0))[0],
    )
    def test_a_number_of_rows_differs_among_replicas(self, rows):
        mirrored, batch = Variable(0.0), self.batch([1] * 7)
        with self.assertRaisesRegex(ValueError, "can differ among them.*variable_test.py"):
            self.strategy.run(lambda x: mirrored.assign_add(rows(x)), (batch,))
        copies = Variable(0.0, synchronization="ON_READ", aggregation="SUM")
        self.strategy.run(lambda x: copies.assign_add(rows(x)), (batch,))
        self.assertAllEqual(copies.values, (3, 2, 2))

    def test_a_write_cannot_be_guarded_by_the_number_of_rows(self):
        v = Variable(0.0, aggregation="SUM")

        def add(x, i):
            v.assign_add(x[i])
            return i + 1

        for step in (
            lambda x: jax.lax.while_loop(lambda i: i < len(x), lambda i: add(x, i), 0),
            lambda x: jax.lax.cond(len(x) > 1, lambda: add(x, 0), lambda: 0),
        ):
            with self.assertRaisesRegex(ValueError, "variable_test.py.*condition can differ"):
                self.strategy.run(step, (self.batch([1, 2, 3, 4]),))

    def test_a_loop_over_unequal_rows_may_carry_a_shared_value(self):
        v = Variable(0)

        def step(x):
            v.assign(jax.lax.fori_loop(0, 2, lambda _, c: (2 * c[0], c[1] + 3), (x, 0))[1])

        self.strategy.run(step, (self.batch([1] * 4),))
        self.assertEqual(v.numpy(), 6)

    def test_a_count_made_of_64_bits_never_wraps(self):
        for v in Variable(np.int64(0), aggregation="SUM"), trees.variables(np.zeros((), int)):
            with self.assertRaisesRegex(OverflowError, "metrics.Sum"):
                self.strategy.run(v.assign_add, (2**30,))
            functions.function(lambda v=v: v.assign_add(1))()
            v.assign_add(2**30)
            with self.assertRaisesRegex(OverflowError, "do not fit"):
                v.assign_add(2**30)
            self.assertEqual(v.numpy(), 2**30 + 1)
        with self.assertRaisesRegex(OverflowError, "do not fit"):
            functions.function(lambda x: x)(np.array([2**32 + 5]))

    def test_state_carried_through_run_cannot_be_lost(self):
        state = self.strategy.experimental_distribute_values_from_function(lambda _: 1)
        short, full = self.batch([1, 2]), self.batch([1, 2, 3])
        with self.assertRaisesRegex(ValueError, "Replica 2 has no rows.*ON_READ"):
            self.strategy.run(lambda count, x: count + len(x), (state, short))
        scaled = self.strategy.run(lambda factor, x: factor * x, (state, short))
        self.assertAllEqual(self.strategy.gather(scaled, 0), [1, 2])
        with self.assertRaisesRegex(ValueError, "Replica 2 .* has no piece"):
            self.strategy.run(lambda old, x: x + old.sum(), (scaled, full))

    def test_copies_are_new_variables(self):
        tree = trees.variables({"w": 1.0})
        for other in copy.deepcopy(tree)["w"], copy.copy(tree["w"]):
            self.assertEqual(f"{other.assign_add(1.0):.1f} {tree['w']:.1f}", "2.0 1.0")
        with self.assertRaisesRegex(ValueError, "shared and not copied"):
            trees.variables(tree, trainable=False)

    def test_another_thread_can_read_while_steps_run(self):
        v = Variable(np.zeros(1000))
        step = functions.function(lambda: (v.assign_add(1.0), None)[1])
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            reads = pool.submit(lambda: [np.ptp(v.numpy()) for _ in range(300)])
            while not reads.done():
                step()
        self.assertEqual(set(reads.result()), {0})

    def test_slips_are_explained(self):
        v = Variable(1.0)
        with self.assertRaisesRegex(TypeError, "assign_add"):
            v += 1
        with self.assertRaises((TypeError, ValueError)) as raised:
            self.strategy.run(lambda: jax.grad(jnp.sin)(v))
        self.assertIn("distribute.read", raised.exception.__notes__[-1])

    def test_arrays_that_the_user_holds_stay_valid(self):
        initial, host = jnp.ones(3), np.ones(3, np.float32)
        v, w = Variable(initial), Variable(host)
        step = functions.function(lambda: (v.assign_add(1), w.assign(v), v.value()))
        before, (_, _, returned) = v.value(), step()
        step()
        given = jnp.zeros(3)
        v.assign(given)
        step()
        self.assertAllEqual(
            (initial, host, before, returned, given), ([1] * 3,) * 3 + ([2] * 3, [0] * 3)
        )
        host[:] = 7
        self.assertAllEqual((v.numpy(), w.numpy()), ([1] * 3, [1] * 3))

    def test_it_acts_as_an_array(self):
        v = Variable([1.0, 2.0])
        self.assertAllEqual(
            (np.ones(2) + v, v @ v, v[1], jnp.asarray(v), -v), ([2, 3], 5, 2, [1, 2], [-1, -2])
        )

    def test_bad_values(self):
        with self.assertRaisesRegex(TypeError, "is int32, and cannot hold a float32"):
            Variable(1).assign(0.5)
        with self.assertRaisesRegex(ValueError, "cannot be trainable"):
            Variable(1, trainable=True)
        with self.assertRaisesRegex(OverflowError, "do not fit int32"):
            Variable(np.array([2**40]))
        with self.assertRaisesRegex(ValueError, "VariableAggregation"):
            Variable(1.0, aggregation="median")

    def test_run_keeps_no_variable_alive(self):
        v = Variable(np.zeros(4))
        self.strategy.run(v.assign_add, (1.0,))
        cell = weakref.ref(v.cell)
        del v
        gc.collect()
        self.assertIsNone(cell())


class TreesTest(Base):
    def test_every_kind_of_leaf(self):
        shared, tied = jnp.ones(2), Variable([5.0])
        tree = trees.variables({
            "a": shared, "b": shared, "tied": [tied, tied], "count": np.int32(0), "rate": 0.5,
            "key": jax.random.key(0), "other": (jax.nn.relu, "text", None, 4, True),
        })  # fmt: skip
        self.assertEqual(tree["other"], (jax.nn.relu, "text", None, 4, True))
        self.assertEqual(tree["tied"], [tied, tied])
        self.assertEqual([tree[k].trainable for k in ("a", "rate", "count", "key")], [1, 1, 0, 0])

        def step():
            values = trees.read(tree)
            values |= {"a": values["a"] + 1, "count": 7, "key": jax.random.split(values["key"])[0]}
            trees.assign(tree, values)

        functions.function(lambda: self.strategy.run(step))()
        values = trees.read(tree, dtype=jnp.bfloat16)
        self.assertAllEqual([values[k] for k in ("a", "b", "count")], [[2, 2], [1, 1], 7])
        self.assertEqual((values["a"].dtype, values["count"].dtype), (jnp.bfloat16, jnp.int32))
        self.assertAllEqual(
            *map(jax.random.key_data, [values["key"], jax.random.split(jax.random.key(0))[0]])
        )

    def test_assign_writes_all_or_nothing(self):
        tree = trees.variables({"a": np.zeros(2), "layer": {"b": np.zeros(2)}})
        with self.assertRaisesRegex(ValueError, r"'layer/b' has shape \(2,\)"):
            trees.assign(tree, {"a": np.ones(2), "layer": {"b": np.ones(3)}})
        with self.assertRaisesRegex(ValueError, "structure of the variables"):
            trees.assign(tree, {"a": np.ones(2)})
        self.assertAllEqual(tree["a"].numpy(), [0, 0])
