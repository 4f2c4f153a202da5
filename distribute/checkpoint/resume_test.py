"""A run that stops and resumes must end as an unbroken one does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import distribute
from distribute import dtensor, testing

MIRRORED, SHARDED = distribute.MirroredStrategy, distribute.FullyShardedStrategy
LOCAL = functools.partial(distribute.LocalSGDStrategy, period=2, outer_optimizer=optax.sgd(1, 0.5))
STEPS_AN_EPOCH, EPOCHS = 3, 2


class Run:
    """Three steps an epoch, in windows of two, with noise and work at the end of each epoch."""

    def __init__(self, kind, replicas):
        testing.require_devices(replicas)
        mesh = dtensor.create_mesh({"batch": replicas}, devices=jax.devices()[:replicas])
        strategy = kind(mesh=mesh)
        random = np.random.default_rng(0)
        rows = {"x": random.normal(size=(36, 12)), "id": np.arange(36)}
        with strategy.scope():
            params = distribute.variables({"w": random.normal(size=(12, 2)), "b": np.zeros(2)})
            optimizer = distribute.Optimizer(optax.adam(0.1), params, accumulate=2)
            mean, stream = distribute.metrics.Mean(), distribute.RandomStream(0)
        batches = distribute.Batches(rows, 12, shuffle=True)
        self.data = strategy.experimental_distribute_dataset(batches)
        self.state = {"params": params, "optimizer": optimizer, "mean": mean, "stream": stream}
        self.state |= {"data": self.data, "seen": [], "epochs": []}

        def step(batch):
            noise = jax.vmap(jax.random.normal)(stream.per_row(batch))

            def loss(p):
                errors = (jnp.tanh(batch["x"] @ p["w"] + p["b"]).sum(1) - noise) ** 2
                mean.update(errors)
                return distribute.compute_average_loss(errors)

            optimizer.apply_gradients(jax.grad(loss)(distribute.read(params)))
            return batch["id"]

        self._step = distribute.function(lambda b: strategy.gather(strategy.run(step, (b,)), 0))

    def train(self, directory, resume_at=None):
        state = self.state
        with distribute.CheckpointManager(directory, state, max_to_keep=None) as manager:
            step = manager.restore(resume_at) or 0
            for _ in range(self.data.epoch, EPOCHS):
                for batch in self.data:
                    state["seen"].append(self._step(batch).tolist())
                    step += 1
                    if resume_at is None:
                        manager.save(step)
                state["optimizer"].flush()
                state["epochs"].append(state["mean"].result())
                state["mean"].reset()
        kept = state["params"], state["optimizer"].state
        numbers = jax.tree.map(lambda variable: variable.numpy(), kept)
        return step, np.array(state["seen"]), np.array(state["epochs"]), numbers


class ResumeTest(testing.TestCase):
    @parameterized.parameters(MIRRORED, SHARDED, LOCAL)
    def test_on_the_same_replicas_it_is_exact_wherever_the_save_fell(self, kind):
        directory, run = self.create_tempdir(), Run(kind, 2)
        unbroken = run.train(directory)
        self.assertCountEqual(unbroken[1][:STEPS_AN_EPOCH].ravel(), range(36))
        for step in range(1, STEPS_AN_EPOCH * EPOCHS + 1):
            with self.subTest(step=step):
                self.assertAllEqual(run.train(directory, resume_at=step), unbroken)

    def test_on_other_replicas_and_strategies_it_is_the_same_run(self):
        mirrored, sharded, alone = Run(MIRRORED, 4), Run(SHARDED, 3), Run(MIRRORED, 1)
        first, second = self.create_tempdir(), self.create_tempdir()
        unbroken, _ = mirrored.train(first), sharded.train(second)
        for directory, run in [(first, sharded), (first, alone), (second, mirrored)]:
            for step in (1, 3):  # In the middle of a window, and at the end of an epoch.
                resumed = run.train(directory, resume_at=step)
                self.assertAllClose(resumed, unbroken, rtol=1e-4, atol=1e-5)

    @parameterized.parameters("dataset", "steps", "counter", "nested counter")
    def test_each_way_to_count_epochs_resumes_after_an_epochs_last_step(self, way):
        def train(resume_at):
            rows = distribute.Batches(np.arange(STEPS_AN_EPOCH), 1)
            data = MIRRORED().experimental_distribute_dataset(rows)
            state = {"data": data, "run": {"best_epoch": 0, "steps_per_epoch": len(data)}}
            counts = {"counter": state, "nested counter": state["run"]}.get(way, {})
            counts["epoch"] = 0
            with distribute.CheckpointManager(directory, state, max_to_keep=None) as manager:
                step = manager.restore(resume_at) or 0
                first = step // len(data) if way == "steps" else counts["epoch"]
                for _ in range(data.epoch if way == "dataset" else first, EPOCHS):
                    for _ in data:
                        step += 1
                        if resume_at is None:
                            manager.save(step)
                    counts["epoch"] += 1
            return step

        directory = self.create_tempdir()
        self.assertEqual([train(None), train(STEPS_AN_EPOCH)], [STEPS_AN_EPOCH * EPOCHS] * 2)
