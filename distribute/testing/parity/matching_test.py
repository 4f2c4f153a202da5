import itertools

import jax
import numpy as np
import optax
import pytest

from distribute import trees
from distribute.strategies.mirrored import MirroredStrategy
from distribute.testing.parity.matching import assert_matches_one_device
from distribute.training.losses import compute_average_loss
from distribute.training.optimizer import Optimizer

SEEDS = itertools.count()


def check(loss_fn):
    def train(strategy):
        with strategy.scope():
            params = trees.variables({"frozen": 1.0, "w": 5.0})
            optimizer = Optimizer(optax.sgd(0.1), params)

        def step(x):
            gradient = jax.grad(lambda p: loss_fn(p["w"], x, strategy.num_replicas_in_sync))
            optimizer.apply_gradients(gradient(trees.read(params)))

        for batch in strategy.experimental_distribute_dataset([np.float32([1, 2, 3, 8])]):
            strategy.run(step, (batch,))
        return params

    assert_matches_one_device(train, MirroredStrategy())


def test_a_right_step_passes():
    check(lambda w, x, _: compute_average_loss(w * x))


@pytest.mark.parametrize(
    ("loss_fn", "cause"),
    [
        (
            lambda w, x, n: compute_average_loss(w * x) * n,
            "2.0 times as far.*Use compute_average_loss",
        ),
        (lambda w, x, n: compute_average_loss(w * x) / n, "0.50 times as far.*averaged again"),
        (lambda w, x, _: compute_average_loss(w * x * x.mean()), "distribute.moments"),
        (lambda w, x, _: compute_average_loss(w * x * next(SEEDS)), "on one device differ too"),
    ],
)
def test_a_wrong_step_is_told_the_likely_cause(loss_fn, cause):
    with pytest.raises(AssertionError, match=f"^w differs under .*{cause}"):
        check(loss_fn)
