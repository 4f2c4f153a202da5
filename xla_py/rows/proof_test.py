"""Each function takes a key and `x` of shape [rows, 4, 4], so other lengths can equal the rows."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

from xla_py.rows import proof

W = np.random.RandomState(0).randn(4, 4).astype(np.float32)


def with_gradient(backward):
    """Multiplies by a weight, with `backward(g, x, w)` for the gradients."""
    function = jax.custom_vjp(lambda x, w: x @ w)
    function.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: backward(g, *saved))
    return lambda _, x: function(x, jnp.asarray(W))


def with_tangent(rule):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda x, t: (function(*x), rule(*t)))
    return lambda _, x: function(x)


def picks(x):
    return x[:, 0].argmax(1)


def recurrence(x, w=W):
    def turn(h, x):
        return jnp.tanh(h @ w + x), h

    return lax.scan(turn, jnp.zeros((len(x), 4)), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def own_gradient(_, x):
    function = jax.custom_vjp(recurrence)
    function.defvjp(lambda *args: jax.vjp(recurrence, *args), lambda back, g: back(g))
    return function(x, jnp.asarray(W))


def reversal(_, x):
    strength = jnp.sum(W)
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (-strength * g,))
    return function(x)


def siamese(_, x):
    both = jnp.concatenate([x, -x]) @ W
    return both[: len(x)] * jnp.split(both, 2)[1]


def halve(x):
    return lax.while_loop(lambda x: abs(x).max() > 0.5, lambda x: x / 2, x)


def attend(_, x):
    x = x.reshape(-1, 4, 2, 2)
    return jax.nn.dot_product_attention(x, x, x, is_causal=True)


def convolve(x, kernel):
    return lax.conv(x[None], kernel[..., None], [1], "SAME")[0]


APART = {
    "dense": lambda _, x: jax.nn.gelu(jax.nn.relu(x @ W + W[0])),
    "softmax": lambda _, x: jax.nn.log_softmax(x @ x.mT) + jax.nn.softplus(x).var(1)[:, None],
    "attention": attend,
    "merged": lambda _, x: (x.reshape(-1, 4) @ W).reshape(x.shape),
    "time_major": lambda _, x: (x.swapaxes(0, 1).reshape(-1, 4) @ W).reshape(4, -1, 4).sum(0),
    "squeezed": lambda _, x: x[:, :1, :1].squeeze(),
    "einsum": lambda _, x: jnp.einsum("bi,ij,jk,bk->bj", x[:, 0], W, W.T, x[:, 1]),
    "einsum_order": lambda _, x: jnp.einsum("bi,ij,jk->bk", x[:, 0], W, W.T),
    "einsum_shared": lambda _, x: jnp.einsum("bij,bjk->bki", x, W[None]),
    "class_token": lambda _, x: jnp.concatenate([jnp.tile(W[:1], (len(x), 1, 1)), x], 1),
    "repeated": lambda _, x: jnp.repeat(x, 3, 0).reshape(len(x), -1) + np.ones((len(x), 1)),
    "siamese": siamese,
    "slices": lambda _, x: jnp.pad(x[:, ::2, ::-1], [(0, 0), (1, 1), (0, 0)]) + jnp.roll(x, 1, 1),
    "dynamic": lambda _, x: x.at[:, jnp.int32(1)].set(x[:, jnp.int32(-1)]),
    "stacked": lambda _, x: jnp.stack(jnp.unstack(x, axis=1)[::-1], -1),
    "embedding": lambda _, x: jnp.asarray(W)[picks(x)] + jax.nn.one_hot(picks(x), 4),
    "own_row": lambda _, x: x[jnp.arange(len(x)), picks(x)] + x[np.arange(len(x)), picks(x)],
    "own_rows": lambda _, x: x[jnp.arange(len(x))[:, None], x.argmax(2)],
    "own_row_written": lambda _, x: x.at[jnp.arange(len(x)), picks(x)].add(1.0),
    "along_axis": lambda _, x: jnp.take_along_axis(x, x.argsort(1), 1) + lax.top_k(x, 1)[0],
    "mapped_segments": lambda _, x: jax.vmap(lambda x: jax.ops.segment_sum(x, x.argmax(1), 4))(x),
    "mapped_kernels": lambda _, x: jax.vmap(convolve)(x, x),
    "bins": lambda _, x: jnp.searchsorted(jnp.arange(3.0), x),
    "pooling": lambda _, x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID"),
    "resized": lambda _, x: jax.image.resize(x, (len(x), 8, 8), "linear"),
    "matrices": lambda _, x: jnp.linalg.solve(x + 9 * np.eye(4), x) + jnp.fft.fft(x).real,
    "recurrence": lambda _, x: jax.checkpoint(recurrence)(x),
    "row_by_row": lambda _, x: lax.map(lambda row: row @ W - row.mean(), x),
    "loops": lambda _, x: lax.fori_loop(0, jnp.int32(2), lambda _, x: x @ W, jax.vmap(halve)(x)),
    "branches": lambda _, x: lax.cond(jnp.sum(W) > 0, jnp.sin, jnp.zeros_like, x),
    "inner_gradient": lambda _, x: jax.grad(lambda x: recurrence(x).sum())(x),
    "custom_vjp": with_gradient(lambda g, x, w: (-g @ w.T, jnp.einsum("bti,btj->ij", x, g))),
    "custom_vjp_of_a_loop": own_gradient,
    "custom_vjp_with_a_closure": reversal,
    "custom_jvp": with_tangent(lambda t: 2 * t),
    "mean": lambda _, x: 0.1 * jnp.square(x).mean() + jnp.sum(W),
    "means": lambda _, x: (x.mean(0) * W).sum() - x.sum() / len(x) + (x / len(x)).sum(),
    "share": lambda _, x: (x > 0).sum() / x.size,
    "penalty": lambda _, x: jnp.square(W).sum(),
}
RANDOM = {
    "dropout": lambda key, x: x * jax.random.bernoulli(key, 0.5, x.shape),
    "keys": lambda key, x: jax.vmap(jax.random.normal)(jax.random.split(key, len(x))),
    "categorical": lambda key, x: jax.random.categorical(key, x),
    "gamma": lambda key, x: jax.random.beta(key, abs(x), 1.0),
    "poisson": lambda key, x: jax.random.poisson(key, abs(x)),
    "truncated": lambda key, x: jax.random.truncated_normal(key, -1, 1, x.shape),
    "integers": lambda key, x: jax.random.randint(key, (len(x),), 0, 9),
}
MIXED = {
    "centered": (lambda _, x: x - x.mean(0), "reduce_sum"),
    "length": (lambda _, x: x / len(x), "div"),
    "this_length": (lambda _, x: x * 2 if len(x) in (3, 4) else x, "mul"),
    "one_row": (lambda _, x: x.sum(1 if len(x) == 1 else 2), "reduce_sum"),
    "counted": (lambda _, x: x * jnp.ones(len(x)).sum(), "reduce_sum"),
    "any": (lambda _, x: x * (x > 1).any(0), "reduce_or"),
    "pairs": (lambda _, x: (x[:, 0] @ x[:, 0].T).max(1), "reduce_max"),
    "first": (lambda _, x: x - x[0], "slice|unstack"),
    "rolled": (lambda _, x: jnp.roll(x, 1, 0), "concatenate"),
    "reversed": (lambda _, x: x[::-1], "rev"),
    "sorted": (lambda _, x: x.sort(0), "sort"),
    "running": (lambda _, x: x.cumsum(0), "cumsum"),
    "scrambled": (lambda _, x: x.swapaxes(0, 1).reshape(x.shape), "transpose"),
    "interleaved": (lambda _, x: jnp.tile(x, (2, 1, 1)).reshape(len(x), -1), "broadcast_in_dim"),
    "numbered": (lambda _, x: x[:, 0, 0] + jnp.arange(len(x)), "iota"),
    "constant": (lambda _, x: x[:, 0, 0] + np.arange(len(x), dtype="f"), "add"),
    "table": (lambda _, x: x[:, 0] + jnp.asarray(W)[: len(x)], "add|slice"),
    "next_row": (lambda _, x: x[(jnp.arange(len(x)) + 1) % len(x), 0], "gather"),
    "chosen_row": (lambda _, x: x[picks(x), picks(x)], "gather"),
    "segments": (lambda _, x: jax.ops.segment_sum(x, jnp.arange(len(x)) // 2, len(x)), "scatter"),
    "carried": (lambda _, x: lax.scan(lambda a, b: (a + b, a), 0 * W, x)[1], "loop"),
    "repeats": (lambda _, x: lax.fori_loop(0, len(x), lambda _, x: x @ W, x), "loop"),
    "waits": (lambda _, x: halve(x), "reduce_max"),
    "decides": (lambda _, x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "reduce_sum"),
    "fixed_key": (lambda _, x: jax.random.normal(jax.random.key(0), x.shape), "random_bits"),
    "shuffled": (lambda key, x: jax.random.permutation(key, x), "gather"),
    "unknown": (lambda _, x: jax.pure_callback(np.sin, x, x), "pure_callback"),
    "clipped": (
        with_gradient(lambda g, x, w: (g / jnp.linalg.norm(g), 0 * w)),
        "reduce_sum|custom",
    ),
    "averaged": (with_gradient(lambda g, x, w: (g, (x.mT @ g).mean(0))), ""),
    "tangent": (with_tangent(lambda t: t - t.mean(0)), "reduce_sum"),
    "sum": (lambda _, x: 0.1 * (x @ W).sum(), "reduce_sum"),
    "largest": (lambda _, x: x.max(), "reduce_max"),
    "product_of_means": (lambda _, x: x.mean() * (x**2).mean(), ""),
    "masked_mean": (lambda _, x: x.mean(where=x > 0), ""),
    "norm": (lambda _, x: jnp.sqrt((x**2).mean()), "reduce_sum"),
}


def batch(rows):
    return np.random.RandomState(1).randn(rows, 4, 4).astype(np.float32)


def prove(function, rows):
    whole, single = (jax.make_jaxpr(function)(jax.random.key(0), batch(n)) for n in (rows, 1))
    proof.prove(whole, single, rows, 1)


class ProofTest(parameterized.TestCase):
    @parameterized.named_parameters(APART.items())
    def test_admits_what_numbers_confirm(self, function):
        for rows in (2, 4, 48):
            prove(function, rows)
        x = batch(4)
        whole, each = jax.jit(
            lambda x: (function(None, x), lax.map(lambda r: function(None, r), x[:, None]))
        )(x)
        expected = each.reshape(whole.shape) if whole.ndim else each.mean()
        np.testing.assert_allclose(whole, expected, rtol=1e-4, atol=1e-4)

    @parameterized.named_parameters(RANDOM.items())
    def test_admits_draws(self, function):
        for rows in (2, 4):
            prove(function, rows)

    @parameterized.named_parameters((name, *case) for name, case in MIXED.items())
    def test_refuses(self, function, operation):
        for rows in (3, 4):
            with self.assertRaisesRegex(proof.Unproved, f"({operation}).* at .*proof_test.py"):
                prove(function, rows)

    def test_a_deep_model_needs_no_deep_stack(self):
        def deep(_, x):
            loss = 0.0
            for _ in range(600):
                x = lax.sin(x)
                loss += x.mean()
            return loss

        prove(deep, 2)
