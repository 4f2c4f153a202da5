import errno
import functools
import os
import time
from unittest import mock

import jax
import numpy as np
from safetensors import numpy as safetensors

import distribute
from distribute import testing
from distribute.checkpoint import manifest


@functools.cache
def strategy():
    return distribute.FullyShardedStrategy()


def on_worker(worker, name, effect):
    """Calls `effect` before a function of `manifest`, on one worker."""
    real = getattr(manifest, name)

    def call(*args):
        if testing.worker_id() == worker:
            effect()
        return real(*args)

    return mock.patch.object(manifest, name, call)


class WorkersTest(testing.TestCase):
    def setUp(self):
        super().setUp()
        with strategy().scope():
            self.weight = distribute.Variable(np.arange(8.0))
        self.state = {"w": self.weight, "local": jax.numpy.full(100, testing.worker_id())}
        self.directory = self.shared_folder()
        self.manager = distribute.CheckpointManager(self.directory, self.state, max_to_keep=1)

    def test_all_save_one_checkpoint_and_plain_values_are_the_chiefs(self):
        self.manager.save(1)
        self.weight.assign_add(1)
        self.manager.save(2)
        self.weight.assign_add(1)
        self.assertEqual(self.manager.restore(), 2)
        self.assertEqual([x.name for x in self.directory.glob("step*")], ["step_2"])
        self.assertAllEqual(self.weight.numpy(), np.arange(1, 9))
        self.assertAllEqual(self.state["local"], np.zeros(100))
        self.assertEqual(strategy().job.step, 2)
        distribute.export_safetensors({"w": self.weight}, self.directory / "model")
        self.assertAllEqual(safetensors.load_file(self.directory / "model"), {"w": range(1, 9)})

    def test_each_worker_gets_its_own_generators_back(self):
        worker = testing.worker_id()
        state = {"old": np.random.RandomState(worker), "new": np.random.default_rng(worker)}
        state |= {"key": jax.random.key(worker)}
        manager = distribute.CheckpointManager(self.directory, state)
        manager.save(1)
        draws = state["old"].rand(), state["new"].random()
        state["key"] = None
        manager.restore()
        self.assertEqual((state["old"].rand(), state["new"].random()), draws)
        self.assertAllEqual(jax.random.key_data(state["key"]), [0, worker])

    def test_plain_keys_that_the_chief_alone_adds_reach_all(self):
        with distribute.MultiWorkerMirroredStrategy().scope():
            replicated = distribute.Variable(np.arange(1e5)).value()
        if strategy().is_chief:
            self.state |= {"best": replicated, "key": jax.random.key(7), "loss": 0.5}
        self.manager.save(1)
        for state in (self.state, {"w": self.weight, "local": None}):
            distribute.CheckpointManager(self.directory, state).restore()
            self.assertAllEqual(state["best"], np.arange(1e5))
            self.assertEqual((state["loss"], jax.random.key_data(state["key"])[1]), (0.5, 7))

    def test_a_failure_on_one_worker_is_raised_on_all(self):
        self.manager.save(1)
        self.manager.wait()
        full = mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        for worker, name in [(1, "seal"), (0, "write")]:
            with on_worker(worker, name, full):
                self.manager.save(2)
                with self.assertRaisesRegex(OSError, "Saving step 2 .* No space left"):
                    self.manager.wait()
        self.assertEqual(self.manager.restore(), 1)
        self.assertEqual([x.name for x in self.directory.glob("step*")], ["step_1"])

    def test_damage_that_one_worker_finds_moves_all_back(self):
        manager = distribute.CheckpointManager(self.directory, self.state)
        manager.save(1), manager.save(2), manager.wait()
        found = mock.Mock(side_effect=[distribute.DamagedCheckpointError("a bad file"), None])
        with on_worker(1, "verify", found):
            self.assertEqual(manager.restore(), 1)
        for worker in range(2):
            path = self.directory / f"step_2/arrays/ocdbt.process_{worker}/manifest.ocdbt"
            if strategy().is_chief:
                path.rename(path.with_suffix(""))
            self.assertEqual(manager.restore(), 1)
            if strategy().is_chief:
                path.with_suffix("").rename(path)

    def test_workers_that_differ_all_raise(self):
        worker = testing.worker_id()
        with self.assertRaisesRegex(RuntimeError, r"(?s)worker 0: .*save\(0\).*1: .*save\(1\)"):
            self.manager.save(worker)
        own = distribute.CheckpointManager(self.create_tempdir(), self.state)
        with self.assertRaisesRegex(OSError, "a file system that they share"):
            own.save(1)
        self.state[f"key{worker}"] = 0
        with self.assertRaisesRegex(ValueError, r"differ under the keys \['key1'\]"):
            self.manager.save(1)
        with distribute.OneDeviceStrategy(jax.local_devices()[0]).scope():
            alone = distribute.Variable(0.0)
        with self.assertRaisesRegex(ValueError, "v is on this worker alone"):
            distribute.CheckpointManager(self.directory, {"v": alone})

    def test_time_spent_saving_and_restoring_does_not_count(self):
        job = strategy().job
        self.manager.save(1), self.manager.restore()
        before, job.timeout_seconds = job.timeout_seconds, 3
        slow = functools.partial(time.sleep, 4)
        # The chief is slow to commit, and the other goes on to wait in a barrier.
        with on_worker(0, "write", slow), on_worker(1, "verify", slow):
            self.manager.save(2)
            if strategy().is_chief:
                self.manager.wait()
            strategy().barrier()
            self.assertEqual(self.manager.restore(), 2)
        job.timeout_seconds = before

    @testing.ends_job("(?s)disagree.*worker 0: .*all workers must call save.*worker 1: ")
    def test_a_chief_that_saves_alone_ends_the_job(self):
        if strategy().is_chief:
            self.manager.save(1)
        self.weight.numpy()
