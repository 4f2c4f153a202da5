"""Replicas with unequal rows, or none, against the same code on all rows at once."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

from distribute.testing import backends, case
from xla_py.collectives import group as groups
from xla_py.collectives import ops
from xla_py.replicas import pieces, runner
from xla_py.tracing import placement


def in_a_scan(x, total):
    def layer(x, scale):
        return jnp.tanh(x * scale - total(x.sum(0))), total(x.sum())

    x, sums = lax.scan(layer, x, jnp.array([0.5, 0.25]))
    return x * sums.sum()


def in_a_cond(x, total):
    return lax.cond(total(x.sum()) > 0, lambda: x / total((x * x).sum()), lambda: -x)


def in_a_while(x, total):
    return lax.while_loop(lambda x: total(x.sum()) < 100, lambda x: x + total(x.sum(0)), x)


def in_a_checkpoint(x, total):
    return jax.checkpoint(jax.jit(lambda x: jnp.sin(x * total(x.sum()))))(x)


def in_a_vmap(x, total):
    return jax.vmap(lambda column: column - total(column.sum()), 1, 1)(x)


def with_a_local_ref(x, total):
    ref = jax.new_ref(x)
    ref[...] += total(ref[...].sum())
    return ref[...]


def in_a_solver(x, total):
    return x * jax.scipy.sparse.linalg.cg(lambda v: total(x.T @ (x @ v)) + v, jnp.ones(2))[0]


def differentiated(fn):
    return lambda x, total: jax.grad(lambda x: (fn(x, total) ** 2).sum())(x)


PROGRAMS = {
    "scan": differentiated(in_a_scan),
    "cond": differentiated(in_a_cond),
    "while": in_a_while,
    "checkpoint": differentiated(in_a_checkpoint),
    "vmap": differentiated(in_a_vmap),
    "solver": in_a_solver,
    "ref": with_a_local_ref,
}


class LockstepTest(case.TestCase):
    def run_on(self, fn, x, lengths):
        backends.require_devices(len(lengths))
        group = groups.group(jax.sharding.Mesh(jax.devices()[: len(lengths)], ["r"]), "r")
        parts = np.split(x, np.cumsum(lengths)[:-1])
        described = pieces.of([part.shape if len(part) else None for part in parts], is_batch=True)
        array = placement.from_host(np.concatenate([*map(described.pad, parts)]), group.by_replica)
        results = runner.run(group, None, fn, [array], [described])
        blocks = np.split(np.asarray(results.arrays[0]), len(lengths))
        return np.concatenate([results.pieces[0].unpad(block, i) for i, block in enumerate(blocks)])

    @parameterized.product(name=list(PROGRAMS), lengths=[(2, 2, 2), (0, 4, 2)])
    def test_collectives_inside_transformations(self, name, lengths):
        x = np.float32(np.random.RandomState(0).rand(6, 2))
        expected = jax.jit(lambda x: PROGRAMS[name](x, lambda y: y))(x)
        actual = self.run_on(lambda x: PROGRAMS[name](x, ops.all_reduce), x, lengths)
        self.assertAllClose(actual, expected, rtol=1e-4, atol=1e-4)

    def test_jaxs_own_collectives_leave_idle_replicas_out(self):
        def fn(x):
            mean = lax.pmean(x.sum(), "r")
            return jnp.array([[mean, lax.pmin(x.min(), "r"), *lax.all_gather(x[0], "r")]])

        self.assertAllEqual(self.run_on(fn, np.float32([1, 2, 9]), (2, 0, 1)), [[6, 1, 1, 9]] * 2)

    def test_jaxs_scatter_gives_each_replica_its_block_of_the_sum(self):
        def fn(x):
            return lax.psum_scatter(x.sum() * jnp.float32([1, 10]), "r", tiled=True)

        self.assertAllEqual(self.run_on(fn, np.float32([1, 2, 4]), (2, 0, 1)), [7, 70])

    def test_the_gradient_of_a_broadcast_returns_to_its_source(self):
        fn = jax.grad(lambda x: (ops.broadcast(x[0]) * jax.lax.stop_gradient(x)).sum())
        self.assertAllEqual(self.run_on(fn, np.float32([1, 2, 4]), (0, 2, 1)), [7, 0, 0])

    def test_jaxs_sum_of_a_constant_takes_each_replicas_own(self):
        def fn(x):
            return jnp.full((1, lax.psum(1, "r")), lax.psum(len(x), "r"))

        self.assertAllEqual(self.run_on(fn, np.ones(3, np.float32), (2, 0, 1)), [[3, 3]] * 2)

    def test_a_side_effect_sees_only_real_rows(self):
        seen = []

        def fn(x):
            jax.debug.callback(lambda rows: seen.append(rows.tolist()), x)
            return x

        self.run_on(fn, np.float32([1, 2, 3]), (2, 1, 0))
        jax.effects_barrier()
        self.assertCountEqual(seen, [[1, 2], [3]])

    def test_a_permutation_works_unless_a_replica_is_idle(self):
        def fn(x):
            return lax.ppermute(x[:1], "r", [(0, 1), (1, 0)])

        self.assertAllEqual(self.run_on(fn, np.float32([1, 2, 3]), (2, 1)), [3, 1])
        with self.assertRaisesRegex(ValueError, "has no rows"):
            self.run_on(lambda x: lax.ppermute(x, "r", [(0, 0)]), np.float32([1]), (1, 0))

    def test_replicas_must_reach_the_same_collectives(self):
        with self.assertRaisesRegex(
            ValueError, r"float32\[2\] on one, all_reduce of float32\[1\] on"
        ):
            self.run_on(ops.all_reduce, np.float32([1, 2, 3]), (2, 1))
