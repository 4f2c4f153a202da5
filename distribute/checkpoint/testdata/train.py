"""Trains for STEPS steps, and has a FAULT on its first attempt: train.py DIRECTORY FAULT."""

import itertools
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
import warnings

import jax
import numpy as np
import optax

import distribute
from distribute.checkpoint import manifest

STEPS = 8

directory, fault = sys.argv[1:]
if os.environ.get("DISTRIBUTE_RESTART_COUNT", "0") != "0":
    fault = "none"
strategy = distribute.FullyShardedStrategy()
with strategy.scope():
    weight = distribute.Variable(np.zeros(4096))
    optimizer = distribute.Optimizer(optax.sgd(0.1, momentum=0.5), weight)
    mean = distribute.metrics.Mean()
rows = np.arange(24, dtype=np.float32)
data = strategy.experimental_distribute_dataset(distribute.Batches(rows, 6, shuffle=True))


@distribute.function
def train_step(batch):
    def step(y):
        gradient = jax.grad(lambda w: distribute.compute_average_loss((w[0] - y) ** 2))
        optimizer.apply_gradients(gradient(weight.value()))

    strategy.run(step, (batch,))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def check_that_children_can_be_terminated():
    warnings.simplefilter("ignore")  # JAX warns of every fork.
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(60)))
    child.start()
    started.wait()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM


def evaluate():
    if strategy.is_chief:  # It reads these alone, so they must not count toward the agreed point.
        alone = distribute.OneDeviceStrategy(jax.local_devices()[0])
        list(alone.experimental_distribute_dataset([rows] * 1000))
    else:
        os.kill(os.getpid(), signal.SIGTERM)
    score = distribute.function(lambda batch: strategy.run(mean.update, (batch,)))
    for batch in strategy.experimental_distribute_dataset(itertools.repeat(rows)):
        score(batch)


if fault == "sigterm":
    signal.signal(signal.SIGTERM, lambda *_: print("the program's own handler"))
assert "orbax" not in sys.modules
state = {"w": weight, "opt": optimizer, "data": data, "mean": mean}
manager = distribute.CheckpointManager(directory, state)
step = first = manager.restore() or 0
is_last = strategy.worker_id == strategy.num_workers - 1
while step < STEPS or fault == "sigterm":
    for batch in data:
        train_step(batch)
        step += 1
        if fault == "sigterm" and step == 2 and is_last:
            os.kill(os.getpid(), signal.SIGTERM)
        if fault == "kill" and step == 6 and is_last:
            manager.wait()
            manifest.seal = die
        if fault == "full" and step == STEPS:
            manager.wait()
            check_that_children_can_be_terminated()
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        print(f"at step {step} of worker {strategy.worker_id}")
        manager.save(step, every=10**9 if fault == "sigterm" else 2)
        if fault == "evaluation" and step == 3:
            evaluate()
result = {"from": first, "workers": strategy.num_workers, "w": float(weight.numpy()[0])}
if strategy.is_chief:
    print("result", json.dumps(result))
