"""Trains a network on scikit-learn's digits, with two worker processes.

Usage: python -m examples.digits [--workers N] [--epochs N]
"""

import argparse
import itertools
import os
import sys
from typing import Any

import jax
import numpy as np
import optax
import tqdm
from sklearn import datasets, model_selection

import distribute


def init(widths: list[int]) -> list[dict[str, np.ndarray]]:
    random = np.random.default_rng(0)
    return [
        {"w": random.normal(0, (2 / m) ** 0.5, (m, n)), "b": np.zeros(n)}
        for m, n in itertools.pairwise(widths)
    ]


def predict(params: Any, x: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def train(strategy: distribute.Strategy, epochs: int) -> float:
    """Returns the accuracy on held-out rows."""
    x, y = datasets.load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = model_selection.train_test_split(
        np.float32(x / 16), y, test_size=0.2, random_state=0, stratify=y
    )
    train_data = strategy.experimental_distribute_dataset(
        distribute.Batches((x_train, y_train), global_batch_size=64, shuffle=True)
    )
    test_data = strategy.experimental_distribute_dataset(distribute.Batches((x_test, y_test), 360))

    with strategy.scope():
        params = distribute.variables(init([64, 256, 256, 10]))
        schedule = optax.cosine_decay_schedule(3e-3, epochs * len(train_data))
        optimizer = distribute.Optimizer(optax.adam(schedule), params)
        accuracy = distribute.metrics.Mean()

    def learn(x: jax.Array, y: jax.Array) -> Any:
        def loss_fn(p: Any) -> jax.Array:
            losses = optax.softmax_cross_entropy_with_integer_labels(predict(p, x), y)
            return distribute.compute_average_loss(losses)

        loss, grads = jax.value_and_grad(loss_fn)(distribute.read(params))
        optimizer.apply_gradients(grads)
        return loss

    def score(x: jax.Array, y: jax.Array) -> None:
        accuracy.update(predict(distribute.read(params), x).argmax(-1) == y)

    @distribute.function
    def train_step(batch: Any) -> Any:
        return strategy.reduce("SUM", strategy.run(learn, args=batch), axis=None)

    # With disable=None, tqdm draws only on a terminal.
    progress = tqdm.trange(epochs, unit="epoch", disable=None if strategy.is_chief else True)
    for _ in progress:
        for batch in train_data:
            loss = train_step(batch)
        progress.set_postfix(loss=f"{loss:.4f}")
    for batch in test_data:
        strategy.run(score, args=batch)
    return float(accuracy.result())


def main() -> int:
    parser = argparse.ArgumentParser(description="Trains a network on scikit-learn's digits.")
    parser.add_argument("--workers", type=int, default=2, help="how many to start (default: 2)")
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args()
    if "TF_CONFIG" not in os.environ:  # Nobody has launched this as a worker, so launch it.
        command = [sys.executable, os.path.abspath(__file__), *sys.argv[1:]]
        return distribute.cluster.launch(command, num_workers=args.workers)

    strategy = distribute.MultiWorkerMirroredStrategy()
    if strategy.is_chief:
        print(f"workers: {strategy.num_workers}, transport: {strategy.transport}")
    accuracy = train(strategy, args.epochs)
    if strategy.is_chief:
        print(f"test accuracy: {accuracy:.3f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
