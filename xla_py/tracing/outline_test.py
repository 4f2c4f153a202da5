import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xla_py.tracing import outline

X = np.ones(2, np.float32)


def of(fn, *args, split=False):
    """Outlines the first result."""
    return outline.of_state(jax.make_jaxpr(fn)(*args or [X]), {0: split}, own_noise=True)


def through_ref(factor):
    def fn(x):
        ref = jax.new_ref(x)
        ref[...] *= factor
        return ref[...]

    return fn


def test_whatever_can_change_the_result_shows():
    families = [
        lambda n: lambda x: x * n,
        lambda n: lambda x: x**n,
        lambda n: lambda x: x * (0.0, -0.0)[n % 2],
        lambda n: lambda x: x - jnp.sin(x) if n % 2 else jnp.sin(x) - x,
        lambda n: lambda x: jax.jit(lambda y: y + np.float32([1, n]))(x),
        lambda n: lambda x: jax.checkpoint(lambda y: jax.nn.relu(y + n))(x),
        lambda n: lambda x: x.astype((jnp.float16, jnp.bfloat16)[n % 2]),
        lambda n: lambda x: lax.cond(x[0] > 0, lambda: x, lambda: x * n),
        lambda n: lambda x: lax.cond(x[0] > n, lambda: x, lambda: -x),
        lambda n: lambda x: lax.fori_loop(0, n, lambda _, y: y * y, x),
        lambda n: lambda x: lax.while_loop(lambda y: y[0] < n, lambda y: y + y, x),
        lambda n: lambda x: lax.scan(lambda c, _: ((c[1], c[0] + n), None), (x, x), length=4)[0],
        lambda n: lambda x: lax.scan(lambda c, y: (c + n, c * y), 0.0, x)[1],
        lambda n: lambda x: lax.reduce(x, 0.0, lambda a, b: a + b * n, [0]),
        lambda n: lambda x: lax.top_k(x, 1)[n % 2],
        lambda n: lambda x: jax.random.normal(jax.random.key(n)),
        through_ref,
    ]
    digests = [of(family(n)).digest for family in families for n in (2, 3)]
    assert len(set(digests)) == len(digests)
    assert digests == [of(family(n)).digest for family in families for n in (2, 3)]


def test_prints_other_results_and_the_order_of_arguments_do_not():
    def plain(x, rate):
        return lax.scan(lambda c, y: (c * rate + y, None), 0.0, x)[0]

    def chatty(seconds, rate, x):
        def body(c, y):
            jax.debug.print("{} {}", c, seconds)
            return c * rate + y, y * seconds

        return lax.scan(body, 0.0, x)

    first, second = of(plain, X, 0.5), of(chatty, 7.0, 0.5, X)
    assert first.digest == second.digest
    assert [("x", "rate")[i] for i in first.inputs] == [
        ("seconds", "rate", "x")[i] for i in second.inputs
    ]


def test_a_key_matters_only_where_copies_must_stay_equal():
    def noisy(x, key):
        return x + jax.random.normal(key, x.shape)

    assert sorted(of(noisy, X, jax.random.key(0)).inputs) == [0, 1]
    assert of(noisy, X, jax.random.key(0), split=True).inputs == [0]
