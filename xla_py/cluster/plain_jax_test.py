import sys
import types

from xla_py.cluster import plain_jax

WEIGHTS = object()


def callers_names(*_, **__):
    return plain_jax.named_in_call(sys._getframe(1))


def test_a_call_names_its_function_and_arguments_and_nothing_around_it():
    batch, before = object(), object()
    model = types.SimpleNamespace(steps=types.SimpleNamespace(train=callers_names))
    _, names = before, model.steps.train(batch, weights=WEIGHTS)
    assert names == [callers_names, batch, WEIGHTS]


def test_a_call_in_a_loop_and_on_several_lines():
    for batch in "ab":
        names = callers_names(
            batch,
            batch,
        )
        assert names == [callers_names, batch, batch]
